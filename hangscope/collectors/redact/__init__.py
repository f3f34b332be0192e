"""Keeping secrets out of captures.

A secret can look like anything, so each kind of text keeps only what is known to be harmless.
Whatever the job itself holds under a secret's name is masked as well, wherever it recurs.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from hangscope.collectors.redact.code import mask_line
from hangscope.collectors.redact.credentials import mask_credentials, mask_urls, named_parts
from hangscope.collectors.redact.names import KEPT_VARIABLE, MASK, is_secret_name
from hangscope.collectors.redact.prose import mask_prose
from hangscope.collectors.redact.tokens import ISSUED

__all__ = ["MASK", "Redactor", "is_secret_name"]

_OPTION = re.compile(r"--[A-Za-z][\w.-]{0,40}|-[A-Za-z]{1,2}")
_PLAIN_VALUE = re.compile(r"\d{1,3}|[\w./-]+\.(py|sh|ya?ml|json|toml)|[\w./-]*(python|run)[\d.]*")
_NAMED_LITERAL = re.compile(r"""\b(\w+)["']?\]?\s*[=:]\s*[bru]?["']([^"']+)""")
# Everyday variables, whose values are secrets only if they are more than words.
_EVERYDAY_NAME = re.compile(r"key|token|session|signature|sig|pat|sid")
_WORDS = re.compile(r"[a-z_./ ]+")
_PASSWORD_NAME = re.compile(r"(?i)passw(or)?d$")
_SHORTEST_SECRET, _SHORTEST_PASSWORD = 6, 3
_LONGEST_MESSAGE, _LONGEST_TEXT = 300, 8000


class Redactor:
    """Masks the text of one job."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._short: set[str] = set()  # masked only where they are whole words of a message
        self._renamed: dict[str, str] = {}

    def rename(self, path: str, shown: str) -> None:
        """Make the method `path` show this path as `shown`."""
        self._renamed[path] = shown

    def learn(self, named_values: Iterable[tuple[str, str]]) -> None:
        """Remember the values that are secret by their names, to mask them wherever they recur.

        A value may hold others, as a URL or a connection string holds its password.
        """
        known, short = set[str](), set[str]()
        for whole in named_values:
            for name, value in (whole, *named_parts(whole[1])):
                is_everyday = _EVERYDAY_NAME.fullmatch(name) and _WORDS.fullmatch(value)
                if len(value) >= _SHORTEST_SECRET and is_secret_name(name) and not is_everyday:
                    known |= {value, repr(value)[1:-1]}
                elif len(value) >= _SHORTEST_PASSWORD and _PASSWORD_NAME.search(name):
                    short.add(value)
        self._known, self._short = self._known | known, self._short | short

    def learn_command(self, words: Sequence[str]) -> None:
        self.learn(("", word) for word in words)
        self.learn(word.partition("=")[::2] for word in words)
        self.learn(pair for pair in zip(words, words[1:], strict=False) if pair[0].startswith("-"))

    def learn_source(self, line: str) -> None:
        self.learn(_NAMED_LITERAL.findall(line))

    def path(self, text: str) -> str:
        """Mask known secrets and URL credentials in a path. Hashes stay: the user needs them."""
        text = self._without_known(self._renamed.get(text, text))
        return mask_urls(text) if "://" in text else text

    def address(self, text: str) -> str:
        """Mask credentials and recognizable keys in an address or any other setting.

        Words that only look random stay: hosts and devices have odd names, and ranks are matched by
        them.
        """
        return ISSUED.sub(MASK, mask_credentials(self._without_known(text)))

    def text(self, text: str) -> str:
        """Mask a line of a log, or a name that the job has chosen."""
        text = self._without_known(text)[:_LONGEST_TEXT]
        for password in self._short:
            text = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", MASK, text)
        return mask_prose(text)

    def message(self, message: str) -> str:
        """Return the first line of an error's message, masked and cut to length."""
        return self.text(message.strip().partition("\n")[0])[:_LONGEST_MESSAGE]

    def source(self, line: str) -> str:
        return mask_line(self._without_known(line))

    def local(self, name: str, value: str) -> str:
        return MASK if is_secret_name(name) else self.text(value)

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return only the variables that are known to hold no secret, masked all the same."""
        return {
            name: self.address(value)
            for name, value in sorted(variables.items())
            if KEPT_VARIABLE.fullmatch(name)
        }

    def command(self, words: Sequence[str]) -> list[str]:
        """Mask every word of a command but the program, option names, scripts and small numbers."""
        # A process that has set its title shows its whole command line as one word.
        words = [*words[0].split(), *words[1:]] if words else []
        kept = [self.address(word) for word in words[:1]]
        for previous, word in zip(words, words[1:], strict=False):
            name, equals, value = word.partition("=")
            if previous.startswith("-") and "=" not in previous and is_secret_name(previous):
                kept.append(MASK)
            elif _OPTION.fullmatch(name):
                kept.append(self.path(name) + equals + (value and self._value(name, value)))
            elif previous == "-m" and re.fullmatch(r"[\w.]+", word):
                kept.append(self.text(word))
            else:
                kept.append(self._value("", word))
        return kept

    def _value(self, option: str, value: str) -> str:
        plain = _PLAIN_VALUE.fullmatch(value) and not is_secret_name(option)
        return self.address(value) if plain else MASK

    def _without_known(self, text: str) -> str:
        for secret in sorted(self._known, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return text
