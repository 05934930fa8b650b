"""Export a stored PyTorch module as a Hugging Face checkpoint, without importing torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from taut.errors import OutputError
from taut.formats.stored_module import StoredModule
from taut.graph.values import Linear, Stack
from taut.graph.weights import Weights
from taut.lm.exchange.hf_checkpoint import Exported, decoded, fidelity_of, write_checkpoint
from taut.store.checkpoint import Checkpoint
from taut.store.dtypes import FLOATS
from taut.store.hf_config import CONFIG, unmarked_config
from taut.store.module_folder import carried_files
from taut.store.tensor_file import Deferred


def export_module(module: StoredModule, output: Path, advance: Callable[[float], None]) -> Exported:
    file, contents = module.file, module.contents
    weights = Weights(Checkpoint(file.path, file.tensors, [file]), module.matrices)
    if not (module.folder / CONFIG).exists():
        raise OutputError(f"Cannot export {module.folder}: it is no transformers model. Load it with taut.nn.load.")
    tensors: dict[str, np.ndarray | Deferred] = {
        name: weights.checkpoint.tensors[held] for name, held in contents.tensors.items()
    }
    dtype = next((tensor.dtype for tensor in tensors.values() if tensor.dtype in FLOATS), np.dtype(np.float32))
    linears, transposed = {}, {*contents.transposed}
    for layer, name in contents.layers.items():
        matrix = weights.packed[name]
        linears[layer] = Linear(name, "other", matrix.outputs, matrix.inputs, transposed=layer in transposed)
    for name, count in contents.stacks.items():
        experts = [replace(linears.pop(f"{name}.{k}"), stack=Stack(name, count, k)) for k in range(count)]
        tensors[name] = decoded(experts, weights, dtype)
    tensors |= {f"{layer}.weight": decoded([linear], weights, dtype) for layer, linear in linears.items()}
    config, carried = unmarked_config(module.folder / CONFIG), carried_files(module.folder)
    return Exported(
        write_checkpoint(module.folder, tensors, config, output, advance, weights.checkpoint.release, carried),
        f"{fidelity_of(tensors)} They have the names of transformers 5, and earlier releases may not find them.",
    )
