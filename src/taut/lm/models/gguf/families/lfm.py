"""Describe LFM2, LFM2-MoE and LFM3."""

from dataclasses import replace
from typing import Any

import numpy as np

from taut.graph.recurrent import Convolve
from taut.graph.steps import Gather, PlainProject
from taut.lm.models.gguf.families import recurrence
from taut.lm.models.gguf.families.names import DECODER, experts, unbiased
from taut.lm.models.gguf.family import Family, PlannedModel, Setting, Written, in_layers
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.mixtures import EXPERT_WIDTH, NORMALIZED_SHARES, expert_counts, mlp_width
from taut.lm.models.gguf.reader import damaged
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import ATTENTION_BIAS, Fixed, HasTensor, Key, Only, Sizes, Unsupported, rms_epsilon

_SIGMOID = 2  # This is llama.cpp's number for the router's function.
_AT_REST = 1e30  # A frequency that does not turn has this divisor.
_DIVISORS, _PATTERN = "rope_freqs.weight", "attention.sliding_window_pattern"


class Router(Setting):
    """This setting covers sigmoid scores, and a bias for the choice.

    llama.cpp always adds one, so an export may have zeros.
    """

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        if file.integer("expert_gating_func", _SIGMOID) != _SIGMOID:
            raise file.refuse("expert_gating_func", f"{_SIGMOID}, which stands for the sigmoid")
        config["num_dense_layers"] = file.integer("leading_dense_block_count", 0, least=0)
        config["routed_scaling_factor"] = file.number("expert_weights_scale", 1.0, above=-1e-30) or 1.0
        config["use_expert_bias"] = file.has_tensor("blk.{layer}.exp_probs_b.bias")

    def write(self, model: PlannedModel, file: Written) -> None:
        mixtures = model.plan.mixtures
        file.keys.update(expert_gating_func=_SIGMOID, leading_dense_block_count=model.layer_count - len(mixtures))
        for step in mixtures:
            if not step.rule.selection_bias:
                file.tensors[f"blk.{step.router.layer}.exp_probs_b.bias"] = np.zeros(len(step.experts))


