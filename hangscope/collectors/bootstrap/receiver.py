"""Takes in the collector on a host that lacks it, runs it, and removes it again.

It arrives as an argument of the host's own Python, so it has only the standard library. It speaks
as `hosts.wire` does. The bootstrap package comes on its input, or as a file that the cluster's own
tool puts into its folder.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
import json
import os
import select
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
import zipfile
import zlib
from importlib.util import MAGIC_NUMBER

HEADER, PIECE = b"@parcel ", b"@piece "
_ROOM = 128 << 20  # twice what it takes, since the job may need that disk too
_PULSE_SECONDS, _PATIENCE = 0.5, 120.0
_OTHER_FOLDER = "set TMPDIR there to a folder that allows programs, or use --remote-command"


class _Refusal(Exception):
    pass


def _say(kind: str, **fields: object) -> None:
    word = base64.urlsafe_b64encode(zlib.compress(json.dumps({"type": kind, **fields}).encode()))
    os.write(1, b"@hangscope." + word + b"\n")


def _platform() -> str:
    """Describe this host as `cp311 x86_64 glibc-2.36 a70d0d0a`, the bytecode's version last."""
    libc = "musl"
    with contextlib.suppress(ValueError, OSError):
        libc = (os.confstr("CS_GNU_LIBC_VERSION") or libc).replace(" ", "-")
    abi = "cp{}{}".format(*sys.version_info) + "t" * bool(
        sysconfig.get_config_var("Py_GIL_DISABLED")
    )
    return f"{abi} {os.uname().machine} {libc} {MAGIC_NUMBER.hex()}"


def _make_folder(name: str) -> str:
    """Make the collector's folder, at one path on all hosts if possible, so one copy serves all."""
    given = filter(None, map(os.environ.get, ("TMPDIR", "XDG_RUNTIME_DIR")))
    reasons: dict[str, list[str]] = {}
    for parent in filter(os.path.isdir, dict.fromkeys(("/tmp", *given, "/dev/shm", "/var/tmp"))):
        try:
            disk = os.statvfs(parent)
            if disk.f_flag & os.ST_RDONLY:
                raise _Refusal("read-only")
            if disk.f_flag & os.ST_NOEXEC:
                raise _Refusal("noexec")
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < _ROOM:
                raise _Refusal(f"under {_ROOM >> 20} MB free")
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder := os.path.join(parent, name), 0o700)
                return folder
            return tempfile.mkdtemp(prefix=name, dir=parent)
        except (_Refusal, OSError) as error:
            reasons.setdefault(getattr(error, "strerror", str(error)), []).append(parent)
    listing = "; ".join(f"{', '.join(parents)}: {reason}" for reason, parents in reasons.items())
    raise _Refusal(f"no folder can hold the collector ({listing or 'none exists'})")


def _leave_a_janitor(folder: str) -> None:
    """Fork a process that removes the folder when this one ends, even if it is killed.

    It is a grandchild, so that Ray does not kill it.
    """
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(reading)
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if os.fork() == 0:
            for descriptor in (0, 1, 2, writing):
                os.close(descriptor)
            os.read(reading, 1)
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os._exit(0)


def _copied(folder: str) -> bytes | None:
    """Return the package copied into `folder`, once it has the size and digest in its name."""
    for entry in os.scandir(folder):
        digest, _, size = entry.name.removesuffix(".zip").partition("-")
        if size == str(entry.stat().st_size):
            with open(entry.path, "rb") as file:
                if hashlib.sha256(data := file.read()).hexdigest() == digest:
                    return data
    return None


def _receive(folder: str, platform: str) -> bytes:
    """Wait for this platform's package. An input that hosts share may carry other platforms'."""
    inputs, unread, has_heard = [0], b"", False
    digest, size, package = b"", 0, bytearray()
    heard_at = pulsed_at = time.monotonic()
    while (now := time.monotonic()) < heard_at + _PATIENCE * (1 if inputs else 5):
        if now > pulsed_at + _PULSE_SECONDS:
            _say("Pulse")
            pulsed_at = now
        if not select.select(inputs, [], [], 0.05)[0]:
            if copied := _copied(folder):
                return copied
            continue
        if not (data := os.read(0, 1 << 20)):
            if has_heard:
                break
            inputs = []  # gcloud gives it none
        heard_at, has_heard = now, True
        *lines, unread = (unread + data).split(b"\n")
        for line in lines:
            if line.startswith(HEADER):
                digest, length, meant_for = line[len(HEADER) :].split(b" ", 2)
                size, package = int(length) * (meant_for.decode() == platform), bytearray()
            elif line.startswith(PIECE) and size:
                package += base64.b64decode(line[len(PIECE) :])
                _say("Received", size=len(package))
            if size and len(package) >= size:
                if hashlib.sha256(package).hexdigest().encode() != digest:
                    raise ValueError("it was damaged on the way")
                return bytes(package)
    raise SystemExit


def _unpack(package: bytes, folder: str) -> None:
    try:
        zipfile.ZipFile(io.BytesIO(package)).extractall(folder)
    except OSError as error:
        raise _Refusal(f"the collector could not be unpacked ({error.strerror})") from None
    os.environ["HANGSCOPE_PY_SPY"] = py_spy = os.path.join(folder, "bin", "py-spy")
    os.chmod(py_spy, 0o700)
    sys.path.insert(0, folder)


def _serve(request: str) -> None:
    from hangscope import isolation
    from hangscope.capturing.collector import serve

    with open("/proc/self/cmdline", "rb") as file:
        isolation.LOADER[:] = map(os.fsdecode, file.read().split(b"\0")[: -len(sys.orig_argv) - 1])
    serve(request)


def main(name: str, request: str) -> None:
    """Receive and run the collector. Exit with 0 even on failure, or another Python is tried."""
    folder = ""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit())
    with contextlib.suppress(OSError):  # nobody listens any more
        try:
            _leave_a_janitor(folder := _make_folder(name))
            _say("Bare", platform=(platform := _platform()), folder=folder)
            _unpack(_receive(folder, platform), folder)
            _serve(request)
        except _Refusal as error:
            _say("Failed", problem=str(error), remedy=_OTHER_FOLDER)
        except Exception as error:
            problem = f"the collector that was sent did not start ({error})"[:300]
            _say("Failed", problem=problem, remedy="attach again, or install hangscope there")
        finally:
            shutil.rmtree(folder, ignore_errors=True)
