"""Spending a budget of bits where they remove the most error."""

import heapq
from collections.abc import Mapping

MOST_BITS = 8


def allocate_bits(
    sizes: Mapping[str, int], sensitivities: Mapping[str, float], least: int, average: float
) -> dict[str, int]:
    """Bits for each matrix, from `least` up, with at most `average` a weight over all of them.

    A sensitivity is the loss that a matrix causes at `least` bits; each further bit leaves a quarter of it.
    """
    bits = dict.fromkeys(sizes, least)
    budget = (average - least) * sum(sizes.values())
    offers = [(-sensitivities[name] / size, name) for name, size in sizes.items()]
    heapq.heapify(offers)
    while offers:
        gain, name = heapq.heappop(offers)
        if sizes[name] <= budget and bits[name] < MOST_BITS:
            budget -= sizes[name]
            bits[name] += 1
            heapq.heappush(offers, (gain / 4, name))
    return bits
