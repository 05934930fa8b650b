"""Recipes: which grid each matrix gets, and how its codes are chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from taut.errors import InputError
from taut.formats.grouped import Grid
from taut.lm.plan import Linear, Role

# Near the Lloyd-Max levels of a normal distribution, which is what weights look like after a Hadamard transform.
# They lean a little to one side, so that a negative scale gives the search a different grid to try.
GAUSSIAN_LEVELS = {
    2: (-64, -22, 12, 52),
    3: (-64, -39, -22, -8, 5, 18, 33, 54),
    4: (-64, -50, -40, -31, -24, -17, -11, -5, 2, 8, 14, 21, 28, 37, 47, 61),
}


@dataclass(frozen=True)
class Recipe:
    """Channel scaling and a block Hadamard transform, then GPTQ error feedback (Frantar et al., 2022).

    Unlike the paper, columns are sorted only within and by whole groups, the levels need not be evenly spaced,
    and a group's scale is chosen by running the feedback once for each candidate.
    """

    name: str
    use_when: str
    bits: int
    role_bits: Mapping[Role, int] = field(default_factory=dict)  # For the matrices that differ.
    group: int = 128
    block: int = 128
    scale_tries: int = 16
    damping: float = 0.03
    slope: float = 0.7
    tied_damping: float = 0.5  # A tied head is also an embedding, whose lookups want plain closeness.
    token_cap: float = 3.0

    def grid(self, linear: Linear) -> Grid:
        bits = self.role_bits.get(linear.role, self.bits)
        return Grid(bits, self.group, GAUSSIAN_LEVELS.get(bits, ()))


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            "q2", "Nothing larger fits; expect a clear loss.", 2, {"value": 4, "head": 4, "embedding": 3, "position": 8}
        ),
        Recipe("q3", "q4 does not fit in memory.", 3, {"value": 4, "head": 5, "embedding": 4, "position": 8}),
        Recipe(
            "q4", "The default: the best trade of size, speed and quality.", 4, {"value": 5, "head": 6, "position": 8}
        ),
        Recipe("q5", "A fifth more bytes are worth a quarter of the error.", 5, {"value": 6, "head": 7, "position": 8}),
        Recipe("q6", "The loss should be hard to measure.", 6, {"value": 7, "head": 8, "position": 8}),
        Recipe("q7", "Between q6 and q8.", 7, {"value": 8, "head": 8, "position": 8}),
        Recipe("q8", "Half the size of BF16, and as close to it as codes get.", 8),
    )
}
DEFAULT_RECIPE = "q4"


def find_recipe(name: object) -> Recipe:
    if not isinstance(name, str) or name.lower() not in RECIPES:
        raise InputError(f"There is no recipe {name!r}. Choose one of {', '.join(RECIPES)}.")
    return RECIPES[name.lower()]
