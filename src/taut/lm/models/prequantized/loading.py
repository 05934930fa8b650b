"""Match the tensors of a quantized checkpoint with a plan's matrices, and repack each when it is first asked for."""

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from taut.errors import ModelError, TautWarning
from taut.formats.dense import DenseMatrix
from taut.formats.matrix import Matrix
from taut.graph.lazy_matrices import LazyMatrices
from taut.graph.plan import Plan
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.interrupts import interruptible
from taut.lm.models.architectures import Architecture, build_plan
from taut.lm.models.config import Config
from taut.lm.models.prequantized.floats import find_floats
from taut.lm.models.prequantized.integers import PARTS, Layer, Reader
from taut.lm.models.prequantized.repacking import repack
from taut.lm.models.prequantized.settings import USE_ORIGINAL, Scheme, read_scheme
from taut.lm.models.unused_tensors import unused_names, warn_of_unused
from taut.store.checkpoint import Checkpoint
from taut.store.memory_copies import unchanged
from taut.system.memory import page_out_array

_NO_VALUES = np.empty(0, np.uint8)  # It keeps a repacked tensor's name, which shows the checkpoint's prefix.
# Other engines use these tensors to quantize the activations and the KV cache.
_UNAPPLIED = re.compile(
    r"[._]((?:input|output|activation)_(?:global_)?(?:scale(?:_ub)?|zero_point))$|\.((?:[qkv]|kv)_(?:scale|zero_point))$"
)


@dataclass(frozen=True)
class _Stored:
    """The tensors that stand for one tensor of the unquantized model."""

    parts: dict[str, np.ndarray]
    stand_in: np.ndarray  # The architecture finds this in that tensor's place.
    read: Callable[[Linear], Matrix | None]
    float_bits: int = 0  # It is zero for integers.


class QuantizedModel(NamedTuple):
    plan: Plan
    weights: Weights
    originals: frozenset[str]  # These matrices are in FP8.
    in_floats: bool  # No matrix is quantized to integers.
    unused: list[str]  # The plan does not read these tensors.
    unapplied: list[str]  # These settings and tensors say how to quantize something other than weights.


def _read_integers(read: Reader, layer: Layer, linear: Linear) -> Matrix | None:
    return None if linear.band else repack(read(layer))


def _find_stored(tensors: dict[str, np.ndarray], scheme: Scheme) -> Iterator[tuple[str, _Stored]]:
    """Yield each quantized tensor, under the name that it would have in an unquantized checkpoint."""
    floats = {found.name: found for found in find_floats(tensors)}
    for name, found in floats.items():
        parts = {name + ending: part for ending, part in found.parts.items()}
        yield name, _Stored(parts, found.stand_in, partial(found.read, blocks=scheme.blocks), found.bits)
    for module, _, key in (name.rpartition(".") for name in tensors):
        if scheme.read_integers and key == scheme.integer_key and f"{module}.weight" not in floats:
            parts = {name: tensors[name] for name in (f"{module}.{part}" for part in PARTS) if name in tensors}
            read = partial(_read_integers, scheme.read_integers, Layer(parts, module))
            yield f"{module}.weight", _Stored(parts, max(parts.values(), key=np.size), read)


def open_quantized(checkpoint: Checkpoint, config: Config, method: str, *, private: bool) -> QuantizedModel:
    """Plan and check the model. With `private`, repack it at once, and keep no reference to its files."""
    scheme = read_scheme(config, method)
    if not any(_find_stored(checkpoint.tensors, scheme)):
        raise ModelError(
            f"{config.path} says that the model is already quantized, with {method}, but {checkpoint.entry.name} "
            f"has no {scheme.integer_key or 'quantized'} tensors. Use the config.json that came with these weights."
        )
    model = read_quantized(checkpoint, config, method, build_plan, private=private)
    warn_of_unused(checkpoint.entry, model.unused)
    _warn_of_unapplied(checkpoint, model.unapplied)
    return model


