"""Plan OLMo 3: a norm after each sublayer and none before it, and norms over all query and key heads at once."""

from taut.graph.plan import Plan
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings_by_layer_type


def olmo3(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(sliding_window=4096)
    plan = Plan(config.integer("max_position_embeddings", 2048))
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    function, bias = parts.read_function(config, "hidden_act", "silu"), config.flag("attention_bias", False)
    heads, base = parts.read_heads(config, hidden), config.number("rope_theta", 5e5)
    settings = rope_settings_by_layer_type(config, base, base)
    local_rope, global_rope = (read_rope(own, heads.size, plan.context) for own in settings)
    sliding = parts.read_sliding_layers(config, [(layer + 1) % 4 > 0 for layer in parts.read_layers(config)])
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens")

    def norm(x: Value, name: str) -> Value:
        return plan.rms_norm(x, name, config.number("rms_norm_eps", 1e-5))

    x = plan.embed(embedding)
    for index, slides in enumerate(sliding):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        q, k, v = parts.project_qkv(plan, x, attention, heads, bias)
        mixed = plan.attend(
            (norm(q, f"{attention}.q_norm"), norm(k, f"{attention}.k_norm"), v),
            heads,
            rope=local_rope if slides else global_rope,
            window=parts.read_window(config) if slides else None,
        )
        update = plan.linear(mixed, Linear(f"{attention}.o_proj", "output", hidden, mixed.width, bias))
        x = plan.add(x, norm(update, f"{layer}.post_attention_layernorm"))
        update = parts.gated_mlp(plan, x, f"{layer}.mlp", inner, function)
        x = plan.add(x, norm(update, f"{layer}.post_feedforward_layernorm"))
    plan.linear(norm(x, "model.norm"), head)
    return plan
