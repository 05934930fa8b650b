"""Records: the form in which work reaches native code, which checks each one before a kernel runs.

A program is a list of them. Buffers and matrices are numbered in the order of their records.

    kind       views                                   numbers; arrays
    buffer                                             width, external, per_worker
    matrix                                             see matrix_record
    embed      output                                  by_position, factor
    angles     output                                  factor; frequencies, long_frequencies
    normalize  input, output                           size, centered, epsilon; weight, [bias]
    activate   input, [gated], output                  function, limit
    add        left, right, output
    project    input, an output for each matrix
    attend     queries, keys, values, [angles], output heads, kv_heads, head_size, head_stride, window, scale
    select     whatever later steps read

taut.lm.engine builds the `batch` record that runs such a program. A potential is a program of its own kind, which
taut.potential.operator builds.
"""

from dataclasses import dataclass, field

import numpy as np

from taut.formats.grouped import GroupedMatrix
from taut.formats.stored import Matrix
from taut.store.dtypes import BF16, raw_bytes

_DENSE_STORAGE = {BF16: 1, np.dtype(np.float16): 2, np.dtype(np.float32): 3}


@dataclass(slots=True)
class Record:
    kind: str
    numbers: dict[str, float] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # Contiguous; only read.
    results: dict[str, np.ndarray] = field(default_factory=dict)  # Contiguous; written in place.
    views: list[tuple[int, int, int]] = field(default_factory=list)  # Buffer, offset, width.
    matrices: list[int] = field(default_factory=list)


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
    record = Record("matrix", {"outputs": matrix.outputs, "inputs": matrix.inputs})
    if bias is not None:
        record.arrays["bias"] = floats(bias)
    if not isinstance(matrix, GroupedMatrix):
        values = matrix.values if matrix.values.dtype in _DENSE_STORAGE else floats(matrix.values)
        record.numbers["storage"] = _DENSE_STORAGE[values.dtype]
        record.arrays["values"] = raw_bytes(values)
        return record
    record.numbers |= {"storage": 0, "bits": matrix.grid.bits, "group": matrix.grid.group, "scale": matrix.scale}
    record.arrays |= {
        "codes": raw_bytes(matrix.codes),
        "scales": raw_bytes(matrix.scales),
        "levels": np.array(matrix.grid.table, np.int8),
    }
    if matrix.transform:
        record.numbers["block"] = matrix.transform.block
        record.arrays["channel_scales"] = floats(matrix.transform.channel_scales)
    return record
