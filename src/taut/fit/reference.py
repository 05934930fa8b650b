"""The plain twins of the native fitting kernels."""

import numpy as np

from taut.fit.feedback import Feedback
from taut.formats.grouped import Grid


def round_columns(
    weights: np.ndarray, grid: Grid, feedback: Feedback, factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    outputs, inputs = weights.shape
    visited = weights[:, feedback.order].astype(np.float64)
    mixing = np.zeros((inputs, inputs)) if feedback.weights is None else feedback.weights
    errors = np.zeros_like(visited)
    codes = np.zeros((outputs, inputs), np.uint8)
    scales = np.zeros((outputs, -(-inputs // grid.group)), np.float32)

    def sweep(visits: np.ndarray, scale: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Rounds the group at `scale`, or not at all; returns its targets and each row's loss."""
        targets, loss = [], np.zeros(outputs)
        for visit in visits:
            value = target = visited[:, visit] + errors[:, :visit] @ mixing[visit, :visit]
            if scale is not None:
                code = np.abs(target[:, None] - scale[:, None] * grid.levels).argmin(axis=1)
                codes[:, feedback.order[visit]], value = code, scale * grid.levels[code]
            errors[:, visit] = visited[:, visit] - value
            loss += feedback.importance[visit] * (target - value) ** 2
            targets.append(target)
        return np.stack(targets, axis=1), loss

    groups, rows = feedback.order // grid.group, np.arange(outputs)
    for group in dict.fromkeys(groups.tolist()):
        visits = np.flatnonzero(groups == group)
        targets, _ = sweep(visits, None)
        peaks = targets[rows, np.abs(targets).argmax(axis=1)]
        candidates = np.clip(np.outer(factors, peaks), -65504, 65504).astype(np.float16).astype(np.float64)
        best = np.argmin([sweep(visits, candidate)[1] for candidate in candidates], axis=0)
        scales[:, group] = candidates[best, rows]
        sweep(visits, candidates[best, rows])
    return codes, scales


def second_moment(inputs: np.ndarray, factors: np.ndarray) -> np.ndarray:
    rows = np.where(factors[:, None] != 0, inputs, 0) * factors[:, None]
    for start in range(0, len(rows), 128):
        group = rows[start : start + 128]
        scale = (np.abs(group).max(axis=0) / 127).astype(np.float16).astype(np.float32)
        group[:] = np.rint(np.clip(group * np.divide(1, scale, out=scale * 0, where=scale > 0), -127, 127)) * scale
    return np.asarray(rows.T.astype(np.float64) @ rows)
