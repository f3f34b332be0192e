"""All that a third party's plug-in imports from hangscope. docs/plugins.md describes it."""

from hangscope.analyzers.graph import Cycle, WaitGraph
from hangscope.analyzers.job import Job
from hangscope.analyzers.label import Label
from hangscope.analyzers.liveness import Basis
from hangscope.analyzers.node import Wait
from hangscope.analyzers.rules import Clue, Depth, Rule, Rules
from hangscope.analyzers.thread import ThreadNode
from hangscope.memory.frames import LiveFrame
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.model.capture import Process, Record, Thread
from hangscope.model.facts import FactKind
from hangscope.patterns import FramePattern
from hangscope.plugins.plugin import Plugin, Readers
from hangscope.plugins.sample import LiveProcess, ProcessSample

__all__ = [
    "Basis",
    "Clue",
    "Cycle",
    "Depth",
    "FactKind",
    "FramePattern",
    "Interpreter",
    "Job",
    "Label",
    "LiveFrame",
    "LiveProcess",
    "Plugin",
    "Process",
    "ProcessSample",
    "Readers",
    "Record",
    "Rule",
    "Rules",
    "Thread",
    "ThreadNode",
    "Unreadable",
    "Wait",
    "WaitGraph",
]
