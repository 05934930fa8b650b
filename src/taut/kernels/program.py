"""Records: the form in which work reaches native code, which checks each one before a kernel runs.

A program is a list of them. Buffers and matrices are numbered in the order of their records.

    kind       views                                   numbers; arrays
    buffer                                             width, external, per_worker
    matrix                                             see matrix_record
    embed      output                                  by_position, factor
    angles     output                                  factor; frequencies, long_frequencies
    normalize  input, output                           size, centered, epsilon; weight, [bias]
    activate   input, [gated], output                  function, limit
    add        left, right, output                     factor, of the right side
    gather     input, output                           none; sources
    couple     input, output                           rank; factors
    project    an input for each matrix, then outputs
    attend     queries, keys, values, [angles], output heads, kv_heads, head_size, head_stride, window, scale,
                                                       and the pages' shape from taut.lm.state.layout
    part                                               records: that many follow, a program that maps rows
    experts    input, output                           chosen, normalized; takes the parts before it: a router, experts
    select     whatever later steps read

taut.lm.generate.engine builds the `batch` record that runs such a program. A potential is a program of its own
kind, which taut.potential.runtime.cpu_operator builds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from taut.formats.affine import ShiftedMatrix, SteppedMatrix
from taut.formats.dense import DenseMatrix
from taut.formats.grouped import MAX_TABLE_BITS, GroupedMatrix
from taut.formats.levels import SCALING_BYTES, LevelMatrix
from taut.formats.lossless import LosslessMatrix
from taut.formats.masked import ListedMatrix, MaskedCodes, MaskedFloats
from taut.formats.matrix import Matrix
from taut.store.dtypes import dtype_name, raw_bytes

# As csrc/kernels.h numbers them.
_STORAGES = ["grouped", "paired", "masked codes", "bfloat16", "float16", "float32"]
_STORAGES += ["levels", "lossless", "masked bfloat16", "listed"]
_LEVEL_BYTES = 512


@dataclass(slots=True)
class Record:
    kind: str
    numbers: dict[str, float] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # Contiguous; only read.
    results: dict[str, np.ndarray] = field(default_factory=dict)  # Contiguous; written in place.
    views: list[tuple[int, int, int]] = field(default_factory=list)  # Buffer, offset, width.
    matrices: list[int] = field(default_factory=list)
    source: Matrix | None = None  # Of a matrix record, for a device that lays it out anew.


def serialize(record: Record) -> bytes:
    """For native code in another process; csrc/runtime/record_stream.h reads it."""
    arrays = record.arrays | record.results
    lines = [record.kind, len(record.views), *(number for view in record.views for number in view)]
    lines += [len(record.matrices), *record.matrices, len(record.numbers)]
    lines += [f"{name}\n{float(value)!r}" for name, value in record.numbers.items()]
    parts = ["".join(f"{line}\n" for line in [*lines, len(arrays)]).encode()]
    for name, array in arrays.items():
        parts += [f"{name}\n{int(name in record.results)} {array.nbytes}\n".encode(), array.tobytes()]
    return b"".join(parts)


def floats(values: np.ndarray) -> np.ndarray:
    return np.require(values, np.float32, ["C", "A"])


def matrix_record(matrix: Matrix, bias: np.ndarray | None = None) -> Record:
    """For a matrix that is not made of others."""
    storage, numbers, arrays, tables = _native_form(matrix)
    levels = np.zeros((2, _LEVEL_BYTES // 2), np.uint8)
    for row, table in zip(levels, tables, strict=False):
        row[: table.nbytes] = raw_bytes(table)
    record = Record("matrix", {"outputs": matrix.outputs, "inputs": matrix.inputs, "scale": 1} | numbers, source=matrix)
    record.numbers["storage"] = _STORAGES.index(storage)
    record.arrays = {name: raw_bytes(array) for name, array in arrays.items()} | {"levels": raw_bytes(levels)}
    if bias is not None:
        record.arrays["bias"] = floats(bias)
    return record


def _native_form(matrix: Matrix) -> tuple[str, dict[str, float], dict[str, np.ndarray], Sequence[np.ndarray]]:
    """The storage, numbers, arrays and level tables that csrc/linear/checked.cpp reads."""
    scalings = [*SCALING_BYTES, "stepped"]
    match matrix:
        case DenseMatrix(values=values):
            values = floats(values) if values.dtype == np.float64 else values
            return dtype_name(values.dtype), {}, {"values": values}, []
        case GroupedMatrix(grid=grid):
            numbers = {"bits": grid.bits, "group": grid.group, "scale": matrix.scale}
            numbers |= {"input_bits": matrix.input_bits, "wide_groups": matrix.wide_groups}
            numbers["scaling"] = scalings.index(matrix.scaling)
            arrays = {"codes": matrix.codes, "scales": matrix.scales}
            if isinstance(matrix, ShiftedMatrix | SteppedMatrix):
                arrays |= matrix.extra_arrays()
            tables: list[np.ndarray] = np.split(np.array(grid.table, np.int8), 1 + grid.paired)
            if matrix.transform:
                numbers["block"], arrays["channel_scales"] = (
                    matrix.transform.block,
                    floats(matrix.transform.channel_scales),
                )
            if isinstance(matrix, MaskedCodes):
                arrays |= {"codes": matrix.masks, "runs": matrix.codes, "starts": matrix.starts}
                return "masked codes", numbers, arrays, tables
            return "paired" if grid.paired else "grouped", numbers, arrays, tables
        case LevelMatrix(grid=floating):
            numbers = {"bits": floating.bits, "group": floating.group, "scale": matrix.scale}
            numbers["scaling"] = scalings.index(floating.scaling)
            high, low = (floating.table.view(np.uint8)[byte::4] for byte in (3, 2))
            tables = [floating.table] if floating.bits <= MAX_TABLE_BITS else [high, low]
            return "levels", numbers, {"codes": matrix.codes, "scales": matrix.scales}, tables
        case LosslessMatrix():
            arrays = {"codes": matrix.lines, "runs": matrix.escapes, "starts": matrix.starts}
            return "lossless", {}, arrays, [np.array([0, *matrix.common], np.uint8)]
        case MaskedFloats():
            return "masked bfloat16", {}, {"codes": matrix.masks, "runs": matrix.values, "starts": matrix.starts}, []
        case ListedMatrix():
            arrays = {"ends": matrix.ends, "columns": matrix.columns, "values": matrix.values}
            return "listed", {"scale": matrix.scale}, arrays, []
    raise ValueError(f"no single kernel reads {matrix.label}")
