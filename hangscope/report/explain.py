"""The page of each finding code, topic and status."""

from __future__ import annotations

import difflib
from importlib import resources

from hangscope.errors import HangscopeError

_OTHER_NAMES = {"vllm": "servers", "sglang": "servers", "zeromq": "sockets", "jupyter": "notebooks"}


def pages(folder: str = "pages") -> dict[str, str]:
    """Return each page's Markdown, by its code. A page's first paragraph is its summary."""
    files = resources.files("hangscope.report").joinpath(folder).iterdir()
    found = {
        f.name.removesuffix(".md"): f.read_text("utf-8") for f in files if f.name.endswith(".md")
    }
    return dict(sorted(found.items()))


def topics() -> dict[str, str]:
    return pages("topics")


def summary(page: str) -> str:
    return " ".join(page.split("\n\n")[1].split())


def page(code: str) -> str:
    """Return the page of a code or topic. The code may be as printed: `hang[rank-absent]`."""
    known = pages() | topics()
    wanted = code.lower().replace("_", "-").rpartition("[")[2].rstrip("]:")
    if (wanted := _OTHER_NAMES.get(wanted, wanted)) in known:
        return known[wanted]
    close = difflib.get_close_matches(wanted, known, n=1)
    remedy = f"did you mean `{close[0]}`? " if close else ""
    raise HangscopeError(
        f"no finding or topic is called {code}", f"{remedy}`hangscope explain` lists them"
    )
