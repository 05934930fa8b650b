"""Plan Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without RoPE, an MLP without a gate, or experts."""

from taut.graph.plan import Plan
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.experts import ExpertNames, mixture, read_grouped_rule
from taut.lm.models.architectures.hybrid_parts import (
    MAX_STATE_SIZE,
    RECURRENT_OR_ATTENTION,
    ShortConvolution,
    read_heads_and_groups,
    read_layer_kinds,
)
from taut.lm.models.architectures.mamba2 import MambaLayer, read_step_limits
from taut.lm.models.config import Config

_KINDS = RECURRENT_OR_ATTENTION | {"mlp": "mlp", "moe": "experts"}
_LETTERS = {"M": "recurrent", "*": "attention", "-": "mlp", "E": "experts"}
_EXPERT_NAMES = [
    ExpertNames("mixer", "gate", ("up_proj", "down_proj")),
    ExpertNames("mixer", "gate", ("experts.up_proj", "experts.down_proj"), stacked=True),
]


def nemotron_h(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(num_key_value_heads=8, head_dim=config.integer("attention_head_dim", 128))
    # transformers passes over these two, and NVIDIA's own code obeys them.
    if config.has("sliding_window"):
        raise config.refuse("sliding_window", "null, as in every Nemotron-H release")
    if config.flag("attention_bias", False):
        raise config.refuse("attention_bias", "false, as in every Nemotron-H release")
    plan = Plan(config.integer("max_position_embeddings", 4096))
    hidden, epsilon = config.integer("hidden_size"), config.number("layer_norm_epsilon", 1e-5)
    heads, mamba = parts.read_heads(config, hidden), _read_mamba(config, epsilon)
    body = "backbone" if weights.stored_shape("backbone.norm_f.weight") else "model"
    embedding, head = parts.embedding_and_head(config, weights, hidden, f"{body}.embeddings")

    x = plan.embed(embedding)
    for index, kind in enumerate(_read_kinds(config)):
        layer, mixer = f"{body}.layers.{index}", f"{body}.layers.{index}.mixer"
        normed = plan.rms_norm(x, f"{layer}.norm", epsilon)
        if kind == "recurrent":
            update = mamba.apply(plan, normed, mixer)
        elif kind == "attention":
            mixed = plan.attend(parts.project_qkv(plan, normed, mixer, heads, False), heads)
            update = plan.linear(mixed, Linear(f"{mixer}.o_proj", "output", hidden, mixed.width))
        elif kind == "mlp":
            update = _mlp(plan, normed, config, mixer, config.integer("intermediate_size"))
        else:
            update = _experts(plan, normed, config, weights, layer)
        x = plan.add(x, update)
    plan.linear(plan.rms_norm(x, f"{body}.norm_f", epsilon), head)
    return plan


def _read_kinds(config: Config) -> list[str]:
    """Return the kind of each layer, from a list or from a string of letters. Its length is the number of layers."""
    key = next(filter(config.has, ("layer_types", "layers_block_type")), "hybrid_override_pattern")
    listed = config.values.get(key)
    if not isinstance(listed, str | list) or not 0 < len(listed) <= parts.MAX_LAYERS:
        raise config.refuse(key, f"the kinds of 1 to {parts.MAX_LAYERS} layers")
    if key != "hybrid_override_pattern":
        return read_layer_kinds(config, key, _KINDS, [*listed])
    if not isinstance(listed, str) or {*listed} - _LETTERS.keys():
        raise config.refuse(key, f"a string of the letters {' '.join(_LETTERS)}")
    return [_LETTERS[letter] for letter in listed]


def _read_mamba(config: Config, epsilon: float) -> MambaLayer:
    def key(older: str, newer: str) -> str:
        return older if config.has(older) else newer

    config = config.with_defaults(mamba_num_heads=128, n_groups=8)
    heads, groups = read_heads_and_groups(config, "mamba_num_heads", key("mamba_n_groups", "n_groups"))
    state_size = config.integer("ssm_state_size", 128, most=MAX_STATE_SIZE)
    head_size = config.integer("mamba_head_dim", 64, most=MAX_STATE_SIZE)
    taps_bias, bias = config.flag(key("mamba_conv_bias", "use_conv_bias"), True), config.flag("use_bias", False)
    convolution = ShortConvolution.read(config, key("mamba_d_conv", "conv_kernel"), "mamba_hidden_act", bias=taps_bias)
    limits = read_step_limits(config, key("mamba_dt_limit", "time_step_limit"))
    return MambaLayer(heads, groups, state_size, head_size, convolution, limits, epsilon, bias, bias)


def _mlp(plan: Plan, x: Value, config: Config, mlp: str, inner: int) -> Value:
    function, bias = parts.read_function(config, "mlp_hidden_act", "relu2"), config.flag("mlp_bias", False)
    active = plan.activate(function, plan.linear(x, Linear(f"{mlp}.up_proj", "up", inner, x.width, bias)))
    return plan.linear(active, Linear(f"{mlp}.down_proj", "down", x.width, inner, bias))


def _experts(plan: Plan, x: Value, config: Config, weights: Weights, layer: str) -> Value:
    """Append the shared expert and the routed ones. With moe_latent_size, those work on a narrower projection."""
    config, mixer = config.with_defaults(num_experts_per_tok=2), f"{layer}.mixer"
    function, bias = parts.read_function(config, "mlp_hidden_act", "relu2"), config.flag("mlp_bias", False)
    rule = read_grouped_rule(config, f"{mixer}.gate.e_score_correction_bias")
    settings = (config, weights, layer, _EXPERT_NAMES, config.integer("moe_intermediate_size"), rule)
    if config.has("moe_latent_size"):
        size = config.integer("moe_latent_size")
        latent = plan.linear(x, Linear(f"{mixer}.fc1_latent_proj", "value", size, x.width, bias))
        routed = mixture(plan, latent, *settings, function=function, gated=False, router_input=x)
        routed = plan.linear(routed, Linear(f"{mixer}.fc2_latent_proj", "value", x.width, size, bias))
    else:
        routed = mixture(plan, x, *settings, function=function, gated=False)
    inner = config.integer("moe_shared_expert_intermediate_size")
    return plan.add(routed, _mlp(plan, x, config, f"{mixer}.shared_experts", inner))
