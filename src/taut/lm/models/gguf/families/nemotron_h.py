"""Describe Nemotron-H, and Nemotron 3 with its experts."""

from dataclasses import dataclass, replace
from typing import Any

from taut.graph.recurrent import Convolve, StateSpace
from taut.lm.models.gguf.families import recurrence
from taut.lm.models.gguf.families.names import unbiased
from taut.lm.models.gguf.family import Family, Names, PlannedModel, Setting, Written, in_layers
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.mixtures import EXPERT_WIDTH, expert_counts, expert_width, has_experts, mixture_of, mlp_width
from taut.lm.models.gguf.settings import KV_HEADS, MLP_BIAS, Key, Only, Sizes, Unused, rms_epsilon

_WIDTHS, _EPSILON = "feed_forward_length", "attention.layer_norm_epsilon"


@dataclass(frozen=True)
class Layers(Setting):
    """This setting covers the kind of each layer. One without KV heads and without an MLP's width is Mamba-2."""

    routes: bool

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        layers, mlp = zip(file.per_layer(_WIDTHS), file.per_layer(KV_HEADS), strict=True), "E" if self.routes else "-"
        config["hybrid_override_pattern"] = "".join(mlp if width else "*" if heads else "M" for width, heads in layers)
        if mlp in config["hybrid_override_pattern"]:
            config["intermediate_size"] = file.shared_by_layers(_WIDTHS)

    def write(self, model: PlannedModel, file: Written) -> None:
        has_mlp = model.layers_with("down")
        if self.routes and sum(has_mlp) > len(model.plan.mixtures):
            raise model.refuse("both plain MLPs and experts")
        width = expert_width(model) if self.routes else mlp_width(model)
        file.keys[_WIDTHS] = [width * each for each in has_mlp]


def _mend(file: Metadata) -> None:
    """Take the epsilon from either of its keys, and Ollama's names for the projections around the experts."""
    file.rename(_EPSILON, "attention.layer_norm_rms_epsilon")
    file.values[_EPSILON] = file.number("attention.layer_norm_rms_epsilon")
    file.rename_tensors("ffn_latent_in.weight", "ffn_latent_down.weight")
    file.rename_tensors("ffn_latent_out.weight", "ffn_latent_up.weight")
    for name, tensor in file.tensors.items():
        if name.endswith(".ffn_latent_down.weight"):
            file.values.setdefault("moe_latent_size", tensor.shape[0])


def _names(body: str) -> Names:
    layer = {
        "norm": "attn_norm",
        **recurrence.mamba_layer("mixer"),
        **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
        "mixer.o_proj": "attn_output",
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.fc1_latent_proj": unbiased("ffn_latent_down"),
        "mixer.fc2_latent_proj": unbiased("ffn_latent_up"),
    }
    for part in ("up", "down"):
        layer[f"mixer.{part}_proj"] = f"ffn_{part}"
        layer[f"mixer.shared_experts.{part}_proj"] = unbiased(f"ffn_{part}_shexp")
        layer[f"mixer.experts.{{expert}}.{part}_proj"] = f"ffn_{part}_exps"
        layer[f"mixer.experts.{part}_proj.{{expert}}"] = f"ffn_{part}_exps"
    return {f"{body}.embeddings": "token_embd", f"{body}.norm_f": "output_norm"} | in_layers(layer, f"{body}.layers")


_BASICS = [
    Sizes(),
    recurrence.SomeAttention(),
    rms_epsilon("layer_norm_epsilon"),
    replace(rms_epsilon("layer_norm_epsilon"), name=_EPSILON),
    Only("mamba_hidden_act", ("silu", "swish")),
    Only("mlp_hidden_act", ("relu2",)),
    recurrence.ScanSizes("mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel"),
    recurrence.ConvolutionBias("use_conv_bias"),
    Unused(("rope.dimension_count", "rope.freq_base", "expert_shared_count")),
]
_MIXTURE = [
    *expert_counts("n_routed_experts"),
    EXPERT_WIDTH,
    Key("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size", of=mlp_width),
    Key("expert_weights_norm", "norm_topk_prob", bool, False, of=lambda model: mixture_of(model).rule.normalized),
    Key("expert_weights_scale", "routed_scaling_factor", float, 1.0),
    Key("expert_group_count", "n_group", default=1),
    Key("expert_group_used_count", "topk_group", default=1),
    Key("moe_latent_size", "moe_latent_size", optional=True),
]
_DENSE = Family(
    "nemotron_h",
    {"nemotron_h": "NemotronHForCausalLM"},
    [*_BASICS, Layers(routes=False), MLP_BIAS],
    {"lm_head": "output", **_names("backbone"), **_names("model")},
    (Convolve, StateSpace),
    other_names=("nemotron_h_omni",),
    mend=_mend,
    pre_tokenizer="pixtral",
)
FAMILIES = [
    _DENSE,
    replace(
        _DENSE,
        architecture="nemotron_h_moe",
        settings=[*_BASICS, Layers(routes=True), *_MIXTURE],
        fits_file=has_experts,
        fits_model=lambda model: bool(model.plan.mixtures),
    ),
]
