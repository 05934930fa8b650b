"""Decide how much of a model may be in memory at once. None of these choices changes a computed value."""

from collections.abc import Sequence

from taut.graph.lazy_matrices import LazyMatrices
from taut.graph.plan import Experts
from taut.graph.steps import Step
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.system import machine

_WHOLE_MODEL_SHARE = 0.75  # A model that is run whole may take this share of the available memory.
_STRETCH_SHARE = 0.2


def fits_in_memory(size: int) -> bool:
    """Say whether weights of this size can stay in memory, so that they may be read once for each token."""
    return size <= _WHOLE_MODEL_SHARE * machine.available_memory()


def working_memory() -> int:
    """Return the bytes that one part of the work may fill."""
    return int(_STRETCH_SHARE * machine.available_memory())


def stretches(steps: Sequence[Step], within: range, models: Sequence[Weights], tokens: int = 0) -> list[range]:
    """Cut the steps into runs that fit in memory, each with its weights in all `models` and its values for `tokens`.

    All texts go through one run before the next is read, so the weights come from the disk only once.
    """
    room, starts, taken = working_memory(), [within.start], 0
    for index in within:
        step = steps[index]
        linears = step.expert_linears() if isinstance(step, Experts) else []
        size = sum(_resident_bytes(weights, linear) for weights in models for linear in (*linears, *step.matrices))
        if size and taken and taken + size > room:
            starts.append(index)
            taken = 0
        taken += size + 4 * tokens * sum(value.width for value in step.outputs)
    return [range(*ends) for ends in zip(starts, [*starts[1:], within.stop], strict=True)]


def _resident_bytes(weights: Weights, linear: Linear) -> int:
    if linear.name not in weights.packed:
        return weights.dense(linear).nbytes * (1 + linear.transposed)  # A transposed matrix is copied.
    if isinstance(weights.packed, LazyMatrices):  # To ask for its size would convert it. Few take over 9 bits.
        return linear.outputs * linear.inputs * 9 // 8
    return weights.packed[linear.name].nbytes
