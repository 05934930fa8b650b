"""Plan Qwen3.5, 3.6 and Qwen3-Next: gated DeltaNet layers between layers of gated attention."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from taut.graph.plan import Plan, RouterRule
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.delta_net import DeltaNet
from taut.lm.models.architectures.experts import mixture, read_expert_count, usual_names
from taut.lm.models.architectures.hybrid_parts import RECURRENT_OR_ATTENTION, read_layer_kinds
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings

# A layer's projections give q, k and v side by side, then the output gate, a and b.
Projections = Callable[[Plan, Value, DeltaNet, str], Sequence[Value]]
_DEFAULTS = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def qwen3_5(config: Config, weights: Weights) -> Plan:
    return _decoder(config.with_defaults(num_key_value_heads=4), weights, _separate_projections, lambda _: None)


def qwen3_5_moe(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(num_key_value_heads=2, num_experts_per_tok=8)
    return _decoder(config, weights, _separate_projections, lambda _: RouterRule())


def qwen3_next(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(num_key_value_heads=2, num_experts_per_tok=10)
    plain, period = config.integers("mlp_only_layers"), config.integer("decoder_sparse_step", 1)

    def rule_of(layer: int) -> RouterRule | None:
        if layer in plain or (layer + 1) % period or not read_expert_count(config, least=0):
            return None
        return RouterRule(normalized=config.flag("norm_topk_prob", True))

    return _decoder(config, weights, _interleaved_projections, rule_of)


def _decoder(
    config: Config, weights: Weights, project: Projections, rule_of: Callable[[int], RouterRule | None]
) -> Plan:
    """Plan the model. `rule_of` gives the router's rule in a numbered layer, or None for a plain MLP."""
    config = config.with_defaults(**_DEFAULTS)
    # transformers passes over these two, and other engines obey them.
    config.choice("output_gate_type", ["silu", "swish"], "silu")
    if not config.flag("attn_output_gate", True):
        raise config.refuse("attn_output_gate", "true, as in every Qwen3.5 release")
    plan = Plan(config.integer("max_position_embeddings", 32768))
    hidden, epsilon = config.integer("hidden_size"), config.number("rms_norm_eps", 1e-6)
    heads, bias = parts.read_heads(config, hidden), config.flag("attention_bias", False)
    rope = read_rope(rope_settings(config), heads.size, plan.context, partial=True)  # On text, M-RoPE is plain RoPE.
    delta, function = DeltaNet.read(config, epsilon), parts.read_function(config, "hidden_act", "silu")
    period = config.integer("full_attention_interval", 4)
    usual = ["recurrent" if (layer + 1) % period else "attention" for layer in parts.read_layers(config)]
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens")
    norm = partial(plan.rms_norm, epsilon=epsilon, offset=1.0)

    def recur(x: Value, name: str) -> Value:
        qkv, gate, *gates = project(plan, x, delta, name)
        convolved = delta.convolution.apply(plan, qkv, f"{name}.conv1d").split(*delta.widths)
        y = delta.recall(plan, [*convolved, *gates], gate, name, "norm")
        return plan.linear(y, Linear(f"{name}.out_proj", "output", hidden, y.width))

    def attend(x: Value, name: str) -> Value:
        gated, k, v = plan.project(
            x,
            Linear(f"{name}.q_proj", "query", 2 * heads.queries * heads.size, hidden, bias),
            Linear(f"{name}.k_proj", "key", heads.kv * heads.size, hidden, bias),
            Linear(f"{name}.v_proj", "value", heads.kv * heads.size, hidden, bias),
        )
        queries, gates = _interleaved_columns(heads.queries, heads.size, heads.size)
        q = norm(plan.gather(gated, queries), f"{name}.q_norm", size=heads.size)
        mixed = plan.attend((q, norm(k, f"{name}.k_norm", size=heads.size), v), heads, rope=rope)
        mixed = plan.activate("sigmoid", plan.gather(gated, gates), mixed)
        return plan.linear(mixed, Linear(f"{name}.o_proj", "output", hidden, mixed.width, bias))

    def feed_forward(x: Value, layer: str, rule: RouterRule | None) -> Value:
        if not rule:
            return parts.gated_mlp(plan, x, f"{layer}.mlp", config.integer("intermediate_size"), function)
        routed = mixture(plan, x, config, weights, layer, usual_names(), config.integer("moe_intermediate_size"), rule)
        score = plan.linear(x, Linear(f"{layer}.mlp.shared_expert_gate", "router", 1, hidden))
        inner = config.integer("shared_expert_intermediate_size")
        shared = parts.gated_mlp(plan, x, f"{layer}.mlp.shared_expert", inner, function)
        return plan.add(routed, plan.gate(shared, score))

    x = plan.embed(embedding)
    for index, kind in enumerate(read_layer_kinds(config, "layer_types", RECURRENT_OR_ATTENTION, usual)):
        layer = f"model.layers.{index}"
        normed = norm(x, f"{layer}.input_layernorm")
        update = recur(normed, f"{layer}.linear_attn") if kind == "recurrent" else attend(normed, f"{layer}.self_attn")
        x = plan.add(x, update)
        x = plan.add(x, feed_forward(norm(x, f"{layer}.post_attention_layernorm"), layer, rule_of(index)))
    plan.linear(norm(x, "model.norm"), head)
    return plan


def _separate_projections(plan: Plan, x: Value, delta: DeltaNet, name: str) -> Sequence[Value]:
    return plan.project(
        x,
        Linear(f"{name}.in_proj_qkv", "qkv", sum(delta.widths), x.width),
        Linear(f"{name}.in_proj_z", "gate", delta.widths[2], x.width),
        Linear(f"{name}.in_proj_a", "router", delta.heads, x.width),
        Linear(f"{name}.in_proj_b", "router", delta.heads, x.width),
    )


def _interleaved_projections(plan: Plan, x: Value, delta: DeltaNet, name: str) -> Sequence[Value]:
    """Project as Qwen3-Next does, whose two matrices list all the parts of one group before those of the next."""
    qkvz, ba = plan.project(
        x,
        Linear(f"{name}.in_proj_qkvz", "qkv", sum(delta.widths) + delta.widths[2], x.width),
        Linear(f"{name}.in_proj_ba", "router", 2 * delta.heads, x.width),
    )
    members = delta.heads // delta.groups
    q, k, v, z = _interleaved_columns(delta.groups, *[delta.key_size] * 2, *[members * delta.value_size] * 2)
    b, a = _interleaved_columns(delta.groups, members, members)
    return plan.gather(qkvz, q + k + v), plan.gather(qkvz, z), plan.gather(ba, a), plan.gather(ba, b)


def _interleaved_columns(count: int, *widths: int) -> list[tuple[int, ...]]:
    """Return the columns of each part, in a row that repeats parts of these widths `count` times."""
    columns = np.arange(count * sum(widths)).reshape(count, -1)
    return [tuple(part.ravel().tolist()) for part in np.split(columns, np.cumsum(widths)[:-1], axis=1)]
