"""The page of each finding code."""

from __future__ import annotations

import difflib
from importlib import resources

from hangscope.errors import HangscopeError


def pages() -> dict[str, str]:
    """Markdown by code. A page's first paragraph is its summary."""
    files = resources.files("hangscope.report").joinpath("pages").iterdir()
    found = {
        f.name.removesuffix(".md"): f.read_text("utf-8") for f in files if f.name.endswith(".md")
    }
    return dict(sorted(found.items()))


def summary(page: str) -> str:
    return " ".join(page.split("\n\n")[1].split())


def page(code: str) -> str:
    """Also takes a code as the report prints it, such as `hang[rank-absent]`."""
    known = pages()
    wanted = code.lower().replace("_", "-").rpartition("[")[2].rstrip("]:")
    if wanted in known:
        return known[wanted]
    close = difflib.get_close_matches(wanted, known, n=1)
    remedy = f"did you mean `{close[0]}`? " if close else ""
    raise HangscopeError(f"no finding is called {code}", f"{remedy}`hangscope explain` lists them")
