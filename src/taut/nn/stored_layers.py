"""Describe a taut folder as transformers sees a model: by layers, and by stacks of experts."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from taut.errors import ModelError, TautWarning
from taut.formats.composite import Blocks
from taut.formats.dense import DenseMatrix
from taut.formats.matrix import Matrix
from taut.formats.stored_module import open_module
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.lm.exchange.hf_checkpoint import model_dtype
from taut.lm.models.source import open_source
from taut.lm.models.towers import Towers, open_towers, towers_path
from taut.lm.models.wrappers import is_wrapper


@dataclass(frozen=True)
class StoredLayers:
    tensors: set[str]  # These are stored as they are, and transformers loads them.
    layers: dict[str, Matrix]  # Layers that share a matrix have the same object.
    # A module's folder names each stack of experts.
    stacks: dict[str, list[Matrix]] = field(default_factory=dict)
    # An engine's folder has the checkpoint's names, so its two stacks are found by the router's tensor beside them.
    mixtures: dict[str, tuple[list[Matrix], list[Matrix]]] = field(default_factory=dict)
    is_text_only: bool = False  # It holds only the text model of a wrapper.
    towers: frozenset[str] = frozenset()  # Names the layers of a wrapper's towers.
    towers_file: Path | None = None  # transformers must load its plain tensors too.


def read_layers(folder: Path) -> StoredLayers:
    if not (module := open_module(folder)):
        return _of_engine(folder)
    layers = {layer: module.matrices[name] for layer, name in module.contents.layers.items()}
    stacks = {name: [layers.pop(f"{name}.{k}") for k in range(count)] for name, count in module.contents.stacks.items()}
    return StoredLayers({*module.file.tensors}, layers, stacks)


def _of_engine(folder: Path) -> StoredLayers:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The adapter", TautWarning)  # Here transformers attaches it.
        source = open_source(folder)
    if source.sliced_width:
        raise ModelError(
            f"{folder} is sliced, and transformers has no place for its extra matrices. Run it with taut.load."
        )
    weights, layers, mixtures = source.weights, {**source.weights.packed}, {}
    for step in source.plan.mixtures:
        experts = [[*map(weights.matrix, expert.linears().values())] for expert in step.experts]
        for linear in step.expert_linears():
            layers.pop(linear.name, None)
        mixtures[weights.stored_name(step.router.tensor)] = (
            [_fused(*first) for *first, _ in experts],
            [matrices[-1] for matrices in experts],
        )
    layers |= _joined_bands([*source.plan.linears().values()], weights, model_dtype(source.plan, weights))
    layers = {weights.published_name(name): matrix for name, matrix in layers.items()}
    towers = open_towers(source) or Towers({}, {})
    return StoredLayers(
        {*weights.checkpoint.tensors, *towers.tensors},
        {**layers, **towers.matrices},
        mixtures=mixtures,
        is_text_only=is_wrapper(source.config) and not towers_path(source),
        towers=frozenset(towers.matrices),
        towers_file=towers_path(source),
    )


def _fused(first: Matrix, second: Matrix | None = None) -> Matrix:
    return Blocks.of((0, 0, first), (first.outputs, 0, second)) if second else first


def _joined_bands(linears: list[Linear], weights: Weights, dtype: np.dtype[Any]) -> dict[str, Matrix]:
    """Stack the bands that the engine cuts a matrix into. No kernel reads one that is packed transposed."""
    bands: dict[str, list[tuple[int, int, Matrix]]] = {}
    for linear in linears:
        if linear.band:
            matrix = weights.matrix(linear)
            if linear.transposed:
                matrix = DenseMatrix.of(np.ascontiguousarray(matrix.export(dtype).T))
            bands.setdefault(linear.tensor.removesuffix(".weight"), []).append((linear.band.first, 0, matrix))
    return {name: Blocks.of(*placed) for name, placed in bands.items()}
