"""Export a taut model as an ordinary Hugging Face checkpoint."""

import shlex
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from taut.errors import ModelError, TautWarning
from taut.formats.grouped import GroupedMatrix
from taut.formats.stored import read_metadata
from taut.graph.plan import Plan
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.lm.models.source import ORIGINS_KEY, Source, carried_names
from taut.store.carrying import carry_files
from taut.store.checkpoint import ENTRY_FILES
from taut.store.dtypes import dtype_name
from taut.store.hf_config import CONFIG, unmarked_config
from taut.store.staging import staged_folder
from taut.store.tensor_file import Deferred, Tensors, write_tensors
from taut.store.text import FETCH_AGAIN


@dataclass(frozen=True)
class Exported:
    size: int  # The weights take this many bytes.
    fidelity: str  # This sentence says whether anything was rounded.


def original_of(source: Source, *, quoted: bool = True) -> str:
    name = str(source.manifest.about.get("source", "MODEL")) if source.manifest else source.name
    return shlex.quote(name) if quoted else name


def advice_to_refit(source: Source, recipe: str) -> str:
    if source.manifest and str(source.manifest.about.get("recipe")).endswith(", repacked"):
        return f"Export it with --to hf, or compress the model that it was quantized from with --recipe {recipe}."
    return f"Compress the original instead: taut compress {original_of(source)} --recipe {recipe} -o DIR"


def model_dtype(plan: Plan, weights: Weights) -> np.dtype[Any]:
    """Return the type of the norms' weights, which is the type that the source had."""
    name, shape = next(plan.plain_tensors())
    return weights.tensor(name, *shape).dtype


def decoded(linears: list[Linear], weights: Weights, usual_dtype: np.dtype[Any]) -> Deferred:
    """Return the tensor that holds one matrix or a stack of experts. It is decoded when it is written."""
    matrices, first = [*map(weights.matrix, linears)], linears[0]
    dtypes = {usual_dtype if matrix.exact_dtype is None else matrix.exact_dtype for matrix in matrices}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def make() -> np.ndarray:
        try:
            values = (
                np.stack([m.decode() if dtype == np.float32 else m.export(dtype) for m in matrices])
                if first.stack
                else matrices[0].export(dtype)
            )
        except ValueError as problem:
            raise ModelError(
                f"{weights.checkpoint.entry} is damaged: {first.name} has {problem}. {FETCH_AGAIN}"
            ) from None
        return values.T if first.transposed else values

    shape = (first.outputs, first.inputs)[:: -1 if first.transposed else 1]
    return Deferred(dtype, (len(linears), *shape) if first.stack else shape, make)


def original_tensors(plan: Plan, weights: Weights) -> dict[str, np.ndarray | Deferred]:
    linears, dtype, (file,) = plan.linears(), model_dtype(plan, weights), weights.checkpoint.files
    by_tensor: dict[str, list[Linear]] = {}
    for linear in linears.values():
        by_tensor.setdefault(linear.tensor, []).append(linear)
    usual = {tensor: own[0].name for tensor, own in by_tensor.items()} | {
        name: name for name, _ in plan.plain_tensors()
    }
    tensors: dict[str, np.ndarray | Deferred] = {}
    for name, place in (read_metadata(file, ORIGINS_KEY, "{}") or usual).items():
        if not isinstance(place, str) or (place not in linears and place not in file.tensors):
            raise ModelError(f"{file.path} is damaged: {name} has no tensor. {FETCH_AGAIN}")
        tensors[name] = (
            decoded(by_tensor[linears[place].tensor], weights, dtype) if place in linears else file.tensors[place]
        )
    return tensors


def write_checkpoint(
    source: Path,
    tensors: Tensors,
    config: bytes,
    output: Path,
    advance: Callable[[float], None],
    release: Callable[[], None],
    carried: tuple[str, ...] | None = None,
) -> int:
    """Write the checkpoint, and return the bytes of its weights."""
    total, written = sum(tensor.nbytes for tensor in tensors.values()), 0

    def reporting(tensor: Deferred) -> Deferred:
        def make() -> np.ndarray:
            nonlocal written
            advance(written / total)
            written += tensor.nbytes
            release()
            return tensor.make()

        return replace(tensor, make=make)

    watched = {name: reporting(tensor) if isinstance(tensor, Deferred) else tensor for name, tensor in tensors.items()}
    with staged_folder(output, force=False, needed_bytes=total) as folder:
        carry_files(source, folder, carried or carried_names(source))
        (folder / CONFIG).write_bytes(config)
        write_tensors(folder / ENTRY_FILES[0], watched, {"format": "pt"}, aligned=False)
    advance(1.0)
    return total


def fidelity_of(tensors: Mapping[str, np.ndarray | Deferred]) -> str:
    dtypes = sorted({dtype_name(tensor.dtype) for tensor in tensors.values() if isinstance(tensor, Deferred)})
    return f"The weights are the compressed ones, decoded and rounded to {' and '.join(dtypes)}."


def export_checkpoint(source: Source, output: Path, advance: Callable[[float], None]) -> Exported:
    leaves = (leaf for matrix in source.weights.packed.values() for leaf in matrix.leaves())
    if any(isinstance(leaf, GroupedMatrix) and leaf.input_bits < 8 for leaf in leaves):
        problem = f"{source.name} rounds its inputs to fewer than 8 bits, and the exported checkpoint will not."
        warnings.warn(f"{problem} Measure the recipe's loss with `taut eval`.", TautWarning, stacklevel=2)
    tensors, checkpoint = original_tensors(source.plan, source.weights), source.weights.checkpoint
    size = write_checkpoint(
        source.folder, tensors, unmarked_config(source.folder / CONFIG), output, advance, checkpoint.release
    )
    exact = ORIGINS_KEY in checkpoint.files[0].metadata
    return Exported(size, "Every tensor is the original one, bit for bit." if exact else fidelity_of(tensors))
