"""A Capture on disk: a folder of JSON files. See docs/formats.md."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from hangscope.errors import HangscopeError
from hangscope.model.capture import Capture, Gap, Host, Process
from hangscope.model.codec import DAMAGE, Stored, decode, encode
from hangscope.model.migrations import migrate
from hangscope.model.sharing import ProcessDecoder
from hangscope.version import __version__

FORMAT = 3
MANIFEST, HOST = "manifest.json", "host.json"
_PROCESS_FILE = re.compile(r"([0-9]{1,10})\.json")
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)
_COPY_AGAIN = "copy the bundle again, or capture anew"

Files = Mapping[str, Callable[[], bytes]]


class Manifest(msgspec.Struct, omit_defaults=True):
    hangscope_bundle: int  # the format's version
    written_by: str = ""
    created: float = 0.0
    # What the watchdog made of it then. These serve to list and prune bundles, never to diagnose.
    status: str = ""
    is_routine: bool = False


def save(capture: Capture, parent: Path, prefix: str = "hangscope", **verdict: Any) -> Path:
    """Write a new bundle under `parent`, and return its folder. Raises OSError.

    `verdict` holds the last fields of its manifest.
    """
    folder = _new_folder(parent, prefix)
    try:
        _write(folder, MANIFEST, Manifest(FORMAT, __version__, time.time(), **verdict))
    except OSError:
        with contextlib.suppress(OSError):
            folder.rmdir()
        raise
    add(capture, folder)
    return folder


def add(capture: Capture, folder: Path) -> None:
    """Write the capture's hosts into a bundle, beside those that it has. Raises OSError."""
    folder_of = cache(lambda host: str(_host_folder(folder, host)))
    for host in capture.hosts:
        os.makedirs(folder_of(host.name), mode=0o700, exist_ok=True)
        _write(folder_of(host.name), HOST, host)
    # Ranks first, so that a disk which fills up keeps what matters most.
    for process in sorted(capture.processes, key=lambda process: process.role != "rank"):
        _write(folder_of(process.host), f"{process.pid}.json", process)


def make_parent(folder: Path) -> None:
    """Where others may write beside it, they may save bundles in it too, but not remove ours."""
    if folder.is_dir():
        return
    if folder.parent != folder:
        make_parent(folder.parent)
    around = folder.parent.stat().st_mode
    shared = (0o070 if around & stat.S_IWGRP else 0) | (0o007 if around & stat.S_IWOTH else 0)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
        if shared and folder.parent != Path(tempfile.gettempdir()):
            with contextlib.suppress(OSError):  # some file systems have no modes
                folder.chmod(0o700 | shared | stat.S_ISVTX | around & stat.S_ISGID)


def _new_folder(parent: Path, prefix: str) -> Path:
    make_parent(parent)
    name = f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = parent / (name if attempt == 1 else f"{name}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            break
    return folder


def _host_folder(bundle: Path, host: str) -> Path:
    return bundle / f"host-{re.sub(r'[^A-Za-z0-9._-]', '_', host)}"


def _write(folder: str | Path, name: str, record: msgspec.Struct) -> None:
    """In plain calls, since a large job has 150,000 files."""
    path, unwritten = f"{folder}/{name}", memoryview(encode(record))
    draft = f"{path.removesuffix('.json')}.partial"
    try:
        file = os.open(draft, _WRITING, 0o600)
        try:
            while unwritten:
                unwritten = unwritten[os.write(file, unwritten) :]
        finally:
            os.close(file)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise


def read_manifest(content: Callable[[], bytes], name: str) -> Manifest | None:
    """None if it is damaged, or some other program's."""
    try:
        manifest = decode(content(), Manifest)
    except (OSError, *DAMAGE):
        return None
    if (version := manifest.hangscope_bundle) > FORMAT:
        raise HangscopeError(
            f"{name} is in bundle format {version}, and this hangscope reads up to {FORMAT}",
            f"upgrade hangscope to {manifest.written_by or 'a later version'}",
        )
    return manifest


def load(folder: Path) -> Capture:
    """The bundle that is this very folder. `read_paths` finds bundles anywhere."""
    read_manifest((folder / MANIFEST).read_bytes, str(folder))
    paths = [folder / MANIFEST, *folder.glob("host-*/*.json")]
    return read({path.relative_to(folder).as_posix(): path.read_bytes for path in paths})


def is_record(name: str) -> bool:
    """Whether a name within a bundle is that of a host's or a process's file."""
    folder, _, file = name.partition("/")
    return folder.startswith("host-") and (file == HOST or bool(_PROCESS_FILE.fullmatch(file)))


def read(files: Files) -> Capture:
    """From a bundle's files, by their names within it. A damaged one becomes a gap."""
    capture, decode_process, as_host = Capture(), ProcessDecoder(), partial(decode, kind=Host)
    manifest = _read(files, MANIFEST, partial(decode, kind=Manifest), capture)
    version = manifest.hangscope_bundle if manifest else 1

    def as_process(data: bytes) -> Process:
        if version < FORMAT:
            decode(data, Process)  # so that only what has the right shape is migrated
            migrate(stored := decode(data, dict), version)
            data = encode(stored)
        return decode_process(data)

    folders: dict[str, set[int]] = {}
    for name in filter(is_record, files):
        folder, _, file = name.partition("/")
        folders.setdefault(folder, set()).update([] if file == HOST else [int(file[:-5])])
    for folder, pids in sorted(folders.items()):
        host = _read(files, f"{folder}/{HOST}", as_host, capture)
        found = (_read(files, f"{folder}/{pid}.json", as_process, capture) for pid in sorted(pids))
        processes = list(filter(None, found))
        host = host or Host(processes[0].host if processes else folder.removeprefix("host-"))
        if lost := ", ".join(map(str, sorted(set(host.pids) - pids))):
            capture.gaps.append(Gap(f"the bundle lacks pid {lost} of {host.name}", _COPY_AGAIN))
        capture.hosts.append(host)
        capture.processes += processes
    if not folders:
        capture.gaps.append(Gap("the bundle holds no process", _COPY_AGAIN))
    return capture


def _read(
    files: Files, name: str, parse: Callable[[bytes], Stored], capture: Capture
) -> Stored | None:
    try:
        return parse(files[name]())
    except KeyError:
        problem = "is missing"
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except DAMAGE as error:
        problem = f"is damaged ({error})"
    capture.gaps.append(Gap(f"{name} {problem}", _COPY_AGAIN))
    return None
