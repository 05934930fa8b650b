"""A stored PyTorch module, opened, described and exported without importing torch."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from taut.errors import OutputError
from taut.graph.plan import Linear
from taut.graph.weights import Weights
from taut.lm.exchange.hf_checkpoint import Exported, decoded, fidelity_of, write_checkpoint
from taut.lm.models.source import packed_weights
from taut.store.dtypes import FLOATS
from taut.store.folder import MODULE, Manifest, folder_bytes, open_weights, read_manifest
from taut.store.hf_config import CONFIG, unmarked_config
from taut.store.hub import locate
from taut.store.module_folder import CARRIED_PATTERNS, Contents, carried_files
from taut.store.tensor_file import Deferred


@dataclass(frozen=True)
class StoredModule:
    folder: Path
    manifest: Manifest
    weights: Weights
    contents: Contents


class _NoModuleError(Exception):
    pass


def open_module(model: Any) -> StoredModule | None:
    """None for any other kind of model, of which it then fetches no weights."""

    def vet(folder: Path) -> None:
        if not (folder / MODULE).exists():
            raise _NoModuleError

    try:
        vet(locate(model, [MODULE], vet))
    except _NoModuleError:
        return None
    folder = locate(model, CARRIED_PATTERNS, vet)
    weights = packed_weights(open_weights(folder, manifest := read_manifest(folder)))
    return StoredModule(
        folder, manifest, weights, Contents.read(folder, {*weights.packed}, {*weights.checkpoint.tensors})
    )


def describe_module(module: StoredModule) -> dict[str, Any]:
    formats: Counter[str] = Counter()
    for matrix in module.weights.packed.values():
        formats[matrix.label] += matrix.outputs * matrix.inputs
    formats["left alone"] = sum(
        module.weights.checkpoint.tensors[name].size for name in {*module.contents.tensors.values()}
    )
    size, count = folder_bytes(module.folder), formats.total()
    facts = {"packed_layers": len(module.contents.layers), "weights": count, "folder_bytes": size}
    return facts | {
        "bits_per_weight": 8 * size / max(1, count),
        "weights_by_format": dict(formats.most_common()),
        "report": module.manifest.about,
    }


def export_module(module: StoredModule, output: Path, advance: Callable[[float], None]) -> Exported:
    weights, contents = module.weights, module.contents
    if not (module.folder / CONFIG).exists():
        raise OutputError(f"Cannot export {module.folder}: it is no transformers model. Load it with taut.nn.load.")
    tensors: dict[str, np.ndarray | Deferred] = {
        name: weights.checkpoint.tensors[held] for name, held in contents.tensors.items()
    }
    dtype = next((tensor.dtype for tensor in tensors.values() if tensor.dtype in FLOATS), np.dtype(np.float32))
    for layer, name in contents.layers.items():
        matrix = weights.packed[name]
        linear = Linear(name, "other", matrix.outputs, matrix.inputs, transposed=layer in contents.transposed)
        tensors[f"{layer}.weight"] = decoded([linear], weights, dtype)
    config, carried = unmarked_config(module.folder / CONFIG), carried_files(module.folder)
    return Exported(
        write_checkpoint(module.folder, tensors, config, output, advance, weights.checkpoint.release, carried),
        f"{fidelity_of(tensors)} They have the names of transformers 5, and earlier releases may not find them.",
    )
