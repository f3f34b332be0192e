"""What `attach` and the collector on each host say to each other.

No message holds a time of day, so the hosts' clocks need not agree. An order may reach hosts for
which it is not meant, since srun and ClusterShell's tree give all the same input.
"""

from __future__ import annotations

from enum import IntEnum

from msgspec import Struct

from hangscope.model.capture import Capture
from hangscope.model.ranks import RankSet
from hangscope.model.sharing import UnreadCapture

PROTOCOL = 4
Threads = dict[int, list[int]]  # their ids, by pid


class Scope(Struct, omit_defaults=True):
    """Which of a host's processes may be the job's."""

    match: str | None = None
    slurm_jobs: list[str] = []
    is_ray_node: bool = False
    is_exclusive: bool = False  # all that runs in it is the job's, as in a pod


class Request(Struct, omit_defaults=True):
    """The collector's one argument."""

    protocol: int
    scope: Scope
    patience: float  # seconds for which it may go without an order
    duration: float | None = None
    keep_locals: bool = False
    native: bool = True
    version: str = ""
    plugins: list[str] = []  # the third-party ones that it should have, as "name version"


class Likeness(IntEnum):
    """How much a program looks like a training job."""

    PYTHON = 0
    FRAMEWORK = 1
    DISTRIBUTED = 2


class Offer(Struct, omit_defaults=True):
    """A program on one host that may be the job."""

    likeness: Likeness
    command: str  # with secrets masked
    program: str  # its script or module
    pids: list[int]
    ranks: RankSet = RankSet()
    world_size: int | None = None
    meeting_point: str | None = None
    step: str | None = None  # Slurm's, or the job of Ray's
    is_ray: bool = False
    is_formed: bool = False  # its ranks have met
    is_near: bool = True  # in the collector's own network namespace

    @property
    def key(self) -> str:
        """The name by which offers are grouped into jobs. It is usually the same on all hosts."""
        return (not self.is_ray and self.meeting_point) or self.step or self.program


class _Message(Struct, tag=True, omit_defaults=True):
    pass


class Pulse(_Message):
    """Sent both ways while nothing else is, to show that the sender is still there."""


class Watch(_Message):
    """Begin to sample. Send a few early parts, and another once sampling has lasted long enough."""

    jobs: list[tuple[str, Likeness]]  # the chosen offers' keys
    excused: list[str] = []  # collectors whose offer of that key is not wanted


class Report(_Message):
    """Send a part now, and go on sampling."""


class Finish(_Message):
    """Read variables and native stacks, send the last part, and end."""

    threads: dict[str, Threads]  # by collector; the others go on
    variables: RankSet = RankSet()  # the ranks of which to read them


class Bare(_Message):
    """The receiver's report that its host lacks this version, and needs the bootstrap package."""

    platform: str
    folder: str


class Received(_Message):
    """The receiver's report of how many bytes of the bootstrap package it has so far."""

    size: int


class Found(_Message):
    """A collector's list of the programs on its host that may be the job."""

    collector: str  # a random name
    process_table: str  # the same for collectors that see the same processes
    offers: list[Offer]
    plugins: list[str] = []  # the third-party ones that it has, as in the Request


class Part(_Message):
    """What one host has captured so far."""

    capture: Capture
    watched: float
    is_last: bool = False
    is_unordered: bool = False  # no order reaches its collector


class UnreadPart(Part, tag="Part"):
    """A Part as it arrives, before its processes are decoded."""

    capture: UnreadCapture


class Failed(_Message):
    problem: str
    remedy: str


Order = Pulse | Watch | Report | Finish
Answer = Pulse | Bare | Received | Found | UnreadPart | Failed
