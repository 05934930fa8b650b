"""Plan Falcon-H1: each layer runs Mamba-2 beside attention, and constants multiply nearly every product."""

from dataclasses import replace

from taut.graph.plan import Plan
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.mamba2 import MambaLayer, read_prefixed_layer
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings


def falcon_h1(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(num_key_value_heads=8, mamba_d_ssm=1024)
    if not config.flag("mamba_use_mlp", True):
        raise config.refuse("mamba_use_mlp", "true, as in every Falcon-H1 release")
    if config.has("attn_layer_indices"):
        raise config.refuse("attn_layer_indices", "null, since every layer of Falcon-H1 has attention")
    plan = Plan(config.integer("max_position_embeddings", 8192))
    hidden, epsilon = config.integer("hidden_size"), config.number("rms_norm_eps", 1e-5)
    heads, bias = parts.read_heads(config, hidden), config.flag("attention_bias", False)
    rope, mamba = read_rope(rope_settings(config), heads.size, plan.context), _read_mamba(config, hidden, epsilon)
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens")

    def factor(part: str) -> float:
        return config.number(f"{part}_multiplier", 1.0)

    x = plan.embed(embedding, factor("embedding"))
    for index in parts.read_layers(config):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        normed = plan.rms_norm(x, f"{layer}.input_layernorm", epsilon)
        recalled = mamba.apply(plan, plan.scale(normed, factor("ssm_in")), f"{layer}.mamba")
        qkv = parts.project_qkv(plan, plan.scale(normed, factor("attention_in")), attention, heads, bias)
        mixed = plan.attend(qkv, heads, rope=rope, scale=factor("key") * heads.size**-0.5)
        attended = plan.linear(mixed, Linear(f"{attention}.o_proj", "output", hidden, mixed.width, bias))
        x = plan.add(plan.add(x, recalled, factor("ssm_out")), attended, factor("attention_out"))
        normed = plan.rms_norm(x, f"{layer}.pre_ff_layernorm", epsilon)
        x = _add_mlp(plan, x, normed, config, f"{layer}.feed_forward")
    plan.linear(plan.rms_norm(x, "model.final_layernorm", epsilon, factor=factor("lm_head")), head)
    return plan


def _read_mamba(config: Config, hidden: int, epsilon: float) -> MambaLayer:
    inner = config.integer("mamba_d_ssm", config.integer("mamba_expand", 2) * hidden)
    mamba = replace(
        read_prefixed_layer(config, inner, epsilon),
        output_bias=config.flag("projectors_bias", False),
        norm="before gate" if config.flag("mamba_norm_before_gate", True) else "after gate",
        factors=tuple(config.numbers("ssm_multipliers", 5)) if config.has("ssm_multipliers") else (1.0,) * 5,
    )
    return mamba if config.flag("mamba_rms_norm", False) else replace(mamba, norm=None)


def _add_mlp(plan: Plan, x: Value, normed: Value, config: Config, mlp: str) -> Value:
    inner, bias = config.integer("intermediate_size"), config.flag("mlp_bias", False)
    gate_factor, down_factor = config.numbers("mlp_multipliers", 2) if config.has("mlp_multipliers") else (1.0, 1.0)
    gate, up = plan.project(
        normed,
        Linear(f"{mlp}.gate_proj", "gate", inner, x.width, bias),
        Linear(f"{mlp}.up_proj", "up", inner, x.width, bias),
    )
    active = plan.activate(parts.read_function(config, "hidden_act", "silu"), plan.scale(gate, gate_factor), up)
    return plan.add(x, plan.linear(active, Linear(f"{mlp}.down_proj", "down", x.width, inner, bias)), down_factor)
