"""Read a `.pt` training checkpoint. It is a zip with a pickle, which may name only what describes tensors."""

import collections
import functools
import io
import math
import pickle
import pickletools
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taut.errors import ModelError
from taut.potential.deepmd.options import UnsupportedError, assemble, read_architecture
from taut.potential.model import Model

MAX_BYTES = 1 << 30  # Limits what is read from one file. The largest published model has 6 MB.
_STORAGES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "LongStorage": "<i8", "IntStorage": "<i4"}


def read_member(archive: zipfile.ZipFile, name: str, limit: int = MAX_BYTES) -> bytes:
    if (size := archive.getinfo(name).file_size) > limit:
        raise ValueError(f"its member {name} unpacks to {size:,} bytes, and the limit is {limit:,}")
    return archive.read(name)


class _Tensor(NamedTuple):
    storage: Any  # "storage", type, member, device, count
    offset: Any
    shape: Any
    strides: Any


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, path: Path) -> None:
        super().__init__(io.BytesIO(data))
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _Tensor(*arguments[:4])
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        raise ModelError(
            f"{self._path} asks for {module:.80}.{name:.80}, and taut runs nothing that a model file names. "
            "Expected a DeePMD training checkpoint, which holds only tensors and settings."
        )

    def persistent_load(self, identity: Any) -> Any:
        return identity


def read_checkpoint(path: Path) -> Model:
    with zipfile.ZipFile(path) as archive:
        found = [name for name in archive.namelist() if name.count("/") == 1 and name.endswith("/data.pkl")]
        if not found:
            raise ValueError("the archive has no data.pkl")
        stem = found[0].removesuffix("data.pkl")
        if stem + "byteorder" in archive.namelist() and read_member(archive, stem + "byteorder", 16) != b"little":
            raise UnsupportedError("it was saved on a big-endian machine")
        description = read_member(archive, found[0], MAX_BYTES // 16)
        for code, argument, _ in pickletools.genops(description):
            # The unpickler would allocate a table as long as the largest number here.
            if code.name.endswith("PUT") and isinstance(argument, int) and argument > len(description):
                raise ValueError("its pickle is malformed")
        state = dict(_Unpickler(description, path).load()["model"])
        architecture = read_architecture(state.pop("_extra_state")["model_params"], "fitting_net")
        room = MAX_BYTES

        @functools.cache
        def read_storage(member: str) -> bytes:
            nonlocal room
            data = read_member(archive, f"{stem}data/{member}", room)
            room -= len(data)
            return data

        def resolve(name: str, tensor: object) -> np.ndarray:
            match tensor:
                case _Tensor(("storage", str(kind), str(member), _, _), int(offset), tuple(shape), tuple(strides)):
                    if kind in _STORAGES.values() and min((offset, *shape, *strides)) >= 0:
                        data, size = read_storage(member), np.dtype(kind).itemsize
                        if math.prod(shape) * size <= len(data):
                            # NumPy checks that every element lies inside the buffer.
                            return np.ndarray(shape, kind, data, offset * size, [step * size for step in strides])
            raise ValueError(f"its entry {name:.120} is not a sound tensor")

        tensors = {
            name.removeprefix("model.Default.").removeprefix("atomic_model."): resolve(name, tensor)
            for name, tensor in state.items()
        }
    return assemble(architecture, tensors)
