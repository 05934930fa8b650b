"""Define the hyperparameters of a DPA4C model (Li et al., arXiv:2608.19041), and the shapes of its weights."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

from ase.data import chemical_symbols

# Maps the channel count to the number of channels that degrees 1 and 2 keep.
_ANGULAR_CHANNELS = {8: (4, 4), 16: (4, 4), 32: (8, 4), 64: (8, 4), 128: (16, 8)}
# These triples of degrees couple to an invariant. The sign makes its first coefficient positive.
TRIPLE_SIGNS = {
    (1, 1, 2): -1,
    (1, 2, 3): 1,
    (1, 3, 4): 1,
    (2, 2, 2): -1,
    (2, 2, 4): 1,
    (2, 3, 3): -1,
    (2, 4, 4): -1,
    (3, 3, 4): 1,
    (4, 4, 4): 1,
}
# Each variant sets the channels, the highest degree (lmax), the radial modes and the width of three hidden layers.
VARIANTS = {
    "nano": (8, 2, 0, 96),
    "mini": (32, 2, 0, 192),
    "neo": (64, 2, 0, 256),
    "air": (64, 3, 4, 256),
    "plus": (128, 3, 4, 384),
}
CHARGES, MULTIPLICITIES = range(-100, 100), range(100)
MAX_MODES, MAX_BASIS, MAX_LAYERS, MAX_WIDTH = 31, 1024, 64, 16384
OPTIONAL = (".gain", "closest")

Triple = tuple[int, int, int]


def _is_int_in(value: object, allowed: range) -> bool:
    return type(value) is int and value in allowed


def gate_width(inputs: int) -> int:
    return 8 * math.ceil(inputs / 3)


@dataclass(frozen=True)
class Architecture:
    """The hyperparameters of a model.

    The constructor raises ValueError, naming the field, for anything that taut does not run.
    """

    elements: tuple[str, ...]
    cutoff: float
    channels: int
    degree: int
    modes: int
    basis: str
    basis_size: int
    hidden: tuple[int, ...]
    activation: str
    charge_state: bool = False
    default_state: tuple[int, int] | None = None  # Holds the charge and the multiplicity.
    floor: float = 0.0  # If set, shorter distances are smoothly clamped to this before the radial network.

    def __post_init__(self) -> None:
        def expect(field: str, holds: bool, expected: str) -> None:
            if not holds:
                raise ValueError(f"{field} is {getattr(self, field)!r:.200}, and taut takes {expected}")

        symbols = self.elements
        known = isinstance(symbols, tuple) and all(symbol in chemical_symbols[1:] for symbol in symbols)
        expect("elements", known and 0 < len(set(symbols)) == len(symbols), "distinct chemical symbols")
        expect("cutoff", type(self.cutoff) in (int, float) and 1 <= self.cutoff <= 30, "one length from 1 to 30 Å")
        expect("channels", type(self.channels) is int and self.channels in _ANGULAR_CHANNELS, "8, 16, 32, 64 or 128")
        expect("degree", _is_int_in(self.degree, range(2, 5)), "2, 3 or 4")
        expect("modes", _is_int_in(self.modes, range(MAX_MODES + 1)), f"0 to {MAX_MODES}")
        expect("basis", self.basis in ("bessel", "gaussian"), "bessel or gaussian")
        expect("basis_size", _is_int_in(self.basis_size, range(1, MAX_BASIS + 1)), f"1 to {MAX_BASIS}")
        valid = isinstance(self.hidden, tuple) and all(
            _is_int_in(size, range(1, MAX_WIDTH + 1)) for size in self.hidden
        )
        expect("hidden", valid and 0 < len(self.hidden) <= MAX_LAYERS, f"1 to {MAX_LAYERS} widths up to {MAX_WIDTH}")
        expect("activation", self.activation in ("silu", "tanh"), "silu or tanh")
        expect("floor", type(self.floor) in (int, float) and 0 <= self.floor < self.cutoff, "a length below the cutoff")
        expect("charge_state", type(self.charge_state) is bool, "true or false")
        match self.default_state:
            case tuple((charge, multiplicity)) if _is_int_in(charge, CHARGES) and _is_int_in(
                multiplicity, MULTIPLICITIES
            ):
                pass
            case other:
                expect("default_state", other is None, "a charge from -100 to 99 and a multiplicity from 0 to 99")

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Architecture":
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
        }
        return cls(**values)

    @classmethod
    def of_variant(cls, name: str, elements: tuple[str, ...]) -> "Architecture":
        channels, degree, modes, width = VARIANTS[name]
        return cls(elements, 6.0, channels, degree, modes, "bessel", 16, (width,) * 3, "silu")

    @property
    def variant(self) -> str | None:
        sizes = (self.channels, self.degree, self.modes, self.hidden)
        return next((name for name, (*rest, width) in VARIANTS.items() if (*rest, (width,) * 3) == sizes), None)

    @property
    def floor_width(self) -> float:
        return max(0.05, 0.05 * self.floor)

    @property
    def degrees(self) -> range:
        return range(1, self.degree + 1)

    def channels_of(self, degree: int) -> int:
        return (self.channels, *_ANGULAR_CHANNELS[self.channels], 1, 1)[degree]

    def probes_of(self, degree: int) -> int:
        return {1: self.channels_of(2), 2: 2}.get(degree, 1)

    def bispectrum(self) -> list[tuple[Triple, Triple, float]]:
        """Return the degrees, probes and weight of each bispectrum entry, in the descriptor's order."""
        entries = []
        for degrees in (triple for triple in TRIPLE_SIGNS if triple[2] <= self.degree):
            for a, b, c in itertools.product(*(range(self.probes_of(degree)) for degree in degrees)):
                factors = list(zip(degrees, (a, b, c), strict=True))
                if factors == sorted(factors):
                    orders = {
                        order for order in itertools.permutations(factors) if next(zip(*order, strict=True)) == degrees
                    }
                    entries.append((degrees, (a, b, c), math.sqrt(len(orders))))
        return entries

    @functools.cached_property
    def invariants(self) -> int:
        """Count the descriptor's entries that depend on the neighbours. The centre's embedding follows them."""
        gram = sum(math.comb(self.channels_of(degree) + 1, 2) for degree in self.degrees)
        return self.channels + gram + len(self.bispectrum()) + self.probes_of(1) * self.probes_of(2) + 2

    @property
    def layer_sizes(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise((self.invariants + self.channels, *self.hidden)))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return each weight's shape, with matrices as [input][output]. Names that end in OPTIONAL may be absent."""
        count, width, descriptor = len(self.elements), self.channels, self.invariants + self.channels
        radial, pair = gate_width(width), gate_width(2 * width)
        shapes: dict[str, tuple[int, ...]] = {
            "embedding": (count, width),
            "frequencies": (self.basis_size,),
            "radial.hidden": (self.basis_size, 2 * radial),
            "radial.channels": (radial, width),
            "pair.hidden": (2 * width, 2 * pair),
            "pair.output": (pair, (2 + self.modes) * width),
            "mean": (descriptor,),
            "stddev": (descriptor,),
            "output.weight": (self.hidden[-1],),
            "output.bias": (1,),
            "fitted_energies": (count,),
            "reference_energies": (count,),
            "closest": (count, count),
        }
        if self.modes:
            shapes["radial.modes"] = (radial, self.modes)
        for degree in (1, 2):
            channels, probes = self.channels_of(degree), self.probes_of(degree)
            shapes[f"mixing.{degree}"] = (channels, channels)
            if probes != channels:
                shapes[f"probes.{degree}"] = (channels, probes)
        for index, (inputs, outputs) in enumerate(self.layer_sizes):
            shapes[f"layers.{index}.weight"] = (inputs, outputs)
            shapes[f"layers.{index}.bias"] = shapes[f"layers.{index}.gain"] = (outputs,)
        if self.charge_state:
            shapes |= {
                "state.charges": (len(CHARGES), width),
                "state.multiplicities": (len(MULTIPLICITIES), width),
                "state.hidden": (2 * width, 2 * radial),
                "state.output": (radial, width + 2 * pair),
            }
        return shapes

    def operations(self, edges: float) -> float:
        """Count the floating-point operations for one atom's energy and forces, from the model's formulas."""
        angular = sum((2 * degree + 1) * self.channels_of(degree) for degree in self.degrees)
        each_edge = 39 * self.channels + 6 * angular + 5 * self.channels_of(1) + 130
        each_edge += (28 + 6 * self.channels) * self.modes + 65 * (self.degree - 2)
        network = sum(inputs * outputs for inputs, outputs in self.layer_sizes) + self.hidden[-1]
        return edges * each_edge + 4 * network
