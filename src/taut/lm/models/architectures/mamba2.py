"""Plan Mamba-2, and its layer, which Granite 4, Nemotron-H and Falcon-H1 also use."""

import math
from dataclasses import dataclass
from typing import Literal

from taut.graph.plan import Plan
from taut.graph.recurrent import StateSpace
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.hybrid_parts import MAX_STATE_SIZE, ShortConvolution, read_heads_and_groups
from taut.lm.models.config import Config

_CONTEXT = 1 << 20  # Mamba-2 has no positions, so its config names no limit.
_TABLES = ("backbone.embeddings", "backbone.embedding")


@dataclass(frozen=True)
class MambaLayer:
    """These are the settings of a Mamba-2 layer. One product gives its gate, x, B, C and time steps."""

    heads: int
    groups: int
    state_size: int
    head_size: int
    convolution: ShortConvolution
    limits: tuple[float, float]
    epsilon: float
    input_bias: bool
    output_bias: bool
    norm: Literal["after gate", "before gate"] | None = "after gate"
    factors: tuple[float, ...] = (1.0,) * 5  # They multiply the five parts of the first product.

    def apply(self, plan: Plan, x: Value, name: str) -> Value:
        inner, shared = self.heads * self.head_size, self.groups * self.state_size
        widths = (inner, inner, shared, shared, self.heads)
        projected = plan.linear(x, Linear(f"{name}.in_proj", "qkv", sum(widths), x.width, self.input_bias))
        if any(factor != 1 for factor in self.factors):
            runs = zip(self.factors, widths, strict=True)
            projected = plan.scale(projected, sum(((factor,) * width for factor, width in runs), ()))
        gate, mixed, time_steps = projected.split(inner, inner + 2 * shared, self.heads)
        inputs = [*self.convolution.apply(plan, mixed, f"{name}.conv1d").split(inner, shared, shared), time_steps]
        sizes = (self.heads, self.groups, self.state_size, self.head_size)
        y = plan.apply(StateSpace, inputs, inner, name, *sizes, self.limits)

        def norm(y: Value) -> Value:
            return plan.rms_norm(y, f"{name}.norm", self.epsilon, size=inner // self.groups, separate=self.groups > 1)

        y = plan.activate("silu", gate, norm(y) if self.norm == "before gate" else y)
        y = norm(y) if self.norm == "after gate" else y
        return plan.linear(y, Linear(f"{name}.out_proj", "output", x.width, inner, self.output_bias))


def read_step_limits(config: Config, key: str = "time_step_limit") -> tuple[float, float]:
    """Return the bounds of a time step. transformers writes no bound as Infinity, or as an object that holds it."""
    limits = config.values[key] if config.has(key) else [0.0, math.inf]
    if isinstance(limits, list) and len(limits) == 2:
        least, most = (math.inf if limit == {"__float__": "Infinity"} else limit for limit in limits)
        if {type(least), type(most)} <= {int, float} and 0 <= least <= most and least < 1e30:
            return float(least), float(most) if most < 1e30 else math.inf
    raise config.refuse(key, "the least and the largest time step, such as [0.0, Infinity]")


def read_head_size(config: Config, key: str, inner: int, heads: int) -> int:
    """Return the size of a head. The heads must fill the layer's inner width, whether or not `key` says their size."""
    size = inner // heads
    if inner % heads or size > MAX_STATE_SIZE or config.values.get(key, "auto") not in ("auto", size):
        raise config.refuse(
            key, f"a size up to {MAX_STATE_SIZE} at which {heads} heads fill the inner width of {inner}"
        )
    return size


def read_prefixed_layer(config: Config, inner: int, epsilon: float) -> MambaLayer:
    """Read the layer of Granite 4 or Falcon-H1, whose keys start with "mamba_"."""
    config = config.with_defaults(mamba_n_heads=128, mamba_n_groups=1)
    heads, groups = read_heads_and_groups(config, "mamba_n_heads", "mamba_n_groups")
    convolution = ShortConvolution.read(config, "mamba_d_conv", bias=config.flag("mamba_conv_bias", True))
    sizes = (
        config.integer("mamba_d_state", 256, most=MAX_STATE_SIZE),
        read_head_size(config, "mamba_d_head", inner, heads),
    )
    bias = config.flag("mamba_proj_bias", False)
    return MambaLayer(heads, groups, *sizes, convolution, read_step_limits(config), epsilon, bias, bias)


def mamba2(config: Config, weights: Weights) -> Plan:
    """Plan Mamba-2. Codestral's config sets norm_before_gate, but neither its own code nor transformers obeys that."""
    config = config.with_defaults(num_heads=128, n_groups=8, head_dim=64)
    if not config.flag("rms_norm", True):
        raise config.refuse("rms_norm", "true, as in every Mamba-2 release")
    plan = Plan(config.integer("max_position_embeddings", _CONTEXT))
    hidden, epsilon = config.integer("hidden_size"), config.number("layer_norm_epsilon", 1e-5)
    heads, groups = read_heads_and_groups(config, "num_heads", "n_groups")
    head_size = read_head_size(config, "head_dim", config.integer("expand", 2) * hidden, heads)
    sizes = heads, groups, config.integer("state_size", 128, most=MAX_STATE_SIZE), head_size
    convolution = ShortConvolution.read(config, "conv_kernel", bias=config.flag("use_conv_bias", True))
    bias = config.flag("use_bias", False)
    mamba = MambaLayer(*sizes, convolution, read_step_limits(config), epsilon, bias, bias)
    table = next(filter(weights.has_matrix, _TABLES), _TABLES[0])
    embedding, head = parts.embedding_and_head(config, weights, hidden, table)

    x = plan.embed(embedding)
    for index in parts.read_layers(config):
        layer = f"backbone.layers.{index}"
        x = plan.add(x, mamba.apply(plan, plan.rms_norm(x, f"{layer}.norm", epsilon), f"{layer}.mixer"))
    plan.linear(plan.rms_norm(x, "backbone.norm_f", epsilon), head)
    return plan
