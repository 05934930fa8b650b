"""Find and store a wrapper's towers: its vision and audio encoders with their projectors, which only transformers runs.

A taut folder has them in a file of their own, which the engine neither downloads nor opens.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from taut.errors import ModelError
from taut.formats.matrix import Matrix
from taut.formats.stored import compact_json, describe_matrices, read_matrices, read_metadata
from taut.graph.weights import WRAPPER_PREFIXES
from taut.lm.models.source import Source
from taut.lm.models.unused_tensors import PREDICTION_PREFIXES
from taut.lm.models.wrappers import is_wrapper
from taut.store.checkpoint import Checkpoint
from taut.store.folder import TOWERS, open_tensor_files
from taut.store.tensor_file import TensorFile
from taut.store.text import FETCH_AGAIN

_NAMES_KEY = "taut.towers"
_TEXT_PREFIXES = (*WRAPPER_PREFIXES, *PREDICTION_PREFIXES, "lm_head.", "model.layers.", "model.embed_tokens.")


@dataclass(frozen=True)
class Towers:
    tensors: Mapping[str, np.ndarray]  # These are kept as they are.
    matrices: Mapping[str, Matrix]  # The matrix NAME stands for the checkpoint's tensor NAME.weight.

    @property
    def weight_count(self) -> int:
        packed = sum(matrix.outputs * matrix.inputs for matrix in self.matrices.values())
        return packed + sum(tensor.size for tensor in self.tensors.values())

    def contents(self) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        """Return the tensors and the metadata of the file."""
        packed, metadata = describe_matrices(self.matrices)
        return {**self.tensors, **packed}, metadata | {_NAMES_KEY: compact_json({"tensors": [*self.tensors]})}

    @classmethod
    def read(cls, file: TensorFile) -> "Towers":
        names = read_metadata(file, _NAMES_KEY).get("tensors")
        if not isinstance(names, list) or not all(isinstance(name, str) and name in file.tensors for name in names):
            raise ModelError(f"{file.path} is damaged: expected a list of tensors that it has. {FETCH_AGAIN}")
        return cls({name: file.tensors[name] for name in names}, read_matrices(file))


def tower_tensors(source: Source, checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Return the tensors of an original's checkpoint that lie outside its text model."""
    if not is_wrapper(source.config):
        return {}
    used = {*map(source.weights.stored_name, source.plan.tensor_names())}
    return {n: t for n, t in checkpoint.tensors.items() if n not in used and not n.startswith(_TEXT_PREFIXES)}


def towers_path(source: Source) -> Path | None:
    return source.folder / TOWERS if source.manifest and TOWERS in source.manifest.files else None


def open_towers(source: Source) -> Towers | None:
    """Check and map the towers of a taut folder, if it has any."""
    if not source.manifest or not towers_path(source):
        return None
    alone = replace(source.manifest, files={TOWERS: source.manifest.files[TOWERS]})
    return Towers.read(open_tensor_files(source.folder, alone, [TOWERS])[TOWERS])
