"""Read a file of questions: multiple choice as in ARC and HellaSwag, or a passage's last words as in LAMBADA."""

import re
import string
import unicodedata
import warnings
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from taut.errors import InputError, TautWarning, check_integer
from taut.lm.documents.files import read_records
from taut.lm.documents.omissions import Omissions
from taut.lm.documents.records import checked_text

_ANSWER_FIELDS = ("gold", "answer", "answerkey", "label")
_SYNONYMS = {"ctx": "context", "passage": "context", "endings": "choices", "options": "choices"}
_CONTRACTION = re.compile("['\u2019](s|t|d|m|ll|re|ve)\\b")
_LETTERS = string.ascii_lowercase
_LEAST_TO_SUSPECT = 20  # Among this many questions, the first choice is all but sure to be right somewhere.
_EXPECTED = (
    'an object like {"question": "...", "choices": ["...", "..."], "answer": 0}, or like '
    '{"context": "...", "continuation": "..."}'
)


@dataclass(frozen=True)
class Question:
    place: str  # Errors name the question by this.
    prompt: str
    choices: tuple[str, ...]  # A single one is a continuation, which the model must produce by itself.
    right: int = 0


def read_questions(path: Path, limit: int | None) -> list[Question]:
    if limit is not None:
        check_integer("limit", limit, 1)
    unused: set[str] = set()
    questions = [_question(place, record, unused) for place, record in islice(read_records(path), limit)]
    if not questions:
        raise InputError(f"{path} holds no questions. Give a file of JSON Lines, each {_EXPECTED}.")
    omissions = Omissions()
    for name in sorted(unused):
        omissions.add(f"These fields of {path} are not used", name)
    omissions.warn()
    rights = [each.right for each in questions if len(each.choices) > 1]
    if len(rights) >= _LEAST_TO_SUSPECT and min(rights) == 1:
        problem = f"No answer in {path} is the first choice. If its answers count from 1, make them count from 0."
        warnings.warn(problem, TautWarning, stacklevel=2)
    return questions


def _question(place: str, record: object, unused: set[str]) -> Question:
    if not isinstance(record, dict):
        raise InputError(f"{place}, is {record!r:.100}; expected {_EXPECTED}. Correct it.")
    right, is_exact = 0, False
    match _usual_fields(record):
        case {"question": str(given), "choices": listed, **rest}:
            passage = f"{rest.pop('context').rstrip()}\n" if isinstance(rest.get("context"), str) else ""
            prompt = f"{passage.lstrip()}Question: {given.rstrip()}\nAnswer:"
            choices, right = _choices(place, listed, rest)
        case {"query": str(given), "choices": listed, **rest} | {"context": str(given), "choices": listed, **rest}:
            prompt, (choices, right) = given.rstrip(), _choices(place, listed, rest)
            if prompt.startswith("Question:") and not prompt.endswith("Answer:"):
                prompt += "\nAnswer:"
        case {"context": str(given), "continuation": str(ending), **rest}:
            prompt, choices = given, [ending]
        case {"prompt": str(given), "completion": str(ending), **rest}:
            prompt, choices, is_exact = given, [ending], True
        case {"text": str(text), **rest} if " " in text.strip() and rest.keys().isdisjoint(_ANSWER_FIELDS):
            given, _, ending = text.rstrip().rpartition(" ")
            prompt, choices, is_exact = given, [f" {ending}"], True
        case _:
            raise InputError(f"{place}, has the fields {[*record]!r:.100}; expected {_EXPECTED}. Rename or add some.")
    if not all(text.strip() for text in (given, *choices)):
        raise InputError(f"{place}, has an empty question, context or choice. Correct it.")
    unused |= {name for name, value in rest.items() if value and isinstance(value, str | list | dict)}
    if not is_exact:
        prompt, choices = prompt.rstrip(" "), [_with_space(prompt, choice) for choice in choices]
    return Question(place, checked_text(prompt, place), tuple(checked_text(own, place) for own in choices), right)


def _usual_fields(record: dict[Any, Any]) -> dict[str, Any]:
    """Give a record's fields their usual names, and turn the other ways to list choices into `choices`."""
    fields = {str(name).strip().lower(): value for name, value in record.items()}
    for name, usual in _SYNONYMS.items():
        if name in fields and usual not in fields:
            fields[usual] = fields.pop(name)
    match fields:
        case {"question": {"stem": stem, "choices": [*listed]}} if all(isinstance(own, dict) for own in listed):
            choices = {key: [own.get(key) for own in listed] for key in ("text", "label")}
            fields |= {"question": stem, "choices": choices}
        case {"a": _, "b": _} if "choices" not in fields:
            fields["choices"] = [fields.pop(letter) for letter in [*takewhile(fields.__contains__, _LETTERS)]]
    return fields


def _with_space(prompt: str, choice: str) -> str:
    """Put the space between the two before the choice, as tokenizers have it. Data sets leave out one between words."""
    if spaces := prompt[len(prompt.rstrip(" ")) :]:
        return spaces + choice
    is_joined = choice[0].isspace() or prompt[-1].isspace() or prompt[-1] in "([{/" or choice[0] in ".,;:!?)]}"
    is_joined |= prompt[-1] == "-" and prompt[-2:-1].isalnum()
    is_joined |= bool(_CONTRACTION.match(choice))
    is_joined |= any(unicodedata.east_asian_width(letter) in ("W", "F") for letter in (prompt[-1], choice[0]))
    return choice if is_joined else f" {choice}"


def _choices(place: str, listed: Any, rest: dict[str, Any]) -> tuple[list[str], int]:
    """Return the choices and the number of the right one, whose field is taken out of `rest`."""
    texts, labels = (listed.get("text"), listed.get("label")) if isinstance(listed, dict) else (listed, None)
    if not (isinstance(texts, list) and len(texts) > 1 and all(type(text) in (str, int, float) for text in texts)):
        raise InputError(f"{place}, has the choices {listed!r:.60}; expected a list of two or more texts. Correct it.")
    labels = [str(label).lower() for label in (labels if isinstance(labels, list) else _LETTERS)][: len(texts)]
    field = next((name for name in _ANSWER_FIELDS if name in rest), "")
    answer = rest.pop(field, None)
    spelled = str(answer).strip().lower().removesuffix(".0")
    if answer is None or spelled in ("", "-1"):
        raise InputError(
            f"{place}, has no answer; expected one in a field named gold, answer, answerKey or label. "
            "If this is a test split, give one that has its answers."
        )
    # ARC labels some choices 1 to 4. Its answerKey is a label, and a converted file's gold is a place.
    numbers = [str(number) for number in range(len(texts))]
    readings = [own.index(spelled) for own in (labels, numbers) if spelled in own]
    if len({*readings}) == 1 or (readings and field in ("answerkey", "gold")):
        return [f" {str(text).strip()}" for text in texts], readings[-1 if field == "gold" else 0]
    if readings:
        raise InputError(
            f"{place}, has the {field} {answer!r}, which may be a label or a place counted from 0. "
            "Name the field answerKey for a label, or gold for a place."
        )
    raise InputError(
        f"{place}, has the {field} {answer!r:.40}; expected a number from 0 to {len(texts) - 1} or one of "
        f"{', '.join(labels).upper():.60}. Correct it."
    )
