"""A potential's errors on labelled structures."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.stress import full_3x3_to_voigt_6_stress

from taut.errors import InputError, TautWarning
from taut.potential.calculator import volume_of
from taut.potential.charge_state import state_of
from taut.potential.evaluator import Evaluator
from taut.potential.labels import LabelReader, Labels, check_named_keys
from taut.potential.model import State
from taut.potential.structures import read_frames

COMPONENTS = ("xx", "yy", "zz", "yz", "xz", "xy")
UNITS = {"energy": "eV/atom", "forces": "eV/Å", "stress": "eV/Å³"}
# For people: a factor from the units above, and its name.
SHOWN = {"energy": (1e3, "meV/atom"), "forces": (1e3, "meV/Å"), "stress": (1 / units.GPa, "GPa")}


@dataclass(frozen=True)
class Scored:
    numbers: np.ndarray
    pairs: dict[str, tuple[np.ndarray, np.ndarray]]  # Labelled and predicted rows, for each kind that the frame has.


@dataclass(frozen=True)
class Comparison:
    labelled: np.ndarray
    predicted: np.ndarray

    def errors(self) -> dict[str, float]:
        return error_sizes(self.predicted - self.labelled)


@dataclass(frozen=True)
class Scores:
    scored: list[Scored]
    comparisons: dict[str, Comparison]  # Only the kinds that some frame has.
    keys: dict[str, Counter[str]] = field(default_factory=dict)  # By kind: how many frames had it under each key.

    @classmethod
    def of(cls, scored: list[Scored]) -> "Scores":
        pairs = {kind: [frame.pairs[kind] for frame in scored if kind in frame.pairs] for kind in UNITS}
        return cls(
            scored,
            {
                kind: Comparison(*map(np.concatenate, zip(*found, strict=True)))
                for kind, found in pairs.items()
                if found
            },
        )

    def shifted_energy(self) -> dict[str, float] | None:
        """Errors after the best shift for each element, by which DFT codes differ. None with too few frames."""
        compositions = [Counter(frame.numbers.tolist()) for frame in self.scored if "energy" in frame.pairs]
        elements = sorted(set().union(*compositions))
        if not compositions or len(compositions) < 5 * len(elements):
            return None
        shares = np.array([[counts[element] / counts.total() for element in elements] for counts in compositions])
        differences = self.comparisons["energy"].predicted - self.comparisons["energy"].labelled
        return error_sizes(differences - shares @ np.linalg.lstsq(shares, differences)[0])

    def stress_slopes(self) -> dict[str, float | None]:
        """Predicted against labelled; None where the labels are all zero."""
        if (stress := self.comparisons.get("stress")) is None:
            return {}
        return {
            name: float(labelled @ predicted / (labelled @ labelled)) if np.abs(labelled).max() > 1e-7 else None
            for name, labelled, predicted in zip(COMPONENTS, stress.labelled.T, stress.predicted.T, strict=True)
        }

    def data(self) -> dict[str, Any]:
        data: dict[str, Any] = {"frames": len(self.scored), "atoms": sum(len(frame.numbers) for frame in self.scored)}
        data |= dict.fromkeys(UNITS)
        extras: dict[str, dict[str, Any]] = {
            "energy": {"shifted": self.shifted_energy()},
            "stress": {"slopes": self.stress_slopes()},
        }
        for kind, comparison in self.comparisons.items():
            counts = {"unit": UNITS[kind], "frames": self.keys[kind].total(), "keys": dict(self.keys[kind])}
            data[kind] = comparison.errors() | counts | extras.get(kind, {})
        return data


def error_sizes(differences: np.ndarray) -> dict[str, float]:
    sizes = np.abs(differences)
    return {"mae": float(sizes.mean()), "rmse": float(np.sqrt((sizes**2).mean())), "max": float(sizes.max())}


def describe_errors(kind: str, errors: dict[str, float]) -> str:
    factor, unit = SHOWN[kind]
    return ", ".join(f"{name.upper()} {errors[name] * factor:,.4g}" for name in ("mae", "rmse")) + f" {unit}"


def score_frame(evaluator: Evaluator, atoms: Atoms, labels: Labels, state: State) -> Scored:
    result, pairs = evaluator(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, state), {}
    if labels.energy is not None:
        pairs["energy"] = np.array([labels.energy / len(atoms)]), np.array([result.energy / len(atoms)])
    if labels.forces is not None:
        pairs["forces"] = labels.forces, result.forces
    if labels.stress is not None:
        pairs["stress"] = np.array([labels.stress]), full_3x3_to_voigt_6_stress(result.virial[None]) / -volume_of(atoms)
    return Scored(atoms.numbers, pairs)


def score(
    evaluator: Evaluator,
    path: Path,
    *,
    kind: str | None = None,
    keys: dict[str, str] | None = None,
    charge: int | None = None,
    multiplicity: int | None = None,
) -> Scores:
    reader, scored = LabelReader(keys or {}), []
    for index, atoms in enumerate(read_frames(path, kind)):
        try:
            state = state_of(evaluator.model.architecture, atoms, charge, multiplicity)
            scored.append(score_frame(evaluator, atoms, reader.read(atoms), state))
        except InputError as problem:
            raise InputError(f"Frame {index} of {path}: {problem}") from None
    check_named_keys(reader.chosen, reader.seen, path)
    reader.check(path)
    scores = Scores(scored, Scores.of(scored).comparisons, reader.used)
    slopes = scores.stress_slopes()
    if odd := [f"{name} {slope:.2g}" for name, slope in slopes.items() if slope is not None and not 0.5 < slope < 2]:
        warnings.warn(
            f"Predicted stress does not follow the labels: the slope should be near 1, and is {', '.join(odd)}. Check "
            "that the labels are in eV/Å³, with tension positive, in the order xx yy zz yz xz xy.",
            TautWarning,
            stacklevel=2,
        )
    return scores
