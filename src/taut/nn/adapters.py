"""Open a transformers model and merge its PEFT adapter into it, without importing PEFT."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from taut.errors import ModelError
from taut.lm.models.adapters.locating import Located
from taut.lm.models.adapters.merging import BaseModel, merged_tensors
from taut.lm.models.adapters.reading import Adapter, split_adapter
from taut.lm.models.adapters.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from taut.lm.models.config import Config
from taut.lm.models.prequantized.settings import USE_ORIGINAL, with_settings_files
from taut.nn.layers import is_transposed
from taut.nn.pretrained import open_noting_extras
from taut.nn.tensors import as_array, as_tensor
from taut.store.checkpoint import open_checkpoint
from taut.store.folder import is_taut_folder
from taut.store.hf_config import CONFIG, QUANTIZATION_KEY
from taut.store.text import read_object

_SCALES = (".weight_scale", ".weight_scale_inv")
_ADAPTER_FILES = (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)


def quantization_of(folder: Path) -> str | None:
    """Return the method with which another tool has quantized a checkpoint, if one has."""
    if is_taut_folder(folder):
        return None
    config = with_settings_files(Config(read_object(folder / CONFIG), folder / CONFIG), folder)
    settings = config.section(QUANTIZATION_KEY).values
    return f"{settings.get('quant_method', 'an unnamed method')!s:.60}" if settings else None


def open_original(located: Located, config: Any, **options: Any) -> tuple[Any, list[str], dict[str, Any]]:
    """Return the model with its adapter merged, the tensors that it has no place for, and changes to its config."""
    folder, adapter = located.base, None
    has_adapter = any((place / name).exists() for place in (folder, located.folder) for name in _ADAPTER_FILES)
    try:
        checkpoint = open_checkpoint(folder)
    except ModelError:  # transformers reads some files that taut does not, and has its own words for a damaged one.
        if has_adapter:
            raise
    else:
        tensors, adapter = split_adapter(checkpoint, located.adapter)
        # Given the folder, transformers would not know the wrappers' names, and would itself attach the adapter.
        if has_adapter or tensors.keys() != checkpoint.tensors.keys():
            options["state_dict"] = {name: as_tensor(tensor) for name, tensor in tensors.items()}
        checkpoint.release()
    model, extra = open_noting_extras(folder, config, **options)
    options.clear()
    if scales := next((name for name in extra if name.endswith(_SCALES)), None):
        raise ModelError(f"{folder} has quantized weights, and transformers leaves out {scales:.100}. {USE_ORIGINAL}")
    return model, extra, _merge(model, adapter) if adapter else {}


def _merge(model: Any, adapter: Adapter) -> dict[str, Any]:
    """Merge the adapter in place. Return the entries of the model's config that this changes."""
    state, sharing = model.state_dict(keep_vars=True), defaultdict(list)
    for name, tensor in state.items():
        sharing[id(tensor)].append(name)
    layers = dict(model.named_modules(remove_duplicate=False))
    transposed = {f"{name}.weight" for name, layer in layers.items() if is_transposed(layer)}
    tied = [names for names in sharing.values() if len(names) > 1]
    merged = merged_tensors(adapter, BaseModel({name: as_array(t) for name, t in state.items()}, transposed, tied))
    del state  # Each tensor is then freed when it is replaced.
    changed_ties = [names for names in tied if merged.keys() & {*names}]
    while merged:
        name, tensor = merged.popitem()
        module, _, part = name.rpartition(".")
        value, old = as_tensor(tensor.make()), getattr(layers[module], part)
        setattr(layers[module], part, torch.nn.Parameter(value) if isinstance(old, torch.nn.Parameter) else value)
    if not changed_ties:
        return {}
    state = model.state_dict(keep_vars=True)
    if all(torch.equal(state[first], state[name]) for first, *others in changed_ties for name in others):
        model.tie_weights()
        return {}
    if not getattr(model.config, "tie_word_embeddings", False):
        raise adapter.refuse(f"it changes {changed_ties[0][0]} apart from the tensors that are always tied to it")
    model.config.tie_word_embeddings = False
    return {"tie_word_embeddings": False}
