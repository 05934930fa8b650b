"""Write a safetensors file from tensors whose shapes are known only as they are made."""

from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from taut.store.dtypes import raw_bytes
from taut.store.tensor_file import ALIGNMENT, PADDING, encode_header, header_entry

_MOVED_BYTES = 1 << 23


class TensorStream:
    """The tensors go to the file at once, aligned as `write_tensors` aligns them. `finish` puts the header first."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, 0
        self._entries: dict[str, Any] = {}

    def add(self, name: str, tensor: np.ndarray) -> None:
        self._add(name, [tensor], stacked=False)

    def add_stack(self, name: str, layers: Iterable[np.ndarray]) -> None:
        """Add the tensor that has these equal arrays along its first axis, without holding them all."""
        self._add(name, layers, stacked=True)

    def _add(self, name: str, arrays: Iterable[np.ndarray], *, stacked: bool) -> None:
        if gap := -self._size % ALIGNMENT:
            self._append(f"{PADDING}{len(self._entries)}", [np.zeros(gap, np.uint8)], stacked=False)
        self._append(name, arrays, stacked=stacked)

    def _append(self, name: str, arrays: Iterable[np.ndarray], *, stacked: bool) -> None:
        start = self._size
        for count, array in enumerate(arrays, 1):
            self._size += self._file.write(raw_bytes(array).data)
            shape = (count, *array.shape) if stacked else array.shape
            self._entries[name] = header_entry(array.dtype, shape, start, self._size)

    def finish(self, metadata: Mapping[str, str]) -> None:
        """Move the tensors back to make room for the header, which takes no second copy on the disk."""
        header = encode_header({"__metadata__": metadata} | self._entries, aligned=True)
        for start in reversed(range(0, self._size, _MOVED_BYTES)):
            self._file.seek(start)
            block = self._file.read(min(_MOVED_BYTES, self._size - start))
            self._file.seek(start + len(header))
            self._file.write(block)
        self._file.seek(0)
        self._file.write(header)
