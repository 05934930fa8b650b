"""Scale outlier input channels down and their weights up, for formats that cannot store channel scales.

Each scale is folded into the tensors that produce its channel, as in SmoothQuant and AWQ. Here the strength is fixed
and every scale is a power of two, so the model computes exactly the same function. This leaves alone the head, the
experts, and the matrices after a norm that adds one to its weights.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from taut.fit.method import TOKEN_CAP
from taut.fit.statistics import column_energy, row_factors
from taut.fit.transforms import relative_energy
from taut.graph.attention import Attend
from taut.graph.steps import Activate, Normalize, Project, Step
from taut.graph.values import Linear, Value
from taut.interrupts import interruptible
from taut.kernels.device import Device
from taut.lm.compression.activations import Activations
from taut.lm.compression.rewrites.tensors import with_tensors
from taut.lm.documents.reading import spread
from taut.lm.models.source import Source
from taut.recipes.rewrites import Balance
from taut.report.progress import Advance
from taut.store.dtypes import narrow, widen

_CHUNKS = 4  # This many are enough to estimate the size of each channel.
_MOST_DOUBLINGS = 5
_Owner = Linear | tuple[str, int]  # An owner is a matrix, or a vector's name and length.


@dataclass(frozen=True)
class _Origin:
    """The source of an input's channels. Channel i is proportional to row `rows[i]` of each of these tensors."""

    rows: np.ndarray
    owners: Sequence[_Owner]


def balance_channels(
    rewrite: Balance, source: Source, texts: list[list[int]], device: Device, advance: Advance
) -> Source:
    plan, weights = source.plan, source.weights
    activations, makers = (
        Activations(plan, spread(texts, _CHUNKS), device),
        {y.buffer: s for s in plan.steps for y in s.outputs},
    )
    readers = Counter(buffer for step in plan.steps for buffer in {x.buffer for x in step.inputs})
    row_scales: dict[_Owner, np.ndarray] = {}
    column_scales: dict[Linear, np.ndarray] = {}
    for index, step in enumerate(plan.steps):
        if not isinstance(step, Project) or step.linears[0].role == "head" or readers[step.inputs[0].buffer] > 1:
            continue
        advance(index / len(plan.steps))
        if origin := _origin(step.inputs[0], makers):
            activations.advance(index, weights)
            energy = np.sum([column_energy(weights.dense(linear)) for linear in step.linears], axis=0)
            scales = _scales(rewrite.balance, activations[step.inputs[0]], energy, origin.rows)
            column_scales |= dict.fromkeys(step.linears, scales)
            for owner in origin.owners:
                size = owner.outputs if isinstance(owner, Linear) else owner[1]
                row_scales.setdefault(owner, np.ones(size, np.float32))[origin.rows] = 1 / scales
    changed = {}
    for owner in row_scales.keys() | column_scales.keys():
        if isinstance(owner, Linear):
            changed[owner.tensor] = _scaled(
                weights.dense(owner), row_scales.get(owner, 1), column_scales.get(owner, 1), owner.transposed
            )
            weights.checkpoint.release()
        else:
            changed[owner[0]] = narrow(weights.vector(*owner) * row_scales[owner], weights.tensor(*owner).dtype)
    advance(1.0)
    return with_tensors(source, dict(sorted(changed.items())))


@interruptible
def _scales(strength: float, inputs: np.ndarray, weight_energy: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return a power of two for each channel. Channels that come from the same row share a scale."""
    input_energy = column_energy(np.nan_to_num(inputs) * row_factors(inputs, TOKEN_CAP)[:, None])
    input_size, weight_size = (
        relative_energy(np.bincount(rows, energy)[rows]) for energy in (input_energy, weight_energy)
    )
    doublings = np.rint(strength * np.log2(input_size / weight_size))
    return np.asarray(np.exp2(np.clip(doublings, -_MOST_DOUBLINGS, _MOST_DOUBLINGS)), np.float32)


@interruptible
def _scaled(stored: np.ndarray, rows: np.ndarray | int, columns: np.ndarray | int, transposed: bool) -> np.ndarray:
    """Scale a matrix's rows and columns, and return it in its checkpoint's type and orientation."""
    matrix = widen(stored) * columns * np.reshape(rows, (-1, 1)).astype(np.float32)
    return narrow(matrix.T if transposed else matrix, stored.dtype)


def _origin(x: Value, makers: dict[int, Step]) -> _Origin | None:
    channels = np.arange(x.width)
    match maker := makers[x.buffer]:
        case Normalize(weight_offset=0) if maker.name and maker.weight_size == maker.outputs[0].width == x.width:
            return _Origin(
                channels, [(f"{maker.name}.{part}", x.width) for part in ("weight", "bias")[: 1 + maker.centered]]
            )
        case Activate(inputs=(_, made)):
            pass
        case Attend(heads=heads, inputs=(_, _, made, *_)):
            channels = channels // heads.size // (heads.queries // heads.kv) * maker.head_stride + channels % heads.size
        case _:
            return None
    if x != maker.outputs[0]:
        return None
    product = makers[made.buffer]
    if not isinstance(product, Project):
        return None
    linear = product.linears[[y.buffer for y in product.outputs].index(made.buffer)]
    return _Origin(made.offset + channels, [linear, *[(f"{linear.name}.bias", linear.outputs)] * linear.bias])
