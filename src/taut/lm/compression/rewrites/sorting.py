"""Order each MLP's channels from least to most important, which changes no output.

A channel's importance is its share of the Wanda scores, summed over the matrices that write and read it.
"""

import numpy as np

from taut.errors import ModelError
from taut.fit.method import Site
from taut.graph.attention import Angles, Attend
from taut.graph.steps import Activate, Add, Embed, Normalize, Project
from taut.graph.values import Linear
from taut.interrupts import interruptible
from taut.kernels.device import Device
from taut.lm.compression.activations import Activations
from taut.lm.compression.rewrites.tensors import with_tensors
from taut.lm.models.source import Source
from taut.report.progress import Advance
from taut.store.slabs import slabs


@interruptible
def _select(matrix: np.ndarray, index: np.ndarray | tuple[slice, np.ndarray]) -> np.ndarray:
    return matrix[index]


def check_sortable(source: Source) -> None:
    if source.plan.mixtures:
        raise ModelError(
            f"{source.name} is a mixture of experts, whose channels taut does not sort. Choose another recipe."
        )
    source.plan.require_steps("Sorting channels", Embed, Angles, Normalize, Project, Activate, Add, Attend)


def sort_channels(source: Source, texts: list[list[int]], device: Device, advance: Advance) -> Source:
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
