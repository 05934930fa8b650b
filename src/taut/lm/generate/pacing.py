"""Size the prefill work between two tokens of the replies in progress, so that a long prompt does not stall them.

A step is predicted to take the usual time of decoding, plus a time for each prompt token that grows with its position.
Where memory bounds decoding, a good many prompt tokens fit in each step, and share its reading of the weights. Where
arithmetic does, so few fit that their products would be slow. A full chunk then runs in slices of a few layers, with a
step of decoding between them.

Nexus (Shi et al., 2025) uses such a cost model to divide a GPU's cores. This divides time.
"""

from collections import deque
from statistics import median
from typing import NamedTuple

from taut.graph.executor import BATCH_ROWS

PAUSE_GAPS = 3.0  # A reply waits for this many of its usual gaps, so that a step that is delayed stays near four.
CHUNK_ROWS = 64
_LEAST_SHARED_ROWS = 24
_DOUBLING_DEPTH = 2048  # Attention doubles a token's cost no sooner than at this position.
_MOST_UNTIMED_STEPS = 32


class Pace(NamedTuple):
    rows: int  # This many prompt tokens are prefilled.
    slice_seconds: float | None = None  # If given, they run on their own, in slices of this length.


class Pacer:
    def __init__(self, *, can_slice: bool) -> None:
        self._can_slice = can_slice
        self._gaps = deque[float](maxlen=9)  # These are the latest steps that only decoded, without draft tokens.
        self._replies = self._untimed_steps = self._depth = 0
        self._token_seconds: float | None = None  # A prompt token took this long at `_depth`.

    def record_gap(self, replies: int, seconds: float) -> None:
        if replies != self._replies or self._untimed_steps >= _MOST_UNTIMED_STEPS:
            self._gaps.clear()
        self._gaps.append(seconds)
        self._replies, self._untimed_steps = replies, 0

    def needs_gap(self, replies: int) -> bool:
        """Say whether a step should only decode, since the usual time of that is unknown or out of date.

        Two such steps never follow each other. Replies that keep pausing would otherwise starve the prompts.
        """
        is_stale = self._untimed_steps >= _MOST_UNTIMED_STEPS or not replies >= self._replies > replies // 2
        return not self._gaps or (is_stale and self._untimed_steps > 0)

    def record_prefill(self, rows: int, depth: int, seconds: float, *, replies: int) -> None:
        """Note the time of a step that prefilled up to the position `depth`, and decoded this many replies."""
        self._untimed_steps += 1
        if rows >= _LEAST_SHARED_ROWS:
            own = max(seconds - median(self._gaps), seconds / 2) if replies and self._gaps else seconds
            self._token_seconds, self._depth = own / rows, depth

    def choose(self, depth: int) -> Pace:
        """Return how to prefill from the position `depth` while replies are decoding."""
        seconds, rows = (PAUSE_GAPS - 1) * median(self._gaps), 0
        if self._token_seconds:
            growth = max(1, (depth + _DOUBLING_DEPTH) / (self._depth + _DOUBLING_DEPTH))
            rows = min(int(seconds / (self._token_seconds * growth)), BATCH_ROWS)
        if rows < _LEAST_SHARED_ROWS and self._can_slice:
            return Pace(CHUNK_ROWS, seconds)
        return Pace(max(rows, _LEAST_SHARED_ROWS))
