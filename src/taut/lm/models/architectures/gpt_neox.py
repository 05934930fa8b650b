"""Plan GPT-NeoX and Pythia: parallel attention and MLP, with each head's query, key and value stored together."""

from taut.graph.plan import Plan
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings


def gpt_neox(config: Config, weights: Weights) -> Plan:
    plan = Plan(config.integer("max_position_embeddings", 2048))
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    epsilon, function = config.number("layer_norm_eps", 1e-5), parts.read_function(config, "hidden_act", "gelu")
    heads, bias = parts.read_plain_heads(config, hidden), config.flag("attention_bias", True)
    # At the config's top level, GPT-NeoX obeys only its own older names for these two keys.
    settings = rope_settings(config.changed(rope_theta=None, partial_rotary_factor=None)).with_defaults(
        rope_theta=config.number("rotary_emb_base", 10000), partial_rotary_factor=config.number("rotary_pct", 0.25)
    )
    rope = read_rope(settings, heads.size, plan.context, partial=True)
    head_name = "lm_head" if weights.has_matrix("lm_head") else "embed_out"
    embedding, head = parts.embedding_and_head(config, weights, hidden, "gpt_neox.embed_in", head_name)

    x = plan.embed(embedding)
    for index in parts.read_layers(config):
        layer, before = f"gpt_neox.layers.{index}", x
        normed = plan.layer_norm(x, f"{layer}.input_layernorm", epsilon)
        fused = Linear(f"{layer}.attention.query_key_value", "qkv", 3 * heads.queries * heads.size, hidden, bias)
        qkv = plan.linear(normed, fused)
        interleaved = [qkv.columns(part * heads.size, qkv.width - 2 * heads.size) for part in range(3)]
        mixed = plan.attend(interleaved, heads, rope=rope, head_stride=3 * heads.size)
        x = plan.add(x, plan.linear(mixed, Linear(f"{layer}.attention.dense", "output", hidden, mixed.width, bias)))
        mlp_input = before if config.flag("use_parallel_residual", True) else x
        normed = plan.layer_norm(mlp_input, f"{layer}.post_attention_layernorm", epsilon)
        wide = plan.linear(normed, Linear(f"{layer}.mlp.dense_h_to_4h", "up", inner, hidden, bias=True))
        down = Linear(f"{layer}.mlp.dense_4h_to_h", "down", hidden, inner, bias=True)
        x = plan.add(x, plan.linear(plan.activate(function, wide), down))
    plan.linear(plan.layer_norm(x, "gpt_neox.final_layer_norm", epsilon), head)
    return plan
