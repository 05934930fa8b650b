"""Attend over packed pages and sparse indexes in plain NumPy. These are the twins of the attention kernels.

Everything here is for one KV head. Queries are rotated, and scaled so that 2^score is a weight.
"""

import math

import numpy as np

from taut.kernels.device import PAGE_SLOTS
from taut.lm.state.layout import VALUE_BITS, round_up, sketch_matrix
from taut.lm.state.sparse_index import INDEX_STEPS, SparseIndex

_MOST_OUTLIERS = 8


def _bf16(numbers: np.ndarray, carry: int = 0x8000) -> np.ndarray:
    return np.asarray(((numbers.astype(np.float32).view(np.uint32) + carry) & 0xFFFF0000).view(np.float32))


def round_channels(page: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the offsets, the steps, and each code's distance from the middle."""
    least, most, middle = page.min(axis=0), page.max(axis=0), ((1 << bits) - 1) / 2
    offsets = _bf16(least / 2 + most / 2 if bits > 2 else page.mean(axis=0))
    reach = np.maximum(most - offsets, offsets - least)
    if bits == 2:
        reach = np.minimum(reach, 2 * np.sqrt(np.square(page - offsets).mean(axis=0)))
    steps = _bf16(np.maximum(reach / (1 << bits - 1), 2.0**-60), 0xFFFF)
    return offsets, steps, np.rint(np.clip((page - offsets) * (1 / steps) + middle, 0, 2 * middle)) - middle


def _as_bytes(rows: np.ndarray) -> np.ndarray:
    step = np.maximum(np.abs(rows).max(axis=-1, keepdims=True), 2.0**-100) / 127
    return np.asarray(np.rint(rows / step) * step)


def sketched_scores(queries: np.ndarray, keys: np.ndarray, sketch: np.ndarray) -> np.ndarray:
    """Return QJL's estimates of the scores for one page."""
    size = keys.shape[1]
    is_outlier = np.zeros(size, bool)
    is_outlier[np.argsort(-np.square(keys).sum(axis=0), kind="stable")[: min(_MOST_OUTLIERS, size // 4)]] = True
    scores = np.zeros((len(queries), len(keys)))
    for channels, bits in [(~is_outlier, sketch.shape[1]), (is_outlier, round_up(size, 32))]:
        part, norms = sketch[channels, :bits], _bf16(np.linalg.norm(keys[:, channels], axis=1))
        signs = np.where(keys[:, channels] @ part > 0, 1, -1)
        scores += math.sqrt(math.pi / 2) * norms / bits * (_as_bytes(queries[:, channels] @ part) @ signs.T)
    return scores


def attend_pages(
    queries: np.ndarray, keys: np.ndarray, values: np.ndarray, encoding: str, window: int | None
) -> np.ndarray:
    """Attend with a query for each token. The keys and values are as an open page holds them.

    In latent attention a query is longer than a key, and the rest of it multiplies the values.
    """
    queries, latent_queries = np.hsplit(queries, [keys.shape[1]])
    slots, bits = np.arange(len(keys)), VALUE_BITS[encoding]
    pages = [slice(start, start + PAGE_SLOTS) for start in range(PAGE_SLOTS, len(keys) - PAGE_SLOTS, PAGE_SLOTS)]
    scores = queries.astype(np.float64) @ keys.T
    for page in pages:
        later = queries[page.stop :]
        if encoding == "qjl":
            scores[page.stop :, page] = sketched_scores(later, keys[page], sketch_matrix(keys.shape[1]))
        else:
            offsets, steps, codes = round_channels(keys[page], bits)
            scores[page.stop :, page] = _as_bytes(later * steps) @ codes.T + (later @ offsets)[:, None]
    if latent_queries.size:
        latent_scores = latent_queries.astype(np.float64) @ values.T
        for page in pages:
            offsets, steps, codes = round_channels(values[page], bits)
            latent_scores[page.stop :, page] = latent_queries[page.stop :] @ (offsets + steps * codes).T
        scores += latent_scores
    ages = slots[:, None] - slots
    scores[(ages < 0) | (ages >= (window or len(keys)))] = -np.inf
    weights = np.exp2(scores - scores.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    mixed = weights @ values
    for page in pages:
        (offsets, steps, codes), later = round_channels(values[page], bits), weights[page.stop :, page]
        mixed[page.stop :] += (
            _as_bytes(later) @ codes * steps + later.sum(axis=1)[:, None] * offsets - later @ values[page]
        )
    return np.asarray(mixed)


def estimate_scores(index: SparseIndex, table: slice, queries: np.ndarray) -> np.ndarray:
    """Return one token's estimated scores, as [query head][group]."""
    offsets, steps = index.channels(table)[0, 0]
    stepped = queries * steps
    channels = np.argsort(-np.abs(stepped).sum(axis=0), kind="stable")[: index.selection.channels]
    sides = (stepped.sum(axis=0)[channels] <= 0).astype(int)
    bounds = index.index(table)[0, channels, sides, : -(-index.tokens // index.selection.group)]
    return np.asarray(stepped[:, channels] @ ((bounds - 128.0) / INDEX_STEPS) + (queries @ offsets)[:, None])


def attend_sparse(
    index: SparseIndex, table: slice, queries: np.ndarray, keys: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Attend with one token's query heads, over their choice from the index and the later `keys` and `values`."""

    def softmax(scores: np.ndarray) -> np.ndarray:
        weights = np.exp2(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    estimates = softmax(estimate_scores(index, table, queries)).sum(axis=0)
    groups = np.argsort(-estimates, kind="stable")[: index.selection.chosen_groups]
    chosen = np.isin(np.arange(index.tokens) // index.selection.group, groups)
    keys, values = (
        np.vstack([old[0, chosen], new]) for old, new in zip(index.read(table), (keys, values), strict=True)
    )
    return np.asarray(softmax(queries @ keys.T) @ values)
