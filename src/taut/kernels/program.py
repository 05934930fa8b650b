"""Define records, the form in which work reaches native code. It checks each one before a kernel runs.

A program is a list of them. Buffers and matrices are numbered in the order of their records.

    kind       views                                   numbers; arrays
    buffer                                             width, external, per_worker
    matrix                                             see matrix_record
    embed      output                                  by_position, factor; [sources, scales, mean]
    angles     output                                  factor; frequencies, long_frequencies
    normalize  input, output                           size, centered, epsilon; weight, [bias]
    activate   input, [gated], output                  limit, and the name of its function
    add        left, right, output                     factor, of the right side
    gather     input, output                           none; sources
    unsort     input, output                           common; scales, [bias]
    couple     input, output                           rank; factors
    project    an input for each matrix, then outputs
    attend     queries, keys, values,                  see Attend in taut.graph.attention, and for its pages
               [latent queries], [angles], output      taut.lm.state.layout
    part                                               records: that many follow, a program that maps rows
    experts    input, [router's input], output         see Experts in taut.graph.plan; it takes the parts before it,
                                                       which are a router and the experts
    select     whatever later steps read

A row step or a recurrent step needs no line here: its class in taut.graph says what its record holds.

taut.graph.executor builds the `batch` record that runs such a program. A potential is a program of its own
kind, which taut.potential.runtime.cpu_operator builds.
"""

from dataclasses import dataclass, field

import numpy as np

from taut.formats.matrix import Matrix
from taut.store.dtypes import raw_bytes

_LEVEL_BYTES = 512


@dataclass(slots=True)
class Record:
    kind: str
    numbers: dict[str, float] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # These are contiguous, and are only read.
    results: dict[str, np.ndarray] = field(default_factory=dict)  # These are contiguous, and are written in place.
    views: list[tuple[int, int, int]] = field(default_factory=list)  # Each is a buffer, an offset and a width.
    matrices: list[int] = field(default_factory=list)
    source: Matrix | None = None  # A matrix record keeps its matrix, for a device that lays it out anew.
    names: dict[str, str] = field(default_factory=dict)  # Holds choices, such as a storage or an activation function.


def serialize(record: Record) -> bytes:
    """Encode a record for native code in another process. csrc/runtime/record_stream.h reads it."""
    arrays = record.arrays | record.results
    lines = [record.kind, len(record.views), *(number for view in record.views for number in view)]
    lines += [len(record.matrices), *record.matrices, len(record.numbers)]
    lines += [f"{name}\n{float(value)!r}" for name, value in record.numbers.items()]
    lines += [len(record.names), *(f"{key}\n{name}" for key, name in record.names.items())]
    parts = ["".join(f"{line}\n" for line in [*lines, len(arrays)]).encode()]
    for name, array in arrays.items():
        parts += [f"{name}\n{int(name in record.results)} {array.nbytes}\n".encode(), array.tobytes()]
    return b"".join(parts)


def floats(values: np.ndarray) -> np.ndarray:
    return np.require(values, np.float32, ["C", "A"])


def matrix_record(matrix: Matrix, bias: np.ndarray | None = None) -> Record:
    """Return the record of a matrix that is not made of others."""
    form = matrix.native_form()
    levels = np.zeros((2, _LEVEL_BYTES // 2), np.uint8)
    for row, table in enumerate(form.tables):
        levels[row, : table.nbytes] = raw_bytes(table)
    numbers = {"outputs": matrix.outputs, "inputs": matrix.inputs, "scale": 1} | form.numbers
    arrays = {name: raw_bytes(array) for name, array in (form.arrays | {"levels": levels}).items()}
    if bias is not None:
        arrays["bias"] = floats(bias)
    return Record("matrix", numbers, arrays, source=matrix, names={"storage": form.storage} | form.names)
