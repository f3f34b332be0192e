"""What `attach` knows of one host."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from hangscope.collectors.hosts import wire
from hangscope.collectors.hosts.failures import Failure
from hangscope.collectors.hosts.messages import Answer, Found, Part


@dataclass(eq=False)
class Remote:
    name: str
    heard_at: float  # all times are this machine's
    has_spoken: bool = False
    # Set only if the host has to be sent the bootstrap package:
    platform: str = ""
    folder: str = ""
    received: int = 0  # bytes

    found: Found | None = None
    found_at: float = 0.0
    part: Part | None = None
    parts: int = 0
    failure: Failure | None = None
    said: deque[str] = field(default_factory=lambda: deque(maxlen=12))
    reader: wire.Reader = field(default_factory=lambda: wire.Reader(Answer))

    @property
    def is_done(self) -> bool:
        return self.failure is not None or (self.part is not None and self.part.is_last)
