"""Measure how far one model's predictions are from another's, by the protocol of llama.cpp's llama-perplexity."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from taut.errors import InputError, ModelError, check_integer
from taut.lm.calibration.chunks import CHUNK_TOKENS, cut_chunks
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.prefix_cache import run_through
from taut.lm.models.source import Source
from taut.lm.state import sequence
from taut.lm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from taut.lm.state.kvtc import Codec

_LEAST_LOG_PROBABILITY = -16  # llama.cpp leaves out the terms below this.


@dataclass(frozen=True)
class Quality:
    kl: float  # This is the mean KL divergence from the reference, in nats.
    kl_standard_error: float
    top1_agreement: float  # At this share of the positions, both models rank the same token first.
    perplexity: float
    reference_perplexity: float
    scored_tokens: int


@dataclass(frozen=True)
class Subject:
    """The subject of a measurement is an engine. With a codec, every prompt is offloaded and restored first."""

    engine: Engine
    codec: "Codec | None" = None

    def read(self, tokens: list[int], prompt_length: int) -> sequence.Sequence:
        read, restored = self.engine.new_sequence(), self.engine.new_sequence()
        read.prompt_length, restored.prompt_length = prompt_length + bool(self.codec), prompt_length
        # An eviction policy must see the queries of the prompt's last tokens, so those run again after a restore.
        tail = self.engine.prompt_tail
        kept = min(len(tokens), max(0, prompt_length - tail)) if tail > 1 else len(tokens)
        if self.codec and self.engine.recurrent and kept:
            self.engine.forward(Feed(read, tokens[:kept], 0))
            read.snapshot()
        self.engine.forward(Feed(read, tokens[len(read.tokens) :], 0))
        if not self.codec:
            return read
        offloaded = run_through(self.codec.offload(read))
        del read
        run_through(self.codec.restore(offloaded, restored, kept))
        self.engine.forward(Feed(restored, tokens[kept:], 0))
        return restored


def scored_count(chunk: list[int]) -> int:
    """Return how many tokens are scored: the second half of a usual chunk, and no more of a longer one."""
    size = min(len(chunk), CHUNK_TOKENS)
    return size - size // 2 - 1


def log_probabilities(engine: Engine, chunk: list[int], codec: "Codec | None" = None) -> np.ndarray:
    """Return the log-probabilities at the chunk's scored tokens. What comes before them is the prompt."""
    wanted = scored_count(chunk)
    prompt = chunk[: -wanted - 1]
    read = Subject(engine, codec).read(prompt, len(prompt))
    return log_softmax(engine.forward(Feed(read, chunk[len(prompt) : -1], wanted)), engine)


