"""Read GPTQ, AWQ and compressed-tensors checkpoints. Their integers and scales are repacked, and never rounded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from taut.errors import ModelError
from taut.formats.affine import ShiftedMatrix
from taut.formats.composite import Chain, Gather
from taut.formats.grouped import MAX_GROUP, MAX_TABLE_BITS, Grid, GroupedMatrix, pack_scales
from taut.formats.int32_packing import unpack_words, word_count
from taut.formats.levels import HALF_UNIT, FloatGrid, LevelMatrix, pack_parameters
from taut.formats.matrix import MAX_EXTENT, Matrix
from taut.formats.tiles import pack_codes, tiled
from taut.formats.transform import UNIT_INPUTS, pad_columns, padded
from taut.interrupts import interruptible
from taut.lm.models.config import Config
from taut.store.checkpoint import Checkpoint
from taut.store.dtypes import FLOATS, dtype_name, widen
from taut.store.hf_config import QUANTIZATION_KEY

_USE_ORIGINAL = "Use the original BF16, fp16 or fp32 weights."
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Gives each output's place among the eight in an int32.


@dataclass(frozen=True)
class Integers:
    """A quantized matrix, where weight[o, i] = scales[o, groups[i]] x (codes[o, i] - zeros[o, groups[i]])."""

    bits: int
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    groups: np.ndarray


@dataclass(frozen=True)
class _Layer:
    """The tensors of one matrix. Its methods raise ValueError, saying what is wrong."""

    checkpoint: Checkpoint
    name: str

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.checkpoint.tensors

    def get(self, part: str, dtypes: tuple[Any, ...], *shape: int | None) -> np.ndarray:
        found = self.checkpoint.tensors.get(f"{self.name}.{part}")
        if found is None:
            raise ValueError(f"no tensor {part}")
        fits = found.ndim == len(shape) and all(
            want in (None, got) for want, got in zip(shape, found.shape, strict=True)
        )
        if found.dtype not in dtypes or not fits or not found.size:
            expected = " x ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(
                f"{part} as {dtype_name(found.dtype)} of shape {found.shape}, where {expected} is expected"
            )
        return found

    def words(self, part: str, *shape: int | None) -> np.ndarray:
        return self.get(part, (np.int32,), *shape)

    def groups(self, part: str, inputs: int, count: int, size: int) -> np.ndarray:
        """Return the group of each input. A `size` of -1 means the whole row."""
        groups = np.arange(inputs) // (inputs if size < 1 else size)
        if self.has(part) and (listed := self.get(part, (np.int32, np.int64), inputs)).max() >= 0:
            groups = listed
        if groups.min() < 0 or groups.max() != count - 1:
            raise ValueError(f"{count} scales in a row, for groups numbered {groups.min()} to {groups.max()}")
        return groups


Reader = Callable[[_Layer], Integers]


def _gptq(settings: Config) -> Reader:
    bits, size = settings.integer("bits", least=2, most=8), settings.integer("group_size", -1, least=-1)
    key = "checkpoint_format" if settings.has("checkpoint_format") else "format"
    stored_less_one = settings.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq"
    for key in ("dynamic", "rotation", "adapter", "is_marlin_format"):
        if settings.values.get(key):
            raise settings.refuse(key, "none, since taut reads plain GPTQ")

    def read(layer: _Layer) -> Integers:
        scales = layer.get("scales", FLOATS, None, None).T
        (outputs, count), packed = scales.shape, layer.words("qweight", None, len(scales)).T
        inputs = (
            len(layer.get("g_idx", (np.int32, np.int64), None)) if layer.has("g_idx") else packed.shape[1] * 32 // bits
        )
        layer.words("qweight", word_count(inputs, bits), outputs)
        words = layer.words("qzeros", count, word_count(outputs, bits))
        if stored_less_one and 32 % bits == 0:
            # The writer subtracted 1 from all fields of an int32 at once, so a zero point of 0 borrowed from its
            # neighbour.
            zeros = unpack_words(words.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits, outputs)
        else:
            zeros = unpack_words(words, bits, outputs) + np.uint8(stored_less_one) & (1 << bits) - 1
        return Integers(
            bits, unpack_words(packed, bits, inputs), scales, zeros.T, layer.groups("g_idx", inputs, count, size)
        )

    return read


def _awq(settings: Config) -> Reader:
    settings.integer("bits", 4, least=4, most=4)
    size, key = settings.integer("group_size", 128, least=-1), "version" if settings.has("version") else "format"
    if str(settings.values.get(key) or "gemm").lower() != "gemm":
        raise settings.refuse(key, "gemm")

    def read(layer: _Layer) -> Integers:
        scales = layer.get("scales", FLOATS, None, None).T
        outputs, count = scales.shape
        if outputs % 8:
            raise ValueError(f"{outputs} outputs, where a multiple of 8 is expected")

        def unpack(words: np.ndarray) -> np.ndarray:
            return (
                unpack_words(words, 4, outputs).reshape(len(words), -1, 8)[..., _AWQ_PLACES].reshape(len(words), -1).T
            )

        codes, zeros = (
            unpack(layer.words("qweight", None, outputs // 8)),
            unpack(layer.words("qzeros", count, outputs // 8)),
        )
        return Integers(4, codes, scales, zeros, layer.groups("g_idx", codes.shape[1], count, size))

    return read


def _compressed_tensors(settings: Config) -> Reader:
    """Return a reader that infers bits and groups from the tensors, and never runs the config's patterns."""
    settings.choice("format", ["pack-quantized", "int-quantized", "naive-quantized", "mixed-precision"])
    if settings.values.get("transform_config"):
        raise settings.refuse("transform_config", "none, since taut does not apply its transforms")
    if settings.section("sparsity_config").values.get("format", "dense") != "dense":
        raise settings.refuse("sparsity_config", "none, or the format dense")
    groups, schemes = settings.section("config_groups"), set()
    for name in groups.values:
        weights = groups.section(name).section("weights")
        weights.choice("type", ["int"], "int")
        implied = "group" if weights.has("group_size") else "channel"
        grouped = weights.choice("strategy", ["group", "channel", "tensor"], implied) == "group"
        size = weights.integer("group_size") if grouped else -1
        schemes.add((weights.integer("num_bits", least=2, most=8), size, weights.flag("symmetric", True)))

    def read(layer: _Layer) -> Integers:
        if is_packed := layer.has("weight_packed"):
            outputs, inputs = layer.get("weight_shape", (np.int32, np.int64), 2).tolist()
            stored = layer.words("weight_packed", outputs, None)
        else:
            stored = layer.get("weight", (np.int8,), None, None)
            outputs, inputs = stored.shape
        one_scale = layer.has("weight_scale") and layer.checkpoint.tensors[f"{layer.name}.weight_scale"].shape == (1,)
        scales = layer.get("weight_scale", FLOATS, *([1] if one_scale else [outputs, None]))
        scales = np.broadcast_to(scales, (outputs, scales.shape[-1]))
        count, has_zeros = scales.shape[1], layer.has("weight_zero_point")
        fitting = [
            (bits, size, symmetric)
            for bits, size, symmetric in sorted(schemes)
            if 0 < inputs <= MAX_EXTENT
            and (not is_packed or stored.shape[1] == word_count(inputs, bits))
            and count == (1 if size < 0 else -(-inputs // size))
            and (symmetric or has_zeros)
        ]
        if not fitting:
            raise ValueError("tensors that suit none of the schemes in config.json")
        bits, size, _ = fitting[0] if is_packed else fitting[-1]
        middle = 1 << bits - 1
        zeros = np.full(scales.shape, middle, np.uint8)
        if has_zeros and layer.checkpoint.tensors[f"{layer.name}.weight_zero_point"].dtype == np.int32:
            zeros = unpack_words(layer.words("weight_zero_point", word_count(outputs, bits), count).T, bits, outputs).T
        elif has_zeros:
            zeros += layer.get("weight_zero_point", (np.int8,), *([1] if one_scale else scales.shape)).view(np.uint8)
        codes = unpack_words(stored, bits, inputs) if is_packed else stored.view(np.uint8) + np.uint8(middle)
        if max(codes.max(), zeros.max()) >= 2 * middle:
            raise ValueError(f"integers of more than {bits} bits")
        return Integers(bits, codes, scales, zeros, layer.groups("weight_g_idx", inputs, count, size))

    return read


_METHODS = {
    "gptq": (_gptq, "qweight"),
    "awq": (_awq, "qweight"),
    "compressed-tensors": (_compressed_tensors, "weight_scale"),
}


def quantized_with(config: Config) -> str | None:
    """Return the method with which the model is already quantized, if any. Raise if taut cannot read it."""
    if not (settings := config.section(QUANTIZATION_KEY)).values:
        return None
    method = settings.values.get("quant_method", "an unnamed method")
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise ModelError(
            f"{config.path} says that the model is already quantized, with {method!s:.60}, and taut reads only "
            f"{', '.join(_METHODS)}. {_USE_ORIGINAL}"
        )
    _METHODS[method.lower()][0](settings)
    return method.lower()


def read_quantized(checkpoint: Checkpoint, config: Config, method: str) -> dict[str, Matrix]:
    make_reader, key_tensor = _METHODS[method]
    read, matrices = make_reader(config.section(QUANTIZATION_KEY)), {}
    for name in (name.removesuffix(f".{key_tensor}") for name in checkpoint.tensors if name.endswith(f".{key_tensor}")):
        try:
            matrices[name] = repack(read(_Layer(checkpoint, name)))
        except ValueError as problem:
            raise ModelError(
                f"{checkpoint.entry} cannot be read as {method}: {name} has {problem}. {_USE_ORIGINAL}"
            ) from None
        checkpoint.release()
    if not matrices:
        raise ModelError(
            f"{config.path} says that the model is already quantized, with {method}, but {checkpoint.entry.name} "
            f"has no {key_tensor} tensors. Use the config.json that came with these weights."
        )
    return matrices


@interruptible
def repack(integers: Integers) -> Matrix:
    """Return the same weights in one of taut's formats. Inputs in activation order are first sorted by group."""
    order, (outputs, inputs) = np.argsort(integers.groups, kind="stable"), integers.codes.shape
    in_order, groups = (order == np.arange(inputs)).all(), integers.groups[order]
    group = math.gcd(MAX_GROUP, *(1 + np.flatnonzero(np.diff(groups))).tolist())
    if group < HALF_UNIT:
        raise ValueError(f"groups that are not a multiple of {HALF_UNIT} inputs")
    codes = pad_columns(integers.codes if in_order else integers.codes[:, order])
    picked = groups[np.minimum(np.arange(0, padded(inputs), group), inputs - 1)]
    scales, zeros, bits = widen(integers.scales)[:, picked], integers.zeros[:, picked], integers.bits
    if not np.isfinite(scales).all():
        raise ValueError("a scale that is not finite")
    scale = _exact_scale(scales)
    if scale and group >= UNIT_INPUTS:
        matrix: Matrix = _as_grouped(outputs, inputs, bits, group, codes, scales / np.float32(scale), zeros, scale)
    else:
        matrix = _as_levels(outputs, inputs, bits, group, codes, scales, zeros)
    return matrix if in_order else Chain.of(Gather.of(order, inputs), matrix)


def _exact_scale(scales: np.ndarray) -> float | None:
    """Return a power of two that makes every scale exact in fp16, if there is one."""
    for scale in (1.0, 2.0 ** min(max(math.frexp(float(np.abs(scales).max()))[1] - 15, -100), 100)):
        with np.errstate(over="ignore"):
            if np.array_equal(
                (scales / np.float32(scale)).astype(np.float16).astype(np.float32) * np.float32(scale), scales
            ):
                return scale
    return None


def _as_grouped(
    outputs: int,
    inputs: int,
    bits: int,
    group: int,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    scale: float,
) -> GroupedMatrix:
    packed = pack_codes(codes, bits), pack_scales(scales)
    if (zeros == 1 << bits - 1).all():
        return GroupedMatrix(outputs, inputs, Grid.of_integers(bits, group), scale, *packed, None)
    grid = Grid(bits, group, tuple(range(1 << bits)) if bits <= MAX_TABLE_BITS else ())
    return ShiftedMatrix(outputs, inputs, grid, scale, *packed, None, zeros=tiled(zeros))


def _as_levels(
    outputs: int, inputs: int, bits: int, group: int, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray
) -> LevelMatrix:
    """Repack a matrix with fp32 scales or groups of 16. Zero points move into the codes, which takes one more bit."""
    if (zeros != 1 << bits - 1).any():
        if bits == 8:
            raise ValueError("8-bit zero points with fp32 scales or groups of 16")
        codes = codes + np.uint8(1 << bits) - np.repeat(zeros, group, axis=1)[:, : codes.shape[1]]
        bits += 1
    levels = tuple(float(code - (1 << bits - 1)) for code in range(1 << bits))
    grid = FloatGrid(f"{bits}-bit integers", bits, group, levels, "f32")
    return LevelMatrix(outputs, inputs, grid, 1.0, pack_codes(codes, bits), pack_parameters(scales))
