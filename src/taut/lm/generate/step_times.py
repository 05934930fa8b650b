"""Predict the time of a decoding step from those that have just run."""

from collections import deque
from statistics import median

import numpy as np

_EXPIRY_STEPS = 256  # An older time is forgotten, so that a number of rows that was once slow is tried again.
_LEAST_ROW_SHARE = 0.02


def _hoped_for(rows: np.ndarray) -> np.ndarray:
    """Return relative times that are rather too low for many rows, since only rows that seem to pay are ever timed."""
    return np.asarray(0.9 + 0.1 * rows)


class StepTimes:
    def __init__(self) -> None:
        self._recent: dict[int, deque[float]] = {}
        self._latest: dict[int, int] = {}  # Each number of rows last ran in this step.
        self._steps = 0

    def record(self, rows: int, seconds: float) -> None:
        self._steps += 1
        self._recent.setdefault(rows, deque(maxlen=5)).append(seconds)
        self._latest[rows] = self._steps
        for old in [own for own, step in self._latest.items() if step < self._steps - _EXPIRY_STEPS]:
            del self._recent[old], self._latest[old]

    def of_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the seconds of steps with these rising numbers of rows. Until one has run, they are relative."""
        if not (known := sorted(self._recent)):
            return _hoped_for(rows)
        factors = np.array([median(self._recent[own]) for own in known]) / _hoped_for(np.array(known))
        # On a busy machine, more rows may happen to take less time. They must never look free.
        least = _LEAST_ROW_SHARE * factors.min() * rows
        return np.asarray(least + np.maximum.accumulate(np.interp(rows, known, factors) * _hoped_for(rows) - least))
