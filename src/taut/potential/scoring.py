"""A potential's errors on labelled structures."""

import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase import units
from ase.stress import full_3x3_to_voigt_6_stress

from taut.errors import InputError, TautWarning
from taut.potential.calculator import state_of, volume_of
from taut.potential.evaluator import Evaluator
from taut.potential.labels import LabelReader
from taut.potential.structures import read_frames

COMPONENTS = ("xx", "yy", "zz", "yz", "xz", "xy")
UNITS = {"energy": "eV/atom", "forces": "eV/Å", "stress": "eV/Å³"}
# For people: a factor from the units above, and its name.
SHOWN = {"energy": (1e3, "meV/atom"), "forces": (1e3, "meV/Å"), "stress": (1 / units.GPa, "GPa")}


@dataclass(frozen=True)
class Comparison:
    labelled: np.ndarray
    predicted: np.ndarray
    keys: dict[str, int]  # How many frames had the label under each.

    def errors(self) -> dict[str, float]:
        return _errors(self.predicted - self.labelled)


@dataclass(frozen=True)
class Scores:
    frames: int
    atoms: int
    comparisons: dict[str, Comparison]  # Only the kinds that some frame has.
    shifted_energy: (
        dict[str, float] | None
    )  # Errors after a best shift for each element, where the frames outnumber those.
    stress_slopes: dict[str, float | None]  # Predicted against labelled; None where the labels are all zero.

    def data(self) -> dict[str, Any]:
        data: dict[str, Any] = {"frames": self.frames, "atoms": self.atoms} | dict.fromkeys(UNITS)
        extras: dict[str, dict[str, Any]] = {
            "energy": {"shifted": self.shifted_energy},
            "stress": {"slopes": self.stress_slopes},
        }
        for kind, comparison in self.comparisons.items():
            counts = {"unit": UNITS[kind], "frames": sum(comparison.keys.values()), "keys": comparison.keys}
            data[kind] = comparison.errors() | counts | extras.get(kind, {})
        return data


def _errors(differences: np.ndarray) -> dict[str, float]:
    sizes = np.abs(differences)
    return {"mae": float(sizes.mean()), "rmse": float(np.sqrt((sizes**2).mean())), "max": float(sizes.max())}


def score(
    evaluator: Evaluator,
    path: Path,
    *,
    kind: str | None = None,
    keys: dict[str, str] | None = None,
    charge: int | None = None,
    multiplicity: int | None = None,
) -> Scores:
    reader, frames, total_atoms, compositions = LabelReader(keys or {}), 0, 0, []
    pairs: dict[str, list[tuple[Any, Any]]] = {name: [] for name in UNITS}
    for frames, atoms in enumerate(read_frames(path, kind), 1):
        try:
            if not len(atoms):
                raise InputError("It has no atoms. Remove it.")
            labels = reader.read(atoms)
            state = state_of(evaluator.model, atoms, charge, multiplicity)
            result = evaluator(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, state)
        except InputError as problem:
            raise InputError(f"Frame {frames - 1} of {path}: {problem}") from None
        total_atoms += len(atoms)
        if labels.energy is not None:
            pairs["energy"].append(([labels.energy / len(atoms)], [result.energy / len(atoms)]))
            compositions.append(Counter(atoms.numbers.tolist()))
        if labels.forces is not None:
            pairs["forces"].append((labels.forces, result.forces))
        if labels.stress is not None:
            pairs["stress"].append(([labels.stress], [full_3x3_to_voigt_6_stress(result.virial) / -volume_of(atoms)]))
    reader.check(path)

    comparisons = {
        name: Comparison(
            np.concatenate([a for a, _ in found]), np.concatenate([b for _, b in found]), dict(reader.used[name])
        )
        for name, found in pairs.items()
        if found
    }
    shifted = _shifted_errors(comparisons["energy"], compositions) if compositions else None
    slopes = _stress_slopes(comparisons["stress"]) if "stress" in comparisons else {}
    return Scores(frames, total_atoms, comparisons, shifted, slopes)


def _shifted_errors(energy: Comparison, compositions: list[Counter[int]]) -> dict[str, float] | None:
    """DFT codes differ by a constant for each element, which no force depends on."""
    elements = sorted(set().union(*compositions))
    if len(compositions) < 5 * len(elements):
        return None
    shares = np.array([[counts[element] / counts.total() for element in elements] for counts in compositions])
    differences = energy.predicted - energy.labelled
    return _errors(differences - shares @ np.linalg.lstsq(shares, differences)[0])


def _stress_slopes(stress: Comparison) -> dict[str, float | None]:
    slopes: dict[str, float | None] = {}
    for name, labelled, predicted in zip(COMPONENTS, stress.labelled.T, stress.predicted.T, strict=True):
        slopes[name] = float(labelled @ predicted / (labelled @ labelled)) if np.abs(labelled).max() > 1e-7 else None
    if odd := [f"{name} {slope:.2g}" for name, slope in slopes.items() if slope is not None and not 0.5 < slope < 2]:
        warnings.warn(
            f"Predicted stress does not follow the labels: the slope should be near 1, and is {', '.join(odd)}. Check "
            "that the labels are in eV/Å³, with tension positive, in the order xx yy zz yz xz xy.",
            TautWarning,
            stacklevel=2,
        )
    return slopes
