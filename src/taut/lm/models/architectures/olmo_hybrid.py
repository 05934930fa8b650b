"""Plan OLMo Hybrid: gated DeltaNet layers, which normalize their inputs, between OLMo's post-norm attention layers."""

from taut.errors import ModelError
from taut.graph.attention import Rope
from taut.graph.plan import Plan
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.delta_net import DeltaNet
from taut.lm.models.architectures.hybrid_parts import RECURRENT_OR_ATTENTION, read_layer_kinds
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings

_OLDER_NORMS = {"input_layernorm": "attention_layer_norm", "post_attention_layernorm": "feedforward_layer_norm"}


def olmo_hybrid(config: Config, weights: Weights) -> Plan:
    plan = Plan(config.integer("max_position_embeddings", 65536))
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    epsilon, function = config.number("rms_norm_eps", 1e-6), parts.read_function(config, "hidden_act", "silu")
    heads, bias = parts.read_heads(config, hidden), config.flag("attention_bias", False)
    rope, delta = _read_rope(config, heads.size, plan.context), _read_delta_net(config, hidden, heads.queries)
    layers = parts.read_layers(config)
    usual = ["attention" if layer % 4 == min(3, layers[-1]) else "recurrent" for layer in layers]
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens")

    def norm(x: Value, owner: str, name: str) -> Value:
        is_older = name in _OLDER_NORMS and weights.stored_shape(f"{owner}.{_OLDER_NORMS[name]}.weight")
        return plan.rms_norm(x, f"{owner}.{_OLDER_NORMS[name] if is_older else name}", epsilon)

    x = plan.embed(embedding)
    for index, kind in enumerate(read_layer_kinds(config, "layer_types", RECURRENT_OR_ATTENTION, usual)):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        if kind == "recurrent":
            _check_convolutions(weights, delta, f"{layer}.linear_attn")
            x = plan.add(x, _recur(plan, norm(x, layer, "input_layernorm"), delta, f"{layer}.linear_attn"))
            normed = norm(x, layer, "post_attention_layernorm")
            x = plan.add(x, parts.gated_mlp(plan, normed, f"{layer}.mlp", inner, function))
            continue
        q, k, v = parts.project_qkv(plan, x, attention, heads, bias)
        mixed = plan.attend((norm(q, attention, "q_norm"), norm(k, attention, "k_norm"), v), heads, rope=rope)
        update = plan.linear(mixed, Linear(f"{attention}.o_proj", "output", hidden, mixed.width, bias))
        x = plan.add(x, norm(update, layer, "post_attention_layernorm"))
        update = parts.gated_mlp(plan, x, f"{layer}.mlp", inner, function)
        x = plan.add(x, norm(update, layer, "post_feedforward_layernorm"))
    plan.linear(norm(x, "model", "norm"), head)
    return plan


def _read_rope(config: Config, head_size: int, context: int) -> Rope | None:
    """Return the model's RoPE. A rope_theta of null turns it off."""
    if config.section("rope_parameters").values.get("rope_theta", config.values.get("rope_theta", 1e4)) is None:
        return None
    return read_rope(rope_settings(config), head_size, context)


def _read_delta_net(config: Config, hidden: int, heads: int) -> DeltaNet:
    groups = config.integer("linear_num_key_heads", heads)
    key_size = config.integer("linear_key_head_dim", 3 * hidden // (4 * groups))
    config = config.changed(
        linear_num_key_heads=groups,
        linear_num_value_heads=config.integer("linear_num_value_heads", heads),
        linear_key_head_dim=key_size,
        linear_value_head_dim=config.integer("linear_value_head_dim", 2 * key_size),
    )
    return DeltaNet.read(config, 1e-5, 2.0 if config.flag("linear_allow_neg_eigval", True) else 1.0)


def _check_convolutions(weights: Weights, delta: DeltaNet, name: str) -> None:
    """Refuse the three convolutions that transformers saves in equal thirds, whatever the widths of q, k and v."""
    shapes = [weights.stored_shape(f"{name}.{part}_conv1d.weight") for part in "qkv"]
    channels = tuple(shape[0] if shape else 0 for shape in shapes)
    if channels != delta.widths and sum(channels) == sum(delta.widths):
        raise ModelError(
            f"{weights.checkpoint.entry} has q_conv1d, k_conv1d and v_conv1d of {name} with {channels} channels, where "
            f"the release has {delta.widths}. Join the three tensors in each layer, and split them at those widths."
        )


def _recur(plan: Plan, x: Value, delta: DeltaNet, name: str) -> Value:
    queries, keys, values = delta.widths
    *qkv, gate, a, b = plan.project(
        x,
        Linear(f"{name}.q_proj", "query", queries, x.width),
        Linear(f"{name}.k_proj", "key", keys, x.width),
        Linear(f"{name}.v_proj", "value", values, x.width),
        Linear(f"{name}.g_proj", "gate", values, x.width),
        Linear(f"{name}.a_proj", "router", delta.heads, x.width),
        Linear(f"{name}.b_proj", "router", delta.heads, x.width),
    )
    convolved = [delta.convolution.apply(plan, y, f"{name}.{part}_conv1d") for y, part in zip(qkv, "qkv", strict=True)]
    y = delta.recall(plan, [*convolved, a, b], gate, name, "o_norm")
    return plan.linear(y, Linear(f"{name}.o_proj", "output", x.width, values))
