"""Plan Granite, which is Llama with four constant factors, and GraniteMoe, which has experts for its MLP."""

from taut.graph.plan import Plan
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.lm.models.architectures.decoder import Factors, Mlp, decoder
from taut.lm.models.architectures.experts import ExpertNames, mixture
from taut.lm.models.config import Config

EXPERT_NAMES = [
    ExpertNames("block_sparse_moe", "router.layer", ("input_linear.weight", "output_linear.weight"), stacked=True),
    ExpertNames("block_sparse_moe", "router", ("experts.gate_up_proj", "experts.down_proj"), stacked=True),
]


def granite(config: Config, weights: Weights, mlp: Mlp | None = None) -> Plan:
    config = config.with_defaults(max_position_embeddings=2048)
    multipliers = (config.number(f"{part}_multiplier", 1.0) for part in ("embedding", "attention", "residual"))
    factors = Factors(*multipliers, logits=1 / config.number("logits_scaling", 1.0))  # type: ignore[misc]
    bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    return decoder(config, weights, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias, mlp=mlp, factors=factors)


def granite_moe(config: Config, weights: Weights) -> Plan:
    def experts(plan: Plan, x: Value, layer: int) -> Value:
        return mixture(
            plan, x, config, weights, f"model.layers.{layer}", EXPERT_NAMES, config.integer("intermediate_size")
        )

    return granite(config, weights, experts)
