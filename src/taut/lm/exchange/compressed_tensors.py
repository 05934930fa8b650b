"""Export a taut model as a compressed-tensors checkpoint for vLLM, with the same codes and scales."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from taut.errors import OutputError
from taut.formats.affine import ShiftedMatrix
from taut.formats.grouped import ALL_TILES, Grid, GroupedMatrix
from taut.formats.int32_packing import pack_words, word_count
from taut.formats.matrix import Matrix
from taut.formats.tiles import unpack_codes, untiled
from taut.graph.steps import PlainProject
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.lm.exchange.hf_checkpoint import (
    Exported,
    advice_to_refit,
    exported_towers,
    model_dtype,
    original_tensors,
    write_checkpoint,
)
from taut.lm.models.source import Source, carried_names
from taut.lm.models.wrappers import is_wrapper
from taut.recipes.recipe import TABLES
from taut.store.dtypes import narrow, widen
from taut.store.hf_config import QUANTIZATION_KEY
from taut.store.tensor_file import Deferred

_TOWERS = r"re:.*(visual|vision|audio|multi_modal_projector).*"  # A wrapper has these beside its text model.
_FORMAT = "pack-quantized"


def _as_integers(matrix: Matrix) -> GroupedMatrix | None:
    if type(matrix) not in (GroupedMatrix, ShiftedMatrix):
        return None
    assert isinstance(matrix, GroupedMatrix)
    grid, shifted = matrix.grid, isinstance(matrix, ShiftedMatrix)
    counted = tuple(range(len(grid.table))) if shifted else Grid.of_integers(grid.bits, grid.group).table
    plain = not matrix.transform and matrix.input_bits == 8 and grid.table == counted and not grid.paired
    if isinstance(matrix, ShiftedMatrix) and matrix.zeros.max() >> grid.bits:
        return None
    return matrix if plain and grid.bits in (4, 8) and matrix.inputs % _served_group(matrix) == 0 else None


def _served_group(matrix: GroupedMatrix) -> int:
    """Return the group size to export. vLLM takes 32, 64 and 128, so a wider group repeats its scale."""
    return math.gcd(matrix.grid.group, 128)


def _packed_tensors(name: str, matrix: GroupedMatrix, dtype: np.dtype[Any]) -> dict[str, np.ndarray | Deferred] | None:
    """Return the matrix's tensors, or None if the model's type, in which scales are loaded, would round them."""
    outputs, bits = matrix.outputs, matrix.grid.bits
    groups = np.arange(0, matrix.inputs, _served_group(matrix)) // matrix.grid.group
    scales = matrix.group_scales(ALL_TILES)[:outputs, groups] * np.float32(matrix.scale)
    with np.errstate(over="ignore"):
        stored = narrow(scales, dtype)
    if not np.array_equal(widen(stored), scales):
        return None
    shape = outputs, word_count(matrix.inputs, bits)
    tensors: dict[str, np.ndarray | Deferred] = {
        f"{name}.weight_packed": Deferred(
            np.dtype(np.int32), shape, lambda: pack_words(unpack_codes(matrix.codes)[:outputs], bits)
        ),
        f"{name}.weight_scale": stored,
        f"{name}.weight_shape": np.array([outputs, matrix.inputs], np.int64),
    }
    if isinstance(matrix, ShiftedMatrix):
        tensors[f"{name}.weight_zero_point"] = pack_words(untiled(matrix.zeros)[:outputs, groups].T, bits).T
    return tensors


def _module_patterns(names: list[str], weights: Weights) -> list[str]:
    """Return what matches these modules in memory, where a wrapper's and Nemotron's prefix depends on the loader."""
    return [
        name
        if weights.published_name(name) == name and not name.startswith("backbone.")
        else rf"re:.*\.{re.escape(name.partition('.')[2])}$"
        for name in names
    ]


def export_compressed_tensors(source: Source, output: Path, advance: Callable[[float], None]) -> Exported:
    plan, weights = source.plan, source.weights
    tensors, dtype = original_tensors(plan, weights), model_dtype(plan, weights)
    schemes: dict[tuple[int, int, bool], list[str]] = {}
    plain = [linear for step in plan.steps if isinstance(step, PlainProject) for linear in step.linears]
    ignored = [linear.name for linear in (*(step.router for step in plan.mixtures), *plain)]

    def refuse(linear: Linear, problem: str, advice: str) -> OutputError:
        return OutputError(f"Cannot export {source.name} to compressed-tensors: {linear.name} {problem}. {advice}")

    for name, linear in plan.linears().items():
        if (matrix := weights.matrix(linear)).exact_dtype is not None:
            module = linear.band.tensor.removesuffix(".weight") if linear.band else name
            ignored += [module] * (linear.role not in TABLES and module not in ignored[-1:])
            continue
        if linear.transposed or linear.stack or linear.band:
            raise refuse(
                linear,
                "is no Linear layer in transformers, and that format packs only those",
                "Export it with --to hf." if linear.band else "Export it with --to gguf or --to hf.",
            )
        integers = None if linear.role in TABLES else _as_integers(matrix)
        if not integers or not (packed := _packed_tensors(weights.published_name(name), integers, dtype)):
            raise refuse(
                linear,
                f"has {matrix.label} of a kind that the format does not hold exactly, and rounding it again "
                "would lose accuracy",
                advice_to_refit(source, "w4a16"),
            )
        del tensors[weights.published_name(linear.tensor)]
        tensors |= packed
        schemes.setdefault((integers.grid.bits, _served_group(integers), not integers.counts_from_zero), []).append(
            name
        )
    if not schemes:
        raise OutputError(
            f"Cannot export {source.name} to compressed-tensors: it has no integer matrices. Use --to hf."
        )
    groups = {
        f"group_{number}": {
            "targets": _module_patterns(names, weights) if len(schemes) > 1 else ["Linear"],
            "format": _FORMAT,
            "weights": {
                "num_bits": bits,
                "type": "int",
                "symmetric": symmetric,
                "strategy": "group",
                "group_size": group,
            },
        }
        for number, ((bits, group, symmetric), names) in enumerate(schemes.items())
    }
    # The head has one of these names in memory, whether it is tied or has another on disk.
    ignored = ["lm_head", "embed_out", *_module_patterns(ignored, weights), *[_TOWERS] * is_wrapper(source.config)]
    settings = {"quant_method": "compressed-tensors", "format": _FORMAT, "quantization_status": "compressed"}
    config = source.config.values | {QUANTIZATION_KEY: settings | {"config_groups": groups, "ignore": ignored}}
    tensors |= exported_towers(source)[0]
    size = write_checkpoint(
        source.folder,
        tensors,
        json.dumps(config, indent=2).encode() + b"\n",
        output,
        advance,
        weights.checkpoint.release,
        carried_names(source),
    )
    return Exported(size, "No weight was rounded again.")
