"""Plan the models with DeepSeek V3's latent attention and experts: DeepSeek V3 and R1, GLM-4.7-Flash, Mistral 4."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from taut.graph.attention import Heads, ProjectHeads, QueryGrowth, Rope
from taut.graph.plan import Plan, RouterRule
from taut.graph.values import Band, Linear, Value
from taut.graph.weights import Weights
from taut.kernels.device import MAX_HEAD_SIZE
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.experts import deepseek_mixture, read_grouped_rule
from taut.lm.models.architectures.llama import read_query_growth
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings, with_default_rope, yarn_gain

_LATENT_EPSILON = 1e-6  # As in transformers, the norms of the latents ignore rms_norm_eps.
_MOST_HEADS = 256  # Each has two matrices of its own.
_MISTRAL4_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def deepseek_v3(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(
        max_position_embeddings=4096,
        num_key_value_heads=128,
        q_lora_rank=1536,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
    )
    config.choice("scoring_func", ["sigmoid"], "sigmoid")
    return _latent_decoder(config, weights, _sparse_layers(config, 3))


def glm4_moe_lite(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(
        max_position_embeddings=202752,
        num_key_value_heads=20,
        q_lora_rank=768,
        rms_norm_eps=1e-5,
        routed_scaling_factor=1.8,
    )
    sparse = _sparse_layers(config, 1)
    if (kinds := config.values.get("mlp_layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != len(sparse) or any(k not in ("dense", "sparse") for k in kinds):
            raise config.refuse("mlp_layer_types", f"dense or sparse for each of the {len(sparse)} layers")
        sparse = [kind == "sparse" for kind in kinds]
    return _latent_decoder(config, weights, sparse)


def mistral4(config: Config, weights: Weights) -> Plan:
    """Plan Mistral 4, whose router takes a softmax, and whose queries grow with their position."""
    config = with_default_rope(config, _MISTRAL4_ROPE).with_defaults(
        max_position_embeddings=1048576, num_key_value_heads=32, q_lora_rank=1024
    )
    rule = replace(read_grouped_rule(config, None), scores="softmax")
    return _latent_decoder(config, weights, _sparse_layers(config, 0), rule, read_query_growth(config))


def _sparse_layers(config: Config, dense_layers: int) -> list[bool]:
    first = config.integer("first_k_dense_replace", dense_layers, least=0)
    return [layer >= first for layer in parts.read_layers(config)]


def _latent_decoder(
    config: Config,
    weights: Weights,
    sparse: Sequence[bool],
    rule: RouterRule | None = None,
    growth: QueryGrowth | None = None,
) -> Plan:
    plan, epsilon = Plan(config.integer("max_position_embeddings")), config.number("rms_norm_eps", 1e-6)
    attention, function = _Attention.read(config, plan.context), parts.read_function(config, "hidden_act", "silu")
    embedding, head = parts.embedding_and_head(config, weights, config.integer("hidden_size"), "model.embed_tokens")

    x = plan.embed(embedding)
    for index, has_experts in enumerate(sparse):
        layer = f"model.layers.{index}"
        normed = plan.rms_norm(x, f"{layer}.input_layernorm", epsilon)
        x = plan.add(x, attention.append(plan, normed, f"{layer}.self_attn", growth))
        normed = plan.rms_norm(x, f"{layer}.post_attention_layernorm", epsilon)
        if has_experts:
            x = plan.add(x, deepseek_mixture(plan, normed, config, weights, layer, rule))
        else:
            x = plan.add(
                x, parts.gated_mlp(plan, normed, f"{layer}.mlp", config.integer("intermediate_size"), function)
            )
    plan.linear(plan.rms_norm(x, "model.norm", epsilon), head)
    plan.prediction_prefixes = parts.prediction_layers(config)
    return plan


@dataclass(frozen=True)
class _Attention:
    """The checkpoint's kv_b_proj expands a latent into each head's key and value. Here it never meets the cache.

    A head's rows for the key multiply its query, transposed, and its rows for the value multiply its output.
    """

    heads: Heads
    query_rank: int | None
    unrotated: int  # This part of a head's key comes from the latent.
    value_size: int
    rope: Rope
    interleaved: bool
    scale: float
    bias: bool

    @classmethod
    def read(cls, config: Config, context: int) -> Self:
        count = config.integer("num_attention_heads", most=_MOST_HEADS)
        if config.integer("num_key_value_heads", count) != count:
            raise config.refuse("num_key_value_heads", f"{count}, the number of query heads")
        rotated, latent = (config.integer(key, most=MAX_HEAD_SIZE) for key in ("qk_rope_head_dim", "kv_lora_rank"))
        if rotated % 2:
            raise config.refuse("qk_rope_head_dim", "an even number")
        settings, unrotated = rope_settings(config), config.integer("qk_nope_head_dim")
        return cls(
            Heads(count, 1, rotated, latent),
            config.integer("q_lora_rank") if config.has("q_lora_rank") else None,
            unrotated,
            config.integer("v_head_dim"),
            read_rope(settings, rotated, context),
            config.with_defaults(rope_interleave=True).flag("rope_interleave", False),
            _head_gain(settings) ** 2 / math.sqrt(unrotated + rotated),
            config.flag("attention_bias", False),
        )

    def append(self, plan: Plan, x: Value, name: str, growth: QueryGrowth | None) -> Value:
        heads, query_size = self.heads, self.unrotated + self.heads.size
        queries, compressed = self._project(plan, x, name, heads.queries * query_size)
        latents, keys = compressed.split(heads.latent, heads.size)
        latents = plan.rms_norm(latents, f"{name}.kv_a_layernorm", _LATENT_EPSILON)
        order = parts.evens_then_odds(heads.size, heads.size) if self.interleaved else range(heads.size)
        keys = plan.gather(keys, order) if self.interleaved else keys
        starts = range(self.unrotated, queries.width, query_size)
        rotated = plan.gather(queries, [start + at for start in starts for at in order])
        absorbed = self._per_head(plan, queries, f"{name}.kv_b_proj", is_key=True)
        inputs = (rotated, keys, latents, absorbed)
        mixed = plan.attend(inputs, heads, rope=self.rope, scale=self.scale, query_growth=growth)
        values = self._per_head(plan, mixed, f"{name}.kv_b_proj", is_key=False)
        return plan.linear(values, Linear(f"{name}.o_proj", "output", x.width, values.width, self.bias))

    def _project(self, plan: Plan, x: Value, name: str, query_width: int) -> Sequence[Value]:
        """Return the queries, and each token's latent followed by the rotated part of its key."""
        compress = Linear(f"{name}.kv_a_proj_with_mqa", "value", sum(self.heads.sizes), x.width, self.bias)
        if not self.query_rank:
            return plan.project(x, Linear(f"{name}.q_proj", "query", query_width, x.width), compress)
        low_rank = Linear(f"{name}.q_a_proj", "query", self.query_rank, x.width, self.bias)
        narrow, compressed = plan.project(x, low_rank, compress)
        narrow = plan.rms_norm(narrow, f"{name}.q_a_layernorm", _LATENT_EPSILON)
        return plan.linear(narrow, Linear(f"{name}.q_b_proj", "other", query_width, narrow.width)), compressed

    def _per_head(self, plan: Plan, x: Value, matrix: str, *, is_key: bool) -> Value:
        count, latent, rows = self.heads.queries, self.heads.latent, self.unrotated + self.value_size
        if is_key:
            first, each = 0, Linear(f"{matrix}.keys", "key", latent, self.unrotated, transposed=True)
        else:
            first, each = self.unrotated, Linear(f"{matrix}.values", "value", self.value_size, latent)
        linears = tuple(
            replace(each, name=f"{each.name}.{head}", band=Band(f"{matrix}.weight", count * rows, head * rows + first))
            for head in range(count)
        )
        return plan.apply(ProjectHeads, [x], count * each.outputs, each.name, linears)


def _head_gain(settings: Config) -> float:
    """Return the factor by which a scaled RoPE lengthens the whole of each query and key, not only the rotated part."""
    kind = settings.values.get("rope_type", settings.values.get("type", "default"))
    if kind == "default" or not settings.values.get("mscale_all_dim"):
        return 1.0
    return yarn_gain(settings.number("factor"), settings.number("mscale_all_dim"))
