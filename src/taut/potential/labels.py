"""Finding the reference energy, forces and stress of a frame, under the names that people give them.

Stress follows ASE: eV/Å³, tension positive, in the order xx yy zz yz xz xy. The virial is minus the volume times it.
"""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

from taut.errors import InputError, TautWarning
from taut.potential.calculator import volume_of

# In order of preference; letter case is ignored. A prefixed name wins, since a file that has both usually keeps a
# model's predictions under the plain one.
USUAL_KEYS = {
    kind: [prefix + name for prefix in ("ref_", "dft_", "") for name in names]
    for kind, names in {
        "energy": ["energy", "free_energy"],
        "forces": ["forces", "force"],
        "stress": ["stress"],
        "virial": ["virial", "virials"],
    }.items()
}


@dataclass(frozen=True)
class Labels:
    energy: float | None
    forces: np.ndarray | None
    stress: np.ndarray | None


@dataclass
class LabelReader:
    chosen: dict[str, str] = field(default_factory=dict)  # Keys that the user named, by kind.
    used: dict[str, Counter[str]] = field(
        default_factory=lambda: {kind: Counter() for kind in ("energy", "forces", "stress")}
    )
    seen: set[str] = field(default_factory=set)

    def read(self, atoms: Atoms) -> Labels:
        if not len(atoms):
            raise InputError("It has no atoms. Remove it.")
        # The calculator's own results, because asking the atoms would zero the forces on fixed ones.
        values = atoms.info | atoms.arrays | (atoms.calc.results if atoms.calc else {})
        self.seen |= values.keys() - {"numbers", "positions"}
        energy = self._find(values, "energy", [(), (1,)])
        forces = self._find(values, "forces", [(len(atoms), 3)])
        stress = self._find_stress(values, volume_of(atoms))
        for counts, found in zip(self.used.values(), (energy, forces, stress), strict=True):
            counts.update([found[0]] if found else [])
        return Labels(
            energy[1].item() if energy else None, forces[1] if forces else None, stress[1] if stress else None
        )

    def check(self, source: object) -> None:
        """After the last frame."""
        keys = ", ".join(sorted(self.seen)[:30]) or "none"
        for kind, used in self.used.items():
            prefixed = [key for key in used if key.lower().startswith(("ref_", "dft_"))]
            if prefixed and (plain := sorted(used.keys() - prefixed)):
                warnings.warn(
                    f"Frames of {source} that lack {prefixed[0]!r} take their {kind} from {plain[0]!r}. If that is a "
                    f"model's prediction, leave it out with --{kind}-key.",
                    TautWarning,
                    stacklevel=2,
                )
        if not any(self.used.values()):
            raise InputError(
                f"{source} has no energy, forces or stress under a usual name. Its keys are: {keys}. "
                "Name them with --energy-key, --forces-key, --stress-key or --virial-key."
            )

    def _find(self, values: dict[str, Any], kind: str, shapes: list[tuple[int, ...]]) -> tuple[str, np.ndarray] | None:
        spellings = {key.lower(): key for key in sorted(values)}
        keys = [self.chosen[kind]] if kind in self.chosen else [spellings.get(key) for key in USUAL_KEYS[kind]]
        key = next((key for key in keys if key in values), None)
        if key is None or values[key] is None:
            return None
        label = np.asarray(values[key])
        if label.dtype.kind not in "fiu" or label.shape not in shapes or np.isinf(label).any():
            expected = " or ".join(" x ".join(map(str, shape)) for shape in shapes if shape)
            found = " ".join(str(values[key]).split())[:60]
            raise InputError(f"Its {key} is {found!r}; expected finite numbers, {expected} of them. Check the file.")
        return None if np.isnan(label).any() else (key, label.astype(np.float64))

    def _find_stress(self, values: dict[str, Any], volume: float) -> tuple[str, np.ndarray] | None:
        kinds = [kind for kind in ("stress", "virial") if kind in self.chosen] or ["stress", "virial"]
        stresses = []
        for kind in kinds if volume else ():
            if found := self._find(values, kind, [(6,), (9,), (3, 3)]):
                key, tensor = found
                six = tensor if tensor.size == 6 else full_3x3_to_voigt_6_stress(tensor.reshape(3, 3))
                stresses.append((key, six if kind == "stress" else six / -volume))
        if len(stresses) == 2:
            (stress_key, stress), (virial_key, implied) = stresses
            if np.abs(stress - implied).max() > 1e-5 + 1e-2 * np.abs(stress).max():
                raise InputError(
                    f"Its {stress_key} and {virial_key} disagree: the virial should be minus the volume times the "
                    f"stress, in eV and eV/Å³. Choose one with --stress-key or --virial-key."
                )
        return stresses[0] if stresses else None


def check_named_keys(chosen: dict[str, str], seen: set[str], source: object) -> None:
    for kind, key in chosen.items():
        if key not in seen:
            keys = ", ".join(sorted(seen)[:30]) or "none"
            raise InputError(f"No frame of {source} has the {kind} key {key!r}. Its keys are: {keys}.")
