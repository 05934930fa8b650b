"""Store BF16 weights bit for bit, and shorten only their exponents. See docs/formats.md.

The two bytes of a value trade their top bits, which leaves one byte of sign and mantissa and one of exponent.
"""

import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from taut.formats.matrix import Matrix, NativeForm
from taut.formats.tiles import (
    TILE_OUTPUTS,
    UNIT_QUADS,
    check_runs,
    from_planes,
    from_quads,
    join_runs,
    read_run,
    tile_counts,
    to_planes,
    to_quads,
)
from taut.formats.transform import pad_columns
from taut.interrupts import interruptible
from taut.store.dtypes import BF16, widen

CODE_BITS = 3
COMMON_EXPONENTS = 7
_CHUNK_WEIGHTS = 1 << 19
_Result = TypeVar("_Result")


def split_fields(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the exponent bytes, and the bytes of sign and mantissa."""
    halves = np.ascontiguousarray(values).view(np.uint8)
    low, high = halves[:, 0::2], halves[:, 1::2]
    swap = (low ^ high) & 0x80
    return high ^ swap, low ^ swap


def join_fields(exponents: np.ndarray, mantissas: np.ndarray) -> np.ndarray:
    swap = (exponents ^ mantissas) & 0x80
    return np.stack([mantissas ^ swap, exponents ^ swap], axis=-1).view(BF16)[..., 0]


def _chunk_rows(inputs: int) -> int:
    return max(1, _CHUNK_WEIGHTS // inputs // TILE_OUTPUTS) * TILE_OUTPUTS


def _over_chunks(work: Callable[[slice], _Result], outputs: int, step: int, threads: int) -> Iterator[_Result]:
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, (slice(start, min(start + step, outputs)) for start in range(0, outputs, step)))


def common_exponents(values: np.ndarray) -> tuple[int, ...]:
    """Return the most frequent exponents in a sample of the rows."""
    sample = values[:: max(1, values.size // _CHUNK_WEIGHTS) | 1]
    counts = np.bincount(split_fields(sample)[0].ravel(), minlength=256)
    return tuple(np.argsort(-counts, kind="stable")[:COMMON_EXPONENTS].tolist())


@dataclass(frozen=True, eq=False)
class _ExactMatrix(Matrix):
    common: tuple[int, ...]  # Gives the exponent bytes of codes 1 to 7.

    def check(self) -> None:
        if len(self.common) != COMMON_EXPONENTS or any(byte not in range(256) for byte in self.common):
            raise ValueError(f"the exponent table {self.common!s:.80}")

    @property
    def exact_dtype(self) -> np.dtype[Any]:
        return BF16

    def decode(self) -> np.ndarray:
        return widen(self.export(BF16))


@dataclass(frozen=True, eq=False)
class LosslessMatrix(_ExactMatrix, layout="lossless-16x32"):
    """A matrix that has a 3-bit code for each exponent. Code 0 takes the next byte of `escapes`."""

    lines: np.ndarray  # [tile][unit][3 lines of codes, 8 of sign and mantissa][64]
    escapes: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, threads: int = 1) -> "LosslessMatrix":
        outputs, inputs = values.shape
        common, step = common_exponents(values), _chunk_rows(inputs)
        return _pack(outputs, inputs, common, lambda rows: split_fields(values[rows]), step, threads)

    def check(self) -> None:
        super().check()
        tiles, units = tile_counts(self.outputs, self.inputs)
        self.expect("lines", np.uint8, tiles, units, CODE_BITS + UNIT_QUADS, 64)
        self.expect("escapes", np.uint8, None)
        self.expect("starts", np.uint64, tiles)
        check_runs(self.escapes, self.starts)

    @property
    def label(self) -> str:
        return "lossless bfloat16"

    def native_form(self) -> NativeForm:
        arrays = {"codes": self.lines, "runs": self.escapes, "starts": self.starts}
        return NativeForm("lossless", arrays, tables=[np.array([0, *self.common], np.uint8)])

    @interruptible
    def export(self, dtype: np.dtype[Any]) -> np.ndarray:
        codes = from_planes(self.lines[:, :, :CODE_BITS])
        exponents = np.array([0, *self.common], np.uint8)[codes]
        for tile, tile_codes, start in zip(exponents, codes, self.starts.tolist(), strict=True):
            escaped = tile_codes == 0
            tile[escaped] = read_run(self.escapes, start, int(np.count_nonzero(escaped)))
        values = join_fields(from_quads(exponents), from_quads(self.lines[:, :, CODE_BITS:]))
        return values[: self.outputs, : self.inputs]


def _pack(
    outputs: int,
    inputs: int,
    common: tuple[int, ...],
    fields_of: Callable[[slice], tuple[np.ndarray, np.ndarray]],
    step: int,
    threads: int,
) -> LosslessMatrix:
    lines = np.empty((*tile_counts(outputs, inputs), CODE_BITS + UNIT_QUADS, 64), np.uint8)

    def pack_chunk(rows: slice) -> list[np.ndarray]:
        exponents, mantissas = (to_quads(pad_columns(field)) for field in fields_of(rows))
        codes = np.zeros_like(exponents)
        for code, byte in enumerate(common, 1):
            np.maximum(codes, (exponents == byte) * np.uint8(code), out=codes)
        tiles = lines[rows.start // TILE_OUTPUTS :][: len(codes)]
        tiles[:, :, :CODE_BITS], tiles[:, :, CODE_BITS:] = to_planes(codes, CODE_BITS), mantissas
        return [tile[tile_codes == 0] for tile, tile_codes in zip(exponents, codes, strict=True)]

    runs = [run for chunk in _over_chunks(pack_chunk, outputs, step, threads) for run in chunk]
    return LosslessMatrix(outputs, inputs, common, lines, *join_runs(runs))


@dataclass(frozen=True, eq=False)
class ArchivedMatrix(_ExactMatrix, layout="lossless-deflate"):
    """A matrix that has Huffman-coded exponents, in one raw DEFLATE stream for each `chunk_rows` rows."""

    chunk_rows: int
    mantissas: np.ndarray
    stream: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, threads: int = 1) -> "ArchivedMatrix":
        outputs, inputs = values.shape
        mantissas, step = np.empty(values.shape, np.uint8), _chunk_rows(inputs)

        def encode(rows: slice) -> bytes:
            exponents, mantissas[rows] = split_fields(values[rows])
            coder = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
            return coder.compress(exponents.data) + coder.flush()

        chunks = list(_over_chunks(encode, outputs, step, threads))
        stream, ends = np.frombuffer(b"".join(chunks), np.uint8), np.cumsum([*map(len, chunks)], dtype=np.uint64)
        return cls(outputs, inputs, common_exponents(values), step, mantissas, stream, ends)

    def check(self) -> None:
        super().check()
        if self.chunk_rows < 1 or self.chunk_rows % TILE_OUTPUTS:
            raise ValueError(f"chunks of {self.chunk_rows} rows")
        self.expect("mantissas", np.uint8, self.outputs, self.inputs)
        self.expect("ends", np.uint64, -(-self.outputs // self.chunk_rows))
        self.expect("stream", np.uint8, int(self.ends[-1]))

    @property
    def label(self) -> str:
        return "entropy-coded bfloat16"

    def chunk_fields(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """Decode the exponents and mantissas of the chunk that holds `rows`, without reading any other chunk."""
        index, mantissas = rows.start // self.chunk_rows, self.mantissas[rows]
        start = int(self.ends[index - 1]) if index else 0
        coded, decoder = self.stream[start : int(self.ends[index])], zlib.decompressobj(-15)
        try:
            exponents = decoder.decompress(coded.data, mantissas.size + 1)
        except zlib.error:
            exponents = b""
        if len(exponents) != mantissas.size or not decoder.eof:
            raise ValueError("exponents that cannot be decoded")
        return np.frombuffer(exponents, np.uint8).reshape(mantissas.shape), mantissas

    @interruptible
    def export(self, dtype: np.dtype[Any]) -> np.ndarray:
        chunks = _over_chunks(lambda rows: join_fields(*self.chunk_fields(rows)), self.outputs, self.chunk_rows, 1)
        return np.concatenate(list(chunks))

    def to_lossless(self, threads: int) -> LosslessMatrix:
        """Convert to the form that the kernels read, a chunk at a time."""
        return _pack(self.outputs, self.inputs, self.common, self.chunk_fields, self.chunk_rows, threads)
