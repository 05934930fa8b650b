"""FastGen (Ge et al., 2024): each head keeps the cheapest kind of tokens that carries most of its attention."""

import functools
import unicodedata
from collections.abc import Callable

import numpy as np

from taut.kernels.device import PAGE_SLOTS
from taut.lm.state.eviction import Retention, attention_shares, each_table
from taut.lm.state.sequence import Profile, Sequence

# Each rung keeps what the ones before it do. A token's kind is the first rung that always keeps it.
SPECIAL, PUNCTUATION, FREQUENT, LOCAL, EVERYTHING = range(5)
RECOVERY = 0.95
_SHARE = 0.3  # Of the length, for the most attended tokens and again for the most recent.
_LEADING = 4


def kind_of(text: str) -> int:
    """Special tokens decode to nothing."""
    marks = text.strip(" ")
    is_mark = marks and all(mark == "\n" or unicodedata.category(mark)[0] == "P" for mark in marks)
    return SPECIAL if not text else PUNCTUATION if is_mark else EVERYTHING


def first_rungs(kinds: np.ndarray, attention: np.ndarray, span: int) -> np.ndarray:
    """The first rung that keeps each token, other than for being recent."""
    rungs, frequent = kinds.copy(), np.argsort(attention, kind="stable")[-span:]
    rungs[frequent] = np.minimum(rungs[frequent], FREQUENT)
    return rungs


def choose_rung(shares: np.ndarray, rungs: np.ndarray, span: int, recovery: float) -> int:
    """`shares` is [token][key], for the last tokens."""
    ages = np.arange(len(rungs))[-len(shares) :, None] - np.arange(len(rungs))
    by_query = np.where(ages < span, np.minimum(rungs, LOCAL), rungs)
    recovered = np.bincount(by_query.ravel(), shares.ravel(), EVERYTHING + 1).cumsum() / len(shares)
    return min(int(np.searchsorted(recovered, recovery)), EVERYTHING)


class FastGen(Retention):
    """A head's rung is fixed at the first turn. A budget caps every head, whatever its rung."""

    observed = PAGE_SLOTS

    def __init__(self, budget: int | None, decode: Callable[[int], str], recovery: float = RECOVERY) -> None:
        super().__init__(budget)
        self._kind = functools.cache(lambda token: kind_of(decode(token)))
        self._recovery = recovery

    def apply(self, sequence: Sequence, queries: np.ndarray) -> None:
        length, before = len(sequence.tokens), sequence.thinned
        if before and length - before < (self.budget or length) // 8:
            return  # Every turn that acts rewrites the cache.
        kinds = np.array([self._kind(token) for token in sequence.tokens])
        kinds[:_LEADING] = SPECIAL
        span, fresh = max(1, int(_SHARE * min(length, self.budget or length))), np.arange(before, length)
        for layer, table, own in each_table(sequence, queries):
            known = sequence.profiles.get(table.start)
            if known and known.rung == EVERYTHING and not self.budget:
                continue
            positions = np.append(known.positions, fresh) if known else fresh
            keys, values = sequence.read(layer, table, np.arange(len(positions)))
            shares = attention_shares(own, keys[:, 0]).mean(axis=0)
            attention = shares.sum(axis=0)
            if known:
                attention[: len(known.attention)] += known.attention
            rungs = first_rungs(kinds[positions], attention, span)
            rung = known.rung if known else choose_rung(shares, rungs, span, self._recovery)
            is_recent = positions >= length - span
            kept = np.flatnonzero((rungs <= rung) | (is_recent & (rung >= LOCAL)))
            if self.budget and len(kept) > self.budget:
                ranked = np.lexsort((attention[kept], is_recent[kept] | (positions[kept] < _LEADING)))
                kept = np.sort(kept[ranked[-self.budget :]])
            sequence.profiles[table.start] = Profile(rung, positions[kept], attention[kept])
            if len(kept) < len(positions):
                sequence.evict(table, len(kept))
                sequence.write(layer, table, 0, keys[kept], values[kept])
        sequence.thinned = length
