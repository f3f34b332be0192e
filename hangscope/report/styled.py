"""Building lines of styled text in which nothing from the job can take effect."""

from __future__ import annotations

import re
import textwrap

from rich.text import Text


def plain(text: str) -> str:
    """Control and direction characters as visible escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def line(*parts: str | tuple[str, str]) -> Text:
    """Each part is text, or text and its style. Markup in it is never interpreted."""
    result = Text(no_wrap=True)
    for part in parts:
        text, style = (part, "") if isinstance(part, str) else part
        result.append(plain(text), style or None)
    return result


def labelled(label: str, style: str, text: str, width: int, text_style: str = "") -> list[Text]:
    """`label: text`, wrapped under itself. A `command` stays on one line, to be copied."""
    glued = re.sub(r"`[^`]*`|ranks? \d", lambda match: match[0].replace(" ", "\0"), plain(text))
    rows = textwrap.wrap(
        f"{label}: {glued}",
        width,
        subsequent_indent=" " * min(len(label) + 2, 6),
        break_long_words=False,
        break_on_hyphens=False,
    )
    lines = [line((row.replace("\0", " "), text_style)) for row in rows]
    lines[0].stylize(style, 0, len(label))
    return lines
