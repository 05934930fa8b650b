"""Export a taut model as an ordinary Hugging Face checkpoint."""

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
from taut.lm.models.source import ORIGINS_KEY, TRANSPOSED_KEY, Source, carried_names, fetch_for_transformers
from taut.lm.models.towers import open_towers
from taut.lm.models.wrappers import is_wrapper
from taut.store.carrying import carry_files
from taut.store.checkpoint import ENTRY_FILES, Checkpoint
from taut.store.dtypes import dtype_name
from taut.store.folder import REPACKED, TOWERS
from taut.store.hf_config import CONFIG, unmarked_config
from taut.store.staging import staged_folder
from taut.store.tensor_file import Deferred, Tensors, write_tensors
from taut.store.text import FETCH_AGAIN
from taut.system.process import shell_command


@dataclass(frozen=True)
class Exported:
    size: int  # The weights take this many bytes.
    fidelity: str  # This sentence says whether anything was rounded.


def original_of(source: Source, *, quoted: bool = True) -> str:
    name = str(source.manifest.about.get("source", "MODEL")) if source.manifest else source.name
    return shell_command(name) if quoted else name


def advice_to_refit(source: Source, recipe: str) -> str:
    if source.manifest and str(source.manifest.about.get("recipe")).endswith(REPACKED):
        return f"Export it with --to hf, or compress the model that it was quantized from with --recipe {recipe}."
    return f"Compress the original instead: taut compress {original_of(source)} --recipe {recipe} -o DIR"


def model_dtype(plan: Plan, weights: Weights) -> np.dtype[Any]:
    """Return the type of the norms' weights, which is the type that the source had."""
    name, shape = next(plan.plain_tensors())
    return weights.tensor(name, *shape).dtype


def decoded(linears: list[Linear], weights: Weights, usual_dtype: np.dtype[Any]) -> Deferred:
    """Return the tensor that holds one matrix, or a stack or bands of them. It is decoded when it is written."""
    matrices, first = [*map(weights.matrix, linears)], linears[0]
    dtypes = {usual_dtype if matrix.exact_dtype is None else matrix.exact_dtype for matrix in matrices}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def make() -> np.ndarray:
        try:
            if not first.stack and not first.band:
                values = matrices[0].export(dtype)
                return values.T if first.transposed else values
            values = np.empty(first.shape, dtype)
            for linear, matrix in zip(linears, matrices, strict=True):
                linear.cut_from(values)[:] = matrix.decode() if dtype == np.float32 else matrix.export(dtype)
        except ValueError as problem:
            raise ModelError(
                f"{weights.checkpoint.entry} is damaged: {first.name} has {problem}. {FETCH_AGAIN}"
            ) from None
        return values

    return Deferred(dtype, first.shape, make)


def original_tensors(plan: Plan, weights: Weights) -> dict[str, np.ndarray | Deferred]:
    linears, dtype, (file,) = plan.linears(), model_dtype(plan, weights), weights.checkpoint.files
    by_tensor: dict[str, list[Linear]] = {}
    transposed = read_metadata(file, TRANSPOSED_KEY, "{}")
    for linear in linears.values():
        if linear.stack and ORIGINS_KEY in file.metadata:
            linear = replace(linear, transposed=linear.tensor in transposed)
        by_tensor.setdefault(linear.tensor, []).append(linear)
    published = weights.published_name
    usual = {published(tensor): own[0].name for tensor, own in by_tensor.items()}
    usual |= {published(name): published(name) for name, _ in plan.plain_tensors()}
    tensors: dict[str, np.ndarray | Deferred] = {}
    for name, place in (read_metadata(file, ORIGINS_KEY, "{}") or usual).items():
        if not isinstance(place, str) or (place not in linears and place not in file.tensors):
            raise ModelError(f"{file.path} is damaged: {name} has no tensor. {FETCH_AGAIN}")
        tensors[name] = (
            decoded(by_tensor[linears[place].tensor], weights, dtype) if place in linears else file.tensors[place]
        )
    return tensors


def exported_towers(source: Source) -> tuple[dict[str, np.ndarray | Deferred], bool]:
    """Return the tensors of a folder's towers, and whether they are the original ones. Warn if a wrapper has none."""
    fetch_for_transformers(source)
    if not (towers := open_towers(source)):
        if is_wrapper(source.config):
            problem = f"{source.name} holds only a text model, so the checkpoint lacks its vision and audio towers."
            warnings.warn(problem, TautWarning, stacklevel=3)
        return {}, True
    weights, dtype = (
        Weights(Checkpoint(source.folder / TOWERS), towers.matrices),
        model_dtype(source.plan, source.weights),
    )
    linears = [Linear(name, "other", matrix.outputs, matrix.inputs) for name, matrix in towers.matrices.items()]
    tensors: dict[str, np.ndarray | Deferred] = {linear.tensor: decoded([linear], weights, dtype) for linear in linears}
    tensors |= towers.tensors
    return tensors, all(matrix.exact_dtype is not None for matrix in towers.matrices.values())


def write_checkpoint(
    source: Path,
    tensors: Tensors,
    config: bytes,
    output: Path,
    advance: Callable[[float], None],
    release: Callable[[], None],
    carried: tuple[str, ...],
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
        carry_files(source, folder, carried)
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
    towers, has_original_towers = exported_towers(source)
    tensors |= towers
    config = unmarked_config(source.folder / CONFIG)
    size = write_checkpoint(source.folder, tensors, config, output, advance, checkpoint.release, carried_names(source))
    exact = ORIGINS_KEY in checkpoint.files[0].metadata and has_original_towers
    return Exported(size, "Every tensor is the original one, bit for bit." if exact else fidelity_of(tensors))
