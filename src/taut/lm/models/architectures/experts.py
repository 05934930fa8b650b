"""Plan a mixture-of-experts layer, under any of the tensor names that checkpoints give it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from taut.graph.plan import Plan
from taut.graph.steps import Function
from taut.graph.values import Linear, Role, Stack, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.config import Config

MAX_EXPERTS = 1024


@dataclass(frozen=True)
class ExpertNames:
    """The names under which one kind of checkpoint stores a layer's experts."""

    block: str
    router: str
    # Names each expert's gate, up and down matrix, or else two stacks over all experts: gate above up, and down.
    matrices: tuple[str, ...]

    def is_in(self, weights: Weights, layer: str) -> bool:
        if len(self.matrices) == 2:
            return weights.has_stack(f"{layer}.{self.block}.{self.matrices[0]}")
        return weights.has_matrix(f"{layer}.{self.block}.experts.0.{self.matrices[0]}")


def read_expert_count(config: Config, least: int = 1) -> int:
    key = "num_experts" if config.has("num_experts") else "num_local_experts"
    return config.integer(key, least=least, most=MAX_EXPERTS)


def mixture(
    plan: Plan,
    x: Value,
    config: Config,
    weights: Weights,
    layer: int,
    namings: Sequence[ExpertNames],
    inner: int,
    *,
    normalized: bool = True,
) -> Value:
    count, function = read_expert_count(config), parts.read_function(config, "hidden_act", "silu")
    naming = next((each for each in namings if each.is_in(weights, f"model.layers.{layer}")), namings[0])
    block = f"model.layers.{layer}.{naming.block}"
    if not naming.is_in(weights, f"model.layers.{layer}"):
        count = 1  # Loading will fail at the first expert, so a wrong config cannot make us plan a million.
    build = partial(_expert, block, naming.matrices, count, inner, function)
    experts = [Plan.mapping(x.width, partial(build, number)) for number in range(count)]
    chosen = config.integer("num_experts_per_tok", most=read_expert_count(config))
    router = Linear(f"{block}.{naming.router}", "router", count, x.width)
    return plan.mix(x, f"{block}.experts", router, experts, chosen, normalized=normalized)


def _expert(
    block: str, names: tuple[str, ...], count: int, inner: int, function: Function, number: int, plan: Plan, x: Value
) -> None:
    def linear(name: str, role: Role, outputs: int, inputs: int, sections: int = 1) -> Linear:
        if len(names) == 3:
            return Linear(f"{block}.experts.{number}.{name}", role, outputs, inputs)
        stack = Stack(f"{block}.{name}", count, number)
        return Linear(
            f"{stack.tensor.removesuffix('.weight')}.{number}", role, outputs, inputs, sections=sections, stack=stack
        )

    if len(names) == 3:
        halves = [*plan.project(x, linear(names[0], "gate", inner, x.width), linear(names[1], "up", inner, x.width))]
    else:
        halves = plan.linear(x, linear(names[0], "up", 2 * inner, x.width, 2)).split(inner, inner)
    plan.linear(plan.activate(function, *halves), linear(names[-1], "down", x.width, inner))
