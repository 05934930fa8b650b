"""Merges a PEFT adapter into a transformers model, without PEFT."""

from collections import defaultdict
from typing import Any

import torch

from taut.lm.models.adapters.merging import BaseModel, merged_tensors
from taut.lm.models.adapters.reading import Adapter
from taut.nn.layers import is_transposed
from taut.nn.tensors import as_array, as_tensor


def merge_into_module(model: Any, adapter: Adapter) -> dict[str, Any]:
    """Returns the keys of the model's config that this changes."""
    state, sharing = model.state_dict(keep_vars=True), defaultdict(list)
    for name, tensor in state.items():
        sharing[id(tensor)].append(name)
    layers = dict(model.named_modules(remove_duplicate=False))
    transposed = {f"{name}.weight" for name, layer in layers.items() if is_transposed(layer)}
    tied = [names for names in sharing.values() if len(names) > 1]
    merged = merged_tensors(adapter, BaseModel({name: as_array(t) for name, t in state.items()}, transposed, tied))
    del state  # So that each tensor is freed when it is replaced.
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
