"""Describe Qwen3.5 and 3.6, with and without experts, and Qwen3-Next."""

from dataclasses import replace
from typing import Any

import numpy as np

from taut.graph.recurrent import Convolve, DeltaRule
from taut.graph.steps import Gate, Gather, PlainProject
from taut.lm.models.gguf.families import recurrence
from taut.lm.models.gguf.families.names import DECODER, experts, mlp, unbiased
from taut.lm.models.gguf.families.recurrence import DECAY_RATES, scan_of
from taut.lm.models.gguf.family import Family, Order, PlannedModel, Setting, Tensor, Written, in_layers
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.mixtures import EXPERT_WIDTH, NORMALIZED_SHARES, expert_counts, mlp_width
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import KV_HEADS, SILU, AttentionHeads, Key, Sizes, Unsupported, Unused, rms_epsilon

_LISTED, _PERIOD = "attention.recurrent_layers", "full_attention_interval"


class RecurrentLayers(Setting):
    """This setting covers the layers with DeltaNet.

    Older files give only the period of attention, and Ollama's list the KV heads.
    """

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        period = file.integer(_PERIOD, 4)
        if file.has(_LISTED):
            recurs = [*map(bool, file.per_layer(_LISTED))]
        elif not any(recurs := [not heads for heads in file.per_layer(KV_HEADS, 1)]):
            recurs = [(layer + 1) % period > 0 for layer in range(len(recurs))]
        config["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurs]

    def write(self, model: PlannedModel, file: Written) -> None:
        recurs = model.layers_with("qkv")
        file.keys.update({_LISTED: recurs, _PERIOD: recurs.index(False) + 1})


class RopeSections(Setting):
    """This setting covers the frequencies that each coordinate of an image turns.

    llama.cpp would leave any others at rest.
    """

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        pass

    def write(self, model: PlannedModel, file: Written) -> None:
        pairs = file.keys["rope.dimension_count"] // 2
        file.keys["rope.dimension_sections"] = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]


def _by_member(model: PlannedModel, count: int) -> np.ndarray:
    """Put the first head of every group first, then the second ones. A checkpoint has each group's heads together."""
    scan = scan_of(model)
    return np.arange(count).reshape(scan.groups, scan.heads // scan.groups, -1).swapaxes(0, 1).ravel()


def _values_by_member(model: PlannedModel, count: int) -> np.ndarray:
    """Reorder the values' heads, which follow the queries and the keys."""
    scan = scan_of(model)
    first = 2 * scan.groups * scan.key_size
    return np.concatenate([np.arange(first), first + _by_member(model, count - first)])


def _of_all_groups(*kinds: int) -> Order:
    """Return the order that takes some of q, k, v and z, from a matrix that has each group's four together."""

    def order(model: PlannedModel, count: int) -> np.ndarray:
        scan = scan_of(model)
        widths = [scan.key_size, scan.key_size, scan.heads // scan.groups * scan.value_size]
        rows = np.split(np.arange(count).reshape(scan.groups, -1), np.cumsum(widths), axis=1)
        return np.concatenate([rows[kind].ravel() for kind in kinds])

    return order


def _mend(file: Metadata) -> None:
    """Take Ollama's name for the steps' bias, and split the projections that newer converters join."""
    if not file.flag("ssm.v_head_reordered", True) and not file.has_tensor("blk.{layer}.ssm_ba.weight"):
        raise file.refuse("ssm.v_head_reordered", "true, as llama.cpp needs")
    file.rename_tensors("ssm_dt", "ssm_dt.bias")
    file.split_matrices("attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight", file.integer("ssm.inner_size"))
    heads = file.integer("ssm.time_step_rank")
    file.split_matrices("ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight", heads)


_BASICS = [
    Unsupported("no attention layer", lambda model: not model.attention),
    Sizes(),
    AttentionHeads(),
    rms_epsilon("rms_norm_eps"),
    SILU,
    recurrence.ScanSizes(
        "linear_num_value_heads",
        "linear_num_key_heads",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "linear_conv_kernel_dim",
    ),
    Unsupported(
        "DeltaNet keys and values of different sizes",
        lambda model: scan_of(model).key_size != scan_of(model).value_size,
    ),
    RecurrentLayers(),
    Rotation(is_partial=True),
]
_MIXTURE = [
    Unsupported("layers without experts", lambda model: len(model.plan.mixtures) < model.layer_count),
    *expert_counts("num_experts"),
    EXPERT_WIDTH,
    Key("expert_shared_feed_forward_length", "shared_expert_intermediate_size", of=mlp_width),
    Unused(("feed_forward_length",)),
]
_COMMON = DECODER | in_layers(
    {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.o_proj": unbiased("attn_output"),
        "linear_attn.norm": "ssm_norm",
        **experts(),
        **mlp("mlp.shared_expert", "_shexp"),
        "mlp.shared_expert_gate": Tensor("ffn_gate_inp_shexp", shape=lambda _, shape: shape[1:]),
    }
)
_QWEN3_5_LAYER = {
    "linear_attn.in_proj_qkv": Tensor("attn_qkv", rows=_values_by_member),
    "linear_attn.in_proj_z": Tensor("attn_gate", rows=_by_member),
    "linear_attn.in_proj_a": Tensor("ssm_alpha", rows=_by_member),
    "linear_attn.in_proj_b": Tensor("ssm_beta", rows=_by_member),
    "linear_attn.conv1d": replace(recurrence.convolution("ssm_conv1d"), rows=_values_by_member),
    "linear_attn.A_log": replace(DECAY_RATES, rows=_by_member),
    "linear_attn.dt_bias": Tensor("ssm_dt.bias", rows=_by_member),
    "linear_attn.out_proj": Tensor("ssm_out", columns=_by_member),
}
_NEXT_LAYER: dict[str, str | Tensor | list[Tensor]] = {
    "linear_attn.in_proj_qkvz": [
        Tensor("attn_qkv", rows=_of_all_groups(0, 1, 2)),
        Tensor("attn_gate", rows=_of_all_groups(3)),
    ],
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": recurrence.convolution("ssm_conv1d"),
    "linear_attn.A_log": DECAY_RATES,
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.out_proj": "ssm_out",
}
_DENSE = Family(
    "qwen35",
    {"qwen3_5_text": "Qwen3_5ForCausalLM"},
    [*_BASICS, Key("feed_forward_length", "intermediate_size", of=mlp_width), RopeSections()],
    _COMMON | in_layers(_QWEN3_5_LAYER),
    (PlainProject, Convolve, DeltaRule, Gather, Gate),
    mend=_mend,
    pre_tokenizer="qwen35",
)
_NEXT = replace(
    _DENSE,
    architecture="qwen3next",
    model_types={"qwen3_next": "Qwen3NextForCausalLM"},
    settings=[*_BASICS, *_MIXTURE, NORMALIZED_SHARES],
    tensors=_COMMON | in_layers(_NEXT_LAYER),
    pre_tokenizer="qwen2",
)
FAMILIES = [
    _DENSE,
    replace(
        _DENSE,
        architecture="qwen35moe",
        model_types={"qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"},
        settings=[*_BASICS, *_MIXTURE, RopeSections()],
    ),
    _NEXT,
    # The first files of Qwen3-Next keep the checkpoint's own matrix.
    replace(
        _NEXT,
        tensors={**_NEXT.tensors, **in_layers({"linear_attn.in_proj_qkvz": "ssm_in"})},
        fits_file=lambda file: file.has_tensor("blk.{layer}.ssm_in.weight"),
    ),
]
