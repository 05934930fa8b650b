"""Recipes: which grid each matrix gets, and how its codes are chosen."""

from dataclasses import dataclass

from taut.errors import InputError
from taut.fit.allocation import allocate_bits
from taut.formats.grouped import Grid
from taut.lm.plan import Plan, Role

# Near the Lloyd-Max levels of a normal distribution, which is what weights look like after a Hadamard transform.
# They lean a little to one side, so that a negative scale gives the search a different grid to try.
GAUSSIAN_LEVELS = {
    2: (-64, -22, 12, 52),
    3: (-64, -39, -22, -8, 5, 18, 33, 54),
    4: (-64, -50, -40, -31, -24, -17, -11, -5, 2, 8, 14, 21, 28, 37, 47, 61),
}

# The share of a model's KL that comes from each role when all have the same width, as measured on SmolLM2.
_LOSS_SHARES: dict[Role, float] = {
    "query": 0.05,
    "key": 0.045,
    "value": 0.125,
    "qkv": 0.22,
    "output": 0.05,
    "gate": 0.2,
    "up": 0.2,
    "down": 0.33,
}


@dataclass(frozen=True)
class Recipe:
    """Channel scaling and a block Hadamard transform, then GPTQ error feedback (Frantar et al., 2022).

    Unlike the paper, columns are sorted only within and by whole groups, the levels need not be evenly spaced,
    and a group's scale is chosen by running the feedback once for each candidate.
    """

    name: str
    bits: int
    head_bits: int
    embedding_bits: int  # When it is not also the head.
    spare_bits: float = 0.2  # For each weight of the blocks, spent on the matrices where a bit buys the most.
    group: int = 128
    block: int = 128
    scale_tries: int = 16
    damping: float = 0.03
    tied_damping: float = 0.5  # A tied head is also an embedding, whose lookups want plain closeness.
    token_cap: float = 3.0

    def grid(self, bits: int) -> Grid:
        return Grid(bits, self.group, GAUSSIAN_LEVELS.get(bits, ()))

    def grids(self, plan: Plan) -> dict[str, Grid]:
        linears = plan.linears().values()
        tables = {"head": self.head_bits, "embedding": self.embedding_bits, "position": 8}
        sizes, losses = {}, {}
        for role, share in _LOSS_SHARES.items():
            layers = [linear for linear in linears if linear.role == role]
            for index, linear in enumerate(layers):
                sizes[linear.name] = linear.outputs * linear.inputs
                losses[linear.name] = share * (1 + index / len(layers))  # A bit buys more in late layers.
        bits = allocate_bits(sizes, losses, self.bits, self.bits + self.spare_bits)
        return {linear.name: self.grid(tables.get(linear.role) or bits[linear.name]) for linear in linears}


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("q2", 2, head_bits=4, embedding_bits=3),
        Recipe("q3", 3, head_bits=4, embedding_bits=4),
        Recipe("q4", 4, head_bits=5, embedding_bits=4),
        Recipe("q5", 5, head_bits=6, embedding_bits=5),
        Recipe("q6", 6, head_bits=7, embedding_bits=6),
        Recipe("q7", 7, head_bits=8, embedding_bits=7),
        Recipe("q8", 8, head_bits=8, embedding_bits=8),
    )
}
DEFAULT_RECIPE = "q4"


def find_recipe(name: object) -> Recipe:
    if not isinstance(name, str) or name.lower() not in RECIPES:
        raise InputError(f"There is no recipe {name!r}. Choose one of {', '.join(RECIPES)}.")
    return RECIPES[name.lower()]
