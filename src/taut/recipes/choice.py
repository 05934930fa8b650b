"""Read the user's choice of formats: a recipe, or a budget."""

import math
from dataclasses import dataclass
from fractions import Fraction

from taut.errors import InputError, check_number
from taut.recipes.file import find_recipe
from taut.recipes.recipe import Recipe
from taut.sizes import parse_size


@dataclass(frozen=True)
class Budget:
    """A limit on a folder's size, its bits per weight or its KL divergence. Exactly one field is set."""

    size: int | None = None
    bits: float | None = None
    max_kl: float | None = None

    @property
    def name(self) -> str:
        if self.size is not None:
            return f"size {self.size / 1e6:.10g}MB"
        return f"bits {self.bits:g}" if self.bits is not None else f"max-kl {self.max_kl:g}"

    def max_bytes(self, weight_count: int) -> int | None:
        return self.size if self.bits is None else math.floor(Fraction(self.bits) * weight_count / 8)


Choice = Recipe | Budget


def read_choice(recipe: object, size: object, bits: float | None, max_kl: float | None = None) -> Choice | None:
    """Return the one choice that is given, or None if there is none."""
    options = {"recipe": recipe, "size": size, "bits": bits, "max_kl": max_kl}
    given = [name for name, value in options.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} are given, and each decides the formats. Give only one.")
    if size is not None:
        return Budget(size=parse_size(size))
    if bits is not None:
        check_number("bits", bits, 0, 64, "for each weight")
        return Budget(bits=float(bits))
    if max_kl is not None:
        check_number("max_kl", max_kl, 0, 100, "nats")
        return Budget(max_kl=float(max_kl))
    return None if recipe is None else find_recipe(recipe)
