"""Changes to a whole model that come before its matrices are fitted. The changed weights are held in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from taut.errors import ModelError
from taut.fit.method import Site
from taut.fit.statistics import slabs
from taut.graph.plan import Add, Embed, Linear, Normalize, Plan, Project
from taut.graph.weights import Weights
from taut.interrupts import interruptible
from taut.kernels.device import Device
from taut.lm.compression.activations import Activations
from taut.lm.models.slicing import Stream, check_sliceable, sliced_plan
from taut.lm.models.source import Source
from taut.store.dtypes import to_bf16, widen


def with_tensors(source: Source, changed: dict[str, np.ndarray]) -> Source:
    checkpoint = source.weights.checkpoint
    return replace(source, weights=Weights(replace(checkpoint, tensors=checkpoint.tensors | changed)))


@interruptible
def _select(matrix: np.ndarray, index: np.ndarray | tuple[slice, np.ndarray]) -> np.ndarray:
    return matrix[index]


@dataclass(frozen=True)
class SortChannels:
    """Orders each MLP's channels from least to most important, which changes no output.

    A channel's importance is its share of the Wanda scores, summed over the matrices that write and read it.
    """

    is_optional: ClassVar[bool] = False

    def plan(self, source: Source) -> Plan:
        if source.plan.mixtures:
            raise ModelError(
                f"{source.name} is a mixture of experts, whose channels taut does not sort. Choose another recipe."
            )
        return source.plan

    def apply(self, source: Source, texts: list[list[int]], device: Device, advance: Callable[[float], None]) -> Source:
        plan, weights, changed = source.plan, source.weights, {}
        activations = Activations(plan, texts, device)
        writers: dict[Linear, np.ndarray] = {}
        advance(0.0)
        for index, step in enumerate(plan.steps):
            if not isinstance(step, Project) or step.linears[0].role not in ("gate", "up", "down"):
                continue
            activations.advance(index, weights)
            sizes = Site(step.linears[0].name, [], activations[step.inputs[0]], device).input_sizes
            if (down := step.linears[0]).role != "down":
                writers = {
                    w: np.hstack([np.abs(slab) @ sizes for _, slab in slabs(weights.dense(w))]) for w in step.linears
                }
                continue
            scores = [part for score in writers.values() for part in score.reshape(-1, down.inputs)]
            scores.append(sum(np.abs(slab).sum(axis=0) for _, slab in slabs(weights.dense(down))) * sizes)
            order = np.argsort(sum(score / (score.sum() or 1) for score in scores), kind="stable")
            for linear in [*writers, down]:
                rows = (order + np.arange(0, linear.outputs, down.inputs)[:, None]).ravel()
                matrix = _select(weights.dense(linear), np.s_[:, order] if linear is down else rows)
                changed[f"{linear.name}.weight"] = matrix.T if linear.transposed else matrix
                if linear.bias and linear is not down:
                    changed[f"{linear.name}.bias"] = weights.tensor(f"{linear.name}.bias", linear.outputs)[rows]
            advance(index / len(plan.steps))
        advance(1.0)
        return with_tensors(source, changed)


@dataclass(frozen=True)
class Slice:
    """SliceGPT: at each norm, the stream is turned to its principal components and the weakest are dropped."""

    is_optional: ClassVar[bool] = False
    sparsity: float = 0.2

    def __post_init__(self) -> None:
        if not 0 <= self.sparsity < 1:
            raise ValueError(f"sparsity is {self.sparsity!r}; expected a number from 0 to below 1")

    def _width(self, plan: Plan) -> int:
        full = Stream(plan).norms[0].size
        return min(full, max(8, int((1 - self.sparsity) * full) // 8 * 8)) if self.sparsity else full

    def plan(self, source: Source) -> Plan:
        check_sliceable(source.plan, source.name)
        return sliced_plan(source.plan, self._width(source.plan))

    def _bases(
        self, source: Source, texts: list[list[int]], device: Device, advance: Callable[[float], None]
    ) -> dict[int, np.ndarray]:
        """For each station. Projecting the stream in place gives later layers what the sliced model would."""
        plan, width, bases = source.plan, self._width(source.plan), {}
        activations, random = Activations(plan, texts, device), np.random.default_rng(0)
        *narrowed, last = Stream(plan).stations.values()
        for number, norm in enumerate(narrowed):
            advance(number / len(narrowed))
            activations.advance(plan.steps.index(norm), source.weights)
            values = activations[norm.inputs[0]]
            bases[norm.inputs[0].buffer] = _project_in_place(values, norm, width, random, device)
        return bases | {last.inputs[0].buffer: np.eye(last.size, dtype=np.float32)}

    def apply(self, source: Source, texts: list[list[int]], device: Device, advance: Callable[[float], None]) -> Source:
        plan, weights, stream = source.plan, source.weights, Stream(source.plan)
        station_bases = self._bases(source, texts, device, advance)
        bases = {buffer: station_bases[home] for buffer, home in stream.homes.items()}
        norms = {norm.outputs[0].buffer: norm for norm in stream.norms if stream.is_narrowed(norm.inputs[0])}
        # A 16-bit model stays one, so that it need not fit in memory twice over.
        sixteen_bits = weights.dense(next(iter(plan.linears().values()))).itemsize == 2

        @interruptible
        def rotated_weights() -> dict[str, np.ndarray]:
            changed = {}
            for step in plan.steps:
                match step:
                    case Embed(table=table, outputs=(y,)):
                        changed[f"{table.name}.head.weight"] = weights.dense(table)
                        changed[f"{table.name}.weight"] = widen(weights.dense(table)) @ bases[y.buffer]
                    case Add(inputs=(x, _), outputs=(y,)) if name := stream.skip_name(step):
                        changed[f"{name}.weight"] = bases[y.buffer].T @ bases[x.buffer]
                    case Project(inputs=(x,)) if x.buffer in norms:
                        changed |= _fold_norm(norms[x.buffer], step.linears, bases[x.buffer], weights)
                    case Project(linears=(linear,), outputs=(y,)) if y.buffer in bases:
                        changed[f"{linear.name}.weight"] = bases[y.buffer].T @ widen(weights.dense(linear))
                        if (bias := weights.bias(linear)) is not None:
                            changed[f"{linear.name}.bias"] = bias @ bases[y.buffer]
                if sixteen_bits:
                    changed |= {name: to_bf16(m) for name, m in changed.items() if m.ndim == 2 and m.itemsize > 2}
            return changed

        changed = rotated_weights()
        advance(1.0)
        return replace(with_tensors(source, changed), plan=self.plan(source), sliced_width=self._width(plan))


@interruptible
def _project_in_place(
    values: np.ndarray, norm: Normalize, width: int, random: np.random.Generator, device: Device
) -> np.ndarray:
    """Keeps the `width` principal components of the values that enter a norm, and returns a basis of them."""
    if norm.centered:
        values -= values.mean(axis=1, keepdims=True)
    components = np.linalg.eigh(Site(norm.name, [], values, device).moment.astype(np.float64))[1][:, -width:]
    # A random turn within the kept space spreads the large components over all channels.
    basis = np.asarray(components @ np.linalg.qr(random.normal(size=(width, width))).Q, np.float32)
    if norm.centered:
        basis -= basis.mean(axis=0)  # So whatever writes to the stream also removes its mean.
    values[:] = values @ basis @ basis.T
    return basis


def _fold_norm(
    norm: Normalize, readers: tuple[Linear, ...], basis: np.ndarray, weights: Weights
) -> dict[str, np.ndarray]:
    gain, width = weights.vector(f"{norm.name}.weight", norm.size), basis.shape[1]
    changed = {f"{norm.name}.weight": np.full(width, np.sqrt(norm.size / width), np.float32)}
    for linear in readers:
        matrix, bias = widen(weights.dense(linear)), weights.bias(linear)
        changed[f"{linear.name}.weight"] = matrix * gain @ basis
        if norm.centered:
            shift = matrix @ weights.vector(f"{norm.name}.bias", norm.size)
            changed[f"{linear.name}.bias"] = shift if bias is None else shift + bias
    return changed
