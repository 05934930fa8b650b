"""Read matrices of FP8, MXFP4 and NVFP4 numbers. Every code and every scale keeps its value.

The tools that write them agree on the numbers, and differ in the names and shapes of the tensors. So the format is
inferred from those, and the config only gives the size of a block.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from taut.formats.composite import Blocks
from taut.formats.ggml.repack import mxfp4_matrix
from taut.formats.grouped import powers_of_two
from taut.formats.levels import HALF_UNIT, FloatGrid, LevelMatrix, pack_parameters
from taut.formats.matrix import Matrix
from taut.formats.numbers import ocp_float_levels
from taut.formats.tiles import pack_codes, to_quads
from taut.formats.transform import pad_columns, padded
from taut.graph.values import Linear
from taut.lm.models.prequantized.settings import Block
from taut.store.dtypes import E4M3, E5M2, E8M0, FLOATS, dtype_name, widen

# These endings follow the name that the unquantized tensor would have, such as "q_proj.weight" or "experts.down_proj".
_CODES = ("_blocks", "_packed", "")
_SCALES = ("_weight_scale", "_scale_inv", "_scale", "_scales")  # Despite its name, "_scale_inv" multiplies too.
_MULTIPLIERS = ("_weight_scale_2", "_scale_2")
_DIVISORS = ("_weight_global_scale", "_global_scale")
_ZEROS = "_zero_point"
_ENDINGS = (*_CODES, *_SCALES, *_MULTIPLIERS, *_DIVISORS, _ZEROS)

_FP8 = {E4M3: ("E4M3", 4, 3, 0x7E), E5M2: ("E5M2", 5, 2, 0x7B)}  # The last number is the largest finite code.
_NOT_FINITE = "a scale that is not finite"


@dataclass(frozen=True)
class FloatTensor:
    """The tensors that stand for one matrix, or for a stack of experts. Its methods raise ValueError."""

    name: str
    parts: Mapping[str, np.ndarray]  # The keys are the endings of their names.

    @property
    def codes(self) -> np.ndarray:
        return next(self.parts[ending] for ending in _CODES if ending in self.parts)

    @property
    def bits(self) -> int:
        return 8 if self.codes.dtype in _FP8 else 4

    @property
    def stand_in(self) -> np.ndarray:
        """Return an array for an architecture to look at. A stack has its unquantized shape, which shows its order."""
        shape = self.codes.shape
        if "_blocks" in self.parts and len(shape) == 4:
            shape = (shape[0], 32 * shape[2], shape[1])
        elif self.bits == 4 and len(shape) == 3:
            is_transposed = any(self.parts[ending].shape[2:] == shape[2:] for ending in _SCALES if ending in self.parts)
            shape = (shape[0], 2 * shape[1], shape[2]) if is_transposed else (*shape[:2], 2 * shape[2])
        return self.codes if shape == self.codes.shape else np.broadcast_to(np.uint8(0), shape)

    def read(self, linear: Linear, blocks: Sequence[Block]) -> Matrix | None:
        """Return the packed matrix, or None for a band of rows that no format holds."""
        if linear.band:
            return self._read_band(linear, blocks) if self.bits == 8 else None
        codes, scales = self._select(linear)
        if self.bits == 8:
            return _fp8_matrix(codes, scales, blocks)
        nibbles = _split_bytes(codes.view(np.uint8))
        factors = self._factors(linear)
        if scales.dtype in (np.uint8, E8M0) and factors is None:
            _check_groups(scales, nibbles, 32)
            return mxfp4_matrix(nibbles, scales.view(np.uint8))
        if scales.dtype not in (np.uint8, E4M3):
            raise ValueError(f"4-bit codes with scales of the type {dtype_name(scales.dtype)}")
        if factors is None:
            raise ValueError("no scale for the whole tensor, which NVFP4 needs")
        _check_groups(scales, nibbles, HALF_UNIT)
        return _nvfp4_matrix(nibbles, scales.view(np.uint8), factors)

    def _read_band(self, linear: Linear, blocks: Sequence[Block]) -> Matrix | None:
        """Cut some rows from an FP8 matrix. If they are transposed, their scales may form no groups."""
        whole = Linear(linear.name, linear.role, linear.shape[0], linear.shape[1])
        codes, scales = self._select(whole)
        height, width = _block_of(scales.shape, codes.shape, blocks)
        codes, scales = linear.cut_from(codes), linear.cut_from(scales[np.arange(whole.outputs) // height])
        if not linear.transposed:
            return _fp8_matrix(codes, scales, [(1, width)])
        changes = 1 + np.flatnonzero((scales[:, 1:] != scales[:, :-1]).any(axis=0))
        group = math.gcd(*changes.tolist()) or padded(linear.inputs)
        return None if group % HALF_UNIT else _fp8_matrix(codes, scales[:, ::group], [(width, group)])

    def _select(self, linear: Linear) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes and scales of one matrix, each with the outputs first."""
        codes, scales = self.codes, next((self.parts[ending] for ending in _SCALES if ending in self.parts), None)
        if scales is None:
            raise ValueError("no scales")
        if _ZEROS in self.parts and any(self.parts[_ZEROS].tobytes()):
            raise ValueError("zero points, which floats do not take")
        if self.bits == 8 and any(ending in self.parts for ending in (*_MULTIPLIERS, *_DIVISORS)):
            raise ValueError("a second scale, which FP8 does not take")
        # gpt-oss's blocks have the outputs first, although its unquantized tensors do not.
        in_blocks = "_blocks" in self.parts
        transposed = linear.transposed and not in_blocks
        shape = (linear.outputs, linear.inputs * self.bits // 8)
        stored = (shape[0], shape[1] // 16, 16) if in_blocks else shape[::-1] if transposed else shape
        expected = (linear.stack.count, *stored) if linear.stack else stored
        if codes.shape != expected or linear.inputs % (32 if in_blocks else 8 // self.bits):
            raise ValueError(f"codes of shape {codes.shape}, where config.json implies {expected}")
        if linear.stack:
            codes, scales = codes[linear.stack.index], _of_expert(scales, linear)
        if scales.ndim == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt shapes them for broadcasting.
            scales = scales[:, 0, :, 0]
        if scales.ndim > 2:
            raise ValueError(f"scales of shape {scales.shape}")
        # Beside a transposed matrix, a scale for each output may be stored as a row or as a column.
        if scales.ndim < 2 or (transposed and scales.shape == (linear.outputs, 1)):
            scales = scales.reshape(-1, 1)
        elif transposed:
            scales = scales.T
        return codes.T if transposed else codes.reshape(shape), scales

    def _factors(self, linear: Linear) -> list[float] | None:
        """Return NVFP4's scale for the whole matrix, or one for each of its sections."""
        ending = next((ending for ending in (*_MULTIPLIERS, *_DIVISORS) if ending in self.parts), None)
        if ending is None:
            return None
        stored = _of_expert(self.parts[ending], linear) if linear.stack else self.parts[ending]
        if stored.dtype not in FLOATS or stored.size not in (1, 2):
            raise ValueError(f"a scale for the whole tensor as {dtype_name(stored.dtype)} of shape {stored.shape}")
        with np.errstate(all="ignore"):
            factors = widen(stored.reshape(-1))
            factors = 1 / factors if ending in _DIVISORS else factors
        if not np.isfinite(factors).all():
            raise ValueError(_NOT_FINITE)
        if len(distinct := [*dict.fromkeys(factors.tolist())]) not in (1, linear.sections):
            raise ValueError("two scales for the whole tensor, where one is expected")
        return distinct


def find_floats(tensors: Mapping[str, np.ndarray]) -> list[FloatTensor]:
    """Find the tensors of FP8 codes, and those of bytes that have the scales of a 4-bit format."""
    found, taken = [], set()
    for stored in sorted(tensors, key=len):  # The codes come before their scales, which may be FP8 too.
        name = next(stored.removesuffix(ending) for ending in _CODES if stored.endswith(ending))
        dtype = tensors[stored].dtype
        if stored in taken or dtype not in (*_FP8, np.uint8, np.int8):
            continue
        parts = {ending: tensors[name + ending] for ending in _ENDINGS if name + ending in tensors}
        has_byte_scales = any(parts[ending].itemsize == 1 for ending in _SCALES if ending in parts)
        is_scale = name.endswith((*_SCALES, _ZEROS))
        if not is_scale and (dtype in _FP8 or has_byte_scales or (dtype == np.uint8 and name != stored)):
            found.append(FloatTensor(name, parts))
            taken |= {name + ending for ending in parts}
    return found


def _of_expert(scales: np.ndarray, linear: Linear) -> np.ndarray:
    """Return one expert's scales. A single number serves the whole stack."""
    if scales.size == 1 or not linear.stack:
        return scales.reshape(())
    if len(scales) != linear.stack.count:
        raise ValueError(f"scales of shape {scales.shape}, for {linear.stack.count} experts")
    return np.asarray(scales[linear.stack.index : linear.stack.index + 1].reshape(scales.shape[1:]))


def _split_bytes(pairs: np.ndarray) -> np.ndarray:
    """Give each 4-bit code a byte of its own. The first of a pair is in the low bits."""
    words = pairs.astype(np.uint16, order="C")
    words |= words << 4
    words &= 0x0F0F
    return words.view(np.uint8)


def _check_groups(scales: np.ndarray, codes: np.ndarray, group: int) -> None:
    outputs, inputs = codes.shape
    if inputs % group or scales.shape != (outputs, inputs // group):
        raise ValueError(f"scales of shape {scales.shape}, for {outputs} x {inputs} weights in groups of {group}")


def _nvfp4_matrix(codes: np.ndarray, scales: np.ndarray, factors: list[float]) -> Matrix:
    if (scales > _FP8[E4M3][-1]).any():
        raise ValueError("a scale that is negative or not finite")
    grid, inputs = FloatGrid("NVFP4", 4, HALF_UNIT, tuple(ocp_float_levels(2, 1).tolist()), "e4m3"), codes.shape[1]
    scales = np.pad(scales, ((0, 0), (0, grid.groups(inputs) - scales.shape[1])))
    sections = [
        LevelMatrix(len(rows), inputs, grid, factor, pack_codes(pad_columns(rows), 4), pack_parameters(own))
        for rows, own, factor in zip(
            np.split(codes, len(factors)), np.split(scales, len(factors)), factors, strict=True
        )
    ]
    placed = ((number * section.outputs, 0, section) for number, section in enumerate(sections))
    return sections[0] if len(sections) == 1 else Blocks.of(*placed)


def _fp8_matrix(codes: np.ndarray, scales: np.ndarray, blocks: Sequence[Block]) -> Matrix:
    (outputs, inputs), (name, exponent_bits, mantissa_bits, largest) = codes.shape, _FP8[codes.dtype]
    height, width = _block_of(scales.shape, codes.shape, blocks)
    if scales.dtype in (np.uint8, E8M0):
        scaling, scales = "e8m0", scales.view(np.uint8)
    elif scales.dtype in FLOATS:
        scaling, scales = "f32", widen(scales)
    else:
        raise ValueError(f"scales of the type {dtype_name(scales.dtype)}")
    if not np.isfinite(powers_of_two(scales) if scaling == "e8m0" else scales).all():
        raise ValueError(_NOT_FINITE)
    levels = tuple(ocp_float_levels(exponent_bits, mantissa_bits).tolist())
    grid = FloatGrid(name, 8, padded(inputs) if width >= inputs else width, levels, scaling)
    scales = np.pad(scales, ((0, 0), (0, grid.groups(inputs) - scales.shape[1])))[np.arange(outputs) // height]
    quads = to_quads(pad_columns(codes.view(np.uint8)))  # At 8 bits, a quad is a line.
    if quads.view(np.int8).max() > largest or quads.max() > 0x80 + largest:
        raise ValueError("a weight that is not finite")
    return LevelMatrix(outputs, inputs, grid, 1.0, quads, pack_parameters(scales))


def _block_of(counts: tuple[int, ...], shape: tuple[int, ...], blocks: Sequence[Block]) -> Block:
    """Return the block that gives a matrix of this shape so many scales. Those at the edges may be partial."""
    outputs, inputs = shape
    for height, width in [(outputs, inputs), (1, inputs), *blocks]:
        if counts == (-(-outputs // height), -(-inputs // width)):
            if width < inputs and width % HALF_UNIT:
                raise ValueError(f"groups that are not a multiple of {HALF_UNIT} inputs")
            return height, width
    allowed = "".join(f", or for each block of {height} x {width}" for height, width in blocks)
    raise ValueError(
        f"scales of shape {counts}, where one is expected for its {outputs} x {inputs} weights, for each row{allowed}"
    )
