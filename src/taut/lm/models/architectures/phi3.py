"""Plan Phi-3, which is Llama with fused projections."""

from taut.graph.plan import Plan
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings


def phi3(config: Config, weights: Weights) -> Plan:
    plan = Plan(config.integer("max_position_embeddings", 4096))
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    epsilon, function = config.number("rms_norm_eps", 1e-5), parts.read_function(config, "hidden_act", "silu")
    heads = parts.read_heads(config, hidden)
    widths = [count * heads.size for count in (heads.queries, heads.kv, heads.kv)]
    settings = rope_settings(config.with_defaults(original_max_position_embeddings=4096))
    if settings.values.get("rope_type", settings.values.get("type")) in ("su", "yarn"):
        settings.values["rope_type"] = "longrope"  # The first releases had other names for LongRoPE.
    rope = read_rope(settings, heads.size, plan.context, partial=True)
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens")

    x = plan.embed(embedding)
    for index in parts.read_layers(config):
        layer = f"model.layers.{index}"
        normed = plan.rms_norm(x, f"{layer}.input_layernorm", epsilon)
        qkv = plan.linear(normed, Linear(f"{layer}.self_attn.qkv_proj", "qkv", sum(widths), hidden))
        mixed = plan.attend(qkv.split(*widths), heads, rope=rope, window=parts.read_window(config))
        x = plan.add(x, plan.linear(mixed, Linear(f"{layer}.self_attn.o_proj", "output", hidden, mixed.width)))
        normed = plan.rms_norm(x, f"{layer}.post_attention_layernorm", epsilon)
        gate_and_up = plan.linear(normed, Linear(f"{layer}.mlp.gate_up_proj", "up", 2 * inner, hidden, sections=2))
        active = plan.activate(function, *gate_and_up.split(inner, inner))
        x = plan.add(x, plan.linear(active, Linear(f"{layer}.mlp.down_proj", "down", hidden, inner)))
    plan.linear(plan.rms_norm(x, "model.norm", epsilon), head)
    return plan
