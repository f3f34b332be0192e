"""This plug-in's rules."""

from hangscope.analyzers.job import Job
from hangscope.analyzers.rules import Rules
from hangscope.analyzers.thread import ThreadNode
from hangscope.patterns import FramePattern
from hangscope.plugins.notebooks.facts import RUNNING

_KERNEL = FramePattern("ipykernel/kernelapp.py", "start")


def running_cells(job: Job) -> list[ThreadNode]:
    return [thread for thread in job.titled if thread.stack.has(RUNNING)]


def is_between_cells(thread: ThreadNode) -> bool:
    return thread.syscall == "epoll_wait" and thread.stack.has(_KERNEL) and not thread.record.title


RULES = Rules(pending_work=[running_cells], serves=[is_between_cells])
