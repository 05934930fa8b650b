"""Straight-line code in which every step is a sum of terms `factor x slot x slot`, and its reverse derivative.

Native code runs it with an atom in each lane, so one small interpreter serves every size of model.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

ONE = 0  # The slot that holds 1.
Term = tuple[float, int, int]


@dataclass
class SlotCode:
    slots: int
    sums: dict[int, list[Term]] = field(default_factory=dict)  # By the slot written, in order.

    def add(self, terms: Iterable[Term], slot: int | None = None) -> int:
        """Returns the slot of the sum: a new one, unless `slot` names it."""
        merged: dict[tuple[int, int], float] = defaultdict(float)
        for factor, a, b in terms:
            merged[max(a, b), min(a, b)] += factor
        kept = [(factor, a, b) for (a, b), factor in merged.items() if factor]
        if slot is None:
            if len(kept) == 1 and kept[0][::2] == (1, ONE):
                return kept[0][1]
            slot, self.slots = self.slots, self.slots + 1
        self.sums[slot] = kept
        return slot

    def reversed(self, seeds: dict[int, int]) -> tuple["SlotCode", dict[int, list[Term]]]:
        """Given the slot of each output's gradient: code to run after this, and terms for each input's gradient."""
        code = SlotCode(self.slots)
        pulls: dict[int, list[Term]] = defaultdict(list, {slot: [(1, seed, ONE)] for slot, seed in seeds.items()})
        for slot, terms in reversed(self.sums.items()):
            gradient = code.add(pulls.pop(slot, []))
            for factor, a, b in terms:
                pulls[a].append((factor, gradient, b))
                pulls[b].append((factor, gradient, a))
        return code, pulls

    def run(self, values: np.ndarray) -> None:
        """On [slot][atom], in place."""
        for slot, terms in self.sums.items():
            factors, a, b = (list(column) for column in zip(*terms or [(0, ONE, ONE)], strict=True))
            values[slot] = np.array(factors) @ (values[a] * values[b])

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        terms = [term for terms in self.sums.values() for term in terms]
        return {
            f"{name}_sums": np.array([(slot, len(terms)) for slot, terms in self.sums.items()], np.int32),
            f"{name}_operands": np.array([term[1:] for term in terms], np.int32),
            f"{name}_factors": np.array([term[0] for term in terms], np.float32),
        }
