"""Plan GLM-4.5, 4.6 and 4.7: RoPE on half of each head, and DeepSeek V3's experts after a few dense layers."""

from taut.graph.plan import Plan
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.decoder import decoder
from taut.lm.models.architectures.experts import deepseek_mixture
from taut.lm.models.config import Config


def glm4_moe(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(
        max_position_embeddings=131072, num_key_value_heads=8, partial_rotary_factor=0.5, rms_norm_eps=1e-5
    )
    dense_layers = config.integer("first_k_dense_replace", 1, least=0)

    def experts(plan: Plan, x: Value, layer: int) -> Value | None:
        return None if layer < dense_layers else deepseek_mixture(plan, x, config, weights, f"model.layers.{layer}")

    bias, head_norms = config.flag("attention_bias", False), config.flag("use_qk_norm", False)
    plan = decoder(config, weights, qkv_bias=bias, head_norms=head_norms, partial_rope=True, mlp=experts)
    plan.prediction_prefixes = parts.prediction_layers(config)
    return plan
