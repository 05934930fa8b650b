"""Work out the shapes of a model's matrices before its weights are here."""

import contextlib
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from taut.errors import ModelError
from taut.graph.plan import Plan
from taut.graph.values import Linear, Role
from taut.graph.weights import Weights
from taut.lm.models.architectures import build_plan
from taut.lm.models.source import read_config
from taut.lm.state.layout import Layout
from taut.recipes.assignment import Inventory
from taut.store.checkpoint import Checkpoint

USUAL_CONTEXT = 4096  # A model fits in memory if it does so with a conversation of this many tokens.
Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Outline:
    """What the size of a compressed model, and the work to make it, depend on."""

    inventory: Inventory
    context: int
    cache_bytes_per_token: int
    values_per_token: int  # A backward pass keeps this many activations.
    other_weights: int = 0  # These are in no matrix of the text model, as a wrapper's towers are not.
    shares: Mapping[str, float] = field(default_factory=dict)  # Gives the share of tokens that reach an expert.
    is_guessed: bool = False  # Only the number of weights was known.

    @property
    def linears(self) -> list[Linear]:
        return [*self.inventory.linears().values()]

    @property
    def weight_count(self) -> int:
        return sum(linear.outputs * linear.inputs for linear in self.linears) + self.other_weights


class _ShapesOnly(Weights):
    def same_matrix(self, first: str, second: str) -> bool:
        return self.stored_shape(f"{first}.weight") == self.stored_shape(f"{second}.weight")


def outline_of(folder: Path, shapes: Shapes, *, is_quantized: bool) -> Outline | None:
    """Outline the model whose config is in `folder`. Return None if the engine cannot plan it from these shapes."""
    blanks = {name: np.broadcast_to(np.float16(0), shape) for name, shape in shapes.items()}
    with contextlib.suppress(ModelError, ValueError), warnings.catch_warnings(action="ignore"):
        plan = build_plan(read_config(folder), _ShapesOnly(Checkpoint(folder, blanks)))
        stored = 0 if is_quantized else sum(map(math.prod, shapes.values()))
        return _of_plan(plan, stored)
    return None


def _of_plan(plan: Plan, stored_weights: int) -> Outline:
    shares = {w.name: step.chosen / len(step.experts) for step in plan.mixtures for w in step.expert_linears()}
    context = min(plan.context, USUAL_CONTEXT)
    return Outline(
        Inventory.of_plan(plan),
        context,
        Layout(plan.steps).bytes_for(context) // context,
        sum(value.width for step in plan.steps for value in step.outputs),
        max(0, stored_weights - sum(linear.outputs * linear.inputs for linear in plan.linears().values())),
        shares,
    )


def guessed_outline(weight_count: int) -> Outline:
    """Outline a dense transformer of ordinary proportions with about this many weights."""
    # A layer has 12 squares of the hidden size, and there is a layer for each 100 channels.
    hidden = 64 * max(1, round((100 * weight_count / 12) ** (1 / 3) / 64))
    count = max(1, round(weight_count / (12 * hidden**2)))
    inner = max(1, (weight_count // count - 4 * hidden**2) // (2 * hidden))
    shapes: dict[Role, tuple[int, int]] = {"qkv": (3 * hidden, hidden), "output": (hidden, hidden)}
    shapes |= {"up": (inner, hidden), "down": (hidden, inner)}
    groups = [[Linear(f"layers.{at}.{role}", role, *shape)] for at in range(count) for role, shape in shapes.items()]
    return Outline(Inventory(groups, (), groups), USUAL_CONTEXT, count * hidden, count * 18 * hidden, is_guessed=True)
