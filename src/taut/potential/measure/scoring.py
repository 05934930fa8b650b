"""Measure a potential's errors on labelled structures."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

from taut.errors import InputError, TautWarning
from taut.potential.data.cell import volume_of
from taut.potential.data.charge_state import state_of
from taut.potential.data.frame_names import Place, with_places
from taut.potential.data.labels import SHOWN as SHOWN
from taut.potential.data.labels import LabelReader, Labels, check_named_keys
from taut.potential.data.reference_energies import element_shares
from taut.potential.data.structures import read_frames
from taut.potential.measure.outliers import Outlier, Pairs, describe_outliers, find_outliers, frame_errors
from taut.potential.model import State
from taut.potential.runtime.evaluator import Evaluator

COMPONENTS = ("xx", "yy", "zz", "yz", "xz", "xy")
UNITS = {"energy": "eV/atom", "forces": "eV/Å", "stress": "eV/Å³"}


@dataclass(frozen=True)
class Scored:
    numbers: np.ndarray
    pairs: Pairs  # Holds labels and predictions, for each kind of label that the frame has.


@dataclass(frozen=True)
class Comparison:
    labelled: np.ndarray
    predicted: np.ndarray

    def errors(self) -> dict[str, float]:
        return error_sizes(self.predicted - self.labelled)


@dataclass(frozen=True)
class Scores:
    scored: list[Scored]
    comparisons: dict[str, Comparison]  # Has only the kinds of label that some frame has.
    keys: dict[str, Counter[str]] = field(default_factory=dict)  # Counts frames by kind of label and by key.
    places: list[Place] = field(default_factory=list)  # Gives each frame's file and index.
    outliers: list[Outlier] = field(default_factory=list)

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

    def without_outliers(self) -> "Scores":
        if not self.outliers:
            return self
        outlying = {(outlier.frame, outlier.kind) for outlier in self.outliers}
        return Scores.of(
            [
                Scored(frame.numbers, {kind: pair for kind, pair in frame.pairs.items() if (at, kind) not in outlying})
                for at, frame in enumerate(self.scored)
            ]
        )

    def shifted_energy(self) -> dict[str, float] | None:
        """Return the energy errors after fitting a constant for each element, or None with too few frames.

        DFT codes differ by such constants.
        """
        frames = [index for index, frame in enumerate(self.scored) if "energy" in frame.pairs]
        if not frames:
            return None
        shares = element_shares([self.scored[index].numbers for index in frames])
        if len(frames) < 5 * shares.shape[1]:
            return None
        differences = self.comparisons["energy"].predicted - self.comparisons["energy"].labelled
        valid = ~np.isin(frames, [outlier.frame for outlier in self.outliers if outlier.kind == "energy"])
        return error_sizes(differences - shares @ np.linalg.lstsq(shares[valid], differences[valid])[0])

    def stress_slopes(self) -> dict[str, float | None]:
        """Return each component's slope of prediction against label, without outliers.

        It is None for all-zero labels.
        """
        if (stress := self.without_outliers().comparisons.get("stress")) is None:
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
        others = self.without_outliers()
        for kind in {outlier.kind for outlier in self.outliers}:
            shifted = {"shifted": others.shifted_energy()} if kind == "energy" else {}
            data[kind]["without_outliers"] = others.comparisons[kind].errors() | shifted
        return data | {"outliers": [outlier.data(self.places) for outlier in self.outliers]}


def error_sizes(differences: np.ndarray) -> dict[str, float]:
    sizes = np.abs(differences)
    return {"mae": float(sizes.mean()), "rmse": float(np.sqrt((sizes**2).mean())), "max": float(sizes.max())}


def describe_errors(kind: str, errors: dict[str, float]) -> str:
    factor, unit = SHOWN[kind]
    return ", ".join(f"{name.upper()} {errors[name] * factor:,.4g}" for name in ("mae", "rmse")) + f" {unit}"


def score_frame(evaluator: Evaluator, atoms: Atoms, labels: Labels, state: State) -> Scored:
    result = evaluator(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, state)
    return Scored(atoms.numbers, paired(atoms, labels, result.energy, result.forces, result.virial))


def paired(atoms: Atoms, labels: Labels, energy: float, forces: np.ndarray, virial: np.ndarray) -> Pairs:
    """Pair each label with its prediction, in the `UNITS`."""
    pairs = {}
    if labels.energy is not None:
        pairs["energy"] = np.array([labels.energy / len(atoms)]), np.array([energy / len(atoms)])
    if labels.forces is not None:
        pairs["forces"] = labels.forces, forces
    if labels.stress is not None:
        pairs["stress"] = np.array([labels.stress]), full_3x3_to_voigt_6_stress(virial[None]) / -volume_of(atoms)
    return pairs


def without_pressure(pairs: Pairs) -> Pairs:
    if "stress" not in pairs:
        return pairs
    labelled, predicted = (stress - stress[:, :3].mean() * np.array([1, 1, 1, 0, 0, 0]) for stress in pairs["stress"])
    return pairs | {"stress": (labelled, predicted)}


def score(
    evaluator: Evaluator,
    path: Path,
    *,
    kind: str | None = None,
    keys: dict[str, str] | None = None,
    charge: int | None = None,
    multiplicity: int | None = None,
) -> Scores:
    reader, scored, places, structures = LabelReader(keys or {}), [], [], []
    for place, atoms, labels in reader.read_all(with_places(read_frames(path, kind), path, str(path))):
        places.append(place)
        structures.append(_geometry_only(atoms))
        if not labels.kinds:
            scored.append(Scored(atoms.numbers, {}))
            continue
        try:
            state = state_of(evaluator.model.architecture, atoms, charge, multiplicity)
            scored.append(score_frame(evaluator, atoms, labels, state))
        except InputError as problem:
            raise InputError(f"{place}: {problem}") from None
    check_named_keys(reader.chosen, reader.seen, path)
    if reader.switched_off and not any(reader.used.values()):
        raise InputError(f"Every label of {path} has a weight of zero, so there is nothing to score. Use other data.")
    reader.check(path)
    outliers = find_outliers(structures, np.array([frame_errors(frame.pairs) for frame in scored]))
    scores = Scores(scored, Scores.of(scored).comparisons, reader.used, places, outliers)
    _warn_of_outliers(scores)
    slopes = scores.stress_slopes()
    if odd := [f"{name} {slope:.2g}" for name, slope in slopes.items() if slope is not None and not 0.5 < slope < 2]:
        warnings.warn(
            f"Predicted stress does not follow the labels: the slope should be near 1, and is {', '.join(odd)}. Check "
            "that the labels are in eV/Å³, with tension positive, in the order xx yy zz yz xz xy.",
            TautWarning,
            stacklevel=2,
        )
    return scores


def _geometry_only(atoms: Atoms) -> Atoms:
    """Return the geometry alone, since the frames of a large file are all kept until its end."""
    return Atoms(numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell, pbc=atoms.pbc, info=atoms.info)


def _warn_of_outliers(scores: Scores) -> None:
    if not scores.outliers:
        return
    others, kinds = scores.without_outliers(), dict.fromkeys(outlier.kind for outlier in scores.outliers)
    errors = "; ".join(f"{kind} {describe_errors(kind, others.comparisons[kind].errors())}" for kind in kinds)
    warnings.warn(
        f"{'. '.join(describe_outliers(scores.outliers, scores.places))}. Either these labels are wrong, or the model "
        f"does not cover such structures. The reported errors include them. Without them: {errors}.",
        TautWarning,
        stacklevel=3,
    )
