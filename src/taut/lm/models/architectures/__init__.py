"""An architecture is a function from a config to a plan. To add one, write it and list it here."""

import pkgutil
from collections.abc import Callable

from taut.errors import ModelError
from taut.graph.plan import Plan
from taut.graph.weights import Weights
from taut.lm.models.config import Config
from taut.lm.models.wrappers import is_wrapper, text_config

Architecture = Callable[[Config, Weights], Plan]

# Each model_type has a file of this folder and a function in it. Only the file that a model needs is imported.
ARCHITECTURES = {
    "deepseek_v3": "deepseek.deepseek_v3",
    "falcon_h1": "falcon_h1.falcon_h1",
    "gemma2": "gemma.gemma2",
    "gemma3_text": "gemma.gemma3",
    "gemma4_text": "gemma4.gemma4",
    "gemma4_unified_text": "gemma4.gemma4_unified",
    "glm4_moe": "glm.glm4_moe",
    "glm4_moe_lite": "deepseek.glm4_moe_lite",
    "gpt2": "gpt2.gpt2",
    "gpt_neox": "gpt_neox.gpt_neox",
    "gpt_oss": "gpt_oss.gpt_oss",
    "granite": "granite.granite",
    "granitemoe": "granite.granite_moe",
    "granitemoehybrid": "granite4.granite4",
    "lfm2": "lfm.lfm2",
    "lfm2_moe": "lfm.lfm2_moe",
    "lfm3": "lfm.lfm3",
    "llama": "llama.llama",
    "llama4_text": "llama4.llama4",
    "mamba2": "mamba2.mamba2",
    "ministral": "llama.mistral",
    "ministral3": "llama.ministral3",
    "mistral": "llama.mistral",
    "mistral4": "deepseek.mistral4",
    "mixtral": "llama.mixtral",
    "nemotron_h": "nemotron_h.nemotron_h",
    "olmo3": "olmo.olmo3",
    "olmo_hybrid": "olmo_hybrid.olmo_hybrid",
    "phi3": "phi3.phi3",
    "qwen2": "qwen.qwen2",
    "qwen3": "qwen.qwen3",
    "qwen3_5_moe_text": "qwen3_5.qwen3_5_moe",
    "qwen3_5_text": "qwen3_5.qwen3_5",
    "qwen3_moe": "qwen.qwen3_moe",
    "qwen3_next": "qwen3_5.qwen3_next",
    "qwen3_vl_moe_text": "qwen.qwen3_vl_moe",
    "qwen3_vl_text": "qwen.qwen3_vl",
    "smollm3": "llama.smollm3",
}


class UnsupportedModelError(ModelError):
    """The engine does not run this kind of model, though PyTorch may."""

    def __init__(self, message: str, kind: str = "", *, may_fall_back: bool = True) -> None:
        super().__init__(message)
        self.kind, self.may_fall_back = kind, may_fall_back  # transformers may be able to generate text with it.


def architecture_refusal(config: Config) -> UnsupportedModelError | None:
    """Return the error that says why no architecture suits the config, or None if one does."""
    name = text_config(config).values.get("model_type")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        return UnsupportedModelError(
            f"{config.path} describes the architecture {name!r}, which taut's engine does not run. Use a model of one "
            f"of these types: {', '.join(ARCHITECTURES)}. "
            "`taut run`, `chat`, `serve` and `compress` take others through transformers.",
            f"of the type {name!r:.60}",
        )
    classes = config.values.get("architectures")
    endings = ("CausalLM", "Model", *["ConditionalGeneration"] * is_wrapper(config))
    if isinstance(classes, list) and classes and not str(classes[0]).endswith(endings):
        return UnsupportedModelError(
            f"{config.path} describes a {classes[0]}, which generates no text. Use a causal language model.",
            f"a {classes[0]!s:.80}",
            may_fall_back=False,
        )
    return None


def find_architecture(config: Config) -> Architecture:
    if refusal := architecture_refusal(config):
        raise refusal
    module, function = ARCHITECTURES[text_config(config).values["model_type"]].split(".")
    found: Architecture = pkgutil.resolve_name(f"{__name__}.{module}:{function}")
    return found


def unapplied_key(config: Config) -> str | None:
    """Return a key of the config that transformers would obey but no plan expresses, if there is one."""
    text = text_config(config)
    if not text.flag("is_causal", True):
        return "is_causal"
    applies_table = str(text.values.get("model_type")).startswith("gemma4")
    return "per_layer_config" if text.values.get("per_layer_config") and not applies_table else None


def build_plan(config: Config, weights: Weights) -> Plan:
    return find_architecture(config)(text_config(config), weights)
