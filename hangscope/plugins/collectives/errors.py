"""How far a rank's error shows that the fault is its own."""

from __future__ import annotations

import re

from hangscope.model.capture import ABORTED, Crash
from hangscope.plugins.any_log.logs import TIMEOUT

_OWN_WAIT = re.compile(
    r"DataLoader|(Read|Write|Connect\w*)Timeout|TimeoutExpired|HTTP|URL|Errno|(?i:\block)"
)
_OWN_SERVICE = re.compile(
    r"/(wandb|mlflow|comet_ml|boto\w+|requests|urllib3?|httpx|aiohttp|huggingface_hub|filelock)/"
)
_OF_LINK = re.compile(r"NCCL.*(system error|internal error|communicator encountered)")
# These come to a rank when another one, or that one's GPU, has failed.
_SEQUELS = re.compile(
    r"BrokenPipe|ConnectionReset|EOFError|exited unexpectedly|killed by signal: (Term|Abort)"
    r"|peer GPU memory|unspecified launch failure|SIGTERM|signal:? 15"
)


def may_have_waited(crash: Crash, status: int | None) -> bool:
    """Whether it could as well be the end of a rank that gave up on another."""
    if not crash.kind:
        return status == ABORTED
    is_own = _OWN_WAIT.search(crash.text) or any(_OWN_SERVICE.search(f.file) for f in crash.frames)
    return bool(_OF_LINK.search(crash.text) or (TIMEOUT.search(crash.text) and not is_own))


def may_be_sequel(crash: Crash) -> bool:
    return _SEQUELS.search(crash.text) is not None
