"""Plan a mixture-of-experts layer, under any of the tensor names that checkpoints give it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from taut.graph.plan import Plan, RouterRule
from taut.graph.steps import Function
from taut.graph.values import Linear, Role, Stack, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.config import Config

MAX_EXPERTS = 1024
_COUNT_KEYS = ("num_experts", "n_routed_experts", "num_local_experts")


@dataclass(frozen=True)
class ExpertNames:
    """These are the names under which one kind of checkpoint stores a layer's experts."""

    block: str  # It is empty if the router and the experts lie directly in the layer.
    router: str
    # These name the gate, up and down matrices, or only up and down. With a gate, that up matrix has it above itself.
    matrices: tuple[str, ...]
    stacked: bool = False  # Each name is a tensor in the block, with a matrix for each expert.
    transposed: bool = False  # Such a tensor is [expert][input][output].

    def block_of(self, layer: str) -> str:
        return f"{layer}.{self.block}" if self.block else layer

    def is_in(self, weights: Weights, layer: str) -> bool:
        if self.stacked:
            return weights.has_stack(f"{self.block_of(layer)}.{self.matrices[0]}")
        return weights.has_matrix(f"{self.block_of(layer)}.experts.0.{self.matrices[0]}")

    def has_orientation(self, weights: Weights, layer: str, width: int) -> bool:
        """Say whether the stacks are stored this way round. Some families are found both ways, under the same names."""
        first, last = (weights.stored_shape(f"{self.block_of(layer)}.{self.matrices[at]}") or () for at in (0, -1))
        if len(first) != 3 or len(last) != 3:
            return False
        inputs, outputs = (first[1], last[2]) if self.transposed else (first[2], last[1])
        return inputs == outputs == width


def usual_names(block: str = "mlp", router: str = "gate") -> list[ExpertNames]:
    """Return the names of most published checkpoints, and the stacks that transformers may save in their place."""
    return [
        ExpertNames(block, router, ("gate_proj", "up_proj", "down_proj")),
        ExpertNames(block, router, ("experts.gate_up_proj", "experts.down_proj"), stacked=True),
    ]


def read_expert_count(config: Config, least: int = 1) -> int:
    return config.integer(next(filter(config.has, _COUNT_KEYS), _COUNT_KEYS[-1]), least=least, most=MAX_EXPERTS)


def read_grouped_rule(config: Config, selection_bias: str | None) -> RouterRule:
    """Read DeepSeek V3's rule: sigmoid scores, and a choice by biased scores among the best groups of experts."""
    count = read_expert_count(config)
    groups = config.integer("n_group", 1, most=max(1, count // 2))
    if count % groups:
        raise config.refuse("n_group", f"a divisor of the {count} experts")
    least = min(groups, -(-config.integer("num_experts_per_tok") * groups // count))
    return RouterRule(
        "sigmoid",
        config.flag("norm_topk_prob", True),
        config.number("routed_scaling_factor", 1.0),
        selection_bias=selection_bias,
        groups=groups,
        chosen_groups=config.integer("topk_group", 1, least=least, most=groups),
    )


def mixture(
    plan: Plan,
    x: Value,
    config: Config,
    weights: Weights,
    layer: str,
    namings: Sequence[ExpertNames],
    inner: int,
    rule: RouterRule | None = None,
    *,
    function: Function | Callable[[Plan, Value], Value] | None = None,
    gated: bool = True,
    bias: bool = False,
    router_input: Value | None = None,
) -> Value:
    """Append the routed experts of a layer such as "model.layers.3", in whichever naming the weights have.

    `function` is the activation, by default that of hidden_act. A callable plans it from the fused first product.
    """
    found = [each for each in namings if each.is_in(weights, layer)]
    naming = max(found or namings, key=lambda each: each.has_orientation(weights, layer, x.width))
    count = read_expert_count(config)
    chosen, block = config.integer("num_experts_per_tok", most=count), naming.block_of(layer)
    expert = _Expert(
        block, naming, count, inner, function or parts.read_function(config, "hidden_act", "silu"), gated, bias
    )
    # Without the first expert loading fails there, so a wrong config cannot make us plan a million.
    experts = [Plan.mapping(x.width, partial(expert.build, number)) for number in range(count if found else 1)]
    router = Linear(f"{block}.{naming.router}", "router", count, (router_input or x).width, bias)
    inputs = [x, router_input] if router_input else [x]
    return plan.mix(inputs, f"{block}.experts", router, experts, chosen, rule or RouterRule())


def deepseek_mixture(
    plan: Plan, x: Value, config: Config, weights: Weights, layer: str, rule: RouterRule | None = None
) -> Value:
    """Append DeepSeek V3's routed and shared experts, which GLM-4.5 has too."""
    inner = config.integer("moe_intermediate_size")
    rule = rule or read_grouped_rule(config, f"{layer}.mlp.gate.e_score_correction_bias")
    routed = mixture(plan, x, config, weights, layer, usual_names(), inner, rule)
    if not (shared := config.integer("n_shared_experts", 1, least=0, most=MAX_EXPERTS)):
        return routed
    function = parts.read_function(config, "hidden_act", "silu")
    return plan.add(routed, parts.gated_mlp(plan, x, f"{layer}.mlp.shared_experts", shared * inner, function))


@dataclass(frozen=True)
class _Expert:
    block: str
    naming: ExpertNames
    count: int
    inner: int
    function: Function | Callable[[Plan, Value], Value]
    gated: bool
    bias: bool

    def build(self, number: int, plan: Plan, x: Value) -> None:
        *firsts, last = self.naming.matrices
        linear, inner = partial(self._linear, number), self.inner
        if callable(self.function):
            hidden = self.function(plan, plan.linear(x, linear(firsts[0], "up", 2 * inner, x.width)))
        elif self.gated and len(firsts) == 1:
            fused = plan.linear(x, linear(firsts[0], "up", 2 * inner, x.width, 2))
            hidden = plan.activate(self.function, *fused.split(inner, inner))
        else:
            roles: list[Role] = ["gate", "up"] if self.gated else ["up"]
            linears = [linear(name, role, inner, x.width) for name, role in zip(firsts, roles, strict=True)]
            hidden = plan.activate(self.function, *plan.project(x, *linears))
        plan.linear(hidden, linear(last, "down", x.width, inner))

    def _linear(self, number: int, name: str, role: Role, outputs: int, inputs: int, sections: int = 1) -> Linear:
        if not self.naming.stacked:
            return Linear(f"{self.block}.experts.{number}.{name}", role, outputs, inputs, self.bias)
        stack = Stack(f"{self.block}.{name}", self.count, number)
        own = f"{stack.tensor.removesuffix('.weight')}.{number}"
        return Linear(own, role, outputs, inputs, self.bias, self.naming.transposed, sections, stack)
