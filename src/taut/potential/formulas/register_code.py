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
    roots: dict[int, int]  # Slots that are filled beforehand with (x + constant)^(-1/2), to the slot of their x.
    sums: dict[int, list[Term]] = field(default_factory=dict)  # By the slot written, in order.

    def take(self, count: int) -> list[int]:
        self.slots += count
        return list(range(self.slots - count, self.slots))

    def add(self, terms: Iterable[Term], slot: int | None = None) -> int:
        """Returns a slot that holds the sum, which is `slot` if that is given."""
        merged: dict[tuple[int, int], float] = defaultdict(float)
        for factor, a, b in terms:
            merged[max(a, b), min(a, b)] += factor
        kept = [(factor, a, b) for (a, b), factor in merged.items() if factor]
        if slot is None:
            if len(kept) == 1 and kept[0][::2] == (1, ONE):
                return kept[0][1]
            (slot,) = self.take(1)
        self.sums[slot] = kept
        return slot

    def reversed(self, seeds: dict[int, int], targets: dict[int, int]) -> "SlotCode":
        """Code to run after this. Both arguments lead from a slot to that of its gradient: given, and wanted."""
        varies = {*targets, *self.roots}
        for slot, terms in self.sums.items():
            if any(a in varies or b in varies for _, a, b in terms):
                varies.add(slot)
        code = SlotCode(self.slots, self.roots)
        pulls: dict[int, list[Term]] = defaultdict(list, {slot: [(1, seed, ONE)] for slot, seed in seeds.items()})
        for slot, terms in reversed(self.sums.items()):
            if slot in varies and pulls[slot]:
                gradient = code.add(pulls[slot])
                for factor, a, b in terms:
                    pulls[a].append((factor, gradient, b))
                    pulls[b].append((factor, gradient, a))
        for root, source in self.roots.items():
            cube = code.add([(1, root, code.add([(1, root, root)]))])
            pulls[source].append((-0.5, code.add(pulls[root]), cube))
        for slot, target in targets.items():
            code.add(pulls[slot], target)
        return code

    def with_gradients(self, seeds: dict[int, int], wanted: Iterable[int]) -> tuple["SlotCode", list[int]]:
        """This code followed by its reverse, and the slots in which that leaves the wanted gradients."""
        forward = SlotCode(self.slots, self.roots, self.sums)
        targets = {slot: forward.take(1)[0] for slot in wanted}
        backward = forward.reversed(seeds, targets)
        return SlotCode(backward.slots, self.roots, self.sums | backward.sums), list(targets.values())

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
