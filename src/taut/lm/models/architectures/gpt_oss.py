"""Plan gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from taut.graph.plan import Plan
from taut.graph.steps import ClampedSwiglu
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.decoder import Attention, decoder
from taut.lm.models.architectures.experts import ExpertNames, mixture
from taut.lm.models.config import Config
from taut.lm.models.rope import with_default_rope

_NAMES = [ExpertNames("mlp", "router", ("experts.gate_up_proj", "experts.down_proj"), stacked=True, transposed=True)]
_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Config, weights: Weights) -> Plan:
    config = with_default_rope(config, _ROPE).with_defaults(
        max_position_embeddings=131072,
        num_key_value_heads=8,
        head_dim=64,
        sliding_window=128,
        rope_theta=1.5e5,
        rms_norm_eps=1e-5,
        num_experts_per_tok=4,
    )
    inner, bias = config.integer("intermediate_size"), config.flag("attention_bias", True)
    limit, slope = config.number("swiglu_limit", 7.0), config.number("swiglu_alpha", 1.702)
    order = parts.evens_then_odds(2 * inner, 2 * inner)  # The rows of the gate and of the up matrix alternate.

    def swiglu(plan: Plan, fused: Value) -> Value:
        return plan.apply(ClampedSwiglu, plan.gather(fused, order).split(inner, inner), inner, limit, slope)

    def experts(plan: Plan, x: Value, layer: int) -> Value:
        return mixture(plan, x, config, weights, f"model.layers.{layer}", _NAMES, inner, function=swiglu, bias=True)

    sliding = parts.read_sliding_layers(config, [layer % 2 == 0 for layer in parts.read_layers(config)])
    layers = [Attention(parts.read_window(config) if slides else None) for slides in sliding]
    return decoder(config, weights, layers, qkv_bias=bias, output_bias=bias, sinks=True, mlp=experts)
