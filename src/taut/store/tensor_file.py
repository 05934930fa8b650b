"""Map safetensors files without a copy, and write them as a stream. The official NumPy reader does neither."""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from taut.errors import ModelError, OutputError
from taut.interrupts import interruptible
from taut.store.dtypes import DTYPES, byte_runs, raw_bytes
from taut.store.memory_copies import read_into_memory
from taut.store.text import FETCH_AGAIN, parse_object, refuse_lfs_pointer
from taut.system.files import large_temporary_folder
from taut.system.memory import MemoryMap, map_file, page_out, prefer_huge_pages

ALIGNMENT = 64
PADDING = "padding."  # The tensors whose names start so only fill gaps.
MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.


class TensorFile:
    def __init__(self, path: Path, data: memoryview | MemoryMap | None = None, *, private: bool = False) -> None:
        """Map the file, or with `private` copy it into memory. Given `data`, read that, and use `path` in messages."""
        self.path = path
        try:
            self.data: Any = self._open(private) if data is None else data
        except OSError as problem:
            raise ModelError(f"Cannot read {path}: {problem.strerror}. {FETCH_AGAIN}") from None
        if isinstance(self.data, MemoryMap):
            prefer_huge_pages(self.data)

        header_bytes = int.from_bytes(self.data[:8], "little")
        if header_bytes > min(MAX_HEADER_BYTES, len(self.data) - 8):
            raise self._damaged(f"it has {len(self.data):,} bytes but claims a header of {header_bytes:,}")
        header = parse_object(bytes(self.data[8 : 8 + header_bytes]), f"The header of {path}")
        metadata = header.pop("__metadata__", None)
        self.metadata: dict[str, Any] = metadata if isinstance(metadata, dict) else {}
        self.tensors = self._map_tensors(header, 8 + header_bytes)

    def _open(self, private: bool) -> MemoryMap | memoryview:
        with self.path.open("rb") as file:
            start = file.read(64)
            refuse_lfs_pointer(self.path, start)
            if len(start) < 10:
                raise self._damaged(f"it has only {len(start)} bytes")
            return read_into_memory(self.path) if private else map_file(file.fileno())

    def _map_tensors(self, header: dict[str, Any], start: int) -> dict[str, np.ndarray]:
        entries = sorted((self._read_entry(name, entry) for name, entry in header.items()), key=lambda e: e[:2])
        expected = start + max((entry[1] for entry in entries), default=0)
        if expected != len(self.data):
            raise self._damaged(f"it has {len(self.data):,} bytes where its header describes {expected:,}")
        tensors, reached = {}, 0
        for begin, end, name, dtype, shape in entries:
            if begin != reached:
                raise self._damaged(f"tensor {name} starts at byte {begin:,} instead of {reached:,}")
            tensors[name] = np.frombuffer(self.data, np.uint8, end - begin, start + begin).view(dtype).reshape(shape)
            reached = end
        return tensors

    def _read_entry(self, name: str, entry: object) -> tuple[int, int, str, np.dtype[Any], list[int]]:
        match entry:
            case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
                if code not in DTYPES:
                    raise ModelError(
                        f"{self.path} stores {name} as {code}, which taut cannot read. Use BF16, F16 or F32 weights."
                    )
                sound = len(shape) <= 8 and all(type(size) is int and size >= 0 for size in shape)
                sound = sound and math.prod(size or 1 for size in shape) < 2**56
                if sound and math.prod(shape) * DTYPES[code].itemsize == end - begin:
                    return begin, end, name, DTYPES[code], shape
        raise self._damaged(f"the header's entry for {name} is malformed")

    def _damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self.path} is incomplete or damaged: {reason}. {FETCH_AGAIN}")

    def release(self) -> None:
        """Give the pages read so far back to the system. They return when they are next touched."""
        if isinstance(self.data, MemoryMap):  # A private copy has no file to read them from.
            page_out(self.data)


@dataclass(frozen=True)
class Deferred:
    """A tensor that is computed only when it is written."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Tensors = Mapping[str, np.ndarray | Deferred]


def _lay_out(tensors: Tensors, metadata: Mapping[str, str], aligned: bool) -> tuple[bytes, list[np.ndarray | Deferred]]:
    """Return the header, and the tensors that follow it in the file."""
    header: dict[str, Any] = {"__metadata__": metadata}
    order: list[np.ndarray | Deferred] = []
    size = 0
    for name, tensor in tensors.items():
        # The format allows no gaps, so a gap is a tensor too.
        gap = {f"{PADDING}{len(order)}": np.zeros(-size % ALIGNMENT, np.uint8)} if aligned and size % ALIGNMENT else {}
        for key, item in [*gap.items(), (name, tensor)]:
            header[key] = header_entry(item.dtype, item.shape, size, size + item.nbytes)
            size += item.nbytes
            order.append(item)
    return encode_header(header, aligned=aligned), order


def header_entry(dtype: np.dtype[Any], shape: tuple[int, ...], begin: int, end: int) -> dict[str, Any]:
    code = next(code for code, known in DTYPES.items() if known == dtype)
    return {"dtype": code, "shape": shape, "data_offsets": [begin, end]}


def encode_header(header: Mapping[str, Any], *, aligned: bool) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % (ALIGNMENT if aligned else 8))
    return len(text).to_bytes(8, "little") + text


def file_bytes(tensors: Tensors, metadata: Mapping[str, str]) -> int:
    """Return the size of the file that `write_tensors` would write."""
    header, order = _lay_out(tensors, metadata, aligned=True)
    return len(header) + sum(tensor.nbytes for tensor in order)


def tensors_as_bytes(tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> np.ndarray:
    header, order = _lay_out(tensors, metadata, aligned=True)
    return np.concatenate([np.frombuffer(header, np.uint8), *(raw_bytes(_made(tensor)) for tensor in order)])


def _made(tensor: np.ndarray | Deferred) -> np.ndarray:
    return interruptible(tensor.make)() if isinstance(tensor, Deferred) else tensor


def write_tensors(path: Path, tensors: Tensors, metadata: Mapping[str, str], *, aligned: bool = True) -> None:
    """Write a safetensors file one tensor at a time. With `aligned`, each starts at a multiple of 64 bytes."""
    with path.open("wb") as file:
        _write(file, *_lay_out(tensors, metadata, aligned))


def _write(
    file: BinaryIO, header: bytes, order: list[np.ndarray | Deferred], after_each: Callable[[], None] = lambda: None
) -> None:
    file.write(header)
    for tensor in order:
        for run in byte_runs(_made(tensor)):
            file.write(run.data)
        after_each()


def temporary_tensor_file(tensors: Tensors, what: str, after_each: Callable[[], None]) -> TensorFile:
    """Write the tensors to a file without a name, and map it. Nothing can change it, and it ends with the process."""
    folder, needed = large_temporary_folder(), file_bytes(tensors, {})
    try:
        if (free := shutil.disk_usage(folder).free) < needed:
            raise OSError(0, f"they take {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free")
        with tempfile.TemporaryFile(dir=folder) as file:
            _write(file, *_lay_out(tensors, {}, aligned=True), after_each)
            file.flush()
            return TensorFile(folder, map_file(file.fileno()))
    except OSError as problem:
        raise OutputError(
            f"Cannot keep {what} in {folder}: {problem.strerror}. Set TMPDIR to a folder with room for them."
        ) from None
