"""Llama and its near relatives: pre-norm decoders with rotary attention and a gated MLP."""

from taut.lm.architectures import parts
from taut.lm.config import Config
from taut.lm.plan import Linear, Plan
from taut.lm.rope import read_rope, rope_settings
from taut.lm.weights import Weights


def llama(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(max_position_embeddings=2048)
    bias = config.flag("attention_bias", False)
    windows: list[int | None] = [None for _ in parts.read_layers(config)]
    return _decoder(config, weights, windows, qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias", False))


def mistral(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    return _decoder(config, weights, [parts.read_window(config) for _ in parts.read_layers(config)])


def qwen2(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(max_position_embeddings=32768)
    return _decoder(config, weights, _qwen_windows(config), qkv_bias=True)


def qwen3(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(max_position_embeddings=32768, head_dim=128)
    bias = config.flag("attention_bias", False)
    return _decoder(config, weights, _qwen_windows(config), qkv_bias=bias, output_bias=bias, head_norms=True)


def _qwen_windows(config: Config) -> list[int | None]:
    enabled = config.flag("use_sliding_window", False)
    window = parts.read_window(config.with_defaults(sliding_window=4096)) if enabled else None
    first = config.integer("max_window_layers", 28, least=0)
    sliding = parts.read_sliding_layers(config, [layer >= first for layer in parts.read_layers(config)])
    return [window if slides else None for slides in sliding]


def _decoder(
    config: Config,
    weights: Weights,
    windows: list[int | None],
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
) -> Plan:
    plan = Plan(config.integer("max_position_embeddings"))
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    epsilon, function = config.number("rms_norm_eps", 1e-6), parts.read_function(config, "hidden_act", "silu")
    heads = parts.read_heads(config, hidden)
    rope = read_rope(rope_settings(config), heads.size, plan.context)
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens")

    x = plan.embed(embedding)
    for index, window in enumerate(windows):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        normed = plan.rms_norm(x, f"{layer}.input_layernorm", epsilon)
        q, k, v = parts.project_qkv(plan, normed, attention, heads, qkv_bias)
        if head_norms:
            q = plan.rms_norm(q, f"{attention}.q_norm", epsilon, size=heads.size)
            k = plan.rms_norm(k, f"{attention}.k_norm", epsilon, size=heads.size)
        mixed = plan.attend((q, k, v), heads, rope=rope, window=window)
        x = plan.add(x, plan.linear(mixed, Linear(f"{attention}.o_proj", "output", hidden, mixed.width, output_bias)))
        normed = plan.rms_norm(x, f"{layer}.post_attention_layernorm", epsilon)
        x = plan.add(x, parts.gated_mlp(plan, normed, f"{layer}.mlp", inner, function, mlp_bias))
    plan.linear(plan.rms_norm(x, "model.norm", epsilon), head)
    return plan
