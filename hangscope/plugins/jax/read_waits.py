"""Whether a thread waits inside XLA, without pausing it.

A jitted function that has run before is C++ from the call on, and so is the client of JAX's
coordination service: no Python frame shows either. Native stacks would, but XLA's libraries are so
large that reading those pauses a process for seconds. Holds for JAX 0.4.28 to 0.11.
"""

from __future__ import annotations

import bisect
import contextlib
import re

from hangscope.memory.frames import LiveFrame
from hangscope.memory.objects import Interpreter
from hangscope.memory.process import ProcessMemory
from hangscope.memory.reader import UNEXPECTED, Unreadable
from hangscope.memory.values import PLAIN_WORDS
from hangscope.model.capture import Thread
from hangscope.model.ranks import RankSet
from hangscope.patterns import FramePattern
from hangscope.plugins.jax.facts import SAVED_STEP, XLA_WAIT, XlaWait
from hangscope.plugins.sample import ProcessSample
from hangscope.system import procfs

_CODE = re.compile(r"^(\w+)-(\w+) r-x.* (/.*)", re.MULTILINE)
_XLA = re.compile(r"/jaxlib/|/jax_plugins/|/libtpu\.so")
_SYSTEM = re.compile(r"/(libc|libpthread|libstdc\+\+|libgcc_s|ld-linux[\w-]*)[-.][^/]*$")
_STACK_WORDS, _VOTERS = 256, 6
_CLIENTS = ("DistributedRuntimeClient", "nb_bound_method")  # the latter before Python 3.11
_KEY_WAITS = {"blocking_key_value_get", "blocking_key_value_get_bytes"}
_LONGEST_NAME, _LONGEST_COUNT = 200, 9
_FINISHING_SAVE = FramePattern("orbax/checkpoint/checkpoint_manager.py", "_finalize")


def note_coordination_waits(sample: ProcessSample) -> None:
    """Mark the threads that wait at a barrier, or for a key, of the coordination service."""
    for thread, frames in sample.stacks:
        with contextlib.suppress(*UNEXPECTED):
            if _waits_natively(thread):
                thread.note(XLA_WAIT, _coordination_wait(sample.python, frames[-1]))


def _waits_natively(thread: Thread) -> bool:
    is_asleep = thread.syscall is not None and thread.syscall.name == "futex"
    return is_asleep and not (thread.lock or thread.handoff)


def _coordination_wait(python: Interpreter, frame: LiveFrame) -> XlaWait | None:
    """Return the barrier or key for which `frame` waits at the coordination service, if any.

    The arguments of a call that is under way are still on its caller's evaluation stack.
    """
    is_barrier = "wait_at_barrier" in frame.code.names
    if not is_barrier and _KEY_WAITS.isdisjoint(frame.code.names):
        return None
    for index, slot in enumerate(frame.stack):
        with contextlib.suppress(Unreadable, ValueError):
            if not python.type_name(slot).endswith(_CLIENTS):
                continue
            arguments = frame.stack[index + 1 : index + 4]
            if name := next(filter(None, map(python.string, arguments[:2])), None):
                members = _members(python, arguments[2:])
                return XlaWait("barrier" if is_barrier else "key", _plain(name), members)
    return None


def _plain(name: str) -> str:
    """Return a name with only its plain words and counts. The rest could be a secret."""

    def kept(word: re.Match[str]) -> str:
        is_count = word[0].isdecimal() and len(word[0]) < _LONGEST_COUNT
        return word[0] if is_count or PLAIN_WORDS.fullmatch(word[0]) else "***"

    return re.sub(r"[^\W_]+", kept, name[:_LONGEST_NAME])


def note_saved_steps(sample: ProcessSample) -> None:
    for thread, live in sample.frames_in(_FINISHING_SAVE):
        thread.note(SAVED_STEP, sample.python.integer(live.variables["step"]))


def _members(python: Interpreter, arguments: list[int]) -> RankSet:
    """Return the processes that a barrier's third argument lists, or an empty set.

    If the call has no third argument, that slot may hold anything.
    """
    with contextlib.suppress(Unreadable):
        if arguments and python.type_name(arguments[0]) == "list":
            numbers = map(python.integer, python.elements(arguments[0]))
            return RankSet(number for number in numbers if number is not None)
    return RankSet()


def note_runtime_waits(sample: ProcessSample) -> None:
    """Mark the Python threads that sleep in a call which XLA's code made."""
    memory = sample.process.memory
    sleepers = [
        thread
        for thread in sample.threads.values()
        if thread.stacks and _waits_natively(thread) and not thread.fact(XLA_WAIT)
    ]
    mapped = _CODE.findall(procfs.read(f"/proc/{memory.pid}/maps")) if sleepers else []
    code = [(int(a, 16), int(b, 16), path) for a, b, path in mapped if not _SYSTEM.search(path)]
    for thread in sleepers:
        # Old return addresses lie among the live ones, so one alone proves nothing.
        callers = _callers(memory, thread.tid, code)[:_VOTERS]
        if sum(bool(_XLA.search(path)) for path in callers) >= _VOTERS - 1:
            thread.note(XLA_WAIT, XlaWait("runtime"))


def _callers(memory: ProcessMemory, tid: int, code: list[tuple[int, int, str]]) -> list[str]:
    """The libraries into which the top of a thread's native stack points, innermost first."""
    registers = procfs.read(f"/proc/{memory.pid}/task/{tid}/syscall").split()
    words = memory.words_or_none(int(registers[7], 16), _STACK_WORDS) if len(registers) > 8 else ()
    found = []
    for word in words:
        index = bisect.bisect(code, word, key=lambda mapping: mapping[0]) - 1
        if index >= 0 and word < code[index][1]:
            found.append(code[index][2])
    return found
