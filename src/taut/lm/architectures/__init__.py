"""An architecture is a function from a config to a plan. To add one, write it and list it here."""

from collections.abc import Callable

from taut.errors import ModelError
from taut.lm.architectures import gemma3, gpt2, gpt_neox, llama, phi3
from taut.lm.config import Config
from taut.lm.plan import Plan
from taut.lm.weights import Weights

Architecture = Callable[[Config, Weights], Plan]

ARCHITECTURES: dict[str, Architecture] = {
    "gemma3_text": gemma3.gemma3,
    "gpt2": gpt2.gpt2,
    "gpt_neox": gpt_neox.gpt_neox,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "phi3": phi3.phi3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
}


def find_architecture(config: Config) -> Architecture:
    name = config.values.get("model_type")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ModelError(
            f"{config.path} describes the architecture {name!r}, which taut does not run. "
            f"Use a model of one of these types: {', '.join(ARCHITECTURES)}."
        )
    classes = config.values.get("architectures")
    if isinstance(classes, list) and classes and not str(classes[0]).endswith(("CausalLM", "Model")):
        raise ModelError(f"{config.path} describes a {classes[0]}, which writes no text. Use a causal language model.")
    return ARCHITECTURES[name]
