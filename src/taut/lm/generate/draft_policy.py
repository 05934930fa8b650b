"""Decide how many draft tokens pay, from how often such tokens were accepted and from what steps cost just now.

Checking one more token costs from a twentieth of a step to a half, depending on the CPU, the format and the context. A
token is worth checking if its chance of being accepted exceeds the tokens that its time would otherwise yield.
"""

import bisect
from collections import deque
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from taut.lm.generate.step_times import StepTimes

SPECULATION_ROWS = 16  # A larger batch is bound by arithmetic, so that draft tokens are no longer nearly free.
_CONFIDENCES = (0.0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.97, 1.0)
_CHANCE_BY_MATCH = {2: 0.35, 3: 0.5, 4: 0.6, 8: 0.8, 16: 0.93}
MATCH_LENGTHS = tuple(_CHANCE_BY_MATCH)
_MOST_PAUSED_STEPS = 64


class Acceptance:
    """This is the recent share of accepted tokens among those of one kind."""

    def __init__(self, expected: float) -> None:
        self.chance, self._count = expected, 4

    def record(self, is_accepted: bool) -> None:
        self._count = min(self._count + 1, 50)
        self.chance += (is_accepted - self.chance) / self._count


class _Prices(NamedTuple):
    """These are the times of a step, in the tokens that they would otherwise yield."""

    of_rows: np.ndarray
    of_drafting: float


class DraftPolicy:
    """One policy serves all replies of a scheduler."""

    def __init__(self, times: StepTimes) -> None:
        self._times = times
        self._by_confidence = [Acceptance(fmean(_CONFIDENCES[at : at + 2])) for at in range(len(_CONFIDENCES) - 1)]
        self._by_match = [Acceptance(chance) for chance in _CHANCE_BY_MATCH.values()]
        self._drafted = deque(self._by_confidence[-3:], maxlen=48)  # These are the kinds of the latest drafted tokens.
        self._drafting_seconds = deque[float](maxlen=9)
        self._steps = deque[tuple[int, float]](maxlen=48)  # Each has the tokens that it gave, and its seconds.
        self._paused = self._pause = self._replies = 0
        self.begin_step(1)

    def of_confidence(self, confidence: float) -> Acceptance:
        """Return the acceptance of tokens to which the draft gave this probability."""
        kind = self._by_confidence[bisect.bisect(_CONFIDENCES[1:-1], confidence)]
        self._drafted.append(kind)
        return kind

    def of_match(self, length: int) -> Acceptance:
        """Return the acceptance of tokens that followed an earlier match of this length."""
        return self._by_match[bisect.bisect(MATCH_LENGTHS[1:], length)]

    @property
    def usual_chance(self) -> float:
        """Return the chance that the draft's next token is accepted, before its confidence is known."""
        return fmean(kind.chance for kind in self._drafted)

    def record_drafting(self, seconds: float) -> None:
        """Note the time of drafting one token."""
        self._drafting_seconds.append(seconds)
        self._spent += seconds

    def end_step(self, tokens: int, seconds: float) -> None:
        """Note what the step yielded, and its time without that of drafting."""
        self._steps.append((tokens, seconds + self._spent))

    def begin_step(self, replies: int) -> None:
        """Begin a step that decodes this many replies."""
        if replies != self._replies:
            self._steps.clear()
            self._paused = self._pause  # Rows now have other prices.
        self._replies = self._rows = replies
        self._spent = 0.0  # Drafting has taken this many seconds of the step.
        self._prices: _Prices | None = None  # Most steps of prompt lookup or of a resting draft need none.

    def _priced(self) -> _Prices:
        if self._prices:
            return self._prices
        seconds = self._times.of_rows(np.arange(SPECULATION_ROWS + 1))
        rate = self._replies / seconds[self._replies]
        if len(self._steps) >= 8:
            rate = max(rate, sum(tokens for tokens, _ in self._steps) / sum(taken for _, taken in self._steps))
        drafting = median(self._drafting_seconds) if len(self._drafting_seconds) >= 3 else 0.0
        self._prices = _Prices(rate * seconds, rate * drafting)
        return self._prices

    def _gains(self, chances: Sequence[float]) -> np.ndarray:
        """Return the gain in tokens from checking each number of these draft tokens, from none to all."""
        prices = self._priced().of_rows[self._rows :][: len(chances) + 1]
        return np.asarray(np.cumsum([0, *np.cumprod(chances)])[: len(prices)] - (prices - prices[0]))

    @property
    def is_resting(self) -> bool:
        """Say whether the draft has failed to pay for so long that nothing should be spent on it until its next try."""
        return self._paused < self._pause == _MOST_PAUSED_STEPS

    def starts_drafting(self) -> bool:
        """Say whether to run the draft in this step. One that does not pay is tried again ever more rarely."""
        if not self.is_resting and self.goes_on([]):
            self._paused = self._pause = 0
        elif self._paused < self._pause:
            self._paused += 1
            return False
        else:
            self._paused, self._pause = 0, min(2 * self._pause + 1, _MOST_PAUSED_STEPS)
        return True

    def goes_on(self, chances: Sequence[float]) -> bool:
        """Say whether to draft another token, after those with these chances."""
        count, coming = len(chances), np.array([kind.chance for kind in self._drafted])
        # A draft that has been sure of its tokens tends to stay so, and further rows may be cheaper than the next.
        likely = (coming.mean() + min(chances)) / 2 if chances else coming.mean()
        gains = self._gains([*chances, *[float(likely)] * SPECULATION_ROWS])
        if not len(further := gains[count + 1 :] - gains[: count + 1].max()):
            return False
        # Its confidence will show whether the token is worth checking, so a poor one costs only its drafting.
        next_gain = np.maximum(0, further[0] + np.prod(chances) * (coming - likely)).mean()
        price = self._priced().of_drafting
        run_gain = (further - price * np.arange(len(further))).max()
        return bool(max(next_gain, run_gain) > price)

    def take_rows(self, chances: Sequence[float]) -> int:
        """Return how many of these draft tokens to check, and count their rows towards the step."""
        count = int(self._gains(chances).argmax()) if chances else 0
        self._rows += count
        return count
