"""Read a file of questions: multiple choice as in ARC and MMLU, or a passage's last words as in LAMBADA."""

import string
import unicodedata
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from taut.errors import InputError, check_integer
from taut.lm.documents.files import json_records
from taut.lm.documents.omissions import Omissions
from taut.lm.documents.records import checked_text

_ANSWER_FIELDS = ("gold", "answer", "answerKey", "label")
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
    questions = [_question(place, record, unused) for place, record in islice(json_records(path), limit)]
    if not questions:
        raise InputError(f"{path} holds no questions. Give a file of JSON Lines, each {_EXPECTED}.")
    omissions = Omissions()
    for name in sorted(unused):
        omissions.add(f"These fields of {path} are not used", name)
    omissions.warn()
    return questions


def _question(place: str, record: object, unused: set[str]) -> Question:
    match record:
        case {"context": str(context), "continuation": str(ending), **rest} if "choices" not in rest:
            prompt, choices, right = context, [ending], 0
        case {"query": str(query), "choices": listed, **rest}:
            prompt, (choices, right) = f"{query.rstrip()}\nAnswer:", _choices(place, listed, rest)
        case {"question": str(query), "choices": listed, **rest}:
            prompt, (choices, right) = f"Question: {query.rstrip()}\nAnswer:", _choices(place, listed, rest)
        case _:
            raise InputError(f"{place}, is {record!r:.100}; expected {_EXPECTED}. Correct it.")
    if not all(text.strip() for text in (prompt, *choices)):
        raise InputError(f"{place}, has an empty context or choice. Correct it.")
    unused |= {str(name) for name, value in rest.items() if value and isinstance(value, str | list | dict)}
    endings = [checked_text(_with_space(prompt, choice), place) for choice in choices]
    return Question(place, checked_text(prompt.rstrip(" "), place), tuple(endings), right)


def _with_space(prompt: str, choice: str) -> str:
    """Put the space between the two before the choice, as tokenizers have it. Data sets leave out one between words."""
    if spaces := prompt[len(prompt.rstrip(" ")) :]:
        return spaces + choice
    is_joined = choice[0].isspace() or prompt[-1].isspace() or prompt[-1] in "([{" or choice[0] in ".,;:!?)]}"
    is_joined |= any(unicodedata.east_asian_width(letter) in ("W", "F") for letter in (prompt[-1], choice[0]))
    return choice if is_joined else f" {choice}"


def _choices(place: str, listed: Any, rest: dict[Any, Any]) -> tuple[list[str], int]:
    """Return the choices and the number of the right one, whose field is taken out of `rest`."""
    texts, labels = (listed.get("text"), listed.get("label")) if isinstance(listed, dict) else (listed, None)
    if not (isinstance(texts, list) and len(texts) > 1 and all(type(text) in (str, int, float) for text in texts)):
        raise InputError(f"{place}, has the choices {listed!r:.60}; expected a list of two or more texts. Correct it.")
    labels = [*map(str, labels if isinstance(labels, list) else string.ascii_uppercase)][: len(texts)]
    field = next((name for name in _ANSWER_FIELDS if name in rest), None)
    answer = rest.pop(field, None)
    choices = [f" {str(text).strip()}" for text in texts]
    if type(answer) in (str, int) and str(answer) in labels:
        return choices, labels.index(str(answer))
    if type(answer) is int and 0 <= answer < len(texts):
        return choices, answer
    raise InputError(
        f"{place}, has {f'the {field} {answer!r:.40}' if field else 'no answer'}; expected a number from 0 to "
        f"{len(texts) - 1} or one of {', '.join(labels):.60}, in a field named "
        f"{' or '.join(_ANSWER_FIELDS)}. Correct it."
    )