def kl_divergences(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the KL divergence for each row of log-probabilities."""

    def of_row(q: np.ndarray, p: np.ndarray) -> np.float64:
        counted = p > _LEAST_LOG_PROBABILITY
        return np.float64((np.exp(p[counted]) * (p[counted] - q[counted])).sum(dtype=np.float64))

    return np.array([*map(of_row, found, expected)])


def compare(model: Engine, reference: Engine, chunks: Sequence[list[int]], advance: Callable[[float], None]) -> Quality:
    return score(model, partial(log_probabilities, reference), chunks, advance)


def score(
    model: Engine,
    expected: Callable[[list[int]], np.ndarray],
    chunks: Sequence[list[int]],
    advance: Callable[[float], None],
    codec: "Codec | None" = None,
) -> Quality:
    """Score a model on the chunks. `expected` gives the reference's `log_probabilities` of a chunk."""

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        advance(0.0)
        for number, chunk in enumerate(chunks, 1):
            yield log_probabilities(model, chunk, codec), expected(chunk)
            advance(number / len(chunks))

    return quality_of(pairs(), chunks)


def perplexity_of(model: Engine, chunks: Sequence[list[int]], advance: Callable[[float], None]) -> tuple[float, int]:
    """Return a model's perplexity on the chunks, and the number of tokens that were scored."""

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for number, chunk in enumerate(chunks):
            advance(number / len(chunks))
            yield (rows := log_probabilities(model, chunk)), rows
        advance(1.0)

    quality = quality_of(pairs(), chunks)
    return quality.perplexity, quality.scored_tokens


def _first_tokens(rows: np.ndarray, count: int) -> np.ndarray:
    """Return log-probabilities over only the first tokens, for a model whose embedding is padded further."""
    if count == rows.shape[1]:
        return rows
    return np.asarray(rows[:, :count] - np.logaddexp.reduce(rows[:, :count], axis=1, keepdims=True, dtype=np.float64))


def quality_of(pairs: Iterable[tuple[np.ndarray, np.ndarray]], chunks: Sequence[list[int]]) -> Quality:
    """Sum up a model's and its reference's `log_probabilities`, of which there is a pair for each chunk."""
    scores: list[tuple[float, ...]] = []
    for pair, chunk in zip(pairs, chunks, strict=True):
        q, p = (_first_tokens(rows, min(each.shape[1] for each in pair)) for rows in pair)
        targets = chunk[-scored_count(chunk) :]
        rows, same = np.arange(len(targets)), p.argmax(axis=1) == q.argmax(axis=1)
        scores += zip(kl_divergences(q, p), same, -q[rows, targets], -p[rows, targets], strict=True)
    table = np.array(scores, np.float64)
    mean_kl, agreement, loss, reference_loss = table.mean(axis=0).tolist()
    error = float(table[:, 0].std()) / math.sqrt(max(1, len(table) - 1))
    return Quality(mean_kl, error, agreement, math.exp(min(loss, 700)), math.exp(min(reference_loss, 700)), len(table))


def log_softmax(logits: np.ndarray, model: Engine | Source) -> np.ndarray:
    """Turn logits into log-probabilities, in place."""
    if not np.isfinite(logits).all():
        raise ModelError(f"{model.weights.checkpoint.entry} gives logits that are not finite. Check its weights.")
    for row in logits:
        row -= row.max()
        row -= np.log(np.exp(np.maximum(row, -80)).sum(dtype=np.float64))
    return logits


def read_chunks(
    model: Source, reference: Source, text: Path, chunks: int | None, context: int | None = None
) -> list[list[int]]:
    """Cut a text into chunks to score on. By default there are up to 16, or up to 4 of a longer `context`."""
    from taut.lm.documents.reading import read_first_documents
    from taut.lm.documents.tokens import encode_documents, template_for

    if chunks is not None:
        check_integer("chunks", chunks, 1)
    tokenizers = [Tokenizer(source.folder, source.plan.vocabulary) for source in (model, reference)]
    # A GGUF file may lack the rows that only pad an embedding, and may put its first space in other places.
    is_converted = bool(model.gguf or reference.gguf) and all(a.has_tokens_of(b) for a, b in permutations(tokenizers))
    if model.plan.vocabulary != reference.plan.vocabulary and not is_converted:
        raise InputError(
            f"{model.name} has a vocabulary of {model.plan.vocabulary} tokens and {reference.name} one of "
            f"{reference.plan.vocabulary}. Give the model that it was compressed from as the reference."
        )
    most = max(3, min(model.plan.context, reference.plan.context))
    if context is not None:
        check_integer("context", context, 3, most)
    size = context or min(CHUNK_TOKENS, most)
    usual = 16 if size <= CHUNK_TOKENS else 4
    # No tokenizer averages 32 characters a token, and a long file need not be encoded whole.
    documents = read_first_documents(text, 32 * size * ((chunks or usual) + 1))
    template = template_for(documents, tokenizers[0])
    tokens, reference_tokens = (encode_documents(documents, tokenizer, template) for tokenizer in tokenizers)
    if tokens != reference_tokens and not is_converted:
        raise InputError(
            f"{model.name} and {reference.name} split {text} into different tokens. "
            "Give the model that it was compressed from as the reference."
        )
    if max(tokens, default=0) >= reference.plan.vocabulary:
        raise InputError(f"{text} has the token {max(tokens)}, which {reference.name} lacks. Use another text.")
    available = cut_chunks(tokens, tokenizers[0].opening, size)
    if len(available) < (chunks or 1):
        raise InputError(
            f"{text} has {len(tokens):,} tokens, enough for {len(available)} of the {chunks or 1} chunks of {size} "
            "that are needed. Give a longer text, or ask for fewer chunks."
        )
    return available[: chunks or usual]
