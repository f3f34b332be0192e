"""The stacks of all of a process's threads, as py-spy, pystack, gdb and their like print them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from hangscope import frameworks
from hangscope.collectors.files.logs import captions
from hangscope.collectors.files.logs.notes import NOBODY, Line, Note, Speaker, Stack
from hangscope.collectors.files.logs.tracebacks import DEEPEST
from hangscope.model.capture import Frame, NativeFrame

NEEDLES = {
    **dict.fromkeys(["(idle)", "(active", "Stack trace of the failed collective:"], 200),
    **dict.fromkeys(["Fatal Python error", "Traceback for thread", "hread 0x"], 4),
    **dict.fromkeys(["(LWP ", "#0  0x", "~ Stack of "], 200),
}
KEPT_LOCALS = ("rank", "world_size", "src", "dst", "tag", "process_id", "num_processes")
_ID = r"\d{1,9}"
_SPY_PROCESS = re.compile(rf"\s*Process ({_ID}): (.*)")
_SPY_PARENT = re.compile(rf"\s*Parent Process ({_ID})")
_SPY_THREAD = re.compile(r'\s*Thread (\w+) \((?:idle|active)(?:\+gil)?\)(?::? "(.*)")?')
_SPY_FRAME = re.compile(rf"\s*(\S.{{0,500}}?) \(([^()]+?)(?::({_ID}))?\)")
_LOCAL = re.compile(rf"\s*({'|'.join(KEPT_LOCALS)}): ({_ID})")
_PYSTACK_THREAD = re.compile(rf"\s*Traceback for thread ({_ID})(?: \((.*?)\))? \[")
_PYSTACK_FRAME = re.compile(
    rf'\s*\((Python|C)\) File "(.*)", line ({_ID}), in (.*?)(?: \((\S*)\))?'
)
_FATAL = re.compile(r"Fatal Python error: (.*)|^Timeout \(\d+:\d\d:\d\d")
_HANDLER_THREAD = re.compile(
    r"(Current thread|Thread|Stack)(?: 0x([\da-f]+))?(?: \[(.*)\])? \(most recent call first\)"
)
_HANDLER_FRAME = re.compile(rf'\s*File "(.*)", line ({_ID}) in (.*)')
_RECORDED_FRAME = re.compile(rf"#\d+ (\S+) from (\S+):({_ID})")
_PYTEST_THREAD = re.compile(r"~+ Stack of (.*) \((\d+)\) ~+")
_PYTEST_FRAME = re.compile(rf'\s*File "(.*)", line ({_ID}), in (.*)')
_GDB_THREAD = re.compile(
    rf'Thread ({_ID}) \(.*?(?:LWP|process) ({_ID})\)*(?: "(.*)")?\)?:|TID ({_ID}):'
)
_GDB_PROCESS = re.compile(rf"PID ({_ID}) - (?:process|core)")
_GDB_FRAME = re.compile(
    r"\s*#(\d+) +(?:0x[\da-f]+ (?:in )?|(?=\S+ \())(.*?)(?: \(.*?)?"
    r"(?: (?:from|-) (\S+)| at \S+)?"
)
_HEADER_SIGN = re.compile(r"Process \d|Thread |hread|Stack |Fatal Python|Timeout \(|[PT]ID \d|#0 ")
_LONGEST_PAUSE = 12


@lru_cache(maxsize=1 << 14)
def _may_matter(text: str) -> bool:
    return bool(_HEADER_SIGN.search(text) or captions.ranks_in(text))


class _Reader:
    """Collects the stack dumps in one speaker's lines."""

    def __init__(self, notes: list[Note]) -> None:
        self._notes = notes
        self._note: Note | None = None
        self._label: Line | None = None
        self._frame: Frame | None = None
        self._pause = 0

    def read(self, line: Line) -> None:
        self._pause += 1
        if self._pause > _LONGEST_PAUSE:
            self._note = None
        if self._note is None and not _may_matter(line.text):
            return
        if self._read_header(line) or (self._note and self._read_body(self._note, line.text)):
            self._pause = 0
        elif captions.ranks_in(line.text):
            self._label, self._note = line, None

    def _begin(self, line: Line, tool: str, **fields: str) -> Note:
        if self._label and line.number - self._label.number <= 4:
            fields["caption"] = captions.ranks_in(self._label.text)
        self._label = None
        self._note = Note("stacks", line.text, line.number, line.speaker, {"tool": tool, **fields})
        self._notes.append(self._note)
        return self._note

    def _add(self, line: Line, tool: str, stack: Stack) -> None:
        """Add a thread's stack to the current dump.

        A new dump begins if the current one is complete, or already has that thread.
        """
        note = self._note if self._note and self._note.fields["tool"] == tool else None
        if note is None or any(_is_same(s, stack) for s in note.stacks[:50]) or _is_whole(note):
            note = self._begin(line, tool)
        is_pid = stack.name == "MainThread" and tool in ("py-spy", "gdb") and stack.tid < 1 << 22
        if is_pid and stack.tid:
            note.fields.setdefault("pid", str(stack.tid))
        note.stacks.append(stack)
        self._frame = None

    def _read_header(self, line: Line) -> bool:
        text = line.text
        if found := _SPY_PROCESS.fullmatch(text):
            self._begin(line, "py-spy", pid=found[1], command=found[2])
        elif found := _SPY_THREAD.match(text):
            tid = int(found[1], 0) if re.fullmatch(r"[1-9]\d{0,17}|0x[\dA-Fa-f]+", found[1]) else 0
            self._add(line, "py-spy", Stack(found[2] or "", tid))
        elif found := _PYSTACK_THREAD.match(text):
            self._add(line, "pystack", Stack(found[2] or "", int(found[1])))
        elif "(most recent call first)" in text and (found := _HANDLER_THREAD.search(text)):
            stack = Stack(found[3] or "", int(found[2] or "0", 16), is_current=found[1] != "Thread")
            self._add(line, "faulthandler", stack)
        elif found := _FATAL.search(text):
            self._begin(line, "faulthandler", how=found[1] or "")
        elif found := _PYTEST_THREAD.search(text):
            self._add(line, "pytest", Stack(found[1], int(found[2][:18])))
        elif found := _GDB_PROCESS.fullmatch(text):
            self._begin(line, "gdb", pid=found[1])
        elif found := _GDB_THREAD.fullmatch(text):
            tid, pid = int(found[2] or found[4]), self._note.number("pid") if self._note else None
            is_main = found[1] == "1" or tid == pid
            self._add(line, "gdb", Stack("MainThread" if is_main else found[3] or "", tid))
        elif self._begins_lone_backtrace(text):
            self._add(line, "gdb", Stack("MainThread"))
            return self._note is not None and self._read_body(self._note, text)
        elif text.endswith("Stack trace of the failed collective:"):
            self._add(line, "torch", Stack())
        else:
            return False
        return True

    def _begins_lone_backtrace(self, text: str) -> bool:
        note, found = self._note, _GDB_FRAME.fullmatch(text)
        has_header = note and note.stacks and not (note.stacks[-1].native or note.stacks[-1].frames)
        return bool(found and found[1] == "0" and not has_header)

    def _read_body(self, note: Note, text: str) -> bool:
        tool = note.fields["tool"]
        if found := _SPY_PARENT.match(text):
            note.fields["parent"] = found[1]
        elif not note.stacks:
            return False
        elif (found := _LOCAL.fullmatch(text)) and self._frame:
            self._frame.locals[found[1]] = found[2]
        elif tool == "py-spy" and (found := _SPY_FRAME.fullmatch(text)) and ": " not in found[1]:
            self._keep(note.stacks[-1], found[1], full_path(found[2]), found[3], at=0)
        elif tool == "faulthandler" and (found := _HANDLER_FRAME.search(text)):
            self._keep(note.stacks[-1], found[3], found[1], found[2], at=0)
        elif tool == "torch" and (found := _RECORDED_FRAME.fullmatch(text)):
            self._keep(note.stacks[-1], found[1], found[2], found[3], at=0)
        elif tool == "pystack" and (found := _PYSTACK_FRAME.fullmatch(text)):
            file, number = (found[2], found[3]) if found[1] == "Python" else (found[5] or "", None)
            self._keep(note.stacks[-1], found[4], file, number, at=DEEPEST)
        elif tool == "gdb" and (found := _GDB_FRAME.fullmatch(text)):
            self._keep(note.stacks[-1], found[2], found[3] or "", None, at=0)
        elif tool == "pytest" and (found := _PYTEST_FRAME.fullmatch(text)):
            self._keep(note.stacks[-1], found[3], found[1], found[2], at=DEEPEST)
        elif tool in ("pystack", "pytest") and self._frame and self._pause == 1:
            note.code[self._frame.position] = text.strip()
            return False
        else:
            return text.startswith(" " * 8)  # a local that is not kept
        return True

    def _keep(self, stack: Stack, function: str, file: str, line: str | None, at: int) -> None:
        self._frame = None
        if len(stack.frames) + len(stack.native) >= DEEPEST:
            return
        if line and (file.endswith((".py", ">")) or "." not in file.rpartition("/")[2]):
            stack.frames.insert(at, frame := Frame(file, int(line), function))
            self._frame = frame
        else:
            stack.native.insert(at, NativeFrame(function, file.rpartition("/")[2]))


