"""Let a model answer questions, and count the answers that differ from another model's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from taut.errors import InputError
from taut.lm.generate.engine import Engine, Feed
from taut.lm.measure.evaluation import log_softmax
from taut.lm.measure.questions import Question
from taut.lm.models.source import Source
from taut.lm.text.tokenizer import Tokenizer
from taut.report.progress import Advance

_BATCH_TOKENS = 256


@dataclass(frozen=True)
class Encoded:
    question: Question
    prompt: list[int]
    choices: list[list[int]]

    @property
    def length(self) -> int:
        """Return the most tokens that the model reads. It need not read a choice's last."""
        return len(self.prompt) + max(map(len, self.choices)) - 1


@dataclass(frozen=True)
class Answer:
    given: tuple[int, ...]  # Holds the choice's number, or a continuation's top tokens up to the first that is wrong.
    is_right: bool


def encode_questions(questions: Sequence[Question], source: Source) -> list[Encoded]:
    """Encode the questions, and refuse one that is too long before any is answered."""
    tokenizer, encoded = Tokenizer(source.folder, source.plan.vocabulary), []
    for question in questions:
        prompt = tokenizer.encode(question.prompt, add_special_tokens=False)
        wholes = [tokenizer.encode(question.prompt + choice, add_special_tokens=False) for choice in question.choices]
        # A token may span the prompt's end, and then counts with the choice.
        while prompt and any(whole[: len(prompt)] != prompt or whole == prompt for whole in wholes):
            prompt.pop()
        choices, prompt = [whole[len(prompt) :] for whole in wholes], tokenizer.opening + prompt
        if (length := len(prompt) + max(map(len, choices))) > source.plan.context:
            raise InputError(
                f"{question.place}, has {length:,} tokens; expected at most {source.plan.context:,}, the context of "
                f"{source.name}. Shorten that question, or remove it."
            )
        if not prompt or not all(choices):
            raise InputError(f"{question.place}, has no token before its answer, or none in it. Lengthen it.")
        encoded.append(Encoded(question, prompt, choices))
    return encoded


def encode_for_both(questions: Sequence[Question], model: Source, reference: Source) -> list[list[Encoded]]:
    """Encode the questions for each model. Answers are compared by their tokens, so those must be the same."""
    ours = encode_questions(questions, model)
    theirs = ours if reference is model else encode_questions(questions, reference)
    for own, other in zip(ours, theirs, strict=True):
        if own.choices != other.choices:
            raise InputError(
                f"{model.name} and {reference.name} split {own.question.place} into different tokens. "
                "Give the model that it was compressed from as the reference."
            )
    return [ours, theirs]


def answer_questions(engine: Engine, questions: Sequence[Encoded], advance: Advance) -> list[Answer]:
    """Pick the choice with the highest log-probability for each character, as lm-evaluation-harness's acc_norm does."""
    answers: list[Answer] = []
    advance(0.0)
    for batch in _batches(questions):
        prompts = [Feed(engine.new_sequence(), each.prompt[:-1], 0) for each in batch]
        for each, feed in zip(batch, prompts, strict=True):
            feed.sequence.prompt_length = len(each.prompt)
        if unread := [feed for feed in prompts if feed.tokens]:
            engine.forward(*unread)
        feeds = [
            Feed(read.sequence.fork(), [each.prompt[-1], *choice[:-1]], len(choice))
            for each, read in zip(batch, prompts, strict=True)
            for choice in each.choices
        ]
        rows = iter(np.split(log_softmax(engine.forward(*feeds), engine), [*accumulate(feed.wanted for feed in feeds)]))
        answers += [_answer(each, [next(rows) for _ in each.choices]) for each in batch]
        advance(len(answers) / len(questions))
    return answers


def _batches(questions: Sequence[Encoded]) -> Iterator[list[Encoded]]:
    batch, tokens = list[Encoded](), 0
    for each in questions:
        batch.append(each)
        if (tokens := tokens + len(each.prompt) + sum(map(len, each.choices))) >= _BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


def _answer(encoded: Encoded, log_probabilities: list[np.ndarray]) -> Answer:
    if len(encoded.choices) == 1:
        top = log_probabilities[0].argmax(axis=1)
        wrong = np.flatnonzero(top != encoded.choices[0])
        return Answer(tuple(top[: wrong[0] + 1 if len(wrong) else None].tolist()), not len(wrong))
    scores = [
        rows[np.arange(len(tokens)), tokens].sum(dtype=np.float64) / len(text.strip())
        for rows, tokens, text in zip(log_probabilities, encoded.choices, encoded.question.choices, strict=True)
    ]
    best = int(np.argmax(scores))
    return Answer((best,), best == encoded.question.right)


def summarize(answers: Sequence[Answer], expected: Sequence[Answer] | None) -> dict[str, float]:
    """Return the accuracy, and how the answers differ from a reference's."""
    facts = {"questions": len(answers), "accuracy": sum(answer.is_right for answer in answers) / len(answers)}
    if expected is None:
        return facts
    pairs = [*zip(answers, expected, strict=True)]
    return facts | {
        "reference_accuracy": sum(answer.is_right for answer in expected) / len(expected),
        "changed_answers": sum(ours != theirs for ours, theirs in pairs),
        "now_wrong": sum(theirs.is_right and not ours.is_right for ours, theirs in pairs),
        "now_right": sum(ours.is_right and not theirs.is_right for ours, theirs in pairs),
    }
