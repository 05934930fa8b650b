"""Apply SliceGPT: at each norm, rotate the residual stream to its principal components and drop the weakest."""

from dataclasses import replace

import numpy as np

from taut.fit.method import Site
from taut.graph.plan import Plan
from taut.graph.steps import Add, Embed, Normalize, Project
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.interrupts import interruptible
from taut.kernels.device import Device
from taut.lm.compression.activations import Activations
from taut.lm.compression.rewrites.tensors import with_tensors
from taut.lm.models.slicing import ResidualStream, check_sliceable, sliced_plan
from taut.lm.models.source import Source
from taut.recipes.rewrites import Slice
from taut.report.progress import Advance
from taut.store.dtypes import to_bf16, widen


def _width(rewrite: Slice, plan: Plan) -> int:
    full = ResidualStream(plan).norms[0].size
    return min(full, max(8, int((1 - rewrite.sparsity) * full) // 8 * 8)) if rewrite.sparsity else full


def plan_after_slicing(rewrite: Slice, source: Source) -> Plan:
    check_sliceable(source.plan, source.name)
    return sliced_plan(source.plan, _width(rewrite, source.plan))


def _bases(
    rewrite: Slice, source: Source, texts: list[list[int]], device: Device, advance: Advance
) -> dict[int, np.ndarray]:
    """Return a basis for the residual stream at each norm that reads it, by the number of its buffer.

    The stream is projected in place, so later layers get the inputs that the sliced model would give them.
    """
    plan, width, bases = source.plan, _width(rewrite, source.plan), {}
    activations, random = Activations(plan, texts, device), np.random.default_rng(0)
    *narrowed, last = ResidualStream(plan).first_norms.values()
    for number, norm in enumerate(narrowed):
        advance(number / len(narrowed))
        activations.advance(plan.steps.index(norm), source.weights)
        values = activations[norm.inputs[0]]
        bases[norm.inputs[0].buffer] = _project_in_place(values, norm, width, random, device)
    return bases | {last.inputs[0].buffer: np.eye(last.size, dtype=np.float32)}


def slice_stream(rewrite: Slice, source: Source, texts: list[list[int]], device: Device, advance: Advance) -> Source:
    plan, weights, stream = source.plan, source.weights, ResidualStream(source.plan)
    norm_bases = _bases(rewrite, source, texts, device, advance)
    bases = {buffer: norm_bases[basis] for buffer, basis in stream.basis_of.items()}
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
    return replace(
        with_tensors(source, changed), plan=plan_after_slicing(rewrite, source), sliced_width=_width(rewrite, plan)
    )


@interruptible
def _project_in_place(
    values: np.ndarray, norm: Normalize, width: int, random: np.random.Generator, device: Device
) -> np.ndarray:
    """Keep the `width` principal components of the values that enter a norm, and return a basis of them."""
    if norm.centered:
        values -= values.mean(axis=1, keepdims=True)
    components = np.linalg.eigh(Site(norm.name, [], values, device).moment.astype(np.float64))[1][:, -width:]
    # A random rotation within the kept space spreads the large components over all channels.
    basis = np.asarray(components @ np.linalg.qr(random.normal(size=(width, width))).Q, np.float32)
    if norm.centered:
        basis -= basis.mean(axis=0)  # Whatever writes to the stream then also removes its mean.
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
