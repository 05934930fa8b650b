"""Run a lowered program on a device, one ragged batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from taut.errors import ModelError
from taut.graph.lowering import StateFields, lower
from taut.graph.steps import Step
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.kernels.program import Record, floats

# This many rows spread the cost of decoding a panel of weights, and their activations still stay in cache.
BATCH_ROWS = 256


@dataclass(slots=True)
class Segment:
    """A segment is the run of rows that one sequence has in a batch."""

    tokens: Sequence[int]
    position: int  # The first token has this position.
    wanted: int  # Output is computed for this many of the last tokens.
    long_context: bool = False  # The Angles step uses its long frequencies.
    state: dict[str, np.ndarray] = field(default_factory=dict)  # These arrays say where the sequence's state lies.


@dataclass(frozen=True)
class Slicing:
    """A sliced batch pauses about every `seconds`, so that `between` can run batches of other sequences."""

    seconds: float
    between: Callable[[], None]


def batch_size(rows: int) -> int:
    """Return the size of the fewest equal batches that hold these rows."""
    return -(-rows // max(1, -(-rows // BATCH_ROWS)))


class Executor:
    """An executor runs a program whose external buffers are the caller's arrays, the inputs first."""

    def __init__(self, records: list[Record], device: Device) -> None:
        self._run = device.compile(records)

    @classmethod
    def of_steps(
        cls,
        steps: Sequence[Step],
        weights: Weights,
        device: Device,
        external: Sequence[Value],
        states: StateFields | None = None,
    ) -> "Executor":
        try:
            return cls(lower(steps, weights, external, device.threads, states), device)
        except ValueError as problem:
            raise ModelError(f"{weights.checkpoint.entry} cannot be run: {problem}. Use another model.") from None

    def run(
        self,
        segments: Sequence[Segment],
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray],
        memory: Mapping[str, Any],
        slicing: Slicing | None = None,
    ) -> None:
        """Run one batch. An input has a row for each token, and an output one for each wanted token.

        `memory` names what the steps with state write, such as the pages of a KV cache. Only a CPU takes `slicing`.
        """
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        arrays = {f"buffer {number}": floats(array) for number, array in enumerate(inputs)}
        for index, segment in enumerate(segments):
            tokens += segment.tokens
            positions += range(segment.position, segment.position + len(segment.tokens))
            wanted += range(len(tokens) - segment.wanted, len(tokens))
            for name, array in segment.state.items():
                arrays[f"{name} {index}"] = array
        sequences = [(len(segment.tokens), segment.long_context) for segment in segments]
        listed = {"tokens": tokens, "positions": positions, "wanted": wanted, "sequences": sequences}
        arrays |= {name: np.array(numbers, np.int32) for name, numbers in listed.items()}
        results = {f"buffer {number}": array for number, array in enumerate(outputs, len(inputs))}
        numbers: dict[str, float] = {"rows": len(tokens)}
        if slicing:
            numbers["seconds"], results["paused"] = slicing.seconds, np.zeros(1, np.int32)
        self._run(Record("batch", numbers, arrays, {**results, **memory}))
        while slicing and results["paused"][0]:
            slicing.between()
            self._run(Record("batch", numbers, arrays, {**results, **memory}))

    def map(
        self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], ids: Sequence[int] | None = None
    ) -> None:
        """Run any number of independent rows through a program without state. An Embed step looks up the `ids`."""
        count = len(outputs[0])
        size = max(1, batch_size(count))
        for start in range(0, count, size):
            rows, length = slice(start, start + size), min(size, count - start)
            segment = Segment([0] * length if ids is None else ids[rows], 0, length)
            self.run([segment], [array[rows] for array in inputs], [array[rows] for array in outputs], {})


def map_steps(
    steps: Sequence[Step], weights: Weights, given: Mapping[Value, np.ndarray], device: Device
) -> dict[int, np.ndarray]:
    """Run steps that read neither tokens nor state. Return every buffer that they write, by its number."""
    rows = len(next(iter(given.values())))
    written = {value: np.empty((rows, value.width), np.float32) for step in steps for value in step.outputs}
    Executor.of_steps(steps, weights, device, [*given, *written]).map([*given.values()], [*written.values()])
    return {value.buffer: array for value, array in written.items()}
