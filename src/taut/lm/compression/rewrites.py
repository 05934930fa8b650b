"""Changes to a whole model that come before its matrices are fitted. The changed weights are held in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from taut.fit.method import Site
from taut.fit.statistics import slabs
from taut.kernels.cpu import Cpu
from taut.lm.compression.activations import Activations
from taut.lm.plan import Add, Embed, Linear, Plan, Project
from taut.lm.slicing import check_sliceable, sliced_plan, stream_norms
from taut.lm.source import Source
from taut.lm.weights import Weights
from taut.store.dtypes import widen


def _with_tensors(source: Source, changed: dict[str, np.ndarray]) -> Source:
    checkpoint = source.weights.checkpoint
    return replace(source, weights=Weights(replace(checkpoint, tensors=checkpoint.tensors | changed)))


@dataclass(frozen=True)
class SortChannels:
    """Orders each MLP's channels from least to most important, which changes no output.

    A channel's importance is its share of the Wanda scores, summed over the matrices that write and read it.
    """

    def plan(self, source: Source) -> Plan:
        return source.plan

    def apply(self, source: Source, texts: list[list[int]], cpu: Cpu, advance: Callable[[float], None]) -> Source:
        plan, weights, changed = source.plan, source.weights, {}
        activations = Activations(plan, texts, cpu)
        writers: dict[Linear, np.ndarray] = {}
        advance(0.0)
        for index, step in enumerate(plan.steps):
            if not isinstance(step, Project) or step.linears[0].role not in ("gate", "up", "down"):
                continue
            activations.advance(index, weights)
            sizes = Site(step.linears[0].name, [], activations[step.inputs[0]], cpu).input_sizes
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
                matrix = weights.dense(linear)[:, order] if linear is down else weights.dense(linear)[rows]
                changed[f"{linear.name}.weight"] = matrix.T if linear.transposed else matrix
                if linear.bias and linear is not down:
                    changed[f"{linear.name}.bias"] = weights.tensor(f"{linear.name}.bias", linear.outputs)[rows]
            advance(index / len(plan.steps))
        advance(1.0)
        return _with_tensors(source, changed)


@dataclass(frozen=True)
class Slice:
    """SliceGPT: at each norm, the stream is turned to its principal components and the weakest are dropped."""

    sparsity: float = 0.2

    def __post_init__(self) -> None:
        if not 0 <= self.sparsity < 1:
            raise ValueError(f"sparsity is {self.sparsity!r}; expected a number from 0 to below 1")

    def _width(self, plan: Plan) -> int:
        full = next(iter(stream_norms(plan).values())).size
        return min(full, max(8, int((1 - self.sparsity) * full) // 8 * 8)) if self.sparsity else full

    def plan(self, source: Source) -> Plan:
        check_sliceable(source.plan, source.name)
        return sliced_plan(source.plan, self._width(source.plan))

    def _bases(
        self, source: Source, texts: list[list[int]], cpu: Cpu, advance: Callable[[float], None]
    ) -> dict[int, np.ndarray]:
        """For each buffer of the stream. Projecting it in place gives later layers what the sliced model would."""
        plan, width, bases = source.plan, self._width(source.plan), {}
        activations, random = Activations(plan, texts, cpu), np.random.default_rng(0)
        *narrowed, last = stream_norms(plan).values()
        for number, norm in enumerate(narrowed):
            advance(number / len(narrowed))
            activations.advance(plan.steps.index(norm), source.weights)
            stream = activations[norm.inputs[0]]
            components = np.linalg.eigh(Site(norm.name, [], stream, cpu).moment.astype(np.float64))[1][:, -width:]
            # A random turn within the kept space spreads the large components over all channels.
            basis = (components @ np.linalg.qr(random.normal(size=(width, width))).Q).astype(np.float32)
            bases[norm.inputs[0].buffer] = basis
            stream[:] = stream @ basis @ basis.T
        return bases | {last.inputs[0].buffer: np.eye(last.size, dtype=np.float32)}

    def apply(self, source: Source, texts: list[list[int]], cpu: Cpu, advance: Callable[[float], None]) -> Source:
        plan, weights, bases = source.plan, source.weights, self._bases(source, texts, cpu, advance)
        norms, sliced, changed = stream_norms(plan), self.plan(source), {}
        *narrowed, _ = norms
        readers = {norms[buffer].outputs[0].buffer: buffer for buffer in narrowed}
        writers = {step.inputs[1].buffer: step.outputs[0].buffer for step in plan.steps if isinstance(step, Add)}
        for step in plan.steps:
            match step:
                case Embed(table=table, outputs=(stream,)):
                    changed[f"{table.name}.head.weight"] = weights.dense(table)
                    changed[f"{table.name}.weight"] = widen(weights.dense(table)) @ bases[stream.buffer]
                case Add(inputs=(before, _), outputs=(after,)):
                    changed[f"{norms[after.buffer].name}.skip.weight"] = bases[after.buffer].T @ bases[before.buffer]
                case Project(inputs=(x,)) if x.buffer in readers:
                    norm, basis = norms[readers[x.buffer]], bases[readers[x.buffer]]
                    gain, width = weights.vector(f"{norm.name}.weight", norm.size), basis.shape[1]
                    changed[f"{norm.name}.weight"] = np.full(width, np.sqrt(norm.size / width), np.float32)
                    changed |= {f"{w.name}.weight": widen(weights.dense(w)) * gain @ basis for w in step.linears}
                case Project(linears=(linear,), outputs=(y,)) if y.buffer in writers:
                    basis = bases[writers[y.buffer]]
                    changed[f"{linear.name}.weight"] = basis.T @ widen(weights.dense(linear))
                    if (bias := weights.bias(linear)) is not None:
                        changed[f"{linear.name}.bias"] = bias @ basis
        advance(1.0)
        return replace(_with_tensors(source, changed), plan=sliced, sliced_width=self._width(plan))
