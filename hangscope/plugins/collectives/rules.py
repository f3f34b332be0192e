"""This plug-in's rules."""

from __future__ import annotations

from hangscope.analyzers.graph import Cycle, Meeting
from hangscope.analyzers.rules import Depth, Rule, Rules, Stage
from hangscope.analyzers.thread import ThreadNode
from hangscope.analyzers.wording import Suspect
from hangscope.plugins.collectives import (
    absent,
    crashed,
    cycle,
    disagreement,
    halted,
    lagging,
    meetings,
    mesh,
    messages,
    missing,
    rendezvous,
    stalled,
    unseen_hosts,
)

RULES = Rules(
    log_rules=messages.LOG_RULES,
    joint_waits=[meetings.meeting_waits],
    foregone=[
        Rule(Depth.HALT, unseen_hosts.explain_unseen_hosts),
        Rule(Depth.ORIGIN, rendezvous.explain_differing_settings),
        Rule(Depth.OWN_WAIT, disagreement.recorded_mismatches),
        Rule(Depth.ORIGIN, lagging.explain_far_apart),
        Rule(Depth.ABSENCE, messages.explain_sizes),
    ],
    causes=[
        Rule(Depth.FAILURE, crashed.explain_crash, ThreadNode),
        Rule(Depth.HALT, halted.explain_stop, ThreadNode),
        Rule(Depth.HALT, halted.explain_exit, Suspect),
        Rule(Depth.OWN_WAIT, cycle.explain_cycle, Cycle),
        Rule(Depth.OWN_WAIT, stalled.explain_live_meeting, Meeting),
        Rule(Depth.OWN_WAIT, lagging.explain_recorded_meeting, Meeting),
        Rule(Depth.ABSENCE, absent.explain_absence, Suspect),
    ],
    reviews=[
        Rule(Stage.COMPARISON, mesh.settle_ties),
        Rule(Stage.REMAINDER, missing.review_files),
        Rule(Stage.LOG, crashed.review_nameless),
    ],
)
