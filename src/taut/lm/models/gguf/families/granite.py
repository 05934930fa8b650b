"""Describe Granite 3 and its mixtures of experts."""

from typing import Any

from taut.graph.steps import Add
from taut.lm.models.gguf.families.llama import ROTATION
from taut.lm.models.gguf.families.names import GATE_ABOVE_UP, PAIRED_DECODER, experts
from taut.lm.models.gguf.family import Family, PlannedModel, Setting, Written, in_layers
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.mixtures import Mixture
from taut.lm.models.gguf.settings import ATTENTION_BIAS, MLP_BIAS, Activation, decoder


class Multipliers(Setting):
    """This setting covers Granite's four constant factors. In a file, a zero stands for the usual value."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        def factor(key: str, usual: float = 1.0) -> float:
            return file.number(key) if file.get(key) else usual

        config.update(
            embedding_multiplier=factor("embedding_scale"),
            attention_multiplier=factor("attention.scale", config["head_dim"] ** -0.5),
            residual_multiplier=factor("residual_scale"),
            logits_scaling=factor("logit_scale"),
        )

    def write(self, model: PlannedModel, file: Written) -> None:
        factors = {
            "embedding_scale": model.embed.factor,
            "attention.scale": model.attention[0].scale,
            "residual_scale": next(step.factor for step in model.plan.steps if isinstance(step, Add)),
            "logit_scale": 1 / model.norms[-1].factor,
        }
        file.keys.update({key: float(factor) for key, factor in factors.items()})


def _check_rotated(file: Metadata) -> None:
    if not file.flag("rope.scaling.finetuned", True):  # In Granite's files, this key turns RoPE off.
        raise file.refuse("rope.scaling.finetuned", "true, since this architecture always has rotations")


EXPERTS = in_layers(
    {
        **experts("block_sparse_moe"),
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear.{expert}": GATE_ABOVE_UP,
        "block_sparse_moe.output_linear.{expert}": "ffn_down_exps",
    }
)
_BASICS = [*decoder(), Activation(), ATTENTION_BIAS, MLP_BIAS, Multipliers()]
FAMILIES = [
    Family("granite", {"granite": "GraniteForCausalLM"}, [*_BASICS, ROTATION], PAIRED_DECODER, mend=_check_rotated),
    Family(
        "granitemoe",
        {"granitemoe": "GraniteMoeForCausalLM"},
        [*_BASICS, Mixture(), ROTATION],
        PAIRED_DECODER | EXPERTS,
        mend=_check_rotated,
    ),
]
