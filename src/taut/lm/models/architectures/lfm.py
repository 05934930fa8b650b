"""Plan LFM2, LFM2-MoE and LFM3, whose layers mix tokens by a gated short convolution or by attention."""

from collections.abc import Callable

import numpy as np

from taut.graph.plan import Plan, RouterRule
from taut.graph.recurrent import Convolve
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.experts import ExpertNames, mixture
from taut.lm.models.architectures.hybrid_parts import MAX_TAPS, read_layer_kinds
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings

Mlp = Callable[[Plan, Value, int], Value]  # Plans the MLP of a numbered layer.
_KINDS = {"conv": "conv", "full_attention": "full_attention"}
_EXPERT_NAMES = [
    ExpertNames("feed_forward", "gate", ("w1", "w3", "w2")),
    ExpertNames("feed_forward", "gate", ("experts.gate_up_proj", "experts.down_proj"), stacked=True),
]
_LFM3_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def lfm2(config: Config, weights: Weights) -> Plan:
    layers, inner = parts.read_layers(config), _read_mlp_width(config)
    attending = config.integers("full_attn_idxs") if config.has("full_attn_idxs") else layers
    usual = ["full_attention" if layer in attending else "conv" for layer in layers]
    return _lfm2(config, weights, usual, lambda plan, x, layer: _mlp(plan, x, layer, inner))


