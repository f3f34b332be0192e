"""What is saved of the objects around a thread's wait."""

from __future__ import annotations

from hangscope.model.capture import Record
from hangscope.model.facts import FactKind


class Worker(Record):
    """A thread, task, child process or event loop to which an object near a wait refers."""

    name: str
    reference: str = ""  # such as `Handler._thread`
    has_ended: bool = False  # or, for a loop, no thread of this process runs it
    pid: int | None = None  # as the process itself knows it
    exit_status: int | None = None
    tid: int | None = None  # of a thread or task that lives
    is_loop: bool = False
    is_self: bool = False  # it is the thread that waits


class Limiter(Record):
    """A library's pool or limiter, in which a thread waits for a place."""

    kind: str  # its class
    sizes: dict[str, int]  # its limits, by the names that it keeps them under
    settings: list[str] = []  # the parameters of its class that set them
    holders: list[tuple[int, str]] = []  # for each place that was found: a thread, and its variable


class Executor(Record):
    """The ThreadPoolExecutor to which a thread belongs."""

    key: str
    size: int
    queued: int


class Flag(Record):
    """A value that a waiting loop tests."""

    expression: str
    value: str  # in words
    file: str
    line: int  # of the loop
    writers: list[tuple[str, int]] = []  # the functions of that file that can change it, with lines
    is_plain: bool = False  # an attribute that only an assignment can change

    @property
    def name(self) -> str:
        return self.expression.rpartition(".")[2]


ERROR = FactKind("error", tuple[str, str])  # a reference near the wait, and its exception
WORKERS = FactKind("workers", list[Worker])
LIMITER = FactKind("limiter", Limiter)
EXECUTOR = FactKind("executor", Executor)
FLAGS = FactKind("flags", list[Flag])
