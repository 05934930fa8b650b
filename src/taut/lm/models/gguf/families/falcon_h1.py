"""Describe Falcon-H1. llama.cpp has none of its multipliers, so a file holds them in its weights."""

import math
from collections.abc import Sequence

import numpy as np

from taut.graph.recurrent import Convolve, StateSpace
from taut.graph.steps import Scale
from taut.lm.models.gguf.families import recurrence
from taut.lm.models.gguf.families.names import DECODER
from taut.lm.models.gguf.family import Factors, Family, PlannedModel, Tensor, in_layers
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import MLP_BIAS, SILU, Fixed, HasTensor, Key, Unsupported, decoder


def _multipliers(*names: str) -> Factors:
    return lambda model: math.prod(model.config.number(f"{name}_multiplier", 1.0) for name in names)


def _listed(model: PlannedModel, key: str, count: int) -> np.ndarray:
    return np.asarray(model.config.numbers(key, count)) if model.config.has(key) else np.ones(count)


def _mamba_factors(model: PlannedModel) -> np.ndarray:
    scan = recurrence.scan_of(model)
    inner, shared = scan.heads * scan.value_size, scan.groups * scan.key_size
    factors = _listed(model, "ssm_multipliers", 5) * _multipliers("ssm_in")(model)
    return np.repeat(factors, [inner, inner, shared, shared, scan.heads])


def _last_norm(model: PlannedModel, gain: np.ndarray) -> np.ndarray:
    """Move the head's multiplier into the norm before it. A tied head already holds the embedding's."""
    is_tied = "lm_head" not in model.plan.linears() or model.embed.table.name == "lm_head"
    return np.asarray(gain * np.float32(model.norms[-1].factor / (model.embed.factor if is_tied else 1)))


def _normalizes_before_gate(model: PlannedModel) -> bool:
    return model.config.flag("mamba_rms_norm", False) and model.config.flag("mamba_norm_before_gate", True)


_LAYER: dict[str, str | Tensor | Sequence[Tensor]] = {
    **recurrence.mamba_layer("mamba"),
    "mamba.in_proj": Tensor("ssm_in", bias="refused", factors=_mamba_factors),
    "mamba.out_proj": Tensor("ssm_out", bias="refused", factors=_multipliers("ssm_out")),
    "self_attn.q_proj": Tensor("attn_q", factors=_multipliers("attention_in")),
    "self_attn.k_proj": Tensor("attn_k", factors=_multipliers("attention_in", "key")),
    "self_attn.v_proj": Tensor("attn_v", factors=_multipliers("attention_in")),
    "self_attn.o_proj": Tensor("attn_output", bias="refused", factors=_multipliers("attention_out")),
    "pre_ff_layernorm.weight": "ffn_norm",
    "feed_forward.gate_proj": Tensor("ffn_gate", factors=lambda model: _listed(model, "mlp_multipliers", 2)[0]),
    "feed_forward.up_proj": "ffn_up",
    "feed_forward.down_proj": Tensor("ffn_down", factors=lambda model: _listed(model, "mlp_multipliers", 2)[1]),
}
_TABLES = {
    "model.embed_tokens": Tensor("token_embd", factors=_multipliers("embedding")),
    "lm_head": Tensor("output", factors=lambda model: model.embed.factor if model.embed.table.name == "lm_head" else 1),
    "model.final_layernorm": Tensor("output_norm", to_file=_last_norm),
}
FAMILIES = [
    Family(
        "falcon-h1",
        {"falcon_h1": "FalconH1ForCausalLM"},
        [
            *decoder(),
            SILU,
            MLP_BIAS,
            *recurrence.PREFIXED_MAMBA,
            Key("ssm.inner_size", "mamba_d_ssm", of=lambda model: recurrence.scan_of(model).outputs[0].width),
            HasTensor("mamba_rms_norm", ("blk.{layer}.ssm_norm.weight",)),
            Fixed({"mamba_norm_before_gate": False}),
            Unsupported("a norm before the gate of its Mamba-2 layers", _normalizes_before_gate),
            Rotation(),
        ],
        DECODER | _TABLES | in_layers(_LAYER),
        (Convolve, StateSpace, Scale),
        pre_tokenizer="falcon-h1",
        any_pre_tokenizer=True,  # llama.cpp has this one rule for the tokenizers of all sizes.
    )
]
