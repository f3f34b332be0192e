"""Which installed library a thread stands in, and by which calls it came to wait there."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from itertools import dropwhile, groupby, takewhile

from hangscope import frames as known
from hangscope.analyzers.motion import Motion
from hangscope.analyzers.thread import ThreadNode
from hangscope.model.capture import Frame, NativeFrame
from hangscope.patterns import FramePattern, bare_name

_SYSTEM = ("libc.", "libc-", "ld-", "libpthread", "libstdc++", "libgcc", "libffi", "[vdso]")
_INTERPRETER = ("libpython", "python", "_ctypes", "_cffi_backend")
_CALLBACK = FramePattern("asyncio/events.py", "_run")
_REPORT_IT = "or report it there with `--format markdown`"
_USERS_WAIT = re.compile(
    r"(Event|Lock|Semaphore|Condition|Queue|Channel|Stream|Mixin)"
    r"\.(__a?enter__|__anext__|acquire|wait|get|put|join|receive|send)$"
)
_WRAPPER = re.compile(r"wrap|decorat|^inner")
_UNNAMED = "???"
_PRIMITIVE = re.compile(r"(pthread|cxa|sem)_[a-z_]*(lock|wait|once|acquire)(?![a-z])")
_MOST_NATIVE = 2


def library_of(thread: ThreadNode) -> str | None:
    """Return the name and version of the innermost installed library in a thread's stack."""
    packages = thread.process.packages
    native = (packages.get(frame.library) for frame in reversed(innermost_native(thread)))
    python = (_package(thread, frame) for frame in reversed(thread.stack.library))
    return next(filter(None, native), None) or next(filter(None, python), None)


def _package(thread: ThreadNode, frame: Frame) -> str | None:
    folder = known.package_of(frame.file)
    return folder and thread.process.packages.get(folder, folder)


def libraries_in(thread: ThreadNode) -> set[str]:
    """Return all installed libraries of which a thread runs Python or native code."""
    frames = thread.frames[known.own_start(thread.frames) :]
    python = (_package(thread, frame) for frame in frames)
    native = (thread.process.packages.get(frame.library) for frame in thread.record.native)
    return set(filter(None, (*python, *native)))


def is_helper(thread: ThreadNode) -> bool:
    """Return whether a library runs this thread for itself, beside the user's program."""
    if thread.is_main or known.has_own_code(thread.frames):
        return False
    main = thread.job.main(thread.process)
    # Where the program is itself an installed package, a package's thread may be the user's.
    return known.has_own_code(main.frames) or not (thread.user_frames and main.user_frames)


def is_reentered(thread: ThreadNode) -> bool:
    """Return whether it is in a call to a library, from the user's code which that has called."""
    inner = thread.stack.library
    outer = thread.frames[known.own_start(thread.frames) : len(thread.frames) - len(inner)]
    called = next(filter(None, (known.package_of(frame.file) for frame in inner)), None)
    return called is not None and any(known.package_of(frame.file) == called for frame in outer)


def colleagues(thread: ThreadNode) -> list[ThreadNode]:
    """Return the other threads of its process that run the library in which it stands."""
    library = library_of(thread)
    return [other for other in thread.siblings if library in libraries_in(other)] if library else []


def innermost_native(thread: ThreadNode) -> list[NativeFrame]:
    """Return the native frames under its innermost Python frame, outermost first."""
    inner = takewhile(lambda frame: not frame.calls_python, reversed(thread.record.native))
    return list(inner)[::-1]


def telling_native(thread: ThreadNode) -> list[NativeFrame]:
    """Return the libraries' frames among those, and the system's function that they have called."""
    native = innermost_native(thread)
    return [*foreign(native), *[f for f in _in_system(native) if f.symbol != _UNNAMED][-1:]]


def _in_system(native: Sequence[NativeFrame]) -> Iterator[NativeFrame]:
    """Yield the system's frames with which a native stack ends, innermost first."""
    return takewhile(lambda frame: frame.library.startswith(_SYSTEM), reversed(native))


