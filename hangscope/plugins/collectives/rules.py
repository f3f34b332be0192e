"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.graph import Cycle, Meeting
from hangscope.analyzers.rules import Depth, Rule, Rules
from hangscope.analyzers.thread import ThreadNode
from hangscope.analyzers.wording import Suspect
from hangscope.plugins.collectives import (
    absent,
    crashed,
    cycle,
    divergence,
    halted,
    handlers,
    lagging,
    meetings,
    messages,
    missing,
    reasons,
    stalled,
)
from hangscope.plugins.pace.causes import mention_recent_dumps, stragglers

RULES = Rules(
    log_rules=messages.LOG_RULES,
    joint_waits=[meetings.meeting_waits],
    obstacles=[
        crashed.shared_failures,
        divergence.divergences,
        lagging.laggards,
        messages.unequal_sizes,
        missing.unaccounted,
        stalled.cut_links,
        stragglers,
    ],
    notes=[handlers.notes],
    reasons=[reasons.give_reason],
    advisers=[mention_recent_dumps],
    dead_ends=[crashed.gave_up],
    labels=[
        Rule(Depth.FAILURE, crashed.explain_crash, ThreadNode),
        Rule(Depth.HALT, halted.explain_stop, ThreadNode),
        Rule(Depth.HALT, halted.explain_exit, Suspect),
        Rule(Depth.OWN_WAIT, cycle.explain_cycle, Cycle),
        Rule(Depth.OWN_WAIT, stalled.explain_full_meeting, Meeting),
        Rule(Depth.ABSENCE, absent.explain_absence, ThreadNode),
    ],
)
