"""An architecture is a function from a config to a plan. To add one, write it and list it here."""

from collections.abc import Callable

from taut.errors import ModelError
from taut.graph.plan import Plan
from taut.graph.weights import Weights
from taut.lm.models.architectures import gemma3, gpt2, gpt_neox, granite, llama, phi3
from taut.lm.models.config import Config

Architecture = Callable[[Config, Weights], Plan]

ARCHITECTURES: dict[str, Architecture] = {
    "gemma3_text": gemma3.gemma3,
    "gpt2": gpt2.gpt2,
    "gpt_neox": gpt_neox.gpt_neox,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "llama": llama.llama,
    "ministral": llama.mistral,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "phi3": phi3.phi3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_moe": llama.qwen3_moe,
}


class UnsupportedModelError(ModelError):
    """The engine does not run this kind of model, though PyTorch may."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


def architecture_refusal(config: Config) -> UnsupportedModelError | None:
    """Return the error that says why no architecture suits the config, or None if one does."""
    name = config.values.get("model_type")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        return UnsupportedModelError(
            f"{config.path} describes the architecture {name!r}, which taut's engine does not run. Use a model of one "
            f"of these types: {', '.join(ARCHITECTURES)}. `taut compress` packs others for use in transformers.",
            f"of the type {name!r:.60}",
        )
    classes = config.values.get("architectures")
    if isinstance(classes, list) and classes and not str(classes[0]).endswith(("CausalLM", "Model")):
        return UnsupportedModelError(
            f"{config.path} describes a {classes[0]}, which generates no text. Use a causal language model.",
            f"a {classes[0]!s:.80}",
        )
    return None


def find_architecture(config: Config) -> Architecture:
    if refusal := architecture_refusal(config):
        raise refusal
    return ARCHITECTURES[config.values["model_type"]]


def unapplied_key(config: Config) -> str | None:
    """Return a key of the config that transformers would obey but no plan expresses, if there is one."""
    if not config.flag("is_causal", True):
        return "is_causal"
    return "per_layer_config" if config.values.get("per_layer_config") else None


def build_plan(config: Config, weights: Weights) -> Plan:
    return find_architecture(config)(config, weights)
