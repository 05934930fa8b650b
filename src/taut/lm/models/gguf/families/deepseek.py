"""Describe the models with DeepSeek's experts: DeepSeek V2 and V3, GLM-4.5 and 4.7, and Mistral 4."""

import math
from dataclasses import dataclass
from typing import Any

from taut.graph.attention import ProjectHeads, Rope
from taut.graph.steps import Gather
from taut.kernels.device import MAX_HEAD_SIZE
from taut.lm.models.gguf.families.names import DECODER, experts, mlp, unbiased
from taut.lm.models.gguf.family import Family, PlannedModel, Setting, Written, in_layers
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.mixtures import EXPERT_WIDTH, expert_counts, expert_width, mixture_of
from taut.lm.models.gguf.rotation import Rotation
from taut.lm.models.gguf.settings import (
    ATTENTION_BIAS,
    KV_HEADS,
    Activation,
    AttentionHeads,
    HasTensor,
    Key,
    Only,
    Sizes,
    rms_epsilon,
)
from taut.lm.models.rope import rope_settings

_SCORES = {"softmax": 1, "sigmoid": 2}
_BIAS = "blk.{layer}.exp_probs_b.bias"
_YARN_WEIGHT = "rope.scaling.yarn_log_multiplier"


@dataclass(frozen=True)
class Routing(Setting):
    """This setting covers the router's rule, the shared experts, and the dense layers before the first with experts."""

    may_be_softmax: bool = False

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        has_bias = file.has_tensor(_BIAS)
        scores = _SCORES["sigmoid" if has_bias or not self.may_be_softmax else "softmax"]
        if file.integer("expert_gating_func", 0, least=0) not in (0, scores):
            raise file.refuse("expert_gating_func", f"{scores}, as in the releases with these tensors")
        if scores == _SCORES["softmax"]:
            config.update(model_type="mistral4", architectures=["Mistral4ForCausalLM"])
        config.update(
            first_k_dense_replace=file.integer("leading_dense_block_count", 0, least=0),
            n_shared_experts=file.integer("expert_shared_count", least=0),
            routed_scaling_factor=file.number("expert_weights_scale", 1.0, above=-1e-30) or 1.0,
            norm_topk_prob=file.flag("expert_weights_norm", False),
            n_group=file.integer("expert_group_count", 1, least=0) or 1,
            topk_group=file.integer("expert_group_used_count", 1, least=0) or 1,
        )

    def write(self, model: PlannedModel, file: Written) -> None:
        rule, layers = mixture_of(model).rule, [step.router.layer or 0 for step in model.plan.mixtures]
        if layers != [*range(layers[0], model.layer_count)]:
            raise model.refuse("a dense layer after one with experts")
        if not (shared := model.config.integer("n_shared_experts", 1, least=0)):
            raise model.refuse("no shared expert")
        file.keys.update(
            feed_forward_length=model.config.integer("intermediate_size", expert_width(model)),
            leading_dense_block_count=layers[0],
            expert_shared_count=shared,
            expert_gating_func=_SCORES[rule.scores],
            expert_weights_scale=float(rule.factor),
            expert_weights_norm=rule.normalized,
            expert_group_count=rule.groups,
            expert_group_used_count=rule.chosen_groups,
        )


class LatentHeads(Setting):
    """This setting covers the sizes of latent attention.

    An older file gives a head's lengths where a newer one gives the latent's.
    """

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        heads, rotated = file.shared_by_layers("attention.head_count"), file.integer("rope.dimension_count")
        key, value = (
            file.integer(f"attention.{side}_length_mla", file.integer(f"attention.{side}_length"), least=least)
            for side, least in (("key", rotated + 1), ("value", 1))
        )
        file.has(KV_HEADS)
        config.update(num_attention_heads=heads, num_key_value_heads=heads, head_dim=rotated, v_head_dim=value)
        config.update(qk_rope_head_dim=rotated, qk_nope_head_dim=key - rotated)
        config["kv_lora_rank"] = file.integer("attention.kv_lora_rank", most=MAX_HEAD_SIZE)
        config["q_lora_rank"] = file.integer("attention.q_lora_rank", 0, least=0) or None
        if file.has_tensor("blk.{layer}.attn_kv_b.weight") and not file.has_tensor("blk.{layer}.attn_k_b.weight"):
            file.notes.append("has its latent attention in an older form, whose attn_kv_b taut keeps in fp32.")

    def write(self, model: PlannedModel, file: Written) -> None:
        heads, linears = model.heads, model.plan.linears()
        keys, values = (linears[f"model.layers.0.self_attn.kv_b_proj.{side}.0"] for side in ("keys", "values"))
        low_rank = linears.get("model.layers.0.self_attn.q_a_proj")
        sizes = {"head_count": heads.queries, "head_count_kv": 1, "q_lora_rank": low_rank.outputs if low_rank else 0}
        sizes |= {"kv_lora_rank": heads.latent, "key_length": heads.latent + heads.size, "value_length": heads.latent}
        sizes |= {"key_length_mla": keys.inputs + heads.size, "value_length_mla": values.outputs}
        file.keys.update({f"attention.{name}": size for name, size in sizes.items()})


