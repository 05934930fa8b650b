"""Open and describe the folder of a PyTorch module, without importing torch."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taut.formats.matrix import Matrix
from taut.formats.stored import read_matrices
from taut.store.folder import MODULE, Manifest, folder_bytes, open_weights, read_manifest
from taut.store.hub import locate
from taut.store.module_folder import CARRIED_PATTERNS, Contents
from taut.store.tensor_file import TensorFile


@dataclass(frozen=True)
class StoredModule:
    folder: Path
    manifest: Manifest
    file: TensorFile
    matrices: dict[str, Matrix]
    contents: Contents


class _NoModuleError(Exception):
    pass


def open_module(model: Any) -> StoredModule | None:
    """Open a module's folder. For any other kind of model, return None and download no weights."""

    def vet(folder: Path) -> None:
        if not (folder / MODULE).exists():
            raise _NoModuleError

    try:
        vet(locate(model, [MODULE], vet))
    except _NoModuleError:
        return None
    folder = locate(model, CARRIED_PATTERNS, vet)
    manifest = read_manifest(folder)
    file = open_weights(folder, manifest)
    matrices = read_matrices(file)
    return StoredModule(folder, manifest, file, matrices, Contents.read(folder, {*matrices}, {*file.tensors}))


def describe_module(module: StoredModule) -> dict[str, Any]:
    """Return the facts that `taut info` shows."""
    formats: Counter[str] = Counter()
    for matrix in module.matrices.values():
        formats[matrix.label] += matrix.outputs * matrix.inputs
    formats["left alone"] = sum(module.file.tensors[name].size for name in {*module.contents.tensors.values()})
    size, count = folder_bytes(module.folder), formats.total()
    return {
        "packed_layers": len(module.contents.layers),
        "weights": count,
        "folder_bytes": size,
        "bits_per_weight": 8 * size / max(1, count),
        "weights_by_format": dict(formats.most_common()),
        "report": module.manifest.about,
    }
