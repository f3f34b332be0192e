"""Taking the names of this machine and its folders out of a capture."""

import re
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

from harness import PYTHON

_PROJECT = Path(__file__).resolve().parents[2]


@cache
def _places():
    """Return neutral names for this machine's folders."""
    asking = "import sys; print(sys.prefix, sys.base_prefix, sep='\\n')"
    own, base = subprocess.check_output([PYTHON, "-c", asking], text=True).splitlines()
    return {
        sys.prefix: "/venv",
        own: "/venv",
        base: "/python",
        str(_PROJECT): "/project",
        str(Path.home()): "/home/user",
    }


def anonymous(content, folder):
    """Return encoded JSON with neutral names in it. `folder` is the job's."""
    text, places = content.decode(), {str(folder): "/job", **_places()}
    for path in sorted(places, key=len, reverse=True):
        text = re.sub(rf"(?<![\w.]){re.escape(path)}\b", places[path], text)
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node", text).encode()
