"""Parse the tool calls out of a reply, one by one, while it is being generated."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from taut.lm.calls.cursor import Cursor, IncompleteError, MismatchError
from taut.lm.calls.form import Call, CallForm, Field, Pairs, atoms
from taut.lm.calls.schemas import Schema, type_name, types_of
from taut.lm.text.escaping import any_of
from taut.lm.text.reasoning import TAG
from taut.lm.text.reply import partial_match

Stretch = tuple[int, str]  # Holds text that is not a call, after its offset in the reply.


class CallParser:
    """A streaming parser, which passes text on as soon as it cannot be part of a call.

    Its result does not depend on how the reply is cut into pieces.
    """

    def __init__(
        self,
        forms: Sequence[CallForm],
        functions: Mapping[str, Schema],
        is_valid: Callable[[Call], bool] = lambda call: True,
        enforced: str = "",
    ) -> None:
        """Take the forms to try, with the model's own first.

        A call that fails `is_valid` stays text, unless it begins with `enforced`: a grammar has constrained those.
        """
        self._forms, self._functions, self._is_valid, self._enforced = forms, functions, is_valid, enforced
        self._is_enforced = False
        self._starts = {start for form in forms for lead in self._leads(form) for start in atoms(lead)[:1] or "{["}
        self._start = re.compile(any_of(self._starts))
        self._held, self._offset, self._retry_at = "", 0, 0
        self._has_text = False
        self._after: CallForm | None = None  # Holds the form of the call just before the held text.

    def add(self, text: str, *, is_last: bool = False) -> Iterator[Stretch | list[Call]]:
        """Take the next piece of the reply, and yield the text and the calls that are now certain."""
        self._held += text
        if len(self._held) < self._retry_at and not is_last:
            return
        try:
            while self._held:
                yield self._next(is_last)
            self._retry_at = 0
        except IncompleteError:
            self._retry_at = len(self._held) * 17 // 16  # Avoids parsing a long call again at every token.

    def _leads(self, form: CallForm) -> list[str]:
        """Return what may start a call. A model may omit the group's opening, if each call has its own marker."""
        return [form.opening, *([form.prefix] if re.search(TAG, form.prefix) else [])]

    def _next(self, is_last: bool) -> Stretch | list[Call]:
        for form, lead in self._candidates():
            with contextlib.suppress(MismatchError):
                cursor = Cursor(self._held, 0, is_last)
                cursor.expect(lead)
                start, calls = cursor.at, _read_call(cursor, form, self._functions)
                cursor.take(form.suffix)
                if not self._after:
                    self._is_enforced = bool(self._enforced) and self._held.startswith(self._enforced)
                if not all(map(self._is_valid, calls)):
                    # Between tags, what looks like a number or a list may have been meant as a string.
                    again = _read_call(Cursor(self._held, start, is_last), form, self._functions, prefers_strings=True)
                    if all(map(self._is_valid, again)):
                        calls = again
                    elif not self._is_enforced:
                        raise MismatchError
                self._after = form
                self._drop(cursor.at)
                return calls
        if form_before := self._after:
            cursor = Cursor(self._held, 0, is_last)
            cursor.take(form_before.closing.removeprefix(form_before.suffix))
            self._after = None
            self._drop(cursor.at)
            return []
        if found := self._start.search(self._held, 1):
            end = found.start()
        else:
            end = len(self._held) if is_last else min(partial_match(self._held, start) for start in self._starts)
        offset, text = self._offset, self._drop(max(1, end))
        self._has_text |= not text.isspace()
        return offset, text

    def _candidates(self) -> Iterator[tuple[CallForm, str]]:
        if self._after and self._after.separator is not None:
            yield self._after, self._after.separator.removeprefix(self._after.suffix)
        if self._after or self._held[0].isspace():
            return
        for form in self._forms:
            # After other text, JSON with no marker is a call only if that is the model's own form.
            if form.opening.strip() or not self._has_text or form is self._forms[0]:
                yield from ((form, lead) for lead in self._leads(form))

    def _drop(self, count: int) -> str:
        dropped, self._held = self._held[:count], self._held[count:]
        self._offset += count
        return dropped


