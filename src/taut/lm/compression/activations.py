"""Hold the activations of the calibration text at one point of a plan, and move that point toward the logits."""

from collections.abc import Mapping, Sequence

import numpy as np

from taut.graph.plan import Plan
from taut.graph.steps import Step
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.generate.engine import Feed, StepRunner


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
        self._reached = 0
        self._values: dict[Value, np.ndarray] = {}

    @classmethod
    def of_rows(cls, plan: Plan, rows: np.ndarray, device: Device) -> "Activations":
        """Start from these rows, in a plan that maps rows and reads no tokens."""
        activations = cls(plan, [[0] * len(rows)], device)
        activations._values[plan.buffers[0]] = rows
        return activations

    def advance(self, index: int, weights: Weights) -> None:
        """Run on to just before step `index`, on the real kernels."""
        if index == self._reached:
            return
        live = self._plan.live_before(index)
        tokens = sum(map(len, self._texts))
        new = {value: np.empty((tokens, value.width), np.float32) for value in live if value not in self._values}
        runner = StepRunner(self._plan.steps[self._reached : index], weights, self._device, [*self._values], [*new])
        start = 0
        for text in self._texts:
            rows = slice(start, start + len(text))
            start = rows.stop
            inputs, outputs = ([array[rows] for array in arrays.values()] for arrays in (self._values, new))
            runner.run([Feed(runner.new_sequence(), text, len(text))], inputs, outputs)
        self._values = {value: (self._values | new)[value] for value in live}
        self._reached = index

    def __getitem__(self, value: Value) -> np.ndarray:
        return self._values[self._plan.buffers[value.buffer]][:, value.offset : value.offset + value.width]
