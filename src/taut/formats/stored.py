"""Write and read packed matrices as the tensors and metadata of a weights file.

A matrix is described by its layout and its dataclass's fields, so renaming a field changes the format; the golden
folders catch that. Grids and transforms, which many matrices share, are listed once and named by their number.
"""

import functools
import importlib
import json
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, fields
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from taut import formats
from taut.errors import ModelError
from taut.formats.composite import RowMap
from taut.formats.grouped import Grid
from taut.formats.levels import FloatGrid
from taut.formats.matrix import LAYOUTS, Matrix
from taut.formats.subblocks import SubblockGrid
from taut.formats.transform import Transform
from taut.formats.trellis import TrellisGrid
from taut.store.dtypes import BF16, to_bf16, widen
from taut.store.tensor_file import TensorFile
from taut.store.text import FETCH_AGAIN, parse_object

MATRICES_KEY = "taut.matrices"
SHARED_KEY = "taut.shared"
_MAX_DEPTH = 8
_hints, _fields = functools.cache(get_type_hints), functools.cache(fields)


@functools.cache
def all_layouts() -> dict[str, type[Matrix]]:
    """Import every module of this package, so that a new format needs no entry here, and return their layouts."""
    for module in pkgutil.iter_modules(formats.__path__):
        importlib.import_module(f"{formats.__name__}.{module.name}")
    return LAYOUTS


@functools.cache
def _layout_name(kind: type[Matrix]) -> str:
    return next(name for name, known in LAYOUTS.items() if known is kind)


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def describe_matrices(matrices: Mapping[str, Matrix]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the tensors and the metadata that store the matrices."""
    tensors: dict[str, np.ndarray] = {}
    return tensors, describe_each(matrices.items(), tensors.__setitem__)


def describe_each(matrices: Iterable[tuple[str, Matrix]], keep: Callable[[str, np.ndarray], None]) -> dict[str, str]:
    """Hand each matrix's tensors to `keep` as it comes, and return the metadata of them all."""
    shared: dict[str, object] = {}
    numbers: dict[object, str] = {}

    def described(value: Any, name: str) -> dict[str, object]:
        changed = [field.name for field in fields(value) if not _is_default(getattr(value, field.name), field.default)]
        return {key: encode(getattr(value, key), f"{name}.{key}") for key in changed}

    def encode(value: Any, name: str) -> object:
        match value:
            case np.ndarray():
                keep(name, value)
                return None  # A tensor is named after its place, so its description says nothing.
            case Matrix():
                parts = described(value, name).items()
                return {"layout": _layout_name(type(value))} | {key: part for key, part in parts if part is not None}
            case Grid() | FloatGrid() | Transform():
                if value not in numbers:
                    number = numbers[value] = str(len(numbers))
                    if isinstance(value, Transform):
                        keep(f"shared.{number}.channel_scales", to_bf16(value.channel_scales))
                    shared[number] = {"block": value.block} if isinstance(value, Transform) else described(value, "")
                return numbers[value]
            case tuple():
                return [encode(item, f"{name}.{index}") for index, item in enumerate(value)]
        return value

    descriptions = {name: encode(matrix, name) for name, matrix in matrices}
    return {MATRICES_KEY: compact_json(descriptions), SHARED_KEY: compact_json(shared)}


def _is_default(value: object, default: object) -> bool:
    return default is not MISSING and value == default


class _Reader:
    def __init__(self, file: TensorFile, shared: dict[str, Any]) -> None:
        self._file, self._shared = file, shared
        self._made: dict[tuple[str, type], object] = {}

    def read(self, kind: Any, description: object, name: str, depth: int = 0) -> Any:
        if isinstance(kind, UnionType):
            return None if description is None else self.read(get_args(kind)[0], description, name, depth)
        if kind is np.ndarray and description is None:
            return self._tensor(name)
        if kind in (int, float, str, bool) and type(description) is kind:
            return description
        if get_origin(kind) is tuple and isinstance(description, list):
            return tuple(self.read(get_args(kind)[0], item, f"{name}.{i}", depth) for i, item in enumerate(description))
        if kind in (Grid, SubblockGrid, TrellisGrid, FloatGrid, Transform) and isinstance(description, str):
            if (description, kind) not in self._made:
                self._made[description, kind] = self._read_shared(kind, description)
            return self._made[description, kind]
        match description:
            case {"layout": str(layout), **rest} if kind is Matrix and depth < _MAX_DEPTH:
                if layout not in LAYOUTS and layout not in all_layouts():
                    raise ModelError(f"{self._file.path} stores {name} in the unknown layout {layout!r}. Upgrade taut.")
                return self._build(LAYOUTS[layout], rest, name, depth + 1)
        raise ValueError("a malformed description")

    def _tensor(self, name: str) -> np.ndarray:
        if name not in self._file.tensors:
            raise ValueError(f"no tensor {name}")
        return self._file.tensors[name]

    def _read_shared(self, kind: Any, number: str) -> object:
        match self._shared.get(number):
            case {"block": int(block), **rest} if kind is Transform and rest.keys() <= {"tensor"}:
                scales = self._tensor(str(rest.get("tensor", f"shared.{number}.channel_scales")))
                if scales.dtype == BF16:
                    return Transform(widen(scales), block)
            case dict(description) if kind is not Transform:
                return self._build(kind, description, "", 0)
        raise ValueError("a malformed grid or transform")

    def _build(self, kind: Any, description: Mapping[Any, object], name: str, depth: int) -> object:
        hints = _hints(kind)
        if not description.keys() <= hints.keys():
            raise ValueError("a malformed description")
        wanted = [field.name for field in _fields(kind) if field.default is MISSING or field.name in description]
        return kind(**{key: self.read(hints[key], description.get(key), f"{name}.{key}", depth) for key in wanted})


def _from_version_1(description: object, shared: dict[str, Any]) -> object:
    """Convert a description of version 1, which had one layout and gave each matrix its own grid and transform."""

    def share(part: object) -> str:
        shared[compact_json(part)] = part
        return compact_json(part)

    match description:
        case {"shape": [outputs, inputs], "bits": bits, "group": group, "table": table, **rest}:
            match rest.get("transform"):
                case {"channel_scales": tensor, "block": block}:
                    rest["transform"] = share({"block": block, "tensor": tensor})
            grid = share({"bits": bits, "group": group, "table": table})
            return {**rest, "outputs": outputs, "inputs": inputs, "grid": grid}
    return description


def read_metadata(file: TensorFile, key: str, default: str | None = None) -> dict[str, Any]:
    return parse_object(str(file.metadata.get(key, default)), f"The metadata of {file.path}")


def read_matrices(file: TensorFile) -> dict[str, Matrix]:
    shared, matrices = read_metadata(file, SHARED_KEY, "{}"), {}
    reader = _Reader(file, shared)
    for name, description in read_metadata(file, MATRICES_KEY).items():
        try:
            current = description if SHARED_KEY in file.metadata else _from_version_1(description, shared)
            matrices[name] = reader.read(Matrix, current, name)
            if isinstance(matrices[name], RowMap):
                raise ValueError("no weights")
        except ValueError as problem:
            raise ModelError(f"{file.path} is damaged: {name} has {problem}. {FETCH_AGAIN}") from None
    return matrices
