"""Plan Llama and its nearest relatives: the Mistral family, and SmolLM3."""

from taut.graph.attention import QueryGrowth
from taut.graph.plan import Plan
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.decoder import Attention, decoder
from taut.lm.models.architectures.experts import ExpertNames, mixture, usual_names
from taut.lm.models.config import Config
from taut.lm.models.rope import rope_settings, with_default_rope

_MIXTRAL_NAMES = [ExpertNames("block_sparse_moe", "gate", ("w1", "w3", "w2")), *usual_names()]
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def llama(config: Config, weights: Weights, layers: list[Attention] | None = None) -> Plan:
    config = config.with_defaults(max_position_embeddings=2048)
    bias = config.flag("attention_bias", False)
    return decoder(config, weights, layers, qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias", False))


def smollm3(config: Config, weights: Weights) -> Plan:
    """Plan SmolLM3, which is a Llama without RoPE in every fourth layer."""
    config = config.with_defaults(
        max_position_embeddings=32768, num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True
    )
    rotating, window = parts.read_rotating_layers(config), parts.read_window(config)
    sliding = parts.read_sliding_layers(
        config, [not own and config.flag("use_sliding_window", False) for own in rotating]
    )
    pairs = zip(sliding, rotating, strict=True)
    return llama(config, weights, [Attention(window if slides else None, rotates=own) for slides, own in pairs])


def mistral(config: Config, weights: Weights) -> Plan:
    """Plan Mistral, or Ministral, which is a Mistral with layer_types."""
    config = config.with_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    sliding = parts.read_sliding_layers(config, [True for _ in parts.read_layers(config)])
    return decoder(config, weights, [Attention(parts.read_window(config) if slides else None) for slides in sliding])


def ministral3(config: Config, weights: Weights) -> Plan:
    """Plan Ministral 3, which is a Mistral whose queries grow with their position."""
    config = with_default_rope(config, _MINISTRAL3_ROPE).with_defaults(
        max_position_embeddings=262144, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5
    )
    attention = Attention(parts.read_window(config), query_growth=read_query_growth(config))
    return decoder(config, weights, [attention for _ in parts.read_layers(config)])


def read_query_growth(config: Config) -> QueryGrowth | None:
    rope = rope_settings(config)
    if not rope.values.get("llama_4_scaling_beta"):
        return None
    return QueryGrowth(rope.number("llama_4_scaling_beta"), rope.integer("original_max_position_embeddings"), 0)


def mixtral(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(
        max_position_embeddings=131072, num_key_value_heads=8, rope_theta=1e6, rms_norm_eps=1e-5
    )

    def experts(plan: Plan, x: Value, layer: int) -> Value:
        inner = config.integer("intermediate_size")
        return mixture(plan, x, config, weights, f"model.layers.{layer}", _MIXTRAL_NAMES, inner)

    layers = [Attention(parts.read_window(config)) for _ in parts.read_layers(config)]
    return decoder(config, weights, layers, mlp=experts)
