"""Describe the form in which a model writes its tool calls."""

import enum
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

from taut.lm.text import harmony
from taut.lm.text.reasoning import TAG

Call = tuple[str, dict[str, Any]]  # Holds a function's name and its arguments.


class Field(enum.Enum):
    """A part of a call that varies, between the literal texts of its form."""

    NAME = enum.auto()
    ID = enum.auto()
    ARGUMENTS = enum.auto()


def split_atoms(text: str) -> list[str]:
    """Split into atoms: tags, words and single characters. Forms are compared atom by atom, so no tag is cut."""
    return re.findall(rf"{TAG}|\w+|[\s\S]", text)


@cache
def atoms(literal: str) -> tuple[str, ...]:
    """Return the atoms that a reply must have to match a literal of its form. White space between them is ignored."""
    return tuple(atom for atom in split_atoms(literal) if not atom.isspace())


def _shared(sequences: list[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len({*column}) == 1, zip(*sequences, strict=False))]


def common_start(*texts: str) -> str:
    return "".join(_shared([split_atoms(text) for text in texts]))


def common_end(*texts: str) -> str:
    return "".join(_shared([split_atoms(text)[::-1] for text in texts])[::-1])


@dataclass(frozen=True)
class Pairs:
    """A form of arguments as key-value pairs: `first` KEY opening VALUE closing `between` KEY ... `last`."""

    first: str
    between: str
    last: str
    empty: str  # A call without arguments has this text in place of the pairs.
    string_opening: str
    string_closing: str
    other_opening: str
    other_closing: str

    @property
    def quote(self) -> str:
        """Return what encloses a string, if values are literals as in a program. Between tags, nothing does."""
        return self.string_closing if self.string_opening == self.other_opening + self.string_closing else ""


@dataclass(frozen=True)
class CallForm:
    """A form of tool calls. A turn's calls are `opening` BODY `separator` BODY ... `closing`."""

    opening: str
    body: tuple[str | Field, ...]
    separator: str | None  # It is None if a turn can have only one call.
    closing: str
    # If the body is one JSON object, these are its keys for the name and the arguments.
    keys: tuple[str, str] | None = None
    pairs: Pairs | None = None  # It is None if the arguments are a JSON object.

    @cached_property
    def suffix(self) -> str:
        """Return the text that follows every call."""
        return self.closing if self.separator is None else common_start(self.separator, self.closing)

    @cached_property
    def prefix(self) -> str:
        """Return the text that precedes every call."""
        after = self.separator
        return self.opening if after is None else common_end(after.removeprefix(self.suffix), self.opening)

    @property
    def trigger(self) -> str:
        """Return the marker that starts a turn's calls, which ordinary text is not expected to hold."""
        first = self.body[0] if isinstance(self.body[0], str) else ""
        word = (self.opening + first).split()[0]
        return found[0] if (found := re.match(TAG, word)) else word

    def write(self, calls: Sequence[Call]) -> str:
        bodies = [self._body(name, number, self._written(given)) for number, (name, given) in enumerate(calls)]
        return self.opening + (self.separator or self.closing + self.opening).join(bodies) + self.closing

    def spell(self, name: str, arguments: str) -> str:
        """Write one call, whose arguments are text already."""
        return self.opening + self._body(name, 0, arguments) + self.closing

    def _body(self, name: str, number: int, arguments: str) -> str:
        fields = {Field.NAME: name, Field.ID: str(number), Field.ARGUMENTS: arguments}
        return "".join(fields[part] if isinstance(part, Field) else part for part in self.body)

    def _written(self, arguments: Mapping[str, Any]) -> str:
        """Write arguments in one of `FORMS_BY_MARKER`. Every other form is written by its template."""
        if not (pairs := self.pairs):
            return json.dumps(arguments, ensure_ascii=False)
        written = [key + pairs.other_opening + json.dumps(item, ensure_ascii=False) for key, item in arguments.items()]
        return pairs.first + pairs.between.join(written) + pairs.last


def _json_form(opening: str, separator: str, closing: str) -> CallForm:
    body = ('{"name": "', Field.NAME, '", "arguments": ', Field.ARGUMENTS, "}")
    return CallForm(opening, body, separator, closing, keys=("name", "arguments"))


_TAGGED = _json_form("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
_PYTHON = Pairs("(", ", ", "", "(", '="', '"', "=", "")
BARE = _json_form("", "; ", "")
# Harmony's headers have several spellings, and a reply's parser reduces them to this one.
HARMONY = CallForm(
    f"{harmony.CHANNEL}{harmony.COMMENTARY} to={harmony.FUNCTIONS}",
    (Field.NAME, harmony.MESSAGE, Field.ARGUMENTS),
    None,
    "",
)
# Some templates show tools but no earlier calls. Their form is chosen by a marker in the prompt or the tokenizer.
FORMS_BY_MARKER = {
    "<|tool_call_start|>": CallForm(
        "<|tool_call_start|>[", (Field.NAME, Field.ARGUMENTS), "), ", ")]<|tool_call_end|>", pairs=_PYTHON
    ),
    "<|/tool_call|>": _json_form("<|tool_call|>[", ", ", "]<|/tool_call|>"),
    "<|tool_call|>": _json_form("<|tool_call|>[", ", ", "]"),
    "<tool_call>": _TAGGED,
}
# Models often use these in place of their own form. Each takes an object or a list of them.
COMMON = (
    _TAGGED,
    _json_form("<|tool_call|>", ", ", "<|/tool_call|>"),
    _json_form("<|python_start|>", "; ", "<|python_end|>"),
    *(_json_form(marker, "; ", "") for marker in ("[TOOL_CALLS]", "<|python_tag|>", "functools")),
    BARE,
)
