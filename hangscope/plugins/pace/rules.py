"""This plug-in's rules."""

from hangscope.analyzers.rules import Rules
from hangscope.plugins.pace import causes

RULES = Rules(obstacles=[causes.stragglers])
