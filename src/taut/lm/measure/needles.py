"""Test retrieval from a long context, as a needle in a haystack: hide codes in a text, and ask for each one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from taut.errors import InputError, check_integer
from taut.lm.generate.engine import Feed
from taut.lm.measure.evaluation import Subject
from taut.lm.state.offloaded import LAST_EXACT
from taut.lm.text.prompts import Prompts

_PLACES = [
    "harbour",
    "orchard",
    "library",
    "glacier",
    "theatre",
    "vineyard",
    "lighthouse",
    "market",
    "bakery",
    "observatory",
    "canyon",
    "monastery",
    "foundry",
    "aquarium",
    "stadium",
    "windmill",
]
MOST_NEEDLES = len(_PLACES)
_GAP = "\0"


@dataclass(frozen=True)
class Haystack:
    tokens: list[int]
    questions: list[tuple[list[int], list[int]]]  # Each continues the tokens, and has an answer.


def hide_needles(prompts: Prompts, filler: list[int], count: int) -> Haystack:
    """Hide the same codes every time, at even depths. With a question and its answer, the text fits in the filler."""
    check_integer("needles", count, 1, MOST_NEEDLES)

    def encode(text: str) -> list[int]:
        return prompts.tokenizer.encode(text, add_special_tokens=False)

    needles, questions, opening = [], [], prompts.tokenizer.opening
    for place, code in zip(_PLACES, np.random.default_rng(0).integers(10**5, 10**6, count).tolist(), strict=False):
        start, question = f"The secret code of the {place} is", f"\n\nWhat is the secret code of the {place}?"
        if prompts.template:
            before, _, question = prompts.template.render([{"role": "user", "content": _GAP + question}]).partition(
                _GAP
            )
            opening = encode(before)
        else:
            question += "\n"
        asked, whole = encode(question + start), encode(f"{question}{start} {code}")
        needles.append(encode(f" {start} {code}. "))
        questions.append((asked, whole[len(asked) :]))
    room = len(filler) - len(opening) - sum(map(len, needles)) - max(len(a) + len(b) for a, b in questions)
    if room < count:
        raise InputError(
            f"{count} needles and a question take {len(filler) - room:,} tokens, and the context is {len(filler):,}. "
            "Raise --context, or lower --needles."
        )
    # Every needle lies before the last tokens, which most methods keep as they are.
    tail, tokens = min(LAST_EXACT, room // 2), [*opening]
    filler = filler[len(filler) - room :]
    cuts = [(2 * number + 1) * (room - tail) // (2 * count) for number in range(count)]
    for start_at, stop_at, needle in zip([0, *cuts], [*cuts, room], [*needles, []], strict=True):
        tokens += filler[start_at:stop_at] + needle
    return Haystack(tokens, questions)


def needles_found(subject: Subject, haystack: Haystack, advance: Callable[[float], None]) -> int:
    """Count the needles whose whole code greedy decoding would give. Eviction sees each question on its own."""
    advance(0.0)
    read, found = subject.read(haystack.tokens, len(haystack.tokens) + min(len(q) for q, _ in haystack.questions)), 0
    for number, (question, answer) in enumerate(haystack.questions, 1):
        sequence = read.fork()
        sequence.prompt_length = len(haystack.tokens) + len(question)
        found += (
            subject.engine.forward(Feed(sequence, question + answer[:-1], len(answer))).argmax(axis=1).tolist()
            == answer
        )
        advance(number / len(haystack.questions))
    return found
