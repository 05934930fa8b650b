"""Describe Granite 4. llama.cpp writes a model without Mamba-2 layers in the architectures of Granite 3."""

from typing import Any

from taut.graph.recurrent import Convolve, StateSpace
from taut.lm.models.gguf.families import recurrence
from taut.lm.models.gguf.families.granite import EXPERTS, Multipliers
from taut.lm.models.gguf.families.names import PAIRED_DECODER
from taut.lm.models.gguf.family import Family, Names, PlannedModel, Setting, Tensor, Written, in_layers
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.mixtures import expert_counts, expert_width, has_experts, mlp_width
from taut.lm.models.gguf.orders import section
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import ATTENTION_BIAS, SILU, Fixed, Key, Sizes, Unused, rms_epsilon

_ROTATES, _SHARED = "rope.scaling.finetuned", "expert_shared_feed_forward_length"


class OptionalRotation(Rotation):
    """RoPE is turned off by a key that means something else in other architectures."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        super().read(file, config)
        config["position_embedding_type"] = "rope" if file.flag(_ROTATES, True) else "nope"

    def write(self, model: PlannedModel, file: Written) -> None:
        file.keys[_ROTATES] = bool(model.rope_of(model.attention[0]))
        if file.keys[_ROTATES]:
            super().write(model, file)


def _shared_mlp(ending: str) -> Names:
    halves = [Tensor(f"ffn_gate{ending}", rows=section(0)), Tensor(f"ffn_up{ending}", rows=section(1))]
    return {"shared_mlp.input_linear": halves, "shared_mlp.output_linear": f"ffn_down{ending}"}


_BASICS = [
    Sizes(),
    recurrence.SomeAttention(),
    recurrence.LayerKinds("attention", "mamba"),
    rms_epsilon("rms_norm_eps"),
    SILU,
    ATTENTION_BIAS,
    Multipliers(),
    OptionalRotation(),
]
_MAMBA = [*recurrence.PREFIXED_MAMBA, recurrence.Expansion("mamba_expand")]
_NO_MAMBA = Unused(("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"))
_MIXTURE = [
    *expert_counts("num_local_experts"),
    Key("feed_forward_length", "intermediate_size", of=expert_width),
    Key(_SHARED, "shared_intermediate_size", of=mlp_width),
]
_DENSE = [
    Fixed({"num_local_experts": 0, "num_experts_per_tok": 0}),
    Key(_SHARED, "intermediate_size", optional=True, of=mlp_width),  # It tells the file from one of Granite 3.
    Key("feed_forward_length", "shared_intermediate_size", of=mlp_width),
]


def _variant(architecture: str, *, recurs: bool, routes: bool) -> Family:
    settings: list[Setting] = [*_BASICS, *(_MAMBA if recurs else [_NO_MAMBA]), *(_MIXTURE if routes else _DENSE)]
    layer = {**recurrence.mamba_layer("mamba"), **_shared_mlp("_shexp" if routes else "")}
    return Family(
        architecture,
        {"granitemoehybrid": "GraniteMoeHybridForCausalLM"},
        settings,
        PAIRED_DECODER | EXPERTS | in_layers(layer),
        (Convolve, StateSpace),
        pre_tokenizer="dbrx",
        fits_file=lambda file: has_experts(file) == routes and (recurs or bool(file.get(_SHARED))),
        fits_model=lambda model: (recurrence.has_scan(model), bool(model.plan.mixtures)) == (recurs, routes),
    )


FAMILIES = [
    _variant("granitehybrid", recurs=True, routes=True),
    _variant("granitehybrid", recurs=True, routes=False),
    _variant("granitemoe", recurs=False, routes=True),
    _variant("granite", recurs=False, routes=False),
]
