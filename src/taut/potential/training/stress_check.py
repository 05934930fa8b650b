"""Find stress labels with a wrong sign, unit or order, using a model that has seen only energies and forces."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase import units
from ase.stress import voigt_6_to_full_3x3_stress

from taut.potential.measure.scoring import COMPONENTS
from taut.potential.training.frames import Frame

_MIN_FRAMES = 3
# Smaller predicted stresses are no evidence. A model that has learned little predicts small stresses, and a change of
# unit that shrinks the labels could then fit them by chance.
_MIN_FOR_UNITS, _MIN_FOR_ORDER = 0.05 * units.GPa, 0.01 * units.GPa
_UNITS = {"eV/Å³": 1.0, "GPa": units.GPa, "kbar": units.GPa / 10, "bar": units.bar}


@dataclass(frozen=True)
class Finding:
    sources: Sequence[str]
    group: str | None  # Names a config_type, or is None for the whole file.
    use: str  # Says what training still uses of the labels: "shear" or "none".
    problem: str

    def covers(self, frame: Frame) -> bool:
        return frame.source in self.sources and self.group in (None, frame.group)

    def __str__(self) -> str:
        files = self.sources[0] + f" and {len(self.sources) - 1} more small files" * (len(self.sources) > 1)
        where = files if self.group is None else f"the {self.group} frames of {files}"
        if self.use == "shear":
            return f"The stresses of {where} {self.problem}. Their pressure is left out; their shear is used."
        return (
            f"The stresses of {where} {self.problem}, and are left out. "
            "Expected eV/Å³, tension positive, in the order xx yy zz yz xz xy."
        )


def check_stresses(frames: list[Frame], labelled: np.ndarray, predicted: np.ndarray) -> list[Finding]:
    """Diagnose the stresses of `frames`, which all have one.

    Labels are never corrected, as a diagnosis is uncertain.
    """
    places: dict[tuple[str, ...], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    sizes = Counter(frame.source for frame in frames)
    small_sources = [source for source, size in sizes.items() if size < _MIN_FRAMES]
    for index, frame in enumerate(frames):
        small = sizes[frame.source] < _MIN_FRAMES  # Such files are judged together.
        places[tuple(small_sources) if small else (frame.source,)][frame.group].append(index)
    volumes = np.array([frame.volume for frame in frames])
    findings = []
    for source, groups in places.items():
        problems = {group: _misreading(labelled[at], predicted[at], volumes[at]) for group, at in groups.items()}
        everything = [index for at in groups.values() for index in at]
        whole = _misreading(labelled[everything], predicted[everything], volumes[everything])
        # Files can mix shear orders, but hardly units.
        if whole and ("order" not in whole or set(problems.values()) == {whole} or not any(problems.values())):
            findings.append(Finding(source, None, "none", whole))
            continue
        valid = [frames[index] for group, at in groups.items() if not problems[group] for index in at]
        if offset := _offset(valid):
            findings.append(Finding(source, None, "shear", offset))
        findings += [Finding(source, group, "none", problem) for group, problem in problems.items() if problem]
    return findings


def _without_mean_pressure(stresses: np.ndarray) -> np.ndarray:
    """Subtract the mean pressure, which forces do not determine."""
    return np.asarray(stresses - stresses[:, :3].mean() * np.array([1, 1, 1, 0, 0, 0]))


def _better_reading(
    given: np.ndarray, readings: dict[str, np.ndarray], predicted: np.ndarray, least: float
) -> str | None:
    errors = {name: np.abs(values - predicted).mean() for name, values in readings.items()}
    best, size = min(errors, key=errors.__getitem__), np.abs(predicted).mean()
    clear = errors[best] < 0.5 * min(size, np.abs(given - predicted).mean())
    return best if clear and size > least else None


def _misreading(labelled: np.ndarray, predicted: np.ndarray, volumes: np.ndarray) -> str | None:
    if len(labelled) < _MIN_FRAMES:
        return None
    readings = {"have the wrong sign": -labelled, "seem to be virials, in eV": -labelled / volumes[:, None]}
    readings["seem to be multiplied by the volume"] = labelled / volumes[:, None]
    for (name, factor), sign in itertools.product(list(_UNITS.items())[1:], (1, -1)):
        readings[f"seem to be in {name}" + " with the wrong sign" * (sign < 0)] = labelled * factor * sign
    readings["seem to have been converted from GPa twice"] = labelled / units.GPa
    varying = {name: _without_mean_pressure(values) for name, values in readings.items()}
    if problem := _better_reading(
        _without_mean_pressure(labelled), varying, _without_mean_pressure(predicted), _MIN_FOR_UNITS
    ):
        return problem
    orders = {
        f"seem to have the shear order {' '.join(COMPONENTS[k] for k in order)}": labelled[:, 3 + np.argsort(order)]
        for order in itertools.permutations((3, 4, 5))
    }
    return _better_reading(labelled[:, 3:], orders, predicted[:, 3:], _MIN_FOR_ORDER)


def _excess_tensions(frames: list[Frame]) -> np.ndarray:
    """Return the tension that the energies do not explain, in GPa, for each pair of strained copies of a cell.

    Between two such cells, the work of the stress must equal the change in energy. This test needs no model, whose own
    pressure could be off.
    """
    families = defaultdict(list)
    for frame in frames:
        if {"energy", "stress"} <= set(frame.labels.kinds) and frame.atoms.pbc.all():
            fractions = np.round(frame.atoms.get_scaled_positions() * 997).astype(int) % 997
            families[frame.atoms.numbers.tobytes(), fractions.tobytes()].append(frame)
    excesses = []
    for family in families.values():
        for a, b in itertools.combinations(family[:60], 2):
            before, after = a.atoms.cell.array, b.atoms.cell.array
            strain, growth = np.linalg.solve((before + after) / 2, after - before), b.volume - a.volume
            if np.abs(strain).max() < 0.025 and abs(growth) > 0.003 * a.volume:
                virial = sum(frame.volume * voigt_6_to_full_3x3_stress(frame.labels.stress) for frame in (a, b)) / 2
                excesses.append((np.sum(virial * strain) - (b.labels.energy or 0) + (a.labels.energy or 0)) / growth)
    return np.asarray(np.divide(excesses, units.GPa))


def _offset(frames: list[Frame]) -> str | None:
    if len(excesses := _excess_tensions(frames)) < 3:
        return None
    offset = float(np.median(excesses))
    if abs(offset) < max(0.5, 3 * float(np.median(np.abs(excesses - offset)))):
        return None
    sense = "tensile" if offset > 0 else "compressive"
    return f"are {abs(offset):.1f} GPa more {sense} than its energies imply, as with Pulay stress"
