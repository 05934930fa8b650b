"""Describe a model's matrices, and the method that a recipe or a budget gives to each."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from taut.fit.method import Method
from taut.graph.plan import Plan
from taut.graph.steps import Embed, Project
from taut.graph.values import Linear
from taut.recipes.rewrites import Rewrite


@dataclass(frozen=True)
class Inventory:
    """The matrices of a model that may be compressed. This is all that a recipe knows about the model."""

    families: Sequence[Sequence[Linear]]  # A budget gives the matrices of one family the same width.
    looked_up: Collection[str]  # These matrices are also embedding tables.
    same_input: Sequence[Sequence[Linear]] = ()  # The matrices of one group are fitted together, with one transform.
    towers: Sequence[Linear] = ()  # These are a wrapper's other matrices. They are fitted without inputs.
    other_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # A rule may also name a matrix by these.

    @classmethod
    def of_plan(cls, plan: Plan) -> "Inventory":
        tables = [step.table.name for step in plan.steps if isinstance(step, Embed)]
        return cls(plan.families(), tables, [step.linears for step in plan.all_steps() if isinstance(step, Project)])

    def without(self, names: Collection[str]) -> "Inventory":
        def others(groups: Sequence[Sequence[Linear]]) -> list[list[Linear]]:
            return [rest for group in groups if (rest := [linear for linear in group if linear.name not in names])]

        tables = [name for name in self.looked_up if name not in names]
        return replace(self, families=others(self.families), looked_up=tables, same_input=others(self.same_input))

    def linears(self) -> dict[str, Linear]:
        return {linear.name: linear for family in self.families for linear in family}


@dataclass(frozen=True)
class Assignment:
    """A method for each matrix of one model. Recipes and budgets both resolve to this."""

    name: str  # The report shows this as the recipe.
    methods: Mapping[str, Method]
    rewrite: Rewrite | None = None
    max_bytes: int | None = None  # A budget promises that the folder takes no more.
    max_kl: float | None = None  # A budget promises that the report shows no more.
    towers: Mapping[str, Method] = field(default_factory=dict)  # A budget leaves these to the compressor.

    @property
    def is_exact(self) -> bool:
        return not self.rewrite and all(method.is_exact for method in self.methods.values())

    @property
    def is_budget(self) -> bool:
        return self.max_bytes is not None or self.max_kl is not None

    @property
    def needs_inputs(self) -> bool:
        return any(method.needs_inputs for method in self.methods.values())
