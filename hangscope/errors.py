"""Errors meant for users."""

import os
import sys

from hangscope.shell import advised


class HangscopeError(Exception):
    """Something the user can put right: `str(error)` is the cause, `remedy` what to do."""

    def __init__(self, cause: str, remedy: str | None = None, listed: tuple[str, ...] = ()) -> None:
        super().__init__(cause)
        self.remedy = remedy
        self.listed = listed  # the choices, to show under the cause


def own_fault(error: Exception) -> HangscopeError:
    """Return the error to show for an exception that is a bug in hangscope."""
    return HangscopeError(
        f"hangscope itself failed ({type(error).__name__}: {error})",
        "please report this, with the traceback that HANGSCOPE_DEBUG=1 shows",
    )


def missing_package(package: str, needed_for: str) -> HangscopeError:
    """Return the error for a missing package, with the command that installs it.

    pipx and uv keep hangscope in an environment that the user's own pip does not reach.
    """
    command = advised(sys.executable, "-m", "pip", "install", package)
    if os.path.exists(os.path.join(sys.prefix, "pipx_metadata.json")):
        command = advised("pipx", "inject", "hangscope", package)
    elif os.path.exists(os.path.join(sys.prefix, "uv-receipt.toml")):
        command = advised("uv", "pip", "install", "--python", sys.executable, package)
    return HangscopeError(
        f"{needed_for} needs {package}, which is not installed beside hangscope", f"run {command}"
    )


def require_linux() -> None:
    if sys.platform != "linux":
        raise HangscopeError(
            "capturing a running job needs Linux",
            "capture on the job's host, and open the bundle here with `hangscope analyze`",
        )
