"""In FastGen (Ge et al., 2024), each head keeps the cheapest kind of tokens that carries most of its attention."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from taut.kernels.device import PAGE_SLOTS
from taut.lm.state.eviction import Eviction, attention_weights, each_table
from taut.lm.state.kv_pages import KvPages
from taut.lm.state.sequence import Sequence

# Each of the paper's strategies also keeps what the ones before it keep. A token's kind is the first that always does.
SPECIAL, PUNCTUATION, FREQUENT, LOCAL, EVERYTHING = range(5)
RECOVERY = 0.95
_SHARE = 0.3  # This share of the length is kept as the most attended tokens, and as much as the most recent.
_LEADING = 4


def kind_of(text: str) -> int:
    """Classify a token by its text. Special tokens decode to nothing."""
    marks = text.strip(" ")
    is_mark = marks and all(mark == "\n" or unicodedata.category(mark)[0] == "P" for mark in marks)
    return SPECIAL if not text else PUNCTUATION if is_mark else EVERYTHING


def first_strategies(kinds: np.ndarray, attention: np.ndarray, span: int) -> np.ndarray:
    """Return the first strategy that keeps each token for another reason than being recent."""
    strategies, frequent = kinds.copy(), np.argsort(attention, kind="stable")[-span:]
    strategies[frequent] = np.minimum(strategies[frequent], FREQUENT)
    return strategies


def choose_strategy(weights: np.ndarray, strategies: np.ndarray, span: int, recovery: float) -> int:
    """Return the first strategy that recovers enough attention. `weights` is [token][key], for the last tokens."""
    ages = np.arange(len(strategies))[-len(weights) :, None] - np.arange(len(strategies))
    by_query = np.where(ages < span, np.minimum(strategies, LOCAL), strategies)
    recovered = np.bincount(by_query.ravel(), weights.ravel(), EVERYTHING + 1).cumsum() / len(weights)
    return min(int(np.searchsorted(recovered, recovery)), EVERYTHING)


@dataclass(frozen=True)
class Profile:
    """This is what FastGen knows of one table."""

    strategy: int
    positions: np.ndarray
    attention: np.ndarray  # Each of those tokens has had this much so far.


class FastGen(Eviction):
    """A head's strategy is fixed the first time that the policy runs. A budget caps every head regardless."""

    observed = PAGE_SLOTS

    def __init__(self, budget: int | None, token_kind: Callable[[int], int], recovery: float = RECOVERY) -> None:
        super().__init__(budget)
        self._kind, self._recovery = token_kind, recovery
        self.profiles: dict[int, Profile] = {}

    def fork(self) -> Self:
        other = super().fork()
        other.profiles = dict(self.profiles)
        return other

    def rewind(self, length: int) -> None:
        super().rewind(length)
        self.profiles = {}

    def evict(self, sequence: Sequence, queries: np.ndarray) -> None:
        pages, length, before = sequence[KvPages], len(sequence.tokens), self.evicted_at
        if before and length - before < (self.budget or length) // 8:
            return  # Evicting rewrites the cache, so it waits until there is enough to do.
        kinds = np.array([self._kind(token) for token in sequence.tokens])
        kinds[:_LEADING] = SPECIAL
        span, fresh = max(1, int(_SHARE * min(length, self.budget or length))), np.arange(before, length)
        for layer, table, own in each_table(pages, queries):
            known = self.profiles.get(table.start)
            if known and known.strategy == EVERYTHING and not self.budget:
                continue
            positions = np.append(known.positions, fresh) if known else fresh
            keys, values = pages.read(layer, table, np.arange(len(positions)))
            weights = attention_weights(layer, own, keys[:, 0], values[:, 0]).mean(axis=0)
            attention = weights.sum(axis=0)
            if known:
                attention[: len(known.attention)] += known.attention
            strategies = first_strategies(kinds[positions], attention, span)
            strategy = known.strategy if known else choose_strategy(weights, strategies, span, self._recovery)
            is_recent = positions >= length - span
            kept = np.flatnonzero((strategies <= strategy) | (is_recent & (strategy >= LOCAL)))
            if self.budget and len(kept) > self.budget:
                ranked = np.lexsort((attention[kept], is_recent[kept] | (positions[kept] < _LEADING)))
                kept = np.sort(kept[ranked[-self.budget :]])
            self.profiles[table.start] = Profile(strategy, positions[kept], attention[kept])
            if len(kept) < len(positions):
                pages.evict(table, len(kept))
                pages.write(layer, table, 0, keys[kept], values[kept])
        self.evicted_at = length