def foreign(frames: Sequence[NativeFrame]) -> list[NativeFrame]:
    """Return the frames that are not the system's, the interpreter's or its standard library's."""
    return [frame for frame in frames if frame.library and not _is_standard(frame.library)]


def _is_standard(library: str) -> bool:
    is_builtin = library.partition(".cpython-")[0] in sys.stdlib_module_names
    return is_builtin or library.startswith((*_SYSTEM, *_INTERPRETER))


def _frames(thread: ThreadNode) -> list[Frame]:
    """Return the frames below the user's line, without those that only start a thread or task."""
    frames = [frame for frame in thread.stack.library if not known.is_thread_start(frame)]
    called = frames[known.loop_start(frames) :] or frames
    return list(dropwhile(_only_passes_on, called[:-1])) + called[-1:]


def _only_passes_on(frame: Frame) -> bool:
    """Return whether a frame is an event loop's or a decorator's, and names no call."""
    return _CALLBACK.matches(frame) or _WRAPPER.search(bare_name(frame)) is not None


def function_of(thread: ThreadNode) -> str | None:
    """Return the library's function that best says what a thread does, or None if it is in none.

    That is the one which the user called. In a library's own thread, it is the innermost.
    """
    frames = _frames(thread)
    if frames and known.has_own_code(thread.frames):
        return frames[0].function
    packaged = [frame for frame in frames if known.package_of(frame.file)]
    if frames:
        return (packaged[-1] if packaged else frames[0]).function
    named = [f.symbol for f in foreign(innermost_native(thread)) if f.symbol != _UNNAMED]
    return named[-1] if named else None


def calls_of(thread: ThreadNode) -> list[str]:
    """Return the telling calls below the user's line: into each library, and down to its wait."""
    frames = _frames(thread)
    runs = [list(run) for _, run in groupby(frames, lambda frame: known.package_of(frame.file))]
    last_packaged = max((i for i, r in enumerate(runs) if known.package_of(r[0].file)), default=0)
    calls = [runs[0][0].function] if runs and (last_packaged or len(runs[0]) > 1) else []
    calls += (f"{run[-1].function} ({_place(run[-1])})" for run in runs[last_packaged:][:1])
    calls += (run[0].function for run in runs[last_packaged + 1 :])
    native = innermost_native(thread)
    if own := foreign(native):
        symbols = list(dict.fromkeys(f.symbol for f in own if f.symbol != _UNNAMED))
        calls += symbols[-_MOST_NATIVE:] or ["native code"]
        if not (symbols and library_of(thread)):
            calls[-1] += f" ({own[-1].library.partition('.')[0]})"
    primitives = [found[0] for f in _in_system(native) if (found := _PRIMITIVE.search(f.symbol))]
    return calls + primitives[-1:] * bool(own)


def _place(frame: Frame) -> str:
    return f"{known.import_path(frame.file)}:{frame.line}"


def advice(thread: ThreadNode) -> str | None:
    """Return the advice for a wait inside a library, which the user can only look up or report.

    There is none where the user waits on the library's event, lock or queue, and should end that.
    """
    if not (library := library_of(thread)):
        return None
    if known.has_own_code(thread.frames) and _USERS_WAIT.search(function_of(thread) or ""):
        return None
    if thread.motion is Motion.POLLING and thread.syscall == "sleep" and not is_helper(thread):
        limit = "see if the call takes a timeout or a limit on its attempts"
        return f"it sleeps and tries again inside {library}; {limit}, {_REPORT_IT}"
    names = (bare_name(frame) for frame in _frames(thread) if known.package_of(frame.file))
    name = next((name for name in names if name[:1].isalpha()), None)
    is_called = name and not is_helper(thread) and library == _package(thread, _frames(thread)[0])
    words = f" for `{name}`" if is_called else ""
    what = "loop" if thread.motion.is_work else "wait"
    return f"the {what} is inside {library}; search its issues{words}, {_REPORT_IT}"