def read_quantized(
    checkpoint: Checkpoint, config: Config, method: str, architecture: Architecture, *, private: bool
) -> QuantizedModel:
    """Plan and check a model or its draft head, of which any number of matrices may be quantized."""
    scheme = read_scheme(config, method)
    stored = dict(_find_stored(checkpoint.tensors, scheme))
    # The architecture sees the names of an unquantized checkpoint, so it need not know of any of this.
    parts = {name for own in stored.values() for name in own.parts}
    others = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in parts}
    unapplied = {name: found[1] or found[2] for name in others if (found := _UNAPPLIED.search(name))}
    tensors = {name: tensor for name, tensor in others.items() if name not in unapplied}
    outline = Weights(replace(checkpoint, tensors=tensors | {name: own.stand_in for name, own in stored.items()}))
    plan = architecture(config, outline)

    @lru_cache(1)
    def decode_whole(tensor: str, *shape: int) -> np.ndarray:
        return convert(Linear(tensor.removesuffix(".weight"), "other", shape[0], shape[1])).decode()

    @interruptible
    def convert(linear: Linear) -> Matrix:
        own = stored[outline.stored_name(linear.tensor)]
        try:
            matrix = own.read(linear)
        except ValueError as problem:
            raise ModelError(
                f"{checkpoint.entry} cannot be read as {method}: {linear.name} has {problem}. {USE_ORIGINAL}"
            ) from None
        if matrix is None:  # It is a band of a tensor, whose groups it would cut.
            return DenseMatrix.of(np.array(linear.cut_from(decode_whole(linear.tensor, *linear.shape)), order="C"))
        for part in own.parts.values():
            page_out_array(part)
        return matrix

    # A router, or any other matrix that is never compressed, is decoded.
    decoded = {
        outline.stored_name(name): decode_whole(name, *shape)
        for name, shape in plan.plain_tensors()
        if len(shape) == 2 and name.endswith(".weight") and outline.stored_name(name) in stored
    }
    linears = {name: w for name, w in plan.linears().items() if outline.stored_name(w.tensor) in stored}
    outline.checkpoint.tensors |= decoded
    outline.packed = {
        name: DenseMatrix.of(np.broadcast_to(np.float16(0), (w.outputs, w.inputs))) for name, w in linears.items()
    }
    plan.check(outline)
    left_over = unused_names(outline, plan), [*scheme.unapplied, *dict.fromkeys(unapplied.values())]

    matrices = LazyMatrices({name: partial(convert, linear) for name, linear in linears.items()})
    used = {name: outline.checkpoint.tensors[name] for name in _used_names(outline, plan)}
    for name in [name for name in used if name in stored and name not in decoded]:
        used |= {name: _NO_VALUES} | stored[name].parts
    weights = Weights(replace(checkpoint, tensors=used), matrices)
    originals = frozenset(name for name, w in linears.items() if stored[outline.stored_name(w.tensor)].float_bits == 8)
    in_floats = all(own.float_bits for own in stored.values())
    return QuantizedModel(plan, _copied(weights, plan) if private else weights, originals, in_floats, *left_over)


def _used_names(weights: Weights, plan: Plan) -> list[str]:
    return [*map(weights.stored_name, plan.tensor_names())]


def _copied(weights: Weights, plan: Plan) -> Weights:
    """Repack every matrix, and copy the other tensors that the plan reads. A copy of the files would double that."""
    checkpoint = weights.checkpoint
    repacked = {weights.stored_name(w.tensor) for name, w in plan.linears().items() if name in weights.packed}
    with unchanged([checkpoint.entry, *(file.path for file in checkpoint.files)]):
        packed = dict(weights.packed)
        tensors = {
            name: _NO_VALUES if name in repacked else np.array(checkpoint.tensors[name])
            for name in _used_names(weights, plan)
        }
    return Weights(Checkpoint(checkpoint.entry, tensors, is_private=True), packed)


def _warn_of_unapplied(checkpoint: Checkpoint, names: list[str]) -> None:
    if names:
        warnings.warn(
            f"{checkpoint.entry.parent} also says how to quantize its activations or its KV cache, and taut does not "
            f"apply that: {', '.join(names)}. Its weights keep their values.",
            TautWarning,
            stacklevel=4,
        )
