"""Collect the keys and values that a text gives, before RoPE, and their second moments."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from taut.errors import ModelError
from taut.graph.attention import Attend
from taut.graph.plan import Plan
from taut.interrupts import interruptible
from taut.kernels.device import Device
from taut.lm.generate.engine import Feed, StepRunner
from taut.lm.models.source import Source

Sides = tuple[np.ndarray, np.ndarray]  # These are the keys and the values, as [token][head and dimension].


def attention_steps(plan: Plan) -> list[Attend]:
    """Return the steps that have keys and values of their own."""
    return [step for step in plan.steps if isinstance(step, Attend) and not step.shared]


def head_columns(step: Attend, side: int) -> np.ndarray:
    """Return the columns of their buffer in which the keys (0) or the values (1) lie."""
    places = np.arange(step.heads.kv)[:, None] * step.head_stride + np.arange(step.heads.sizes[side])
    return np.asarray(step.inputs[1 + side].offset + places.ravel())


def keys_and_values(
    source: Source, texts: Sequence[list[int]], device: Device, advance: Callable[[float], None]
) -> Iterator[list[Sides]]:
    """Yield the keys and values of every layer, for one text at a time."""
    plan, layers = source.plan, attention_steps(source.plan)
    buffers = list(dict.fromkeys(plan.buffers[value.buffer] for step in layers for value in step.inputs[1:3]))
    runner = StepRunner(plan.steps[: plan.steps.index(layers[-1]) + 1], source.weights, device, [], buffers)
    advance(0.0)
    for number, text in enumerate(texts, 1):
        found = {value.buffer: np.empty((len(text), value.width), np.float32) for value in buffers}
        runner.run([Feed(runner.new_sequence(), text, len(text))], [], [*found.values()])
        if not all(np.abs(rows).max() < 1e15 for rows in found.values()):
            raise ModelError(f"{source.name} gives keys or values that are not finite, or huge. Check its weights.")

        def side(step: Attend, index: int, found: dict[int, np.ndarray] = found) -> np.ndarray:
            return found[step.inputs[1 + index].buffer].take(head_columns(step, index), axis=1)

        yield [(side(step, 0), side(step, 1)) for step in layers]
        advance(number / len(texts))


class Moment:
    """A second moment sums the outer products of rows that arrive in batches."""

    def __init__(self, width: int, dtype: type = np.float64) -> None:
        self.count, self.sum = 0, np.zeros(width)
        self.gram: np.ndarray = np.zeros((width, width), dtype)

    def add(self, rows: np.ndarray) -> None:
        rows = rows.astype(self.gram.dtype, copy=False)
        self.count += len(rows)
        self.sum += rows.sum(axis=0)
        self.gram += interruptible(np.matmul)(rows.T, rows)

    @interruptible
    def singular_values(self) -> np.ndarray:
        """Return the singular values of all the rows, the largest first."""
        return np.sqrt(np.maximum(np.linalg.eigvalsh(self.gram)[::-1], 0))
