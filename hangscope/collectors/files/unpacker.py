"""The files behind a path: a folder's, an archive's, or what comes through a pipe.

Whatever is packed goes into one temporary file, so the names in an archive never become
paths, and every reader sees a plain range of bytes.
"""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
import stat
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from hangscope.collectors.files.kinds import HEAD, Kind, encoding_of, kind_of
from hangscope.collectors.files.source import Source, unreadable
from hangscope.errors import HangscopeError
from hangscope.model.capture import Gap

MOST_FILES = 1_000_000
MOST_UNPACKED = 64 << 30
DEEPEST_FOLDER = 12
DEEPEST_ARCHIVE = 5  # a .tar.gz counts once
# No log shrinks this much. Beyond the allowance, such an archive is refused at once.
_MOST_RATIO, _ALLOWANCE = 500, 256 << 20
_BLOCK = 1 << 20
_SKIPPED_FOLDERS = {"__pycache__", "__MACOSX", "node_modules", "site-packages"}
_OPENERS: dict[Kind, Callable[..., Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, RuntimeError, ValueError),
)


class Unpacker:
    def __init__(self, scratch: Callable[[], Path], gaps: list[Gap]) -> None:
        self._scratch = scratch
        self._gaps = gaps
        self._files = self._unpacked = 0

    def open(self, path: str) -> list[Source]:
        """Return the files under a folder, or the single file or pipe at `path`."""
        try:
            if path == "-":
                return [self._keep("standard input", sys.stdin.buffer)]
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                return list(self._folder(path, Path(path).as_posix(), 0))
            with open(path, "rb") as file:
                if stat.S_ISFIFO(status.st_mode) or file.isatty():
                    return [self._keep(path, file)]
            return [Source(Path(path).as_posix(), path, status.st_size, 0, status.st_mtime)]
        except FileNotFoundError:
            raise HangscopeError(f"{path} does not exist", "check the path") from None
        except OSError as error:
            remedy = "ask its owner for a copy: a bundle is private to the user who captured it"
            raise HangscopeError(f"cannot read {path}: {error.strerror}", remedy) from None

    def _folder(self, path: str, name: str, depth: int) -> Iterator[Source]:
        private = []
        for entry in sorted(os.scandir(path), key=lambda entry: (len(entry.name), entry.name)):
            inner = entry.name if name == "." else f"{name}/{entry.name}"
            try:
                if entry.is_file():
                    self._count(name)
                    status = entry.stat()
                    yield Source(inner, entry.path, status.st_size, 0, status.st_mtime)
                elif not entry.is_dir(follow_symlinks=False) or _is_skipped(entry.name):
                    continue
                elif depth < DEEPEST_FOLDER:
                    yield from self._folder(entry.path, inner, depth + 1)
                else:
                    problem = f"{inner} lies over {DEEPEST_FOLDER} folders deep, and was not read"
                    self._gaps.append(Gap(problem, "pass it by name"))
            except PermissionError as error:  # as other users' bundles are, in a shared folder
                private.append((inner, error))
            except OSError as error:
                self._gaps.append(unreadable(inner, error))
        if private:
            more = f" and {len(private) - 1} more" if len(private) > 1 else ""
            self._gaps.append(unreadable(private[-1][0] + more, private[-1][1]))

    def unpack(self, source: Source, kind: Kind) -> list[Source]:
        """Return the files in an archive or compressed file, or as much as a damaged one yields."""
        members: list[Source] = []
        limit = self._unpacked + max(_ALLOWANCE, source.size * _MOST_RATIO)
        try:
            for name, modified, size, content in self._members(source, kind):
                self._count(source.name)
                if (size or 0) + self._unpacked > min(limit, MOST_UNPACKED):
                    raise _too_large(source.name)
                if kind_of(head := content.read(HEAD)) == "other":
                    self._unpacked += size or 0  # a tar file unpacks it even to skip it
                    continue
                members.append(kept := self._keep(name, io.BytesIO(head)))
                try:
                    self._append(source.name, content, limit)
                finally:
                    size = os.path.getsize(kept.path) - kept.start
                    members[-1] = kept._replace(size=size, modified=modified)
        except _DAMAGE:
            self._gaps.append(Gap(f"{source.name} is cut short or damaged", "copy it again"))
        return members

    def as_utf8(self, source: Source) -> Source:
        if (encoding := encoding_of(source.read(0, HEAD))).startswith("utf-8"):
            return source
        with source.open() as file:
            recoded = codecs.EncodedFile(file, "utf-8", encoding, "replace")
            return self._keep(source.name, recoded)._replace(modified=source.modified)

    @staticmethod
    def _members(source: Source, kind: Kind) -> Iterator[tuple[str, float, int | None, IO[bytes]]]:
        with source.open() as file:
            if kind == "zip":
                yield from _zip_members(source, file)
                return
            stream = _OPENERS[kind](file) if kind in _OPENERS else file
            is_tar = kind_of(stream.read(HEAD)) == "tar"
            stream.seek(0)
            if not is_tar:
                yield source.name, source.modified, None, stream
                return
            with tarfile.open(fileobj=stream, mode="r:") as archive:
                for entry in archive:
                    if entry.isfile() and (content := archive.extractfile(entry)):
                        yield f"{source.name}/{entry.name}", entry.mtime, entry.size, content

    def _keep(self, name: str, content: IO[bytes] | codecs.StreamRecoder) -> Source:
        (store := self._scratch() / "unpacked").touch(0o600)
        start = store.stat().st_size
        self._append(name, content, MOST_UNPACKED)
        return Source(name, str(store), store.stat().st_size - start, start)

    def _append(self, name: str, content: IO[bytes] | codecs.StreamRecoder, limit: int) -> None:
        # read1 hands over what was unpacked before a damaged place; read would lose it.
        read = content.read1 if isinstance(content, io.BufferedIOBase) else content.read
        with open(self._scratch() / "unpacked", "ab", buffering=0) as store:
            while block := read(_BLOCK):
                self._unpacked += len(block)
                if self._unpacked > min(limit, MOST_UNPACKED):
                    raise _too_large(name)
                try:
                    while block := block[store.write(block) :]:
                        pass
                except OSError as error:
                    raise HangscopeError(
                        f"cannot unpack {name} into a temporary folder: {error.strerror}",
                        "set TMPDIR to a folder with more room",
                    ) from None

    def _count(self, name: str) -> None:
        self._files += 1
        if self._files > MOST_FILES:
            raise HangscopeError(
                f"with {name} there are over {MOST_FILES:,} files", "pass only those of one job"
            )


def _zip_members(source: Source, file: IO[bytes]) -> Iterator[tuple[str, float, int, IO[bytes]]]:
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            return  # a torch checkpoint
        for entry in archive.infolist():
            name = entry.filename.replace("\\", "/")
            if not entry.is_dir() and not name.startswith("__MACOSX/"):
                with archive.open(entry) as content:
                    yield f"{source.name}/{name}", source.modified, entry.file_size, content


def _is_skipped(folder: str) -> bool:
    return folder.startswith(".") or folder in _SKIPPED_FOLDERS


def _too_large(name: str) -> HangscopeError:
    return HangscopeError(
        f"{name} unpacks to over {MOST_UNPACKED >> 30} GiB, or {_MOST_RATIO} times its size",
        "unpack it yourself, and pass the files that matter",
    )
