"""Hold the activations of the calibration text at one point of a plan, and move that point toward the logits."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from taut.graph.plan import Plan
from taut.graph.steps import Step
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.compression.memory import stretches
from taut.lm.generate.engine import Feed, StepRunner
from taut.report.progress import Advance


def run_steps(
    steps: Sequence[Step], weights: Weights, text: list[int], given: Mapping[Value, np.ndarray], device: Device
) -> dict[int, np.ndarray]:
    """Run the steps on one text, and return every buffer that they write by its number."""
    written = {value: np.empty((len(text), value.width), np.float32) for step in steps for value in step.outputs}
    runner = StepRunner(steps, weights, device, [*given], [*written])
    runner.run([Feed(runner.new_sequence(), text, len(text))], [*given.values()], [*written.values()])
    return {value.buffer: rows for value, rows in written.items()}


class Activations:
    def __init__(self, plan: Plan, texts: list[list[int]], device: Device) -> None:
        self._plan, self._texts, self._device = plan, texts, device
        self._starts = [0, *accumulate(map(len, texts))]
        self._reached = 0
        self.values: dict[Value, np.ndarray] = {}  # These buffers are live, and have a row for each token of each text.

    @classmethod
    def of_rows(cls, plan: Plan, rows: np.ndarray, device: Device) -> "Activations":
        """Start from these rows, in a plan that maps rows and reads no tokens."""
        activations = cls(plan, [[0] * len(rows)], device)
        activations.values[plan.buffers[0]] = rows
        return activations

    def advance(self, index: int, weights: Weights, advance: Advance = lambda _: None) -> None:
        """Run on to just before step `index`, on the real kernels, and a few layers at a time if they are large."""
        if index == self._reached:
            return
        parts = stretches(self._plan.steps, range(self._reached, index), [weights])
        for number, part in enumerate(parts, 1):
            self._run(part.stop, weights)
            if len(parts) > 1:
                weights.release()
            advance(number / len(parts))

    def _run(self, index: int, weights: Weights) -> None:
        live = self._plan.live_before(index)
        new = {
            value: np.empty((self._starts[-1], value.width), np.float32) for value in live if value not in self.values
        }
        runner = StepRunner(self._plan.steps[self._reached : index], weights, self._device, [*self.values], [*new])
        for number, text in enumerate(self._texts):
            inputs, outputs = ([*self.of_text(number, arrays).values()] for arrays in (self.values, new))
            runner.run([Feed(runner.new_sequence(), text, len(text))], inputs, outputs)
        self.values = {value: (self.values | new)[value] for value in live}
        self._reached = index

    def of_text(self, number: int, values: Mapping[Value, np.ndarray] | None = None) -> dict[Value, np.ndarray]:
        """Return one text's rows of the live buffers, or of `values` that were live earlier."""
        rows = slice(self._starts[number], self._starts[number + 1])
        return {value: array[rows] for value, array in (self.values if values is None else values).items()}

    def __getitem__(self, value: Value) -> np.ndarray:
        return self.values[self._plan.buffers[value.buffer]][:, value.offset : value.offset + value.width]