class WindowsAndRotations(Setting):
    """This setting covers LFM3's windows and RoPE. In the layers without a window, only the fastest pairs turn."""

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        size, kinds = config["head_dim"], zip(config["layer_types"], file.per_layer(_PATTERN), strict=True)
        if file.integer("rope.dimension_count", size) != size:
            raise file.refuse("rope.dimension_count", f"the head size of {size}")
        config["layer_types"] = ["sliding_attention" if slides and kind != "conv" else kind for kind, slides in kinds]
        config["sliding_window"] = file.integer("attention.sliding_window")
        divisors = file.take_divisors(_DIVISORS, size // 2) if _DIVISORS in file.tensors else np.ones(size // 2)
        if not (turning := int((divisors == 1).sum())) or (divisors[turning:] < _AT_REST / 2).any():
            raise damaged(file.path, f"the tensor {_DIVISORS} is not a run of ones and then of {_AT_REST:g}")
        full = {"rope_type": "proportional", "partial_rotary_factor": min(1.0, (2 * turning + 0.5) / size)}
        config["rope_parameters"] = {
            "full_attention": full | {"rope_theta": file.number("rope.freq_base", above=1)},
            "sliding_attention": {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", above=1)},
        }

    def write(self, model: PlannedModel, file: Written) -> None:
        if not (window := max(step.window or 0 for step in model.attention)):
            raise model.refuse("no layer with a sliding window")
        steps, pairs = iter(model.attention), model.heads.size // 2
        pattern = [attends and bool(next(steps).window) for attends in model.layers_with("key")]
        file.keys.update({_PATTERN: pattern, "attention.sliding_window": window, "rope.dimension_count": 2 * pairs})
        for slides, rope in {bool(step.window): model.rope_of(step) for step in model.attention}.items():
            assert rope
            turns = np.asarray(rope.frequencies) != 0
            plain = rope.base ** -(np.arange(pairs) / pairs) * (slides or turns)
            if rope.factor != 1 or rope.long_frequencies or not np.allclose(rope.frequencies, plain, atol=0):
                raise model.refuse("scaled rotations")
            file.keys["rope.freq_base_swa" if slides else "rope.freq_base"] = float(rope.base)
            if not slides:
                file.tensors[_DIVISORS] = np.where(turns, 1, _AT_REST)
        file.keys.setdefault("rope.freq_base", file.keys["rope.freq_base_swa"])


def _mend(file: Metadata) -> None:
    """Mend a file of Ollama's, which has its own name for the last norm, and the MLP's width before its adjustment."""
    if "output_norm.weight" not in file.tensors:
        return
    file.rename_tensors("output_norm.weight", "token_embd_norm.weight")
    file.values["tokenizer.ggml.pre"] = "lfm2"
    if gate := file.tensors.get("blk.0.ffn_gate.weight"):
        file.values["feed_forward_length"] = gate.shape[0]


def _basics(epsilon: str) -> list[Setting]:
    return [
        Unsupported("no convolution layer", lambda model: not any(model.layers_with("qkv"))),
        Sizes(),
        recurrence.SomeAttention(),
        recurrence.LayerKinds("full_attention", "conv"),
        rms_epsilon(epsilon),
        Key("shortconv.l_cache", "conv_L_cache", of=lambda model: recurrence.convolution_of(model).taps),
        Only("conv_bias", (False,)),
    ]


_WIDTH = Key("feed_forward_length", "intermediate_size", of=mlp_width)
_LFM2 = [
    *_basics("norm_eps"),
    Unsupported(
        "heads that do not fill the hidden size",
        lambda model: model.heads.queries * model.heads.size != model.embed.table.inputs,
    ),
    Rotation(),
]
_MIXTURE = [
    *expert_counts("num_experts"),
    EXPERT_WIDTH,
    replace(_WIDTH, optional=True),
    NORMALIZED_SHARES,
    Only("routed_scaling_factor", (1.0,)),
    Router(),
]
_COMMON = DECODER | in_layers(
    {
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "conv.in_proj": "shortconv.in_proj",
        "conv.conv": recurrence.convolution("shortconv.conv"),
        "conv.out_proj": "shortconv.out_proj",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
    }
)
_LFM2_LAYER = {
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    **experts("feed_forward", ("w1", "w3", "w2")),
    "feed_forward.expert_bias": "exp_probs_b.bias",
}
_LFM3_LAYER = in_layers(
    {
        "self_attn.o_proj": unbiased("attn_output"),
        "self_attn.g_proj": "attn_gate",
        "self_attn.gate_proj": "attn_gate",
        "post_operator_norm": "post_attention_norm",
        "post_ffn_norm": "post_ffw_norm",
    }
)
_DENSE = Family(
    "lfm2",
    {"lfm2": "Lfm2ForCausalLM"},
    [*_LFM2, _WIDTH, Fixed({"block_auto_adjust_ff_dim": False})],
    _COMMON | {"model.embedding_norm": "token_embd_norm"} | in_layers(_LFM2_LAYER),
    (Convolve,),
    mend=_mend,
    pre_tokenizer="lfm2",
)
FAMILIES = [
    _DENSE,
    replace(
        _DENSE, architecture="lfm2moe", model_types={"lfm2_moe": "Lfm2MoeForCausalLM"}, settings=[*_LFM2, *_MIXTURE]
    ),
    Family(
        "lfm3",
        {"lfm3": "Lfm3ForCausalLM"},
        [
            *_basics("rms_norm_eps"),
            _WIDTH,
            ATTENTION_BIAS,
            WindowsAndRotations(),
            Only("use_attention_gate", (True,)),
            HasTensor("use_sandwich_norm", ("blk.{layer}.post_ffw_norm.weight",)),
        ],
        _COMMON | {"model.embedding_norm": "output_norm"} | _LFM3_LAYER,
        (Convolve, PlainProject, Gather),
        pre_tokenizer="lfm2",
    ),
]
