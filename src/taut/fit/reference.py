"""Implement the plain twins of the native fitting kernels."""

import numpy as np

from taut.fit.gptq import Feedback
from taut.fit.rounding import Rounded, ScaleSearch
from taut.fit.trellis import RING_INPUTS
from taut.formats.trellis import TrellisGrid


def search_codes(weights: np.ndarray, search: ScaleSearch, feedback: Feedback) -> Rounded:
    outputs, inputs = weights.shape
    visited = weights[:, feedback.order].astype(np.float64)
    mixing = np.zeros((inputs, inputs)) if feedback.weights is None else feedback.weights
    errors = np.zeros_like(visited)
    found = Rounded(np.zeros(weights.shape, np.uint8), *np.zeros((2, outputs, -(-inputs // search.group)), np.float32))

    def round_group(visits: np.ndarray, choice: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Round the group at these scales and offsets, or not at all. Return its targets and each row's loss."""
        targets, loss = [], np.zeros(outputs)
        for visit in visits:
            value = target = visited[:, visit] + errors[:, :visit] @ mixing[visit, :visit]
            if choice is not None:
                values = choice[0][:, None] * search.levels - choice[1][:, None]
                code = found.codes[:, feedback.order[visit]] = np.abs(target[:, None] - values).argmin(axis=1)
                value = values[rows, code]
            errors[:, visit] = visited[:, visit] - value
            loss += feedback.importance[visit] * (target - value) ** 2
            targets.append(target)
        return np.stack(targets, axis=1), loss

    groups, rows = feedback.order // search.group, np.arange(outputs)
    for group in dict.fromkeys(groups.tolist()):
        visits = np.flatnonzero(groups == group)
        choices = _choices(round_group(visits, None)[0], search, group)
        best = choices[np.argmin([round_group(visits, choice)[1] for choice in choices], axis=0), :, rows].T
        found.scales[:, group], found.offsets[:, group] = best
        round_group(visits, best)
    return found


def _choices(targets: np.ndarray, search: ScaleSearch, group: int) -> np.ndarray:
    """Return the candidates to try, as [candidate][scale, offset][output]."""
    lows, highs, most = targets.min(axis=1, initial=0), targets.max(axis=1, initial=0), search.most_steps

    def in_steps(values: np.ndarray, steps: np.ndarray, least: int) -> np.ndarray:
        step = steps[:, group]
        return np.asarray(np.rint(np.clip(values / np.where(step, step, np.inf), least, most)) * step)

    if search.scale_steps is not None and search.offset_steps is not None:
        offsets = in_steps(np.outer(search.factors[:, 0], -lows), search.offset_steps, 0)
        scales = (np.outer(search.factors[:, 1], highs) + offsets) / search.levels[-1]
        return np.stack([in_steps(scales, search.scale_steps, 0), offsets], axis=1)
    scales = np.outer(search.factors, np.where(-lows > highs, lows, highs))
    if search.scale_steps is not None:
        scales = in_steps(scales, search.scale_steps, -most)
    elif search.plain:
        rounded = (np.abs(scales).astype(np.float32).view(np.uint32) + 0x8000 & 0xFFFF0000).view(np.float32)
        scales = np.minimum(rounded, 65280).astype(np.float16)
    else:
        scales = np.clip(scales, -65504, 65504).astype(np.float16)
    return np.stack([scales, np.zeros(scales.shape)], axis=1)


def search_rings(targets: np.ndarray, grid: TrellisGrid) -> np.ndarray:
    """Return the levels that the two searches find for [ring][place]."""
    if not grid.table:
        return np.asarray(np.rint(np.clip(targets, -127, 127)))
    levels, step, rings = grid.window_levels, 1 << grid.stream_bits, np.arange(len(targets))
    states, overlap = levels.shape[1] // step, 32 if grid.bits < 4 else 16
    inside = np.clip(targets, int(levels.min()) - 8, int(levels.max()) + 8)

    def search(places: range, metrics: np.ndarray, ends: np.ndarray | None) -> np.ndarray:
        """Return the windows of the best path, as [ring][place]."""
        dropped = []
        for place in places:
            costs = np.square(inside[:, place, None, None] - levels).min(axis=1)
            paths = (np.tile(metrics, step) + costs).reshape(len(rings), states, step)
            metrics = paths.min(axis=2)
            dropped.append(paths.argmin(axis=2))
        state, windows = metrics.argmin(axis=1) if ends is None else ends, []
        for codes in reversed(dropped):
            windows.append(state * step + codes[rings, state])
            state = windows[-1] % states
        return np.stack(windows[::-1], axis=1)

    seam = search(range(-overlap, overlap), np.zeros((len(rings), states)), None)[:, overlap] % states
    choices = levels[:, search(range(targets.shape[1]), np.where(np.arange(states) == seam[:, None], 0, np.inf), seam)]
    return np.asarray(np.choose(np.abs(choices - targets).argmin(axis=0), choices))


def search_trellis(weights: np.ndarray, grid: TrellisGrid, feedback: Feedback) -> np.ndarray:
    """Return the levels for weights of one width, which have a multiple of 4 rows."""
    visited, levels = weights[:, feedback.order].astype(np.float64), np.zeros(weights.shape)
    mixing = np.zeros((weights.shape[1],) * 2) if feedback.weights is None else feedback.weights
    errors = np.zeros_like(visited)
    for first in range(0, weights.shape[1], RING_INPUTS):
        for visit in range(first, first + RING_INPUTS):
            errors[:, visit] = -errors[:, :visit] @ mixing[visit, :visit]
        own = first + np.r_[0:RING_INPUTS:2, 1:RING_INPUTS:2]
        found = search_rings((visited - errors)[:, own].reshape(-1, 4 * RING_INPUTS), grid).reshape(-1, RING_INPUTS)
        levels[:, feedback.order[own]], errors[:, own] = found, visited[:, own] - found
    return levels


def second_moment(inputs: np.ndarray, factors: np.ndarray) -> np.ndarray:
    rows = np.where(factors[:, None] != 0, inputs, 0) * factors[:, None]
    for start in range(0, len(rows), 128):
        group = rows[start : start + 128]
        scale = (np.abs(group).max(axis=0) / 127).astype(np.float16).astype(np.float32)
        group[:] = np.rint(np.clip(group * np.divide(1, scale, out=scale * 0, where=scale > 0), -127, 127)) * scale
    return np.asarray(rows.T.astype(np.float64) @ rows)
