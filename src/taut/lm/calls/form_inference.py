"""Infer a model's form of tool calls, by having its chat template write some sample calls."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from taut.lm.calls.form import Call, CallForm, Field, Pairs, atoms, common_end, common_start
from taut.lm.calls.parsing import CallParser

NAMES = ("taut_first_function", "taut_second_function")
IDS = ("tautcalla", "tautcallb")
_TYPES = {"keya": "string", "keyb": "integer", "keyc": "string", "keyd": "array", "keye": "object", "keyf": "boolean"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A sample."} for key, kind in _TYPES.items()},
    "required": [],
}
PLAIN = {"keya": "valuea", "keyb": 7319, "keyc": "valuec"}
_HARD = {"keya": "12", "keyb": -3, "keyc": "two\n words", "keyd": ["x", 1.5], "keye": {"y": "z"}, "keyf": False}

# Returns the text from the start of the assistant's turn to its end token, or None if the template refuses the calls.
Writer = Callable[[Sequence[Call]], str | None]


def infer_form(write: Writer, *, in_pairs: bool) -> CallForm | None:
    """Return the template's form, provided that it also parses other calls that the template writes."""
    one, two = write([(NAMES[0], PLAIN)]) or "", write([(name, PLAIN) for name in NAMES]) or ""
    try:
        form = _with_pairs(one, write) if in_pairs else _with_json(one)
    except ValueError:
        return None
    if NAMES[0] in two and NAMES[1] in two:
        form = _with_separator(form, one, two)
    is_marked = form.opening.strip() or form.keys  # Otherwise a mention of the function would look like a call.
    return form if is_marked and reads_back(form, write) else None


def reads_back(form: CallForm, write: Writer) -> bool:
    calls: list[Call] = [(NAMES[1], _HARD), *([(NAMES[0], {})] if form.separator is not None else [])]
    items = [*CallParser([form], dict.fromkeys(NAMES, PARAMETERS)).add(write(calls) or "", is_last=True)]
    found = [call for item in items if isinstance(item, list) for call in item]
    return found == calls and not any(item[1].strip() for item in items if isinstance(item, tuple))


def _objects(text: str) -> list[tuple[int, int, dict[str, object]]]:
    found = []
    for brace in re.finditer(r"\{", text):
        with contextlib.suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            found.append((brace.start(), end, value))
    return found


def _parts(text: str) -> list[str | Field]:
    """Split a sample into literal texts and fields. A call's number in its turn counts as an id."""
    pieces = re.split(rf"({NAMES[0]}|{IDS[0]}|\b[01]\b)", text)
    parts = [(Field.NAME if piece == NAMES[0] else Field.ID) if at % 2 else piece for at, piece in enumerate(pieces)]
    return [part for part in parts if part != ""]


def _first_field(text: str) -> int:
    return min(text.index(NAMES[0]), text.index(IDS[0]) if IDS[0] in text else len(text))


def _with_json(text: str) -> CallForm:
    objects = _objects(text)
    (start, end), *_ = [(start, end) for start, end, value in objects if value == PLAIN]
    first, last, keys = _first_field(text), end, None
    for outer_start, outer_end, value in objects:
        names = [key for key, item in value.items() if item == NAMES[0]]
        arguments = [key for key, item in value.items() if item == PLAIN]
        if names and arguments and outer_start < first:
            first, last, keys = outer_start, outer_end, (names[0], arguments[0])
    if first > start:
        raise ValueError("The arguments come before the name.")
    body = (*_parts(text[first:start]), Field.ARGUMENTS, *_parts(text[end:last]))
    return CallForm(text[:first], body, None, text[last:], keys)


def _cut(text: str | None, *marks: object) -> list[str]:
    """Return what follows each mark, up to the next."""
    if not (found := re.search("".join(f"{mark}(.*?)" for mark in marks) + r"\Z", text or "", re.DOTALL)):
        raise ValueError("The template leaves something out.")
    return list(found.groups())


def _with_pairs(text: str, write: Writer) -> CallForm:
    marks = [mark for pair in PLAIN.items() for mark in pair]
    first, string_opening, after_string, other_opening, after_other, _, end = _cut(text, NAMES[0], *marks)
    (empty,) = _cut(write([(NAMES[0], {})]), NAMES[0])
    closing = common_end(end, empty)
    if not (atoms(after_string) and atoms(other_opening)):
        raise ValueError("Nothing encloses a value.")
    string_closing = after_string[: after_string.index(atoms(after_string)[0]) + len(atoms(after_string)[0])]
    between = after_string.removeprefix(string_closing)
    last = end.removesuffix(closing).removeprefix(string_closing)
    pairs = Pairs(
        *(first, between, last, empty.removesuffix(closing)),
        *(string_opening, string_closing, other_opening, after_other.removesuffix(between)),
    )
    start = _first_field(text)
    body = (*_parts(text[start : text.index(NAMES[0])]), Field.NAME, Field.ARGUMENTS)
    return CallForm(text[:start], body, None, closing, pairs=pairs)


def _with_separator(form: CallForm, one: str, two: str) -> CallForm:
    """Find the separator from a sample with two calls, which are equally long except for their names."""
    length = len(one) - len(form.opening) - len(form.closing)
    second = length + (len(NAMES[1]) - len(NAMES[0])) * form.body.count(Field.NAME)
    start, end = len(form.opening) + length, two.rfind(form.closing)
    if not two.startswith(one[:start]) or end < start + second:
        return form
    # DeepSeek V3's first template closes the list only if it has several calls.
    return replace(form, separator=two[start : end - second], closing=two[end:])


def own_part(sample: str, answer: str, prompt: str, placeholder: str) -> str:
    """Strip a turn with calls of what it shares with the generation prompt, and with a turn that has only text."""
    before, _, after = answer.partition(placeholder)
    start = max(len(common_start(sample, before)), len(common_start(sample, prompt)))
    return sample[start:].removesuffix(common_end(sample[start:], after))
