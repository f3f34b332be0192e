"""The versions of the frameworks that a process has loaded, which may differ from host to host."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from functools import lru_cache, partial

from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.system.deadline import call_within
from hangscope.system.procfs import Library

_DEADLINE = 1.0  # a package's folder may be on a dead mount
# Each package, and a part of the path of a library that importing it loads.
_PACKAGES = {
    "torch": "/libtorch_cpu",
    "jax": "/jaxlib/",
    "jaxlib": "/jaxlib/",
    "torch_xla": "/_XLAC",
}
# Libraries without a module: the start of the file's name, and of its distribution's.
_LIBRARIES = {"nccl": ("libnccl.so", "nvidia_nccl"), "libtpu": ("libtpu.so", "libtpu")}
_VERSION = re.compile(r"\d[\w.+]{0,60}")


def read_versions(python: Interpreter, known: Mapping[str, str]) -> dict[str, str]:
    """Return `known` plus the versions of packages loaded since. An unknown version is empty."""
    libraries, versions = python.memory.libraries, dict(known)
    paths = "\n".join(library.path for library in libraries.values())
    for package, sign in _PACKAGES.items():
        if package not in versions and sign in paths:
            with contextlib.suppress(Unreadable, KeyError):
                text = python.string(python.module(f"{package}.version")["__version__"]) or ""
                versions[package] = text if _VERSION.fullmatch(text) else ""
    for package, (file, distribution) in _LIBRARIES.items():
        loaded = [library for name, library in libraries.items() if name.startswith(file)]
        if loaded and package not in versions:
            versions[package] = _library_version(loaded[0], distribution)
    return versions


def _library_version(library: Library, distribution: str) -> str:
    if numbered := re.search(r"\.so\.(\d+\.\d+\.\d+)$", library.path):
        return numbered[1]
    if not (installed := re.match(r".*/(site|dist)-packages/", library.path)):
        return ""
    return call_within(_DEADLINE, partial(_installed_version, installed[0], distribution)) or ""


@lru_cache(maxsize=256)
def _installed_version(folder: str, distribution: str) -> str:
    """Return a distribution's version from its dist-info folder, or "" unless there is just one.

    Builds for two versions of CUDA overwrite each other, and then neither can be believed.
    """
    pattern = re.compile(rf"{distribution}\w*-({_VERSION.pattern})\.dist-info")
    try:
        found = {match[1] for name in os.listdir(folder) if (match := pattern.fullmatch(name))}
    except OSError:
        return ""
    return found.pop() if len(found) == 1 else ""
