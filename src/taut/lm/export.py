"""A taut model as an ordinary Hugging Face checkpoint."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from taut.errors import ModelError, OutputError, TautWarning
from taut.formats.grouped import GroupedMatrix
from taut.formats.stored import read_metadata
from taut.lm.compression.packaging import carry_files
from taut.lm.plan import Linear, Plan
from taut.lm.source import EDITABLE_FILES, LICENCE_FILES, ORIGINS_KEY, SEALED_FILES, open_source
from taut.lm.weights import Weights
from taut.store.checkpoint import ENTRY_FILES
from taut.store.dtypes import dtype_name
from taut.store.hub import as_path
from taut.store.staging import check_empty_destination, staged_folder
from taut.store.tensor_file import Deferred, write_tensors
from taut.store.text import FETCH_AGAIN


@dataclass(frozen=True)
class Exported:
    exact: bool  # Every tensor is the source's, bit for bit.
    dtypes: list[str]  # Of the matrices.
    weights_bytes: int


def original_tensors(plan: Plan, weights: Weights) -> dict[str, np.ndarray | Deferred]:
    """Decoded matrices take the type of the model's norms, which is the type that the source had."""
    linears, vectors, (file,) = plan.linears(), dict(plan.vectors()), weights.checkpoint.files
    usual_dtype = weights.tensor(*next(iter(vectors.items()))).dtype

    def damaged(name: str, problem: object) -> ModelError:
        return ModelError(f"{file.path} is damaged: {name} has {problem}. {FETCH_AGAIN}")

    def deferred(linear: Linear) -> Deferred:
        matrix = weights.matrix(linear)
        dtype: np.dtype[Any] = usual_dtype if matrix.exact_dtype is None else matrix.exact_dtype

        def make() -> np.ndarray:
            try:
                values = matrix.export(dtype)
            except ValueError as problem:
                raise damaged(linear.name, problem) from None
            return values.T if linear.transposed else values

        return Deferred(dtype, (linear.outputs, linear.inputs)[:: -1 if linear.transposed else 1], make)

    places = read_metadata(file, ORIGINS_KEY, "{}") or {f"{n}.weight": n for n in linears} | {n: n for n in vectors}
    tensors: dict[str, np.ndarray | Deferred] = {}
    for name, place in places.items():
        if not isinstance(place, str) or (place not in linears and place not in file.tensors):
            raise damaged(name, "no tensor")
        tensors[name] = deferred(linears[place]) if place in linears else file.tensors[place]
    return tensors


def export_checkpoint(
    model: str | os.PathLike[str], output: str | os.PathLike[str], advance: Callable[[float], None]
) -> Exported:
    destination = as_path("The output", output)
    check_empty_destination(destination)
    source = open_source(model)
    if not source.manifest:
        raise ModelError(f"{source.name} is an ordinary checkpoint already. Give a folder that `taut compress` wrote.")
    if source.sliced_width:
        raise OutputError(
            f"Cannot export {source.name}: slicing put a matrix on each skip connection, and an ordinary checkpoint "
            "has no place for one. Run it with taut, or compress the original with another recipe."
        )
    leaves = (leaf for matrix in source.weights.packed.values() for leaf in matrix.leaves())
    if any(isinstance(leaf, GroupedMatrix) and leaf.input_bits < 8 for leaf in leaves):
        problem = f"{source.name} rounds its inputs to fewer than 8 bits, and the exported checkpoint will not."
        warnings.warn(f"{problem} Measure the recipe's loss with `taut eval`.", TautWarning, stacklevel=2)
    tensors = original_tensors(source.plan, source.weights)
    total, written = sum(tensor.nbytes for tensor in tensors.values()), 0

    def reporting(tensor: Deferred) -> Deferred:
        def make() -> np.ndarray:
            nonlocal written
            advance(written / total)
            written += tensor.nbytes
            source.weights.checkpoint.release()
            return tensor.make()

        return replace(tensor, make=make)

    matrices = {name: reporting(tensor) for name, tensor in tensors.items() if isinstance(tensor, Deferred)}
    with staged_folder(destination, force=False, needed_bytes=total) as folder:
        carry_files(source.folder, folder, (*LICENCE_FILES, *SEALED_FILES, *EDITABLE_FILES))
        write_tensors(folder / ENTRY_FILES[0], tensors | matrices, {"format": "pt"}, aligned=False)
    advance(1.0)
    exact = ORIGINS_KEY in source.weights.checkpoint.files[0].metadata
    return Exported(exact, sorted({dtype_name(matrix.dtype) for matrix in matrices.values()}), total)
