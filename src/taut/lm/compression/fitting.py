"""Walks a plan from input to logits, fitting each matrix to the inputs that the compressed model will give it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from taut.fit.feedback import error_feedback, no_feedback
from taut.fit.rounding import quantize
from taut.fit.statistics import column_energy, row_factors, second_moment
from taut.fit.transforms import balancing_transform, transform_moment
from taut.formats.grouped import Grid, GroupedMatrix
from taut.formats.stored import MatrixWriter, header_room
from taut.formats.transform import padded
from taut.kernels.cpu import Cpu
from taut.lm.engine import Executor, Feed
from taut.lm.plan import Embed, Linear, Plan, Project, Value
from taut.lm.recipes import Recipe
from taut.lm.source import Source
from taut.lm.weights import Weights
from taut.store.tensor_file import TensorWriter

_FEW_TOKENS_DAMPING = 0.7


class Activations:
    """Every calibration token's values at one point of a plan."""

    def __init__(self, plan: Plan, texts: list[list[int]], cpu: Cpu) -> None:
        self._plan, self._texts, self._cpu = plan, texts, cpu
        self._reached = 0
        self._values: dict[Value, np.ndarray] = {}

    def advance(self, index: int, weights: Weights) -> None:
        """Runs on to just before step `index`, on the real kernels."""
        live = self._plan.live_before(index)
        tokens = sum(map(len, self._texts))
        new = {value: np.empty((tokens, value.width), np.float32) for value in live if value not in self._values}
        executor = Executor(self._plan.steps[self._reached : index], weights, self._cpu, [*self._values], [*new])
        start = 0
        for text in self._texts:
            rows = slice(start, start := start + len(text))
            inputs, outputs = ([array[rows] for array in arrays.values()] for arrays in (self._values, new))
            executor.run([Feed(executor.new_sequence(), text, len(text))], inputs, outputs)
        self._values = {value: (self._values | new)[value] for value in live}
        self._reached = index

    def __getitem__(self, value: Value) -> np.ndarray:
        return self._values[self._plan.buffers[value.buffer]][:, value.offset : value.offset + value.width]


def fit_together(
    grids: dict[Linear, Grid], weights: Weights, inputs: np.ndarray | None, damping: float, recipe: Recipe, cpu: Cpu
) -> dict[str, GroupedMatrix]:
    """Matrices that read the same inputs share a transform. Without inputs, only the weights guide the fit."""
    linears = list(grids)
    energies = {linear: column_energy(weights.dense(linear)) for linear in linears}
    energy = np.sum(list(energies.values()), axis=0)
    if inputs is None:
        transform, feedback = balancing_transform(energy, None, recipe.block), no_feedback(padded(len(energy)))
    else:
        moment = second_moment(inputs, row_factors(inputs, recipe.token_cap), cpu)
        transform = balancing_transform(energy, moment.diagonal(), recipe.block)
        moment = transform_moment(moment, transform, cpu)
        # A moment's noise grows with its channels for each token, and feedback would fit that noise.
        damping += min(1, _FEW_TOKENS_DAMPING * len(moment) / len(inputs))
        feedback = error_feedback(moment, recipe.group, damping, linears[0].name)
        del moment
    return {
        linear.name: quantize(
            weights.dense(linear), energies[linear], grid, transform, feedback, recipe.scale_tries, cpu
        )
        for linear, grid in grids.items()
    }


def write_weights(
    source: Source, recipe: Recipe, texts: list[list[int]], path: Path, cpu: Cpu, advance: Callable[[float], None]
) -> None:
    """Holds one step's matrices at a time. With no `texts`, nothing is calibrated."""
    plan, original = source.plan, source.weights
    linears, vectors = plan.linears(), dict(plan.vectors())
    grids = recipe.grids(plan)
    looked_up = {step.table.name for step in plan.steps if isinstance(step, Embed)}
    work = {
        index: _work(step, sum(map(len, texts))) for index, step in enumerate(plan.steps) if isinstance(step, Project)
    }
    advance(0.0)
    activations = Activations(plan, texts, cpu)
    current = Weights(original.checkpoint)

    with path.open("xb") as file:
        writer = MatrixWriter(TensorWriter(file, header_room([*linears], [*vectors])))
        for name, size in vectors.items():
            writer.tensors.add(name, original.tensor(name, size))

        def keep(fitted: dict[str, GroupedMatrix]) -> None:
            current.packed |= fitted
            for name, matrix in fitted.items():
                writer.add(name, matrix)
            original.checkpoint.release()

        # A tied embedding waits for its turn as the head, and is read uncompressed until then.
        for table in linears.values():
            if table.role in ("embedding", "position"):
                keep(fit_together({table: grids[table.name]}, original, None, 0, recipe, cpu))
        for index, step in enumerate(plan.steps):
            if not isinstance(step, Project):
                continue
            if texts:
                activations.advance(index, current)
            current.packed.clear()
            damping = recipe.tied_damping if step.linears[0].name in looked_up else recipe.damping
            inputs = activations[step.inputs[0]] if texts else None
            together = {linear: grids[linear.name] for linear in step.linears}
            keep(fit_together(together, original, inputs, damping, recipe, cpu))
            del inputs
            advance(sum(cost for done, cost in work.items() if done <= index) / sum(work.values()))
        writer.finish()


def _work(step: Project, tokens: int) -> float:
    """Roughly the time that a step takes, in fp32 multiply-adds."""
    inputs, outputs = step.inputs[0].width, sum(linear.outputs for linear in step.linears)
    forward = 0 if step.linears[0].role == "head" else outputs * tokens / 4
    return inputs * (2000 * outputs + (inputs * (tokens + outputs + inputs / 3) / 2 + forward if tokens else 0))
