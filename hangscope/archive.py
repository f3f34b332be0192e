"""The JSON files of a folder, tar file or zip file, read in place: nothing is ever unpacked."""

from __future__ import annotations

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from hangscope.errors import HangscopeError
from hangscope.model import Gap

LARGEST_FILE = 256 << 20
LARGEST_ARCHIVE = 4 << 30  # unpacked
_DEEPEST_FOLDER = 3  # the bundle may lie in an --out folder, in a folder of results
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, RuntimeError, ValueError),
)


def files_in(path: Path) -> tuple[dict[PurePosixPath, Callable[[], bytes]], list[Gap]]:
    """A function to read each file, by relative name, and a gap if the archive is damaged."""
    try:
        if path.is_dir():
            os.scandir(path).close()
            return dict(_folder(path, PurePosixPath())), []
        with path.open("rb") as file:
            return _archive(file, path)
    except FileNotFoundError:
        raise HangscopeError(f"{path} does not exist", "check the path") from None
    except OSError as error:
        remedy = "a bundle is private to the user who captured it; ask them for a copy"
        raise HangscopeError(f"cannot read {path}: {error.strerror}", remedy) from None


def _folder(path: Path, relative: PurePosixPath) -> Iterator[tuple[PurePosixPath, partial[bytes]]]:
    for entry in os.scandir(path):
        if entry.name.endswith(".json") and entry.is_file():
            yield relative / entry.name, partial(_read_file, entry.path)
        elif entry.is_dir() and len(relative.parts) < _DEEPEST_FOLDER:
            try:
                yield from _folder(Path(entry.path), relative / entry.name)
            except PermissionError:
                continue


def _read_file(path: str) -> bytes:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > LARGEST_FILE:
            raise OSError(0, f"it is over {LARGEST_FILE >> 20} MiB")
        return file.read()


def _archive(
    file: IO[bytes], path: Path
) -> tuple[dict[PurePosixPath, Callable[[], bytes]], list[Gap]]:
    files: dict[PurePosixPath, Callable[[], bytes]] = {}
    total = 0
    try:
        for name, size, read in _zip(file) if zipfile.is_zipfile(file) else _tar(file):
            total += size
            if total > LARGEST_ARCHIVE or (name.endswith(".json") and size > LARGEST_FILE):
                raise HangscopeError(
                    f"{path} unpacks to more than {LARGEST_ARCHIVE >> 30} GiB, "
                    f"or holds a file of over {LARGEST_FILE >> 20} MiB",
                    "unpack it yourself and pass the bundle's folder",
                )
            if name.endswith(".json"):
                files[PurePosixPath(name.replace("\\", "/"))] = partial(bytes, read())
    except _DAMAGE:
        return files, [Gap(f"{path.name} is cut short or damaged", "copy it again")]
    return files, []


def _zip(file: IO[bytes]) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            yield entry.filename, entry.file_size, partial(archive.read, entry)


def _tar(file: IO[bytes]) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    file.seek(0)
    with tarfile.open(fileobj=file) as archive:
        for entry in archive:
            if entry.isfile() and (content := archive.extractfile(entry)):
                yield entry.name, entry.size, content.read
