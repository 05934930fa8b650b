"""Pack a wrapper's towers, one matrix at a time and without calibration."""

import math
import re
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from taut.errors import ModelError, TautWarning
from taut.fit.method import Method, Site
from taut.fit.rotated import Rotated
from taut.formats.matrix import Matrix
from taut.formats.transform import Transform
from taut.graph.values import Linear
from taut.kernels.device import Device
from taut.lm.compression.checks import Scan, misread, scan_tensors
from taut.lm.models.source import Source
from taut.lm.models.towers import Towers, tower_tensors
from taut.lm.models.wrappers import is_wrapper
from taut.recipes.recipe import TOWER_SPARE_BITS, tower_method
from taut.report.progress import Advance
from taut.store.checkpoint import Checkpoint, open_checkpoint
from taut.store.dtypes import FLOATS, same_bits
from taut.store.tensor_file import TensorFile, file_bytes, write_tensors
from taut.store.workspace import finished_file
from taut.system.memory import page_out_array

_NO_LAYER = re.compile(r"(embed|embeddings?|norm\w*)\.weight$")  # Models slice and interpolate their small tables.
_QUANTIZED_PARTS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")
_LEAST_EXTENT = 32  # A narrower matrix would be mostly padding.
_MOST_BORROWED_BITS = 0.25  # Under a budget, the towers' spare bits cost each weight of the text model at most this.


class TowerPacker:
    """The towers of an original model. It has no tensors if the model has no towers, or if they are left out."""

    def __init__(self, source: Source, *, text_only: bool) -> None:
        self._name = source.name
        self._tensors = {} if text_only or not is_wrapper(source.config) else _unquantized_towers(source)
        self.weight_count = sum(tensor.size for tensor in self._tensors.values())
        self.source_bytes = sum(tensor.nbytes for tensor in self._tensors.values())
        self.linears = {
            name.removesuffix(".weight"): Linear(name.removesuffix(".weight"), "other", *tensor.shape)
            for name, tensor in self._tensors.items()
            if _is_matrix(name, tensor)
        }

    @cached_property
    def _scan(self) -> Scan:
        return scan_tensors(self._tensors)

    def checksum(self) -> str:
        return self._scan.checksum

    def check_finite(self) -> None:
        for linear in self.linears.values():
            if linear.tensor in self._scan.not_finite:
                raise ModelError(
                    f"The tensor {linear.tensor} of {self._name} holds NaN or infinity, and only finite weights can "
                    "be rounded. Use an undamaged checkpoint, or leave out the towers with --text-only."
                )

    def method_within(self, limit: int, text_weights: int, least_text_bytes: int) -> Rotated:
        """Choose the width for a folder of at most `limit` bytes. It leaves room for the smallest text model."""
        spare = min(TOWER_SPARE_BITS, _MOST_BORROWED_BITS * text_weights / self.weight_count)
        widest = tower_method(math.floor(8 * limit / (text_weights + self.weight_count) + spare))
        methods = [tower_method(bits) for bits in range(widest.bits, 1, -1)]
        return next((each for each in methods if least_text_bytes + self.most_bytes(each) <= limit), methods[-1])

    def most_bytes(self, method: Rotated) -> int:
        """Return an upper bound on the size of the file, if every matrix has this method."""
        blanks = {
            name: method.blank(
                linear.outputs, linear.inputs, Transform(np.ones(linear.inputs, np.float32), method.block)
            )
            for name, linear in self.linears.items()
        }
        return file_bytes(*self._with(blanks).contents())

    def _with(self, matrices: Mapping[str, Matrix]) -> Towers:
        packed = {linear.tensor for linear in self.linears.values()}
        return Towers({name: tensor for name, tensor in self._tensors.items() if name not in packed}, matrices)

    def write(self, methods: Mapping[str, Method], path: Path, device: Device, advance: Advance) -> None:
        """Write the file in a workspace."""
        matrices: dict[str, Matrix] = {}
        for name, linear in self.linears.items():
            advance(len(matrices) / len(self.linears))
            weights = self._tensors[linear.tensor]
            matrices[name] = methods[name].fit(weights, Site(name, [weights], None, device))
            page_out_array(weights)
        with finished_file(path) as staging:
            write_tensors(staging, *self._with(matrices).contents())
        advance(1.0)

    def check_same_bits(self, path: Path, methods: Mapping[str, Method]) -> None:
        """Check that whatever was not rounded reads back from the file as the original has it."""
        stored = Towers.read(TensorFile(path))
        for name, original in self._tensors.items():
            layer = name.removesuffix(".weight")
            if name in stored.tensors or methods[layer].is_exact:
                found = (
                    stored.tensors[name] if name in stored.tensors else stored.matrices[layer].export(original.dtype)
                )
                if not same_bits(found, original):
                    raise misread(name)
                page_out_array(original)


def _is_matrix(name: str, tensor: np.ndarray) -> bool:
    is_weight = name.endswith(".weight") and not _NO_LAYER.search(name)
    return is_weight and tensor.ndim == 2 and tensor.dtype in FLOATS and min(tensor.shape) >= _LEAST_EXTENT


def _unquantized_towers(source: Source) -> dict[str, np.ndarray]:
    checkpoint: Checkpoint = source.weights.checkpoint
    if source.quantized_with and source.located and not source.gguf:  # That source has dropped what it does not use.
        checkpoint = open_checkpoint(source.located.base)
    tensors = {} if source.gguf else tower_tensors(source, checkpoint)
    if quantized := next((name for name in tensors if name.endswith(_QUANTIZED_PARTS)), None):
        warnings.warn(
            f"The vision or audio towers of {source.name} are quantized, as in {quantized:.100}, and taut does not "
            "read those. They are left out, so the folder takes only text. Compress the original to keep them.",
            TautWarning,
            stacklevel=4,
        )
        return {}
    return tensors
