"""Packed matrices as the tensors and metadata of a weights file."""

import json
from typing import Any

import numpy as np

from taut.errors import ModelError
from taut.formats.dense import DenseMatrix
from taut.formats.grouped import LAYOUT, Grid, GroupedMatrix
from taut.formats.transform import UNIT_INPUTS, Transform
from taut.store.dtypes import BF16, dtype_name, to_bf16, widen
from taut.store.tensor_file import TensorFile, TensorWriter
from taut.store.text import FETCH_AGAIN, parse_object

Matrix = GroupedMatrix | DenseMatrix
METADATA_KEY = "taut.matrices"
MAX_BLOCK = 4096


def header_room(matrices: list[str], tensors: list[str]) -> int:
    """An upper bound on the header of a file with these names, padding entries included."""
    entry = 180
    return 64 + sum(5 * len(name) + 3 * entry + 300 for name in matrices) + sum(len(name) + entry for name in tensors)


class MatrixWriter:
    def __init__(self, writer: TensorWriter) -> None:
        self.tensors = writer
        self._descriptions: dict[str, dict[str, Any]] = {}
        self._transform_names: dict[Transform, str] = {}

    def add(self, name: str, matrix: GroupedMatrix) -> None:
        description = self._descriptions[name] = {
            "layout": LAYOUT,
            "shape": [matrix.outputs, matrix.inputs],
            "bits": matrix.grid.bits,
            "group": matrix.grid.group,
            "table": matrix.grid.table,
            "scale": matrix.scale,
        }
        if transform := matrix.transform:
            if transform not in self._transform_names:
                self._transform_names[transform] = f"{name}.channel_scales"
                self.tensors.add(f"{name}.channel_scales", to_bf16(transform.channel_scales))
            description["transform"] = {"channel_scales": self._transform_names[transform], "block": transform.block}
        self.tensors.add(f"{name}.codes", matrix.codes)
        self.tensors.add(f"{name}.scales", matrix.scales)

    def finish(self) -> None:
        self.tensors.finish({METADATA_KEY: json.dumps(self._descriptions, separators=(",", ":"))})


def read_matrices(file: TensorFile) -> dict[str, GroupedMatrix]:
    transforms: dict[tuple[str, int, int], Transform] = {}

    def tensor(name: str, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
        found = file.tensors.get(name)
        if found is None or found.dtype != dtype or found.shape != shape or not found.flags.aligned:
            raise ValueError(f"no aligned tensor {name} of type {dtype_name(np.dtype(dtype))} and shape {shape}")
        return found

    def read_transform(description: object, inputs: int) -> Transform | None:
        match description:
            case None:
                return None
            case {"channel_scales": str(name), "block": int(block)} if (
                UNIT_INPUTS <= block <= MAX_BLOCK and block.bit_count() == 1
            ):
                if (name, block, inputs) not in transforms:
                    transforms[name, block, inputs] = Transform(widen(tensor(name, BF16, (inputs,))), block)
                return transforms[name, block, inputs]
        raise ValueError("a malformed transform")

    def read_matrix(name: str, description: object) -> GroupedMatrix:
        match description:
            case {"layout": str(layout)} if layout != LAYOUT:
                raise ModelError(f"{file.path} stores {name} in the unknown layout {layout!r}. Upgrade taut.")
            case {
                "layout": str(),
                "shape": [int(outputs), int(inputs)],
                "bits": int(bits),
                "group": int(group),
                "table": list(table),
                "scale": float(scale),
                **rest,
            } if rest.keys() <= {"transform"}:
                grid = Grid(bits, group, tuple(table))
                codes_shape, scales_shape = grid.shapes(outputs, inputs)
                codes = tensor(f"{name}.codes", np.uint8, codes_shape)
                scales = tensor(f"{name}.scales", np.float16, scales_shape)
                transform = read_transform(rest.get("transform"), inputs)
                return GroupedMatrix(outputs, inputs, grid, scale, codes, scales, transform)
        raise ValueError("a malformed description")

    matrices = {}
    for name, description in parse_object(str(file.metadata.get(METADATA_KEY)), f"The metadata of {file.path}").items():
        try:
            matrices[name] = read_matrix(name, description)
        except ValueError as problem:
            raise ModelError(f"{file.path} is damaged: {name} has {problem}. {FETCH_AGAIN}") from None
    return matrices
