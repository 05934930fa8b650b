"""RocketKV (Behnam et al., 2025): evict for good by the last queries' attention, then read a few tokens a step."""

import bisect
import math

import numpy as np
from scipy.ndimage import maximum_filter1d

from taut.kernels.device import PAGE_SLOTS
from taut.lm.state.eviction import Retention, attention_shares, each_table, global_layers
from taut.lm.state.layout import VALUE_BITS, round_up
from taut.lm.state.sequence import Sequence
from taut.lm.state.sparse_index import Digest, Selection, table_bytes

_WINDOW = 32
_POOLING = 63
_MOST_SHARE = 0.8  # Of the full cache's bytes, that a digest with its index may take.


def split_budget(length: int, budget: int, head_size: int) -> tuple[int, Selection]:
    """The tokens that the first stage keeps, and how the second chooses among them."""
    ratio = length / budget
    first = ratio ** min(0.2 + 0.06 * math.log2(ratio), 0.8)
    second = ratio / first
    group = math.ceil(math.sqrt(second))
    channels = min(max(1, int(head_size * group / second)), head_size)
    return round(length / first), Selection(group, channels, max(1, budget // 2 // group))


def survivors(shares: np.ndarray, count: int) -> np.ndarray:
    """The last tokens, and the neighbourhoods of those that they attended to most."""
    window = min(shares.shape[1], count // 2)
    votes = shares[..., :-window].sum(axis=(0, 1))
    ranked = np.lexsort((votes, maximum_filter1d(votes, _POOLING)))
    return np.append(np.sort(ranked[window - count :]), len(votes) + np.arange(window))


def _capacity(count: int) -> int:
    return count + round_up(count // 8 + 1, PAGE_SLOTS)


class RocketKV(Retention):
    """New tokens join the digest a page at a time. When it is full, the first stage runs again."""

    observed = _WINDOW
    budget: int

    def apply(self, sequence: Sequence, queries: np.ndarray) -> None:
        if not (layers := global_layers(sequence)):
            return
        digest, fresh = sequence.digest, np.arange(sequence.slots[layers[0].tables.start])
        if digest is None or digest.tokens + len(fresh) > digest.capacity:
            return self._evict(sequence, queries, fresh, layers[0].step.heads.size)
        for layer in layers:
            found = sequence.read(layer, layer.tables, fresh)
            digest.write(layer.tables, digest.tokens, *(side.transpose(1, 0, 2) for side in found))
            sequence.evict(layer.tables, 0)
        digest.tokens += len(fresh)

    def _evict(self, sequence: Sequence, queries: np.ndarray, fresh: np.ndarray, head_size: int) -> None:
        old, layout = sequence.digest, sequence.layout
        count, selection = split_budget(len(sequence.tokens), self.budget, head_size)
        bits, room = VALUE_BITS[layout.encoding], _MOST_SHARE * layout.bytes_for(len(sequence.tokens)) / layout.tables
        fitting = bisect.bisect(
            range(1, count + 1), room, key=lambda n: table_bytes(head_size, _capacity(n), bits, selection.group)
        )
        count = min(max(fitting, self.budget // 2), len(fresh) + (old.tokens if old else 0))
        digest = Digest(layout.tables, head_size, _capacity(count), bits, selection)
        for layer, table, own in each_table(sequence, queries):
            keys, values = (side[:, 0] for side in sequence.read(layer, table, fresh))
            if old:
                keys, values = (np.vstack([a[0], b]) for a, b in zip(old.read(table), (keys, values), strict=True))
            kept = survivors(attention_shares(own, keys), count)
            digest.write(table, 0, keys[None, kept], values[None, kept])
            sequence.evict(table, 0)
        digest.tokens = count
        sequence.set_digest(digest)