def lfm2_moe(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(num_experts_per_tok=4)
    if not config.has("layer_types"):
        raise config.refuse("layer_types", "conv or full_attention for each layer")
    normalized, factor = config.flag("norm_topk_prob", True), config.number("routed_scaling_factor", 1.0)

    def mlp(plan: Plan, x: Value, index: int) -> Value:
        if index < config.integer("num_dense_layers", 2, least=0):
            return _mlp(plan, x, index, config.integer("intermediate_size"))
        layer, inner = f"model.layers.{index}", config.integer("moe_intermediate_size")
        bias = f"{layer}.feed_forward.expert_bias" if config.flag("use_expert_bias", True) else None
        rule = RouterRule("sigmoid", normalized, factor, selection_bias=bias)
        return mixture(plan, x, config, weights, layer, _EXPERT_NAMES, inner, rule, function="silu")

    return _lfm2(config, weights, ["conv" for _ in parts.read_layers(config)], mlp)


def _lfm2(config: Config, weights: Weights, usual_kinds: list[str], mlp: Mlp) -> Plan:
    config = config.with_defaults(num_key_value_heads=8, rope_theta=1e6, conv_L_cache=3)
    if not config.flag("tie_embedding", True):
        config = config.changed(tie_word_embeddings=False)
    plan = Plan(config.integer("max_position_embeddings", 128000))
    hidden, epsilon = config.integer("hidden_size"), config.number("norm_eps", 1e-5)
    heads = parts.read_heads(config, hidden)
    rope = read_rope(rope_settings(config), heads.size, plan.context)
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens", tied=True)

    x = plan.embed(embedding)
    for index, kind in enumerate(read_layer_kinds(config, "layer_types", _KINDS, usual_kinds)):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        normed = plan.rms_norm(x, f"{layer}.operator_norm", epsilon)
        if kind == "conv":
            update = _gated_convolution(plan, normed, config, f"{layer}.conv")
        else:
            q, k, v = parts.project_qkv(plan, normed, attention, heads, False)
            q = plan.rms_norm(q, f"{attention}.q_layernorm", epsilon, size=heads.size)
            k = plan.rms_norm(k, f"{attention}.k_layernorm", epsilon, size=heads.size)
            mixed = plan.attend((q, k, v), heads, rope=rope)
            update = plan.linear(mixed, Linear(f"{attention}.out_proj", "output", hidden, mixed.width))
        x = plan.add(x, update)
        x = plan.add(x, mlp(plan, plan.rms_norm(x, f"{layer}.ffn_norm", epsilon), index))
    plan.linear(plan.rms_norm(x, "model.embedding_norm", epsilon), head)
    return plan


def lfm3(config: Config, weights: Weights) -> Plan:
    """Plan LFM3, which adds sliding windows, a gate for each attention head, and a norm after each sublayer."""
    config = config.with_defaults(num_key_value_heads=4, head_dim=128, sliding_window=256, conv_L_cache=7)
    plan = Plan(config.integer("max_position_embeddings", 128000))
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    epsilon = config.number("rms_norm_eps", config.number("norm_eps", 1e-5))
    heads, bias = parts.read_heads(config, hidden), config.flag("attention_bias", False)
    ropes = config.section("rope_parameters") if config.has("rope_parameters") else Config(_LFM3_ROPES, config.path)
    if config.has("rope_scaling") or ropes.values.keys() - _LFM3_ROPES.keys():
        key = "rope_scaling" if config.has("rope_scaling") else "rope_parameters"
        raise config.refuse(key, "a section of rope_parameters each for sliding_attention and full_attention")
    cycle = ("sliding_attention", "conv", "full_attention", "conv")
    usual = [cycle[layer % 4] if layer else "conv" for layer in parts.read_layers(config)]
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens", tied=True)

    def attend(x: Value, name: str, kind: str) -> Value:
        q, k, v = parts.project_qkv(plan, x, name, heads, bias)
        q = plan.rms_norm(q, f"{name}.q_norm", epsilon, size=heads.size)
        k = plan.rms_norm(k, f"{name}.k_norm", epsilon, size=heads.size)
        rope = read_rope(ropes.section(kind).with_defaults(rope_theta=1e6), heads.size, plan.context)
        window = config.integer("sliding_window") if kind == "sliding_attention" else None
        mixed = plan.attend((q, k, v), heads, rope=rope, window=window)
        if config.flag("use_attention_gate", True):
            gate = f"{name}.g_proj" if weights.has_matrix(f"{name}.g_proj") else f"{name}.gate_proj"
            scores = plan.linear(x, Linear(gate, "router", heads.queries, hidden))
            mixed = plan.activate("sigmoid", plan.gather(scores, np.arange(mixed.width) // heads.size), mixed)
        return plan.linear(mixed, Linear(f"{name}.o_proj", "output", hidden, mixed.width, bias))

    def add(x: Value, update: Value, norm: str) -> Value:
        return plan.add(x, plan.rms_norm(update, norm, epsilon) if config.flag("use_sandwich_norm", True) else update)

    x = plan.embed(embedding)
    for index, kind in enumerate(read_layer_kinds(config, "layer_types", {kind: kind for kind in cycle}, usual)):
        layer = f"model.layers.{index}"
        normed = plan.rms_norm(x, f"{layer}.operator_norm", epsilon)
        if kind == "conv":
            update = _gated_convolution(plan, normed, config, f"{layer}.conv")
        else:
            update = attend(normed, f"{layer}.self_attn", kind)
        x = add(x, update, f"{layer}.post_operator_norm")
        x = add(x, _mlp(plan, plan.rms_norm(x, f"{layer}.ffn_norm", epsilon), index, inner), f"{layer}.post_ffn_norm")
    plan.linear(plan.rms_norm(x, "model.embedding_norm", epsilon), head)
    return plan


def _gated_convolution(plan: Plan, x: Value, config: Config, name: str) -> Value:
    hidden, bias = x.width, config.flag("conv_bias", False)
    projected = plan.linear(x, Linear(f"{name}.in_proj", "qkv", 3 * hidden, hidden, bias))
    input_gate, output_gate, values = projected.split(hidden, hidden, hidden)
    gated, taps = plan.activate("identity", input_gate, values), config.integer("conv_L_cache", most=MAX_TAPS)
    y = plan.activate("identity", plan.apply(Convolve, [gated], hidden, f"{name}.conv", taps, bias, False), output_gate)
    return plan.linear(y, Linear(f"{name}.out_proj", "output", hidden, hidden, bias))


def _mlp(plan: Plan, x: Value, layer: int, inner: int) -> Value:
    mlp = f"model.layers.{layer}.feed_forward"
    halves = plan.project(x, Linear(f"{mlp}.w1", "gate", inner, x.width), Linear(f"{mlp}.w3", "up", inner, x.width))
    return plan.linear(plan.activate("silu", *halves), Linear(f"{mlp}.w2", "down", x.width, inner))


def _read_mlp_width(config: Config) -> int:
    """Return the width of LFM2's MLP, which is usually two thirds of the config's, rounded up to a multiple."""
    width = config.integer("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    if config.values.get("block_ffn_dim_multiplier", 1.0) is None:
        return 2 * width // 3
    multiple = config.integer("block_multiple_of", 256)
    return -(-int(config.number("block_ffn_dim_multiplier", 1.0) * (2 * width // 3)) // multiple) * multiple
