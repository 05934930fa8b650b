"""Plan Llama and its near relatives: pre-norm decoders with RoPE and a gated MLP."""

from collections.abc import Callable
from dataclasses import dataclass

from taut.graph.plan import Plan
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.experts import ExpertNames, mixture, read_expert_count
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings

Mlp = Callable[[Plan, Value, int], Value | None]  # Plans the MLP of a numbered layer, or returns None for a plain one.
_FUSED = ExpertNames("mlp", "gate", ("experts.gate_up_proj", "experts.down_proj"))
_MIXTRAL = ExpertNames("block_sparse_moe", "gate", ("w1", "w3", "w2"))
_QWEN = ExpertNames("mlp", "gate", ("gate_proj", "up_proj", "down_proj"))


@dataclass(frozen=True)
class Factors:
    embedding: float = 1.0
    attention: float | None = None
    residual: float = 1.0
    logits: float = 1.0


def llama(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(max_position_embeddings=2048)
    bias = config.flag("attention_bias", False)
    windows: list[int | None] = [None for _ in parts.read_layers(config)]
    return decoder(config, weights, windows, qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias", False))


def mistral(config: Config, weights: Weights) -> Plan:
    """Plan Mistral, or Ministral, which is a Mistral with layer_types."""
    config = config.with_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    sliding = parts.read_sliding_layers(config, [True for _ in parts.read_layers(config)])
    return decoder(config, weights, [parts.read_window(config) if slides else None for slides in sliding])


def qwen2(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(max_position_embeddings=32768)
    return decoder(config, weights, _qwen_windows(config), qkv_bias=True)


def qwen3(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(max_position_embeddings=32768, head_dim=128)
    bias = config.flag("attention_bias", False)
    return decoder(config, weights, _qwen_windows(config), qkv_bias=bias, output_bias=bias, head_norms=True)


def mixtral(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(
        max_position_embeddings=131072, num_key_value_heads=8, rope_theta=1e6, rms_norm_eps=1e-5
    )

    def experts(plan: Plan, x: Value, layer: int) -> Value:
        return mixture(plan, x, config, weights, layer, [_MIXTRAL, _FUSED], config.integer("intermediate_size"))

    return decoder(config, weights, [parts.read_window(config) for _ in parts.read_layers(config)], mlp=experts)


def qwen3_moe(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(max_position_embeddings=32768, num_key_value_heads=4, sliding_window=4096)
    bias, normalized = config.flag("attention_bias", False), config.flag("norm_topk_prob", False)
    window = parts.read_window(config) if config.flag("use_sliding_window", False) else None
    plain, period = config.integers("mlp_only_layers"), config.integer("decoder_sparse_step", 1)

    def experts(plan: Plan, x: Value, layer: int) -> Value | None:
        if layer in plain or (layer + 1) % period or not read_expert_count(config, least=0):
            return None
        inner = config.integer("moe_intermediate_size")
        return mixture(plan, x, config, weights, layer, [_QWEN, _FUSED], inner, normalized=normalized)

    windows = [window for _ in parts.read_layers(config)]
    return decoder(config, weights, windows, qkv_bias=bias, output_bias=bias, head_norms=True, mlp=experts)


def _qwen_windows(config: Config) -> list[int | None]:
    enabled = config.flag("use_sliding_window", False)
    window = parts.read_window(config.with_defaults(sliding_window=4096)) if enabled else None
    first = config.integer("max_window_layers", 28, least=0)
    sliding = parts.read_sliding_layers(config, [layer >= first for layer in parts.read_layers(config)])
    return [window if slides else None for slides in sliding]


def decoder(
    config: Config,
    weights: Weights,
    windows: list[int | None],
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
    mlp: Mlp | None = None,
    factors: Factors | None = None,
) -> Plan:
    factors = factors or Factors()
    plan = Plan(config.integer("max_position_embeddings"))
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    epsilon, function = config.number("rms_norm_eps", 1e-6), parts.read_function(config, "hidden_act", "silu")
    heads = parts.read_heads(config, hidden)
    rope = read_rope(rope_settings(config), heads.size, plan.context)
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens")

    x = plan.embed(embedding, factors.embedding)
    for index, window in enumerate(windows):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        normed = plan.rms_norm(x, f"{layer}.input_layernorm", epsilon)
        q, k, v = parts.project_qkv(plan, normed, attention, heads, qkv_bias)
        if head_norms:
            q = plan.rms_norm(q, f"{attention}.q_norm", epsilon, size=heads.size)
            k = plan.rms_norm(k, f"{attention}.k_norm", epsilon, size=heads.size)
        mixed = plan.attend((q, k, v), heads, rope=rope, window=window, scale=factors.attention)
        update = plan.linear(mixed, Linear(f"{attention}.o_proj", "output", hidden, mixed.width, output_bias))
        x = plan.add(x, update, factors.residual)
        normed = plan.rms_norm(x, f"{layer}.post_attention_layernorm", epsilon)
        mixed_in = mlp(plan, normed, index) if mlp else None
        x = plan.add(
            x, mixed_in or parts.gated_mlp(plan, normed, f"{layer}.mlp", inner, function, mlp_bias), factors.residual
        )
    plan.linear(plan.rms_norm(x, "model.norm", epsilon, factor=factors.logits), head)
    return plan
