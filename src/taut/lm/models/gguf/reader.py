"""Read a GGUF file, whole or split. Every count is checked against the file's size before memory is spent on it.

The gguf package's reader takes many seconds over a large vocabulary, and trusts the counts.
"""

import contextlib
import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from taut.errors import ModelError
from taut.formats.ggml.repack import to_matrix
from taut.formats.ggml.types import GGML_TYPES, GgmlType
from taut.formats.matrix import Matrix
from taut.store.gguf_names import MAGIC
from taut.store.text import FETCH_AGAIN

MAX_HEADER_BYTES = 128_000_000  # The largest vocabularies take 16 MB.
MAX_ENTRIES = 1 << 16  # This limits the keys, and the tensors.
MAX_ITEMS = 1 << 22  # This limits all arrays together.
_MAX_NAME_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 16  # It also limits a string in an array.
_LENGTH = struct.Struct("<Q").unpack_from
_MAX_TEXT_BYTES = 40_000_000  # One value may hold a whole tokenizer.json.
_MAX_EXTENT = 1 << 24
_BOOL, _STRING, _ARRAY = 7, 8, 9
_NUMBERS = {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 10: "<u8", 11: "<i8", 12: "<f8"}
_LEAST_ENTRY_BYTES = 13


@dataclass(frozen=True)
class GgufTensor:
    """This is a tensor's place in a file. Its last axis is a row of blocks, and the other axes count rows."""

    name: str
    kind: GgmlType
    shape: tuple[int, ...]
    path: Path
    start: int

    @property
    def row_bytes(self) -> int:
        return self.kind.row_bytes(self.shape[-1])

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.row_count * self.row_bytes

    def read_rows(self, first: int = 0, count: int | None = None) -> np.ndarray:
        """Return bytes as [row][the row's blocks]. They are not mapped, so a file that shrinks cannot crash us."""
        rows = np.empty((self.row_count if count is None else count, self.row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.start + first * self.row_bytes)
                filled = file.readinto(rows.data)
        except OSError as problem:
            raise _unreadable(self.path, problem) from None
        if filled != rows.size:
            raise damaged(self.path, f"it ends inside the tensor {self.name:.100}")
        return rows

    def as_matrix(self, rows: np.ndarray) -> Matrix:
        """Return rows of this tensor's type as a matrix with the same values."""
        try:
            return to_matrix(self.kind, rows)
        except ValueError as problem:
            raise damaged(self.path, f"the tensor {self.name:.100} has {problem}") from None

    def read_floats(self) -> np.ndarray:
        """Return all values of a small tensor as float32."""
        if not np.isfinite(values := self.as_matrix(self.read_rows()).decode()).all():
            raise damaged(self.path, f"the tensor {self.name:.100} holds NaN or infinity")
        return values.reshape(self.shape)


@dataclass(frozen=True)
class GgufFile:
    path: Path  # Of a split file, this is the first part.
    values: dict[str, Any]
    tensors: dict[str, GgufTensor]


def damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is incomplete or damaged: {reason}. {FETCH_AGAIN}")


def _unreadable(path: Path, problem: OSError) -> ModelError:
    return ModelError(f"Cannot read {path}: {problem.strerror}. {FETCH_AGAIN}")


class _Header:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._size = path, file, os.fstat(file.fileno()).st_size
        self._position, self._items = 0, 0

    def read(self) -> GgufFile:
        self._check_version()
        tensor_count, key_count = self._count("tensors", MAX_ENTRIES), self._count("keys", MAX_ENTRIES)
        self._expect((tensor_count + key_count) * _LEAST_ENTRY_BYTES, "its header")
        values: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self._string("the name of a key", _MAX_NAME_BYTES)) in values:
                raise damaged(self._path, f"it has the key {key!r:.100} twice")
            values[key] = self._value(f"{key:.100}")
        tensors = [self._tensor() for _ in range(tensor_count)]
        return GgufFile(self._path, values, self._placed(tensors, values.get("general.alignment", 32)))

    def _check_version(self) -> None:
        if self._take(4, "its header") != MAGIC:
            raise damaged(self._path, "it does not start with GGUF")
        if (version := self._integer(4, "its header")) not in (2, 3):
            found = "is big-endian" if version in (2 << 24, 3 << 24) else f"has GGUF version {version}"
            raise ModelError(
                f"{self._path} {found}, and taut reads little-endian files of versions 2 and 3. Use another file."
            )

    def _expect(self, size: int, what: str) -> None:
        if self._position + size > self._size:
            raise damaged(self._path, f"it has {self._size:,} bytes, and ends inside {what}")
        if self._position + size > MAX_HEADER_BYTES:
            raise damaged(self._path, f"{what} takes its header past the limit of {MAX_HEADER_BYTES:,} bytes")

    def _take(self, size: int, what: str) -> bytes:
        self._expect(size, what)
        self._position += size
        if len(data := self._file.read(size)) < size:
            raise damaged(self._path, f"it ends inside {what}")
        return data

    def _integer(self, size: int, what: str) -> int:
        return int.from_bytes(self._take(size, what), "little")

    def _count(self, what: str, most: int) -> int:
        if (count := self._integer(8, "its header")) > most:
            raise damaged(self._path, f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def _string(self, what: str, most: int) -> str:
        if (size := self._integer(8, what)) > most:
            raise damaged(self._path, f"{what} claims a text of {size:,} bytes, and the limit is {most:,}")
        try:
            return self._take(size, what).decode()
        except UnicodeDecodeError:
            raise damaged(self._path, f"{what} holds text that is not UTF-8") from None

    def _value(self, key: str) -> Any:
        kind = self._integer(4, key)
        if kind == _STRING:
            return self._string(key, _MAX_TEXT_BYTES)
        if kind != _ARRAY:
            (number,) = self._numbers(kind, 1, key)
            return float(str(number)) if number.dtype == np.float32 else number.item()  # 1e-05 stays 1e-05.
        kind, count = self._integer(4, key), self._count(f"items in {key}", MAX_ITEMS - self._items)
        self._items += count
        if kind != _STRING:
            return self._numbers(kind, count, key).tolist()
        return self._strings(count, key)

    def _strings(self, count: int, key: str) -> list[str]:
        """Read an array of strings from large blocks, since a vocabulary and its merges have up to a million."""
        self._expect(8 * count, key)
        strings: list[str] = []
        while len(strings) < count:
            block, at = self._file.read(min(_BLOCK_BYTES, MAX_HEADER_BYTES - self._position)), 0
            with contextlib.suppress(struct.error, UnicodeDecodeError):
                for _ in range(count - len(strings)):
                    if (stop := at + 8 + _LENGTH(block, at)[0]) > len(block):
                        break
                    strings.append(block[at + 8 : stop].decode())
                    at = stop
            self._position = self._file.seek(self._position + at)
            if not at:  # This string is longer than a block, or damaged.
                strings.append(self._string(key, _BLOCK_BYTES))
        return strings

    def _numbers(self, kind: int, count: int, key: str) -> np.ndarray:
        if kind == _BOOL:
            return np.asarray(self._numbers(0, count, key) != 0)
        if kind not in _NUMBERS:
            raise damaged(self._path, f"{key} has values of the unknown type {kind}")
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(self._take(count * dtype.itemsize, key), dtype)

    def _tensor(self) -> GgufTensor:
        name = self._string("the name of a tensor", _MAX_NAME_BYTES)
        what = f"the tensor {name:.100}"
        if not 1 <= (rank := self._integer(4, what)) <= 4:
            raise damaged(self._path, f"{what} claims {rank:,} dimensions")
        *extents, kind, offset = struct.unpack(f"<{rank}QIQ", self._take(8 * rank + 12, what))
        if kind not in GGML_TYPES:
            raise ModelError(
                f"{self._path} stores {name:.100} in the type numbered {kind}, which taut does not know. "
                "Use a file of another type, such as Q4_K_M."
            )
        kind, shape = GGML_TYPES[kind], tuple(extents[::-1])
        if max(shape) > _MAX_EXTENT or shape[-1] % kind.block:
            raise damaged(self._path, f"{what} has the shape {shape}, which a tensor of {kind.name} cannot have")
        return GgufTensor(name, kind, shape, self._path, offset)

    def _placed(self, tensors: list[GgufTensor], alignment: object) -> dict[str, GgufTensor]:
        """Return the tensors by name, with their places counted from the start of the file."""
        if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
            raise damaged(self._path, f"its alignment is {alignment!r:.40}, which is no power of two")
        start, reached, placed = self._position + -self._position % alignment, 0, {}
        for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.nbytes)):
            if tensor.name in placed:
                raise damaged(self._path, f"it has the tensor {tensor.name:.100} twice")
            if tensor.start != (expected := reached + -reached % alignment):
                raise damaged(
                    self._path, f"the tensor {tensor.name:.100} starts at byte {tensor.start:,} instead of {expected:,}"
                )
            placed[tensor.name], reached = replace(tensor, start=start + tensor.start), tensor.start + tensor.nbytes
        if tensors and start + reached > self._size:
            raise damaged(self._path, f"it has {self._size:,} bytes where its header describes {start + reached:,}")
        return placed


def _read_part(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file:
            return _Header(path, file).read()
    except OSError as problem:
        raise _unreadable(path, problem) from None


def read_gguf(paths: Sequence[Path]) -> GgufFile:
    """Read the header of a file, or those of all its parts in order."""
    first = _read_part(paths[0])
    tensors: dict[str, GgufTensor] = {}
    for number, path in enumerate(paths):
        part = _read_part(path) if number else first
        index, count = part.values.get("split.no", 0), part.values.get("split.count") or 1
        if (index, count) != (number, len(paths)):
            raise ModelError(
                f"{path} has split.no {index!r:.20} and split.count {count!r:.20}, and its name makes it part "
                f"{number + 1} of {len(paths)}. Keep the parts in one folder, named like NAME-00001-of-00003.gguf."
            )
        if repeated := tensors.keys() & part.tensors.keys():
            raise damaged(path, f"it has the tensor {min(repeated):.100}, which an earlier part has too")
        tensors |= part.tensors
    if len(paths) > 1 and (expected := first.values.get("split.tensors.count", len(tensors))) != len(tensors):
        raise damaged(paths[0], f"its parts have {len(tensors):,} tensors where its header describes {expected!r:.20}")
    return GgufFile(paths[0], first.values, tensors)
