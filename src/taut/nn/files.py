"""Save a module with packed layers, and load it again."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from taut.errors import InputError, ModelError, OutputError
from taut.extras import require_extra
from taut.formats.matrix import Matrix
from taut.formats.stored import describe_matrices
from taut.formats.stored_module import open_module
from taut.nn.kernel import Kernel
from taut.nn.layers import Packed, can_pack, check_fit, guard_saving, is_pretrained, is_transposed, pack, untie
from taut.nn.stacks import has_transposed_stacks, is_unstacked, stack_names, stored_unstacked, unstacking
from taut.nn.tensors import as_array, as_tensor
from taut.store.carrying import carry_files
from taut.store.dtypes import DTYPES
from taut.store.folder import (
    FORMAT_VERSION,
    MODULE,
    UNSTACKED_VERSION,
    WEIGHTS,
    Manifest,
    describe_files,
    named_templates,
    write_manifest,
)
from taut.store.hf_config import CONFIG, marked_config
from taut.store.hub import as_path
from taut.store.module_folder import Contents, carried_files
from taut.store.staging import explaining, staged_folder
from taut.store.tensor_file import file_bytes, write_tensors

_MANIFEST_BYTES = 200  # A manifest without files or a report takes less than this.
_ENTRY_BYTES = 80  # Each file adds less than this to it, besides its name twice.


def _state_without(module: nn.Module, layers: Iterable[str]) -> dict[str, Any]:
    """Return the state dict without the weights of the named layers. No packed weights are copied for it."""
    packed = [layer for layer in module.modules() if isinstance(layer, Packed)]
    try:
        for layer in packed:
            layer.lists_weight = False
        state = module.state_dict(keep_vars=True)
    finally:
        for layer in packed:
            del layer.lists_weight
    left_out = {f"{name}.weight".removeprefix(".") for name in layers}
    return {name: tensor for name, tensor in state.items() if name not in left_out}


def _contents(
    module: nn.Module, fitted: Mapping[nn.Module, Matrix]
) -> tuple[dict[str, np.ndarray], dict[str, str], Contents]:
    """Return the tensors and metadata of the weights file, and the index that says which layer has what."""
    packed = {layer: layer.kernel.matrix for layer in module.modules() if isinstance(layer, Packed)}
    matrices: dict[Any, Matrix] = {**packed, **fitted}
    layers = {name: layer for name, layer in module.named_modules(remove_duplicate=False) if layer in matrices}
    if not layers:
        raise InputError(f"This {type(module).__name__} has no packed layer. Give it to taut.nn.compress first.")
    first_names: dict[int, str] = {}  # Whatever is shared is stored once, under its first name.
    stored_as = {name: first_names.setdefault(id(matrices[layer]), name) for name, layer in layers.items()}
    tensors, metadata = describe_matrices({name: matrices[layers[name]] for name in stored_as.values()})
    holders = {}
    for name, tensor in _state_without(module, layers).items():
        holders[name] = first_names.setdefault(id(tensor), name)
        if holders[name] == name:
            if name in tensors or (array := _storable(tensor)) is None:
                raise OutputError(
                    f"Cannot save {name}: it is {tensor!r:.60}, and a folder holds only real tensors. Remove it."
                )
            tensors[name] = array
    transposed = [name for name, layer in layers.items() if getattr(layer, "_was_transposed", is_transposed(layer))]
    stacks = {}
    for place, experts in module.named_modules(remove_duplicate=False):
        for stack in stack_names(experts) if is_unstacked(experts) else ():
            name, count = f"{place}.{stack}".removeprefix("."), len(getattr(experts, stack))
            stacks[name] = count
            transposed += [f"{name}.{number}" for number in range(count) if has_transposed_stacks(experts)]
    return tensors, metadata, Contents(stored_as, transposed, holders, stacks)


def _write_index(contents: Contents, folder: Path) -> None:
    contents.write(folder)
    if (folder / CONFIG).exists():
        (folder / CONFIG).write_bytes(marked_config(folder / CONFIG))


def write_module(module: nn.Module, fitted: Mapping[nn.Module, Matrix], folder: Path) -> list[str]:
    """Write the module as if the layers in `fitted` were packed too. Return the files that need a checksum."""
    tensors, metadata, contents = _contents(module, fitted)
    write_tensors(folder / WEIGHTS, tensors, metadata)
    _write_index(contents, folder)
    return [name for name in (WEIGHTS, MODULE, CONFIG) if (folder / name).exists()]


def folder_version(module: nn.Module) -> int:
    return UNSTACKED_VERSION if any(map(is_unstacked, module.modules())) else FORMAT_VERSION


def most_folder_bytes(
    module: nn.Module, fitted: Mapping[nn.Module, Matrix], write_others: Callable[[Path], object]
) -> int:
    """Bound the size of a folder from `write_others` and `write_module`, with a manifest that holds no report."""
    tensors, metadata, contents = _contents(module, fitted)
    with explaining(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_others(folder)
        _write_index(contents, folder)
        sizes = {
            path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()
        }
    sizes[WEIGHTS] = file_bytes(tensors, metadata)
    return _MANIFEST_BYTES + sum(size + _ENTRY_BYTES + 2 * len(json.dumps(name)) for name, size in sizes.items())


def _storable(tensor: Any) -> np.ndarray | None:
    try:
        array = as_array(tensor)
    except (TypeError, AttributeError, RuntimeError):
        return None
    return array if array.dtype in DTYPES.values() and array.ndim <= 8 else None


def _origin_of(module: nn.Module) -> Path | None:
    """Return the folder that transformers loaded the module from, which has its tokenizer."""
    name = str(module.name_or_path) if is_pretrained(module) else ""
    return Path(name) if name and (Path(name) / CONFIG).is_file() else None


def write_small_files(module: nn.Module, folder: Path) -> None:
    """Write the config of a transformers model, and copy the tokenizer from the folder that it came from."""
    if origin := _origin_of(module):
        carry_files(origin, folder, carried_files(origin))
    if is_pretrained(module):
        from taut.nn.pretrained import write_configs

        write_configs(module, folder)


def save(module: nn.Module, path: str | os.PathLike[str], *, force: bool = False) -> None:
    """Write a folder with the module's whole state, and transformers' config. `force` replaces a taut model."""
    if not isinstance(module, nn.Module):
        raise InputError(f"The module is a {type(module).__name__}; give a torch.nn.Module, and then the folder.")
    output, origin = as_path("The output", path), _origin_of(module)
    if origin and origin.resolve() == output.resolve() and not (origin / MODULE).exists():
        raise OutputError(
            f"Cannot write {output}: the model came from there, and only PyTorch could run what would replace it. "
            "Choose another folder."
        )
    with staged_folder(output, force=force, needed_bytes=0) as folder:
        write_small_files(module, folder)
        checksummed = write_module(module, {}, folder)
        editable = sorted(file.name for file in folder.iterdir() if file.is_file() and file.name not in checksummed)
        files = describe_files(folder, checksummed, editable + named_templates(folder))
        write_manifest(folder, Manifest(files, {}, folder_version(module)))


def load(path: str | os.PathLike[str], module: nn.Module | None = None) -> Any:
    """Fill `module` from a folder, and return it. It must be built like the saved one, and may be on the meta device.

    Without a module, transformers builds one, from a folder of any release.
    """
    if module is None:
        require_extra("transformers", "Loading without a module", "transformers")
        from taut.nn.pretrained import load_pretrained

        return load_pretrained(path)
    if not isinstance(module, nn.Module):
        raise InputError(f"The module is a {type(module).__name__}; give the folder, and then a torch.nn.Module.")
    if stored := open_module(path):
        parts = stored.contents, stored.matrices, stored.file.tensors
    elif is_pretrained(module):  # The engine's folder has a checkpoint's names, which only transformers can translate.
        parts = _parts_of(load(path))
    else:
        raise ModelError(
            f"{path} has no {MODULE}, so taut.nn.save did not write it. Leave out the module to load a language model."
        )
    with unstacking(stored_unstacked(module, parts[0].stacks)):
        _fill(module, stored.folder if stored else path, *parts)
    return module


def _parts_of(module: nn.Module) -> tuple[Contents, dict[str, Matrix], dict[str, np.ndarray]]:
    tensors, _, contents = _contents(module, {})
    layers: dict[str, Any] = dict(module.named_modules(remove_duplicate=False))
    return contents, {name: layers[name].kernel.matrix for name in contents.layers.values()}, tensors


def _fill(
    module: nn.Module,
    folder: object,
    contents: Contents,
    matrices: Mapping[str, Matrix],
    arrays: Mapping[str, np.ndarray],
) -> None:
    """Load the stored module. Everything is checked before anything is changed."""
    layers = dict(module.named_modules(remove_duplicate=False))
    packable = {name for name, layer in layers.items() if can_pack(layer) or isinstance(layer, Packed)}
    kernels = {name: Kernel(matrix) for name, matrix in matrices.items()}
    wanted = _state_without(module, contents.layers)
    tensors = {held: as_tensor(arrays[held]) for held in {*contents.tensors.values()}}
    differences = (contents.layers.keys() - packable) | (wanted.keys() ^ contents.tensors.keys())
    differences |= {name for name, layer in layers.items() if isinstance(layer, Packed)} - contents.layers.keys()
    differences |= {
        name
        for name, held in contents.tensors.items()
        if getattr(wanted.get(name), "shape", None) != tensors[held].shape
    }
    if differences:
        raise ModelError(
            f"{folder} and this {type(module).__name__} differ in {len(differences)} places, such as "
            f"{min(differences)!r}. Build the module as it was when it was saved."
        )
    for name, matrix in contents.layers.items():
        check_fit(name, layers[name], kernels[matrix])
    if unfilled := [name for name, buffer in module.named_buffers() if buffer.is_meta and name not in wanted]:
        raise InputError(
            f"The buffer {unfilled[0]} is on the meta device, and no state dict holds it. Build the module on the CPU."
        )
    for name, matrix in contents.layers.items():
        pack(layers[name], kernels[matrix])
    untie(module, [layers[name] for name in contents.layers])
    guard_saving(module)
    with torch.no_grad():
        for name, held in contents.tensors.items():
            if (target := wanted[name]).is_meta:
                value = tensors[held].to(target.dtype)
                torch.utils.swap_tensors(
                    target, nn.Parameter(value, target.requires_grad) if isinstance(target, nn.Parameter) else value
                )
            else:
                target.copy_(tensors[held])