class LatentRotation(Rotation):
    """This setting covers RoPE whose YaRN lengthens the whole of each head.

    A file has a tenth of that weight, and any query growth.
    """

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        if weight := 10 * file.number(_YARN_WEIGHT, 0.0, above=-1e-30):
            del file.values[_YARN_WEIGHT]
        super().read(file, config)
        parameters = config["rope_parameters"]
        if weight and parameters["rope_type"] == "yarn":
            del parameters["attention_factor"]
            parameters.update(mscale=weight, mscale_all_dim=weight)
        if config["model_type"] == "mistral4" and file.get("attention.temperature_scale"):
            trained = parameters.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
            if file.integer("attention.temperature_length", trained) != trained:
                raise file.refuse("attention.temperature_length", f"the trained length of {trained}")
            parameters["llama_4_scaling_beta"] = file.number("attention.temperature_scale")

    def _write_scaling(self, model: PlannedModel, file: Written, rope: Rope) -> float:
        factor, weight = (
            super()._write_scaling(model, file, rope),
            rope_settings(model.config).values.get("mscale_all_dim"),
        )
        if growth := model.attention[0].query_growth:
            file.keys["attention.temperature_scale"] = float(growth.beta)
            file.keys["attention.temperature_length"] = growth.period
        if not rope.yarn:
            if weight or factor != 1:
                raise model.refuse("a factor on its rotations without YaRN")
            return 1.0
        if (
            not weight
            or not math.isclose(rope.factor, 1)
            or (model.config.values["model_type"] == "mistral4" and weight != 1)
        ):
            raise model.refuse("other values of mscale and mscale_all_dim than its releases have")
        file.keys[_YARN_WEIGHT] = weight / 10
        return 1.0


def _mend(file: Metadata) -> None:
    if file.values.get("general.architecture") == "glm4moelite":  # This is a file of Ollama's.
        file.values["tokenizer.ggml.pre"] = "glm4"
        for side in ("key", "value"):  # It has the latent's lengths there, and a head's under the plain names.
            file.values.pop(f"attention.{side}_length_mla", None)
    if file.has_tensor("blk.{layer}.attn_k_b.weight"):  # Some converters also keep the matrix that these come from.
        file.tensors = {name: own for name, own in file.tensors.items() if not name.endswith(".attn_kv_b.weight")}


_EXPERTS = {**experts(), **mlp("mlp.shared_experts", "_shexp"), "mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
_LATENT_NAMES = DECODER | in_layers(
    {
        **_EXPERTS,
        "self_attn.q_a_proj": unbiased("attn_q_a"),
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": unbiased("attn_kv_a_mqa"),
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
        "self_attn.kv_b_proj.keys.{expert}": "attn_k_b",
        "self_attn.kv_b_proj.values.{expert}": "attn_v_b",
    }
)
_BASICS = [Sizes(), rms_epsilon("rms_norm_eps"), Activation(), EXPERT_WIDTH, *expert_counts("n_routed_experts")]
_BASICS += [Key("feed_forward_length", "intermediate_size", optional=True)]
_LATENT = [*_BASICS, Routing(may_be_softmax=True), LatentHeads(), LatentRotation(), Only("rope_interleave", (True,))]
_HEAD_NORMS = HasTensor("use_qk_norm", ("blk.{layer}.attn_q_norm.weight",))
FAMILIES = [
    Family(
        "glm4moe",
        {"glm4_moe": "Glm4MoeForCausalLM"},
        [*_BASICS, Routing(), AttentionHeads(), ATTENTION_BIAS, _HEAD_NORMS, Rotation(is_partial=True)],
        DECODER | in_layers({**_EXPERTS, "post_attention_layernorm": "post_attention_norm"}),
    ),
    Family(
        "deepseek2",
        {"deepseek_v3": "DeepseekV3ForCausalLM", "glm4_moe_lite": "Glm4MoeLiteForCausalLM"},
        _LATENT,
        _LATENT_NAMES,
        steps=(Gather, ProjectHeads),
        other_names=("glm4moelite",),
        mend=_mend,
    ),
    Family("mistral4", {"mistral4": "Mistral4ForCausalLM"}, _LATENT, _LATENT_NAMES, steps=(Gather, ProjectHeads)),
]
