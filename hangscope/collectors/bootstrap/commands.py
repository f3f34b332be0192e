"""The commands that start a collector on a host, whatever is installed there."""

from __future__ import annotations

import base64
import os
import zlib
from pathlib import Path

MARK = "hangscope-collector"  # in the command line of each, and in the name of its folder
_HERE = Path(__file__).parent
# What runs first has to parse on any Python 3, and must leave the input to the next one.
_GUARD = (
    f'"{MARK}"; import sys; '
    'sys.version_info < (3, 10) and sys.exit("hangscope: Python %d.%d is too old" '
    "% sys.version_info[:2]); "
    "import base64, ctypes, zlib; "
    "exec(zlib.decompress(base64.b64decode(sys.argv[1]))); main(*sys.argv[2:])"
)


def commands(request: str, installed: str, python: str) -> list[list[str]]:
    """Return the commands that can start a collector, in the order in which to try them.

    The first needs a shell, and the others are for an image that has none. `installed` and `python`
    are the programs to try first.
    """
    lines = (line.strip() for line in (_HERE / "start.sh").read_text().splitlines())
    script = " ".join(line for line in lines if line and not line.startswith("#"))
    receiver = base64.b64encode(zlib.compress((_HERE / "receiver.py").read_bytes(), 9)).decode()
    receiving = [_GUARD, receiver, f"{MARK}-{os.urandom(8).hex()}", request]
    return [
        ["sh", "-c", script, MARK, installed, python, *receiving],
        ["hangscope", "attach", "--serve-if-same", request],
        ["python3", "-ISc", *receiving],
    ]
