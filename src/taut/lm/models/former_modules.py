"""Describe the models that the first release packed as PyTorch modules, and that the engine runs now.

Programs were written against those folders, so `compress` gives such a model all that its module had: the same small
files, the same fields in its report, and the same names for a recipe's rules.
"""

from pathlib import Path

from taut.graph.values import Linear
from taut.graph.weights import WRAPPER_PREFIXES, wrapped_name
from taut.lm.models.config import Config
from taut.lm.models.wrappers import is_wrapper
from taut.store.hf_config import CONFIG
from taut.store.text import read_object

_FIRST_TYPES = (
    *("gemma3_text", "gpt2", "gpt_neox", "granite", "granitemoe", "llama"),
    *("mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe"),
)


def was_module(config: Config) -> bool:
    return config.values.get("model_type") not in _FIRST_TYPES


def folder_was_module(folder: Path) -> bool:
    return was_module(Config(read_object(folder / CONFIG), folder / CONFIG))


def model_class(config: Config) -> str:
    classes = config.values.get("architectures")
    return f"{classes[0] if isinstance(classes, list) and classes else config.values['model_type']!s:.80}"


def layer_names(config: Config, linear: Linear) -> list[str]:
    """Return what transformers, or a checkpoint, may call the layer that holds one of a plan's matrices."""
    name = linear.band.tensor.removesuffix(".weight") if linear.band else linear.name
    prefixes = WRAPPER_PREFIXES if is_wrapper(config) else ()
    return [name.replace("backbone.", "model.", 1), *(wrapped_name(name, prefix) for prefix in prefixes)]


def tower_layer_names(stored: str) -> list[str]:
    """Return what transformers may call a tower's layer, which the checkpoint calls `stored`."""
    name = "model." + stored.removeprefix("model.")
    return [name, name.replace("vision_tower.vision_model.", "vision_tower.")]
