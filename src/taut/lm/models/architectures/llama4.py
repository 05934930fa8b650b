"""Plan Llama 4's text model: chunked attention with RoPE, global layers without it, and one expert for each token."""

from taut.graph.attention import QueryGrowth
from taut.graph.plan import Plan, RouterRule
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.decoder import Attention, decoder
from taut.lm.models.architectures.experts import ExpertNames, mixture, usual_names
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings

_NAMES = [
    ExpertNames("feed_forward", "router", ("experts.gate_up_proj", "experts.down_proj"), stacked=True, transposed=True),
    usual_names("feed_forward", "router")[0],
]
_RULE = RouterRule("sigmoid", normalized=False, scales_input=True)


def llama4(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(
        max_position_embeddings=131072,
        num_key_value_heads=8,
        head_dim=128,
        rope_theta=5e5,
        rms_norm_eps=1e-5,
        attention_chunk_size=8192,
        num_experts_per_tok=1,
    )
    size, bias = parts.read_heads(config, config.integer("hidden_size")).size, config.flag("attention_bias", False)
    inner, function = config.integer("intermediate_size"), parts.read_function(config, "hidden_act", "silu")
    period = config.integer("interleave_moe_layer_step", 1)
    mixed = (
        config.integers("moe_layers") if config.has("moe_layers") else parts.read_layers(config)[period - 1 :: period]
    )
    # The norm belongs after RoPE, whose rotation keeps a head's length but whose factor does not.
    factor = 1 / read_rope(rope_settings(config), size, config.integer("max_position_embeddings")).factor

    def before_rope(plan: Plan, x: Value) -> Value:
        x = plan.gather(x, parts.evens_then_odds(x.width, size))  # Its RoPE pairs neighbouring dimensions.
        if not config.flag("use_qk_norm", True):
            return x
        return plan.rms_norm(x, "", config.number("rms_norm_eps") * factor**2, size=size, factor=factor)

    def mlp(plan: Plan, x: Value, index: int) -> Value:
        layer = f"model.layers.{index}"
        if index not in mixed:
            return parts.gated_mlp(plan, x, f"{layer}.feed_forward", config.integer("intermediate_size_mlp"), function)
        routed = mixture(plan, x, config, weights, layer, _NAMES, inner, _RULE)
        return plan.add(routed, parts.gated_mlp(plan, x, f"{layer}.feed_forward.shared_expert", inner, function))

    return decoder(config, weights, _layers(config), qkv_bias=bias, output_bias=bias, before_rope=before_rope, mlp=mlp)


def _layers(config: Config) -> list[Attention]:
    chunk = config.integer("attention_chunk_size") if config.has("attention_chunk_size") else None
    growth = QueryGrowth(config.number("attn_scale", 0.1), config.integer("floor_scale", 8192), 1)
    tunes = config.values.get("attn_temperature_tuning", True)  # The first configs had the number 4 here.
    rotating = parts.read_rotating_layers(config)
    return [
        Attention(chunk=chunk if chunked else None, rotates=own, query_growth=growth if tunes and not own else None)
        for own, chunked in zip(rotating, parts.read_sliding_layers(config, rotating, "chunked_attention"), strict=True)
    ]
