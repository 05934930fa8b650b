"""How far one model's predictions are from another's, by the protocol of llama.cpp's llama-perplexity."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from taut.errors import InputError, ModelError, check_integer
from taut.kernels.cpu import Cpu
from taut.lm.engine import Engine, Feed
from taut.lm.source import Source
from taut.lm.tokenizer import Tokenizer
from taut.store.text import read_text

CHUNK_TOKENS = 512
_LEAST_LOG_PROBABILITY = -16  # llama.cpp leaves out the terms below this.


@dataclass(frozen=True)
class Quality:
    kl: float  # Mean KL divergence from the reference, in nats.
    kl_standard_error: float
    top1_agreement: float  # The share of positions at which both models rank the same token first.
    perplexity: float
    reference_perplexity: float
    scored_tokens: int


def cut_chunks(tokens: list[int], opening: list[int], size: int) -> list[list[int]]:
    """Whole chunks. A model that expects a BOS gets one in place of each chunk's first token."""
    tokens = opening + tokens
    return [opening + tokens[start + len(opening) : start + size] for start in range(0, len(tokens) - size + 1, size)]


def log_probabilities(engine: Engine, chunk: list[int]) -> np.ndarray:
    """For the tokens of the chunk's second half, starting from an empty cache."""
    wanted = len(chunk) - len(chunk) // 2 - 1
    return _log_softmax(engine.forward(Feed(engine.new_sequence(), chunk[:-1], wanted)), engine)


def compare(model: Engine, reference: Engine, chunks: Sequence[list[int]], advance: Callable[[float], None]) -> Quality:
    return score(model, partial(log_probabilities, reference), chunks, advance)


def score(
    model: Engine,
    expected: Callable[[list[int]], np.ndarray],
    chunks: Sequence[list[int]],
    advance: Callable[[float], None],
) -> Quality:
    """`expected` gives the reference's `log_probabilities` of a chunk."""
    scores = []
    advance(0.0)
    for number, chunk in enumerate(chunks, 1):
        targets = chunk[len(chunk) // 2 + 1 :]
        for q, p, target in zip(log_probabilities(model, chunk), expected(chunk), targets, strict=True):
            counted = p > _LEAST_LOG_PROBABILITY
            kl = (np.exp(p[counted]) * (p[counted] - q[counted])).sum(dtype=np.float64)
            scores.append((kl, p.argmax() == q.argmax(), -q[target], -p[target]))
        advance(number / len(chunks))
    table = np.array(scores, np.float64)
    mean_kl, agreement, loss, reference_loss = table.mean(axis=0).tolist()
    error = float(table[:, 0].std()) / math.sqrt(max(1, len(table) - 1))
    return Quality(mean_kl, error, agreement, math.exp(min(loss, 700)), math.exp(min(reference_loss, 700)), len(table))


def _log_softmax(logits: np.ndarray, engine: Engine) -> np.ndarray:
    """In place."""
    if not np.isfinite(logits).all():
        raise ModelError(f"{engine.weights.checkpoint.entry} gives logits that are not finite. Check its weights.")
    for row in logits:
        row -= row.max()
        row -= np.log(np.exp(np.maximum(row, -80)).sum(dtype=np.float64))
    return logits


def evaluate(
    model: Source, reference: Source, text: Path, chunks: int | None, cpu: Cpu, advance: Callable[[float], None]
) -> Quality:
    scored = read_chunks(model, reference, text, chunks)
    return compare(
        Engine(model.plan, model.weights, cpu), Engine(reference.plan, reference.weights, cpu), scored, advance
    )


def read_chunks(model: Source, reference: Source, text: Path, chunks: int | None) -> list[list[int]]:
    """`chunks` defaults to 16, or to as many as the text has."""
    if chunks is not None:
        check_integer("chunks", chunks, 1)
    if model.plan.vocabulary != reference.plan.vocabulary:
        raise InputError(
            f"{model.name} has a vocabulary of {model.plan.vocabulary} tokens and {reference.name} one of "
            f"{reference.plan.vocabulary}. Give the model that it was compressed from as the reference."
        )
    size = max(3, min(CHUNK_TOKENS, model.plan.context, reference.plan.context))
    # No tokenizer averages 32 characters a token, and a long file need not be encoded whole.
    content = read_text(text)[: 32 * size * ((chunks or 16) + 1)]
    tokenizers = [Tokenizer(source.folder, source.plan.vocabulary) for source in (model, reference)]
    tokens, reference_tokens = (tokenizer.encode(content, add_special_tokens=False) for tokenizer in tokenizers)
    if tokens != reference_tokens:
        raise InputError(
            f"{model.name} and {reference.name} split {text} into different tokens. "
            "Give the model that it was compressed from as the reference."
        )
    available = cut_chunks(tokens, tokenizers[0].opening, size)
    if len(available) < (chunks or 1):
        raise InputError(
            f"{text} has {len(tokens):,} tokens, enough for {len(available)} of the {chunks or 1} chunks of {size} "
            "that are needed. Give a longer text, or ask for fewer chunks."
        )
    return available[: chunks or 16]
