"""Commands for the user to paste. Each is built here, from its words."""

from __future__ import annotations

import shlex

_ESCAPED = "`'\\ "


def command_line(*words: object) -> str:
    return " ".join(_quoted(str(word)) for word in words)


def advised(*words: object) -> str:
    """Return a quoted command in backticks, by which reports recognise a command."""
    return f"`{command_line(*words)}`"


def _quoted(word: str) -> str:
    """Quote a word for the shell, with `$'...'` escapes where a report would alter it.

    Reports escape what is not printable, end a command at a backtick, and may fold spaces.
    """
    if word.isprintable() and "`" not in word and "  " not in word:
        return shlex.quote(word)
    return f"$'{''.join(map(_escaped, word))}'"


def _escaped(character: str) -> str:
    if character.isprintable() and character not in _ESCAPED:
        return character
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))
