"""Choose the total charge and spin multiplicity, which some models take as inputs."""

import numbers

import numpy as np
from ase import Atoms

from taut.errors import InputError
from taut.potential.architecture import CHARGES, MULTIPLICITIES, Architecture
from taut.potential.model import State


def choose_state(architecture: Architecture, charge: object = None, multiplicity: object = None) -> State:
    """Fill in the model's defaults, and refuse values that it cannot take."""
    if not architecture.charge_state:
        if charge is None and multiplicity is None:
            return None
        raise InputError("This model has no charge state, so it takes no charge or multiplicity. Leave them out.")
    defaults = architecture.default_state or (None, None)
    charge, multiplicity = (a if a is not None else b for a, b in zip((charge, multiplicity), defaults, strict=True))
    return _check_state("charge", charge, CHARGES), _check_state("multiplicity", multiplicity, MULTIPLICITIES)


def carried_state(atoms: Atoms) -> tuple[object, object]:
    """Return the structure's own charge and multiplicity, unchecked. A missing one is None."""
    info = atoms.info
    if "charge_spin" not in info:
        return info.get("charge"), info.get("multiplicity", info.get("spin"))
    if len(both := np.ravel(info["charge_spin"]).tolist()) != 2:
        raise InputError(
            f"The structure's charge_spin is {info['charge_spin']!r:.60}; give a charge and a multiplicity."
        )
    return both[0], both[1]


def state_or_neutral(atoms: Atoms) -> tuple[int, int]:
    charge, multiplicity = carried_state(atoms)
    return (
        _check_state("charge", 0 if charge is None else charge, CHARGES),
        _check_state("multiplicity", 1 if multiplicity is None else multiplicity, MULTIPLICITIES),
    )


def state_of(
    architecture: Architecture, atoms: Atoms, charge: int | None = None, multiplicity: int | None = None
) -> State:
    """Take the state from the arguments, or else from the structure, or else from the model's default."""
    carried = carried_state(atoms) if architecture.charge_state else (None, None)
    return choose_state(
        architecture, carried[0] if charge is None else charge, carried[1] if multiplicity is None else multiplicity
    )


def _check_state(name: str, value: object, allowed: range) -> int:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) in allowed:
        return int(float(value))
    found = "not given, and the model has no default" if value is None else f"{value!s:.40}"
    raise InputError(f"The {name} is {found}; give a whole number from {allowed[0]} to {allowed[-1]}.")
