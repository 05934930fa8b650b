"""Stream the records of a JSON file, each with its location for error messages."""

import itertools
import json
import re
from collections.abc import Iterator

from taut.errors import InputError
from taut.store.text import TextStream

MOST_RECORD_CHARACTERS = 16_000_000  # Also bounds what an unclosed quote or bracket can swallow.
_READ_CHARACTERS = 100_000
_NOT_SPACE = re.compile(r"\S")


def parse_or_none(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def json_lines(stream: TextStream) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(iter(stream.read_line, ""), 1):
        if line.isspace():
            continue
        if (record := parse_or_none(line)) is None:
            raise InputError(
                f"{stream.path}, line {number}, is {line[:200].strip()!r:.60}; expected one JSON object a line, like "
                '{"text": "..."}. Correct the line, or give plain text.'
            )
        yield f"{stream.path}, line {number}", record


def json_values(stream: TextStream) -> Iterator[tuple[str, object]]:
    """Yield the file's values, however they are laid out in lines. A top-level array yields its items."""
    window, numbers = _Window(stream), itertools.count(1)
    while window.next_character():
        if not window.take("["):
            yield window.take_value(None)
        elif not window.take("]"):
            yield window.take_value(next(numbers))
            while window.take(","):
                yield window.take_value(next(numbers))
            if not window.take("]"):
                raise InputError(f"{window.place()}, is not valid JSON (expected ',' or ']'). Correct it.")


class _Window:
    """A sliding buffer for the standard decoder, so that an array's items are read exactly as JSON Lines are."""

    def __init__(self, stream: TextStream) -> None:
        self._stream, self._decoder = stream, json.JSONDecoder()
        self._text, self._position, self._line = "", 0, 1

    def place(self) -> str:
        return f"{self._stream.path}, line {self._line}"

    def next_character(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if is_next := self.next_character() == character:
            self._position += 1
        return is_next

    def take_value(self, number: int | None) -> tuple[str, object]:
        self.next_character()
        place = f"{self.place()}, item {number}" if number else self.place()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except (ValueError, RecursionError) as problem:
                is_long = len(self._text) - self._position > MOST_RECORD_CHARACTERS
                if is_long or not self._read_more():
                    reason = str(getattr(problem, "msg", problem)).removesuffix(" starting at")
                    or_long = f", or is longer than the limit of {MOST_RECORD_CHARACTERS:,} characters" * is_long
                    raise InputError(
                        f"{place}, is not valid JSON ({reason}){or_long}. Give an array of records, or JSON Lines."
                    ) from None
            else:
                self._advance(end)
                return place, value

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        left = len(self._text) - self._position
        more = self._stream.read(max(_READ_CHARACTERS, min(left, MOST_RECORD_CHARACTERS - left)))
        self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
