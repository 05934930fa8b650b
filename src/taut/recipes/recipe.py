"""A recipe says which method each matrix of a model gets."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from taut.errors import InputError, TautWarning
from taut.fit.allocation import allocate_bits
from taut.fit.export_grids import SteppedBlocks
from taut.fit.method import Method
from taut.fit.rotated import Rotated
from taut.fit.trellis import Trellis
from taut.graph.values import Linear, Role
from taut.recipes.assignment import Assignment, Inventory
from taut.recipes.rewrites import Rewrite
from taut.recipes.settings import check_settings, settings_of, with_settings

TABLES: tuple[Role, ...] = ("embedding", "position", "head")
_TABLE_METHOD = Rotated(8, calibrated=False)
TOWER_SPARE_BITS = 2  # A wrapper's towers are not calibrated, so they get this many bits more than its text model.

# Each role causes this share of a model's KL when all have the same width, as measured on SmolLM2.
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
# A trellis gives its rows their own widths, which halves the loss of queries and keys.
_TRELLIS_LOSS_SHARES: dict[Role, float] = _LOSS_SHARES | {"query": 0.022, "key": 0.025, "qkv": 0.17, "output": 0.065}


def tower_method(bits: int) -> Rotated:
    return Rotated(min(8, max(2, bits)), calibrated=False)


@dataclass(frozen=True)
class Rule:
    layers: str  # This shell pattern selects matrices by name.
    recipe: "Recipe | None"  # Without one, the settings change the method that a matrix has so far.
    settings: Mapping[str, Any]

    def matches(self, names: Iterable[str]) -> bool:
        return any(fnmatchcase(name, self.layers.removesuffix(".weight")) for name in names)

    def select(self, linears: Iterable[Linear], inventory: Inventory) -> list[str]:
        return [w.name for w in linears if self.matches([w.name, *inventory.other_names.get(w.name, ())])]

    def method_for(self, role: Role, so_far: Method) -> Method:
        method = self.recipe.by_role.get(role, self.recipe.method) if self.recipe else so_far
        check_settings(self.settings, settings_of(method))
        return with_settings(method, self.settings)


@dataclass(frozen=True)
class Recipe:
    name: str
    use_when: str
    method: Method  # The matrices of the transformer blocks get this method.
    source: str = ""  # Names the published method, and says where this departs from it.
    by_role: Mapping[Role, Method] = field(default_factory=dict)  # Tables get 8 bits unless they are named here.
    spare_bits: float = 0.0  # These extra bits per weight go to the matrices where they remove the most error.
    rules: tuple[Rule, ...] = ()  # They apply in order.
    rewrite: Rewrite | None = None
    for_bands: Method | None = None  # If given, this is for the matrices that are only some rows of a stored layer.

    def method_for(self, role: Role) -> Method:
        return self.by_role.get(role, _TABLE_METHOD if role in TABLES else self.method)

    def settings(self) -> dict[str, Any]:
        blocks = [method for role, method in self.by_role.items() if role not in TABLES]
        return settings_of(self.method, *blocks, *filter(None, [self.rewrite]))

    def assign(self, inventory: Inventory) -> Assignment:
        linears = inventory.linears()
        methods = {name: self.method_for(linear.role) for name, linear in linears.items()}
        if self.for_bands:
            methods |= {name: self.for_bands for name, linear in linears.items() if linear.band}
        if self.spare_bits and isinstance(self.method, Rotated | SteppedBlocks | Trellis):
            methods |= _spend_spare_bits(inventory.families, self.method, self.spare_bits)
        towers = {linear.name: self._tower_method() for linear in inventory.towers}
        for rule in self.rules:
            matched, in_towers = rule.select(linears.values(), inventory), rule.select(inventory.towers, inventory)
            if not matched and not in_towers:
                examples = ", ".join(list(linears)[:4])
                raise InputError(
                    f"The rule for {rule.layers!r} in {self.name} matches no matrix. Their names are like {examples}. "
                    "Correct the pattern; * stands for any text."
                )
            for name in (*matched, *in_towers):
                chosen, role = (methods, linears[name].role) if name in linears else (towers, "other")
                try:
                    chosen[name] = rule.method_for(role, chosen[name])
                except ValueError as problem:
                    if matched and chosen is towers:
                        continue  # The settings are those of the text model's method, which the towers do not have.
                    raise InputError(
                        f"The rule for {rule.layers!r} in {self.name} does not suit {name}: {problem}. "
                        "Correct the rule."
                    ) from None
        for name in inventory.looked_up:
            if not methods[name].allows_look_up:
                raise InputError(
                    f"{self.name} gives the embedding {name} a format whose rows cannot be looked up. "
                    "Add a last rule that gives it a plain number format, such as q8."
                )
        return Assignment(self.name, methods, self.rewrite, towers=towers)

    def _tower_method(self) -> Method:
        """Return the towers' method. A recipe that does not round its head does not round them either."""
        head = self.method_for("head")
        return head if head.is_exact else tower_method(math.ceil(self.method.rough_bits) + TOWER_SPARE_BITS)


def warn_of_fallbacks(methods: Mapping[str, Method], linears: Mapping[str, Linear]) -> None:
    """Warn if some matrices get another format because their method's blocks do not divide their rows."""
    pairs = ((method, method.for_inputs(linears[name].inputs)) for name, method in methods.items())
    if counts := Counter(f"{other} in place of {method}" for method, other in pairs if other != method):
        listed = "; ".join(f"{count} get {change}" for change, count in counts.items())
        warnings.warn(
            f"The rows of some matrices are not whole blocks of their format: {listed}.", TautWarning, stacklevel=3
        )


def _spend_spare_bits(
    families: Sequence[Sequence[Linear]], method: Rotated | SteppedBlocks | Trellis, spare: float
) -> dict[str, Method]:
    members = {family[0].name: family for family in families if method.for_inputs(family[0].inputs) == method}
    sizes, losses, is_trellis = {}, {}, isinstance(method, Trellis)
    for role, share in (_TRELLIS_LOSS_SHARES if is_trellis else _LOSS_SHARES).items():
        layers = [family for family in members.values() if family[0].role == role]
        for index, (first, *others) in enumerate(layers):
            sizes[first.name] = (1 + len(others)) * first.outputs * first.inputs
            # A whole bit removes more error in late layers. A trellis's quarters are best spread over all of them.
            losses[first.name] = share * (1 if is_trellis else 1 + index / len(layers))
    if isinstance(method, Trellis):
        widths = allocate_bits(sizes, losses, max(2.0, method.bits - 1), method.bits + spare, step=0.25)
    else:
        widths = allocate_bits(sizes, losses, method.bits, method.bits + spare, method.widths[-1])
    return {w.name: with_settings(method, {"bits": bits}) for name, bits in widths.items() for w in members[name]}
