"""Plan Granite 4: Granite with Mamba-2 in place of most attention, and a shared MLP beside any experts."""

from taut.graph.plan import Plan
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.experts import mixture, read_expert_count
from taut.lm.models.architectures.granite import EXPERT_NAMES
from taut.lm.models.architectures.hybrid_parts import RECURRENT_OR_ATTENTION, read_layer_kinds
from taut.lm.models.architectures.mamba2 import read_prefixed_layer
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings


def granite4(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    plan = Plan(config.integer("max_position_embeddings", 2048))
    hidden, inner = config.integer("hidden_size"), config.integer("shared_intermediate_size", 1024)
    epsilon, function = config.number("rms_norm_eps", 1e-6), parts.read_function(config, "hidden_act", "silu")
    heads, bias = parts.read_heads(config, hidden), config.flag("attention_bias", False)
    scale, residual = (config.number(f"{part}_multiplier", 1.0) for part in ("attention", "residual"))
    rotates = config.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"
    rope = read_rope(rope_settings(config), heads.size, plan.context) if rotates else None
    key = "layers_block_type" if config.has("layers_block_type") else "layer_types"
    kinds = read_layer_kinds(config, key, RECURRENT_OR_ATTENTION, ["recurrent" for _ in parts.read_layers(config)])
    expanded = config.integer("mamba_expand", 2) * hidden
    mamba = read_prefixed_layer(config, expanded, epsilon) if "recurrent" in kinds else None
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens")

    x = plan.embed(embedding, config.number("embedding_multiplier", 1.0))
    for index, kind in enumerate(kinds):
        layer = f"model.layers.{index}"
        normed = plan.rms_norm(x, f"{layer}.input_layernorm", epsilon)
        if mamba and kind == "recurrent":
            update = mamba.apply(plan, normed, f"{layer}.mamba")
        else:
            qkv = parts.project_qkv(plan, normed, f"{layer}.self_attn", heads, bias)
            mixed = plan.attend(qkv, heads, rope=rope, scale=scale)
            update = plan.linear(mixed, Linear(f"{layer}.self_attn.o_proj", "output", hidden, mixed.width, bias))
        x = plan.add(x, update, residual)
        normed = plan.rms_norm(x, f"{layer}.post_attention_layernorm", epsilon)
        fused = plan.linear(normed, Linear(f"{layer}.shared_mlp.input_linear", "up", 2 * inner, hidden, sections=2))
        active = plan.activate(function, *fused.split(inner, inner))
        update = plan.linear(active, Linear(f"{layer}.shared_mlp.output_linear", "down", hidden, inner))
        if read_expert_count(config, least=0):
            routed = mixture(plan, normed, config, weights, layer, EXPERT_NAMES, config.integer("intermediate_size"))
            update = plan.add(routed, update)
        x = plan.add(x, update, residual)
    plan.linear(plan.rms_norm(x, "model.norm", epsilon, factor=1 / config.number("logits_scaling", 1.0)), head)
    return plan
