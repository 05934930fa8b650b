"""RocketKV (Behnam et al., 2025) evicts tokens by the last queries' attention, and attends sparsely to the rest."""

import bisect
import copy
import math
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from scipy.ndimage import maximum_filter1d

from taut.graph.executor import Segment
from taut.kernels.device import PAGE_SLOTS
from taut.lm.state.eviction import Eviction, attention_weights, each_table, global_layers
from taut.lm.state.kv_pages import KvPages
from taut.lm.state.layout import VALUE_BITS, Layer, round_up
from taut.lm.state.pool import PagePool
from taut.lm.state.sequence import Sequence
from taut.lm.state.sparse_index import Selection, SparseIndex, table_bytes

_WINDOW = 32
_POOLING = 63
_MOST_SHARE = 0.8  # A sparse index may take this share of the full cache's bytes.


def split_budget(length: int, budget: int, head_size: int) -> tuple[int, Selection]:
    """Return how many tokens the first stage keeps, and how the second chooses among them."""
    ratio = length / budget
    first = ratio ** min(0.2 + 0.06 * math.log2(ratio), 0.8)
    second = ratio / first
    group = math.ceil(math.sqrt(second))
    channels = min(max(1, int(head_size * group / second)), head_size)
    return round(length / first), Selection(group, channels, max(1, budget // 2 // group))


def survivors(weights: np.ndarray, count: int) -> np.ndarray:
    """Choose the last tokens, and the neighbourhoods of those that they attended to most."""
    window = min(weights.shape[1], count // 2)
    votes = weights[..., :-window].sum(axis=(0, 1))
    ranked = np.lexsort((votes, maximum_filter1d(votes, _POOLING)))
    return np.append(np.sort(ranked[window - count :]), len(votes) + np.arange(window))


def _capacity(count: int) -> int:
    return count + round_up(count // 8 + 1, PAGE_SLOTS)


def _places_in_index(layers: list[Layer]) -> list[slice]:
    """Return where each layer's tables lie in a sparse index, which has only those of the layers that evict."""
    ends = accumulate((layer.step.heads.kv for layer in layers), initial=0)
    return [slice(*pair) for pair in pairwise(ends)]


class RocketKV(Eviction):
    """The tokens that survive move from the pages to a sparse index, which new tokens join a page at a time.

    When the index is full, the first stage runs again.
    """

    observed = _WINDOW
    budget: int
    index: SparseIndex | None = None

    @property
    def nbytes(self) -> int:
        return self.index.nbytes if self.index else 0

    @property
    def bytes_read(self) -> int:
        return self.index.bytes_read if self.index else 0

    def reserve(self, count: int, segment: Segment | None) -> None:
        if self.index and segment:
            segment.state |= {"sparse_index": self.index.data, "selection": self.index.settings}

    def fork(self) -> Self:
        other = super().fork()
        if self.index:
            other.set_index(copy.deepcopy(self.index), self._pool)
        return other

    def rewind(self, length: int) -> None:
        super().rewind(length)
        self.index = None

    def set_index(self, index: SparseIndex, pool: PagePool) -> None:
        self.index, self._pool = index, pool
        pool.count_in(index)

    def evict(self, sequence: Sequence, queries: np.ndarray) -> None:
        pages = sequence[KvPages]
        if not (layers := global_layers(pages)):
            return
        index, fresh = self.index, np.arange(pages.slots[layers[0].tables.start])
        self.evicted_at = len(sequence.tokens)
        if index is None or index.tokens + len(fresh) > index.capacity:
            return self._choose_survivors(pages, queries, fresh, layers)
        for layer, places in zip(layers, _places_in_index(layers), strict=True):
            found = pages.read(layer, layer.tables, fresh)
            index.write(places, index.tokens, *(side.transpose(1, 0, 2) for side in found))
            pages.evict(layer.tables, 0)
        index.tokens += len(fresh)

    def _choose_survivors(self, pages: KvPages, queries: np.ndarray, fresh: np.ndarray, layers: list[Layer]) -> None:
        old, layout, length, head_size = self.index, pages.layout, self.evicted_at, layers[0].step.heads.size
        count, selection = split_budget(length, self.budget, head_size)
        bits, room = VALUE_BITS[layout.encoding], _MOST_SHARE * int(layout.page_counts(length) @ layers[0].page_bytes)
        fitting = bisect.bisect(
            range(1, count + 1), room, key=lambda n: table_bytes(head_size, _capacity(n), bits, selection.group)
        )
        count = min(max(fitting, self.budget // 2), len(fresh) + (old.tokens if old else 0))
        index = SparseIndex(_places_in_index(layers)[-1].stop, head_size, _capacity(count), bits, selection)
        for number, (layer, table, own) in enumerate(each_table(pages, queries)):
            place = slice(number, number + 1)
            keys, values = (side[:, 0] for side in pages.read(layer, table, fresh))
            if old:
                keys, values = (np.vstack([a[0], b]) for a, b in zip(old.read(place), (keys, values), strict=True))
            kept = survivors(attention_weights(layer, own, keys, values), count)
            index.write(place, 0, keys[None, kept], values[None, kept])
            pages.evict(table, 0)
        index.tokens = count
        self.set_index(index, pages.pool)
