"""Read an adapter's tensors, and strip the names that training wrappers leave in a checkpoint."""

import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taut.errors import ModelError, TautWarning
from taut.lm.models.adapters.settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MERGE_WITH_PEFT, AdapterSettings
from taut.store.checkpoint import Checkpoint, read_checkpoint
from taut.store.dtypes import FLOATS, dtype_name, same_bits

# torch.compile, FSDP, activation checkpointing and PEFT each wrap a module, which adds to its tensors' names.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|token_adapter|base_layer|original_module)\."
)
_PREFIXES = re.compile(r"^(module\.)?(base_model\.model\.)?")
_ADAPTER_TENSOR = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(\.(?P<adapter>(?!weight$|bias$)[^.]+))?(\.weight|(?P<bias>\.bias))?"
)
_SAVED_COPY = ".modules_to_save."


@dataclass(frozen=True)
class Adapter:
    settings: AdapterSettings
    checkpoint: Checkpoint  # Holds its tensors.
    # The keys are the module, and then PEFT's name: "lora_A", "lora_B.bias", ...
    parts: dict[str, dict[str, np.ndarray]]
    replacements: dict[str, np.ndarray]  # Holds whole tensors: biases, modules_to_save, and resized embeddings.

    def refuse(self, problem: str) -> ModelError:
        return ModelError(f"Cannot merge the adapter in {self.checkpoint.entry}: {problem}. {MERGE_WITH_PEFT}")


def _is_adapter_tensor(name: str) -> bool:
    return bool(_ADAPTER_TENSOR.fullmatch(name) or _SAVED_COPY in name)


def unwrapped(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Return the tensors under the names that they have in a model without wrappers."""
    names = [_WRAPPERS.sub("", name) for name in checkpoint.tensors]
    if all(name.startswith(("module.", "base_model.model.")) for name in names):
        names = [_PREFIXES.sub("", name) for name in names]
    tensors: dict[str, np.ndarray] = {}
    for name, tensor in zip(names, checkpoint.tensors.values(), strict=True):
        if name in tensors and not same_bits(tensors[name], tensor):
            raise ModelError(
                f"{checkpoint.entry} has two different tensors for {name}, under the names of different wrappers. "
                "Save the model again, with only one of them."
            )
        tensors[name] = tensor
    return tensors


def adapter_weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()), None)


def split_adapter(checkpoint: Checkpoint, folder: Path | None) -> tuple[dict[str, np.ndarray], Adapter | None]:
    """Return the model's own tensors under their plain names, and the adapter to merge into them.

    The adapter is the one in `folder`, or else one that was saved among the model's tensors.
    """
    tensors = unwrapped(checkpoint)
    inline = {name: tensors.pop(name) for name in [*tensors] if _is_adapter_tensor(name)}
    file = adapter_weights_in(folder) if folder else None
    if folder and (folder / ADAPTER_CONFIG).exists():
        if file:
            own = read_checkpoint(file, private=checkpoint.is_private)
            # PEFT may store, beside a trained copy, the module that it was copied from.
            own.tensors = {name: tensor for name, tensor in own.tensors.items() if ".original_module." not in name}
            return tensors, _read_adapter(AdapterSettings(folder), own, unwrapped(own))
        if inline:
            return tensors, _read_adapter(AdapterSettings(folder), checkpoint, inline)
        warn_of_unmerged(folder / ADAPTER_CONFIG, f"there is no {ADAPTER_WEIGHTS[0]} beside it")
    elif inline:
        raise ModelError(
            f"{checkpoint.entry} holds an adapter that is not merged, such as {min(inline)}, and only its "
            f"{ADAPTER_CONFIG} says how to scale it. Put that file beside the weights."
        )
    elif file:
        warn_of_unmerged(file, f"there is no {ADAPTER_CONFIG} beside it")
    return tensors, None


def warn_of_unmerged(adapter: object, reason: str) -> None:
    warnings.warn(
        f"The adapter {adapter} is not applied, because {reason}. The model's own weights are used as they are.",
        TautWarning,
        stacklevel=3,
    )


def _read_adapter(settings: AdapterSettings, checkpoint: Checkpoint, tensors: dict[str, np.ndarray]) -> Adapter:
    adapter = Adapter(settings, checkpoint, defaultdict(dict), {})
    # A state dict has the adapter's name in its keys, and PEFT's own files do not.
    names = {found["adapter"] for found in map(_ADAPTER_TENSOR.fullmatch, tensors) if found and found["adapter"]}
    if len(names) > 1:
        raise adapter.refuse(f"it holds several adapters, {', '.join(sorted(names)):.200}, and names none as active")
    own_copy = f"{_SAVED_COPY}{min(names, default='default')}."
    for name, tensor in tensors.items():
        if found := _ADAPTER_TENSOR.fullmatch(name):
            if tensor.dtype not in FLOATS:
                raise adapter.refuse(f"it stores {name} as {dtype_name(tensor.dtype)}, where floats are expected")
            adapter.parts[found["module"]][found["part"] + (found["bias"] or "")] = tensor
        else:
            adapter.replacements[name.replace(own_copy, ".").replace(_SAVED_COPY, ".")] = tensor
    if not any(tensor.size for tensor in tensors.values()):
        raise ModelError(
            f"The adapter in {checkpoint.entry} is empty, which happens when a sharded training run saves without "
            "gathering its weights. Save it again."
        )
    return adapter
