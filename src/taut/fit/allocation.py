"""Spend a budget of bits where they remove the most error."""

import heapq
from collections.abc import Mapping

import numpy as np

_MOST_CELLS = 1 << 18
_MOST_CHOICES = 1 << 26


def allocate_bits(
    sizes: Mapping[str, int],
    sensitivities: Mapping[str, float],
    least: float,
    average: float,
    most: int = 8,
    step: float = 1,
) -> dict[str, float]:
    """Return a bit width for each matrix, from `least` to `most`, with at most `average` bits a weight overall.

    A sensitivity is the loss that a matrix causes at `least` bits. Each further bit divides it by four.
    """
    bits = dict.fromkeys(sizes, least)
    budget = (average - least) * sum(sizes.values())
    offers = [(-sensitivities[name] / size, name) for name, size in sizes.items()]
    heapq.heapify(offers)
    while offers:
        gain, name = heapq.heappop(offers)
        if step * sizes[name] <= budget and bits[name] + step <= most:
            budget -= step * sizes[name]
            bits[name] += step
            heapq.heappush(offers, (gain / 4**step, name))
    return bits


class Frontier:
    """The least total loss at every total size, when each item takes one of its options.

    This is a knapsack problem, solved by dynamic programming. Sizes are rounded up to a fine step, so a choice is never
    larger than its listed size.
    """

    def __init__(self, sizes: np.ndarray, losses: np.ndarray) -> None:
        """Solve for `sizes` and `losses`, which are both [item][option]."""
        self._item_losses = losses
        extra = sizes - sizes.min(axis=1, keepdims=True)
        self.least_size = int(sizes.min(axis=1).sum())
        cells = max(1, min(_MOST_CELLS, _MOST_CHOICES // len(sizes)))
        common = max(1, int(np.gcd.reduce(extra, axis=None)))
        self._step = max(common, -(-int(extra.max(axis=1).sum()) // cells))
        self._costs = -(-extra // self._step)
        width = int(self._costs.max(axis=1).sum()) + 1
        self._choices = np.zeros((len(sizes), width), np.uint8)
        self._losses = np.zeros(width)
        for costs, item_losses, choices in zip(self._costs.tolist(), losses, self._choices, strict=True):
            best = np.full(width, np.inf)
            for option, (cost, loss) in enumerate(zip(costs, item_losses, strict=True)):
                offered = self._losses[: width - cost] + loss
                better = offered < best[cost:]
                np.copyto(best[cost:], offered, where=better)
                np.copyto(choices[cost:], option, where=better)
            self._losses = best

    def within_size(self, size: int) -> list[int]:
        """Return each item's option, for the least loss within `size`. If nothing fits, return the smallest ones."""
        return self._trace(min(max(size - self.least_size, 0) // self._step, len(self._losses) - 1))

    def within_loss(self, loss: float) -> list[int]:
        """Return the smallest choice that meets the loss, or else the one that comes closest."""
        return self._trace(int(np.argmax(self._losses <= max(loss, self._losses[-1]))))

    def loss_of(self, options: list[int]) -> float:
        return float(self._item_losses[np.arange(len(options)), options].sum())

    def _trace(self, cell: int) -> list[int]:
        options = []
        for choices, costs in zip(self._choices[::-1], self._costs[::-1], strict=True):
            options.append(int(choices[cell]))
            cell -= int(costs[options[-1]])
        return options[::-1]
