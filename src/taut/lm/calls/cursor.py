"""Read markers and values from a text that may not be complete yet."""

import json
import math
import re
from typing import Any

from taut.lm.calls.form import atoms

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+$@-]*")
_STRINGS = {quote: re.compile(rf"{quote}((?:[^{quote}\\]++|\\.)*+){quote}", re.DOTALL) for quote in "\"'"}
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_MOST_DEPTH = 64


class MismatchError(Exception):
    """The text is not what was expected, however it goes on."""


class IncompleteError(Exception):
    """More of the text is needed to tell."""


class Cursor:
    def __init__(self, text: str, at: int, is_whole: bool) -> None:
        self.text, self.at, self._is_whole = text, at, is_whole

    def _ran_out(self) -> Exception:
        return MismatchError() if self._is_whole else IncompleteError()

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self.text, self.at)):
            raise self._ran_out()
        self.at = found.end()
        return found

    def take(self, literal: str) -> bool:
        """Move past the literal if it comes next."""
        start = self.at
        for atom in atoms(literal):
            self._match(_SPACE)
            if not self.text.startswith(atom, self.at):
                if not self._is_whole and atom.startswith(self.text[self.at : self.at + len(atom)]):
                    raise IncompleteError
                self.at = start
                return False
            self.at += len(atom)
        return True

    def sees(self, literal: str) -> bool:
        return Cursor(self.text, self.at, self._is_whole).take(literal)

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise MismatchError

    def word(self) -> str:
        self._match(_SPACE)
        word = self._match(_WORD)[0]
        if self.at == len(self.text) and not self._is_whole:
            raise IncompleteError
        if not word:
            raise MismatchError
        return word

    def until(self, marker: str) -> str:
        """Return the text before the next marker, and stop in front of the marker."""
        if (end := self.text.find(marker, self.at)) < 0:
            raise self._ran_out()
        start, self.at = self.at, end
        return self.text[start:end]

    def value(self, quote: str = '"', depth: int = 0) -> Any:
        """Read a literal of JSON or Python. Its keys may be bare, and its strings may be enclosed in `quote`."""
        if depth > _MOST_DEPTH:
            raise MismatchError
        if (string := self._string(quote)) is not None:
            return string
        if self.take("["):
            items: list[Any] = []
            while self._has_more("]", items):
                items.append(self.value(quote, depth + 1))
            return items
        if self.take("{"):
            members: dict[str, Any] = {}
            while self._has_more("}", members):
                quoted = self._string(quote)
                key = self.word() if quoted is None else quoted
                self.expect(":")
                members[key] = self.value(quote, depth + 1)
            return members
        return _scalar(self.word())

    def _has_more(self, closing: str, read: object) -> bool:
        if self.take(closing):
            return False
        self.expect("," if read else "")
        return not self.take(closing)

    def _string(self, quote: str) -> str | None:
        self._match(_SPACE)
        if quote not in _STRINGS and self.take(quote):
            string = self.until(quote)
            self.at += len(quote)
            return string
        if (pattern := _STRINGS.get(self.text[self.at : self.at + 1])) is None:
            return None
        as_json = re.sub(r'\\x[0-9a-fA-F]{2}|\\.|"', _json_escape, self._match(pattern)[1])
        try:
            return str(json.loads(f'"{as_json}"', strict=False))
        except ValueError:
            raise MismatchError from None


def _json_escape(found: re.Match[str]) -> str:
    escape = found[0]
    if len(escape) == 4:
        return "\\u00" + escape[2:]
    return {'"': '\\"', "\\'": "'"}.get(escape) or (escape if escape[1] in '"\\/bfnrtu' else "\\" + escape)


def _scalar(word: str) -> object:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    try:
        number = json.loads(word)
    except ValueError:
        raise MismatchError from None
    if isinstance(number, float) and not math.isfinite(number):
        raise MismatchError
    return number