def _read_call(
    cursor: Cursor, form: CallForm, functions: Mapping[str, Schema], *, prefers_strings: bool = False
) -> list[Call]:
    if form.keys:
        if not (cursor.sees('{"') or cursor.sees('[{"') or cursor.sees("{'")):
            raise MismatchError
        value = cursor.value()
        return [_call_in(item, form, functions) for item in (value if isinstance(value, list) else [value])]
    name, arguments = "", None
    for part in form.body:
        if part is Field.NAME:
            if (name := cursor.word()) not in functions:
                raise MismatchError
        elif part is Field.ID:
            cursor.word()
        elif part is Field.ARGUMENTS and form.pairs:
            arguments = _read_pairs(cursor, form, form.pairs, partial(_typed, functions[name], prefers_strings))
        elif part is Field.ARGUMENTS:
            arguments = cursor.value()
        else:
            cursor.expect(part)
    if not isinstance(arguments, dict):
        raise MismatchError
    return [(name, arguments)]


def _call_in(value: object, form: CallForm, functions: Mapping[str, Schema]) -> Call:
    if form.keys and isinstance(value, dict):
        name, keys = value.get(form.keys[0]), [form.keys[1], "arguments", "parameters"]
        lacking: object = {} if form.opening.strip() and len(value) == 1 else None
        arguments = next((value[key] for key in keys if key in value), lacking)
        arguments = _whole_value(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and name in functions and isinstance(arguments, dict):
            return name, arguments
    raise MismatchError


def _whole_value(text: str) -> Any:
    cursor = Cursor(text, 0, True)
    value = cursor.value()
    if text[cursor.at :].strip():
        raise MismatchError
    return value


def _read_pairs(cursor: Cursor, form: CallForm, pairs: Pairs, typed: Callable[[str, str], Any]) -> dict[str, Any]:
    end = "".join(atoms(form.suffix)[:1])  # Without it, the call may have been cut off between two arguments.
    if cursor.sees(pairs.empty + end) and (end or not cursor.sees(pairs.first)):
        cursor.expect(pairs.empty)
        return {}
    cursor.expect(pairs.first)
    arguments = {}
    while True:
        key = cursor.until(atoms(pairs.other_opening)[0]).strip()
        if pairs.quote:
            cursor.expect(pairs.other_opening)
            arguments[key] = cursor.value(pairs.quote)
        else:
            is_string = cursor.take(pairs.string_opening)
            cursor.expect("" if is_string else pairs.other_opening)
            text = _read_between_tags(cursor, pairs, end)
            is_marked = pairs.string_opening != pairs.other_opening
            arguments[key] = text if is_string and is_marked else typed(key, text)
        if not cursor.take(pairs.between):
            cursor.expect(pairs.last)
            if not cursor.sees(end):
                raise MismatchError
            return arguments


def _read_between_tags(cursor: Cursor, pairs: Pairs, end: str) -> str:
    """Read a value up to its closing tag. The tag counts only if the call goes on after it, as a value may quote it."""
    start, closing = cursor.at, pairs.string_closing.lstrip()
    while True:
        cursor.until(closing)
        text = cursor.text[start : cursor.at]
        cursor.expect(closing)
        if cursor.sees(pairs.between) or cursor.sees(pairs.last + end):
            leading = pairs.string_opening.removeprefix(pairs.string_opening.rstrip())
            return text.removeprefix(leading).removesuffix(pairs.string_closing.removesuffix(closing))


def _typed(parameters: Schema, prefers_strings: bool, key: str, text: str) -> Any:
    """Convert a value that was written between tags. Only the schema tells the string "12" from the number."""
    with contextlib.suppress(MismatchError):
        value, types = _whole_value(text), types_of(key, parameters)
        is_listed = type_name(value) in types and (value is None or not prefers_strings)
        if not isinstance(value, str) and ("string" not in types or is_listed):
            return value
    return text
