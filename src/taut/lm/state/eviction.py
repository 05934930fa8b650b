"""Define what the policies that evict tokens from the KV cache have in common."""

import copy
import math
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import Self

import numpy as np

from taut.kernels.device import PAGE_SLOTS
from taut.lm.state.kv_pages import KvPages
from taut.lm.state.layout import Layer
from taut.lm.state.sequence import UNLIMITED, Sequence, State


class Eviction(State):
    """This is an eviction policy at work on one sequence.

    It runs where the prompt ends, and after each page's worth of the reply. Batches are split at those lengths, so the
    result does not depend on how the tokens arrive.
    """

    observed: int  # It needs the queries of this many of the last tokens, at most PAGE_SLOTS.

    def __init__(self, budget: int | None) -> None:
        self.budget = budget
        self.evicted_at = 0  # The policy last acted at this length.
        self._queries: deque[np.ndarray] = deque(maxlen=self.observed)

    @abstractmethod
    def evict(self, sequence: Sequence, queries: np.ndarray) -> None:
        """Apply the policy, and set `evicted_at` if it acted."""

    def _next_run(self, sequence: Sequence, length: int) -> int | None:
        """Return the first length beyond `length` at which the policy runs. It never runs within the budget."""
        if (prompt := sequence.prompt_length) is None:
            return None
        length = max(length, self.budget or 0)
        return prompt if length < prompt else length + PAGE_SLOTS - (length - prompt) % PAGE_SLOTS

    def batch_limit(self, sequence: Sequence) -> int:
        run = self._next_run(sequence, len(sequence.tokens))
        return run - len(sequence.tokens) if run else UNLIMITED

    def draft_limit(self, sequence: Sequence) -> int:
        """Allow only draft tokens whose queries the policy would not see."""
        run = self._next_run(sequence, len(sequence.tokens))
        return run - self.observed - len(sequence.tokens) - 1 if run and not self.evicted_at else 0

    def observes(self, sequence: Sequence, start: int, count: int) -> bool:
        """Say whether the policy needs the queries of some of the `count` tokens from `start` on."""
        run = self._next_run(sequence, start)
        return run is not None and run - start - count < self.observed

    def observe(self, sequence: Sequence, queries: np.ndarray) -> None:
        """Take the queries of the tokens that were just appended, and run the policy if it is due."""
        self._queries.extend(query.copy() for query in queries[-self.observed :])
        if self._next_run(sequence, len(sequence.tokens) - 1) == len(sequence.tokens):
            with np.errstate(all="ignore"):  # Sampling reports a model that is not finite.
                self.evict(sequence, np.array(self._queries))
            self._queries.clear()

    @property
    def nbytes(self) -> int:
        return 0

    @property
    def is_shareable(self) -> bool:
        """Say no once the policy has acted, since what it kept suits only this prompt."""
        return not self.evicted_at

    def fork(self) -> Self:
        other = copy.copy(self)
        other._queries = self._queries.copy()
        return other

    def rewind_point(self, length: int) -> int:
        return 0 if self.evicted_at else length

    def rewind(self, length: int) -> None:
        self.evicted_at = 0
        self._queries.clear()


def eviction_of(sequence: Sequence) -> Eviction:
    return sequence[Eviction]  # type: ignore[type-abstract]


def global_layers(pages: KvPages) -> list[Layer]:
    """Return the layers to evict from.

    One with a sliding window or chunks reads few tokens anyway, and is left alone. So is one whose pages later layers
    read, since those may attend to other tokens.
    """
    return [layer for layer in pages.layout.layers if layer.evicts]


def each_table(pages: KvPages, queries: np.ndarray) -> Iterator[tuple[Layer, slice, np.ndarray]]:
    """Yield each table of the global layers with its queries, as [query head][token][dimension]."""
    for layer in global_layers(pages):
        heads = layer.step.heads
        by_head = queries[:, layer.observed].reshape(len(queries), heads.kv, heads.queries // heads.kv, -1)
        for table, own in enumerate(by_head.transpose(1, 2, 0, 3), layer.tables.start):
            yield layer, slice(table, table + 1), own
        pages.pool.trim()


def attention_weights(layer: Layer, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the attention weights as [query head][token][key], for queries that belong to the last keys."""
    heads, count, size = queries.shape
    keys = np.hstack([keys, values]) if layer.step.heads.latent else keys
    scores = (queries.reshape(-1, size) @ keys.T).reshape(heads, count, len(keys))
    if layer.step.cap:
        cap = layer.step.cap * math.log2(math.e)
        scores = cap * np.tanh(scores / cap)
    scores[..., -count:] += np.triu(np.full((count, count), -np.inf, np.float32), 1)
    scores -= scores.max(axis=-1, keepdims=True)
    weights = np.exp2(np.maximum(scores, -60, out=scores), out=scores)
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.asarray(weights)
