"""Write grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from taut.errors import InputError
from taut.lm.text.escaping import any_of

# Free white space lets a small model pad its reply for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_CHARACTERS = 8_000_000
ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]*/"
_LAZY = "lazy"


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def exactly(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


class Lark:
    """A grammar that is being built. Its methods return expressions, and keep the rules that those refer to."""

    def __init__(self, tokens: Mapping[str, int], end_tokens: frozenset[int]) -> None:
        """Start a grammar. `tokens` are those that it can match only by their ids."""
        self._tokens, self._end_tokens = tokens, end_tokens
        self._token = re.compile(f"({any_of(tokens)})")
        self._names: dict[str, str] = {}
        self._characters = 0

    def rule(self, body: str, prefix: str = "rule") -> str:
        if body.strip() and body not in self._names:
            self._characters += len(body)
            if self._characters > _MOST_CHARACTERS:
                raise InputError(f"The schemas make a grammar of over {_MOST_CHARACTERS:,} characters. Simplify them.")
            self._names[body] = f"{prefix}_{len(self._names)}"
        return self._names.get(body, "")

    def terminal(self, body: str) -> str:
        return self.rule(f"({body})", "TERMINAL")

    def literal(self, text: str) -> str:
        """Match a text with a lexeme for each character. The lexer never backtracks, so longer ones could clash."""
        pieces = self._token.split(text)
        return self.rule(
            " ".join(
                f"<[{self._tokens[piece]}]>" if at % 2 else " ".join(json.dumps(c, ensure_ascii=False) for c in piece)
                for at, piece in enumerate(pieces)
            )
        )

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}")

    def without(self, marker: str, text: str = ANY_TEXT) -> str:
        return self.terminal(f"{text} & ~/(?s:.*){exactly(marker.strip())}(?s:.*)/")

    def until(self, marker: str, text: str = ANY_TEXT, *, is_counted: bool = False) -> str:
        """Match some text that is free of the marker, and then the marker.

        If the text has a length limit (`is_counted`), excluding the marker takes too many states. The match then ends
        at the first marker instead.
        """
        plain, text = self._token.split(marker)[0], text if is_counted else self.without(marker, text)
        lexeme = self.terminal(f"{text} /{exactly(plain)}/") if plain else text
        lexeme = self.rule(lexeme, _LAZY) if is_counted and plain == marker else lexeme
        return f"{lexeme} {self.literal(marker.removeprefix(plain))}"

    def opening(self, marker: str) -> str:
        """Match a marker at the very start, where free text could begin too."""
        plain = self._token.split(marker)[0]
        lexeme = self.terminal(f"{SPACE} /{exactly(plain)}/" if plain else SPACE)
        return f"{lexeme} {self.literal(marker.removeprefix(plain))}"

    def not_starting(self, markers: Sequence[str]) -> str:
        starts = "|".join(map(exactly, markers))
        return self.terminal(f"{ANY_TEXT} & ~({SPACE} /({starts})(?s:.*)/)") if markers else ANY_TEXT

    def other_tokens(self, marker: str) -> str:
        """Match the special tokens that free text cannot match, except the end tokens and those of the marker."""
        ids = {number for token, number in self._tokens.items() if token not in marker} - self._end_tokens
        firsts, lasts = (sorted(number for number in ids if number + step not in ids) for step in (-1, 1))
        return f"<[{','.join(f'{first}-{last}' for first, last in zip(firsts, lasts, strict=True))}]>" if ids else ""

    def grammar(self, start: str) -> str:
        rules = (f"{name}{'[lazy]' * name.startswith(_LAZY)}: {body}" for body, name in self._names.items())
        return "\n".join([f"start: {start}", *rules])
