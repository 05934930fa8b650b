"""What the policies that evict tokens have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from taut.kernels.device import PAGE_SLOTS
from taut.lm.state.layout import Layer
from taut.lm.state.sequence import Sequence


class Retention(ABC):
    """Has a turn where the prompt ends and after each page's worth of the reply, however the tokens arrive."""

    observed: int  # The last queries that it needs to see; at most PAGE_SLOTS.

    def __init__(self, budget: int | None) -> None:
        self.budget = budget

    def next_turn(self, sequence: Sequence, length: int) -> int | None:
        """The first one after `length` tokens. A sequence within its budget has none."""
        if (prompt := sequence.prompt_length) is None:
            return None
        length = max(length, self.budget or 0)
        return prompt if length < prompt else length + PAGE_SLOTS - (length - prompt) % PAGE_SLOTS

    def after(self, sequence: Sequence, queries: np.ndarray) -> None:
        """Takes the queries of the tokens that were just read."""
        sequence.queries.extend(query.copy() for query in queries[-self.observed :])
        while len(sequence.queries) > self.observed:
            sequence.queries.popleft()
        if self.next_turn(sequence, len(sequence.tokens) - 1) == len(sequence.tokens):
            with np.errstate(all="ignore"):  # Sampling reports a model that is not finite.
                self.apply(sequence, np.array(sequence.queries))
            sequence.queries.clear()

    @abstractmethod
    def apply(self, sequence: Sequence, queries: np.ndarray) -> None: ...


def global_layers(sequence: Sequence) -> list[Layer]:
    """A layer with a sliding window reads few tokens anyway, and is left alone."""
    return [layer for layer in sequence.layout.layers if not layer.step.window]


def each_table(sequence: Sequence, queries: np.ndarray) -> Iterator[tuple[Layer, slice, np.ndarray]]:
    """With its queries, as [query head][token][dimension]."""
    for layer in global_layers(sequence):
        heads = layer.step.heads
        by_head = queries[:, layer.observed].reshape(len(queries), heads.kv, -1, heads.size).transpose(1, 2, 0, 3)
        for table, own in enumerate(by_head, layer.tables.start):
            yield layer, slice(table, table + 1), own
        sequence.pool.trim()


def attention_shares(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """[query head][token][key], for queries that belong to the last keys."""
    heads, count, size = queries.shape
    scores = (queries.reshape(-1, size) @ keys.T).reshape(heads, count, len(keys))
    scores[..., -count:] += np.triu(np.full((count, count), -np.inf, np.float32), 1)
    scores -= scores.max(axis=-1, keepdims=True)
    shares = np.exp2(np.maximum(scores, -60, out=scores), out=scores)
    shares /= shares.sum(axis=-1, keepdims=True)
    return np.asarray(shares)