def _is_same(one: Stack, other: Stack) -> bool:
    return one.tid == other.tid or one.name == other.name == "MainThread"


def _is_whole(note: Note) -> bool:
    """Return whether a dump is complete, for tools that end each process with its main thread."""
    if note.fields["tool"] in ("py-spy", "pytest", "gdb") or not note.stacks:
        return False
    frames = note.stacks[-1].frames
    return bool(frames) and frames[0].function in ("<module>", "_run_module_as_main")


# py-spy cuts a path down to the package's own, which hides whether it is the user's.
_STANDARD = re.compile(
    r"(threading|queue|selectors|socket|ssl|subprocess|runpy|contextlib|socketserver|bdb|pdb"
    r"|shutil|pathlib|tarfile|zipfile|pickle|os)\.py"
    r"|(multiprocessing|concurrent|asyncio|http|urllib|logging|importlib|json)/.*"
)
_INSTALLED = re.compile(
    r"(torch\w*|jax\w*|numpy|orbax|flax|tqdm|ray|huggingface_hub|filelock|requests|urllib3|fsspec"
    rf"|wandb|hydra|absl|zmq|psutil|triton|{'|'.join(frameworks.PACKAGES)})/.*"
)


def full_path(file: str) -> str:
    """Restore a prefix to a path that py-spy shortened, if it is a known library's."""
    if _STANDARD.fullmatch(file):
        return f"…/lib/python3/{file}"
    return f"…/site-packages/{file}" if _INSTALLED.fullmatch(file) else file


def read_thread_dumps(lines: Iterable[Line]) -> Iterator[Note]:
    notes: list[Note] = []
    readers: dict[Speaker, _Reader] = {}
    latest = _Reader(notes)
    for line in lines:
        if (
            line.text.startswith("#")
            and line.speaker == NOBODY
            and _RECORDED_FRAME.match(line.text)
        ):
            latest.read(line)  # only the first line of torch's message has the rank's prefix
            continue
        latest = readers.get(line.speaker) or readers.setdefault(line.speaker, _Reader(notes))
        latest.read(line)
    return captions.for_each_rank(
        [n for n in notes if any(s.frames or s.native for s in n.stacks) or _is_fatal(n)]
    )


def _is_fatal(note: Note) -> bool:
    return bool(note.fields.get("how"))
