"""Infer an element from an atom's name or mass. An ambiguous case gives a warning or an error."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ase.data import atomic_masses, atomic_numbers, chemical_symbols

from taut.errors import TautWarning

HYDROGEN_ISOTOPES = {"D": 2.014102, "T": 3.016049}
_EXACT = 0.0051  # A standard mass that was rounded to two decimals is this close.
_OLDER_TABLES = 0.05  # Nickel was once 58.71, and germanium 72.59.
_FORCE_FIELD_ELEMENTS = ("H", "B", "C", "N", "O", "F", "P", "S")  # Their names often have more letters: OW, HB2.


class UnknownElementError(ValueError):
    """The file does not say which element an atom is. The message has no full stop, and no advice."""


def mass_range(symbol: str) -> tuple[float, float]:
    """Return the masses that are near this element's and no nearer to another's."""
    own = atomic_masses[atomic_numbers[symbol]]
    if symbol == "H":
        return 0.9, 3.1
    offsets = (atomic_masses[1:] - own) / 2
    below, above = offsets[offsets < -_EXACT].max(initial=-0.5), offsets[offsets > _EXACT].min(initial=0.5)
    return float(own + below), float(own + above)


def mass_fits(symbol: str, mass: float) -> bool:
    lightest, heaviest = mass_range(symbol)
    return lightest <= mass <= heaviest or mass == round(atomic_masses[atomic_numbers[symbol]])


def plain_symbol(name: str) -> str | None:
    """Return the symbol in a name such as Fe, Fe1, Fe_up or Fe3+. D and T are symbols too."""
    match = re.fullmatch(r"([A-Z][a-z]?)(?![A-Za-z]).*", name)
    return match[1] if match and (atomic_numbers.get(match[1]) or match[1] in HYDROGEN_ISOTOPES) else None


def _letters(name: str) -> str:
    return re.split(r"[^A-Za-z]", name.lstrip("0123456789"))[0].capitalize()


def _prefixes(name: str) -> list[str]:
    """Return the elements that a name could start with, the longer symbol first."""
    letters = _letters(name)
    return [symbol for symbol in dict.fromkeys([letters[:2], letters[:1]]) if atomic_numbers.get(symbol)]


def element_of_type(source: Path, what: str, names: Sequence[str], mass: float | None) -> str:
    """Return the element of an atom type, from its labels or comments (best first) and its mass."""
    plain = next(filter(None, (plain_symbol(name) for name in names if " " not in name)), None)
    if mass is None:
        if plain:
            return plain
        raise UnknownElementError(f"{what} is named {names[0]!r}" if names else "it has atom types but no elements")
    mass = round(mass, 5)  # ASE writes 40 as 39.99999999.
    if plain in HYDROGEN_ISOTOPES and mass_fits("H", mass):
        return "H"
    for word in " ".join(names).split():
        for symbol in _prefixes(word):
            if mass_fits(symbol, mass):
                return symbol
    if plain is None or plain in HYDROGEN_ISOTOPES:
        return _element_of_mass(source, what, mass)
    _warn(
        f"In {source}, {what} is named {plain} but weighs {mass:g}, where {plain} weighs "
        f"{atomic_masses[atomic_numbers[plain]]:g}. It is read as {plain} with that mass."
    )
    return plain


def _element_of_mass(source: Path, what: str, mass: float) -> str:
    distances = np.abs(atomic_masses - mass)
    distances[0] = np.inf  # Number 0 is ASE's dummy element.
    rounding = 0.5 if mass == round(mass, 0) else 0.1 if mass == round(mass, 1) else 0
    near = [chemical_symbols[number] for number in np.flatnonzero(distances <= max(rounding, _OLDER_TABLES))]
    if distances.min() <= _EXACT and (len(near) == 1 or not rounding):
        return str(chemical_symbols[distances.argmin()])
    if abs(mass - HYDROGEN_ISOTOPES["D"]) < 0.02:
        return "H"
    if len(near) != 1:
        fits = f"fits both {near[0]} and {near[1]}" if near else "is no element's standard mass"
        raise UnknownElementError(f"{what} has no element's name, and its mass of {mass:g} {fits}")
    _warn(f"In {source}, {what} has no element's name, and is read as {near[0]} because it weighs {mass:g}.")
    return str(near[0])


def elements_of_names(source: Path, names: Sequence[str], known: Sequence[str] = ()) -> dict[str, str]:
    """Return the element for each atom name, where CA could be calcium or a carbon atom.

    `known` has elements that the file names elsewhere, such as in its formula.
    """
    choices = {name: _choices(name, known) for name in dict.fromkeys(names)}
    certain = {found[0] for found in choices.values() if len(found) == 1}
    has_lower_case = any(name != name.upper() for name in choices)
    guessed = []
    for name, found in choices.items():
        if len(found) == 2 and has_lower_case and name == name.upper():
            found = choices[name] = found[1:]  # This file would have written Ho for holmium, so HO is a hydrogen.
        if not found or (len(found) == 2 and found[1] in certain):
            doubt = f"could be {found[0]} or {found[1]}" if found else "names no element"
            raise UnknownElementError(f"it has no elements, and the atom name {name!r} {doubt}")
        if len(found) == 2:
            guessed.append(f"{name} as {found[0]}")
    if guessed:
        _warn(f"{source} has atom names but no elements, so taut read {', '.join(guessed[:6])}. Check the formula.")
    return {name: found[0] for name, found in choices.items()}


def _choices(name: str, known: Sequence[str]) -> list[str]:
    if symbol := plain_symbol(name):
        return [symbol]
    letters = _letters(name)
    if letters == "Cl":  # Chlorine is far more likely than a carbon named CL.
        return [letters]
    found = [symbol for symbol in _prefixes(name) if symbol == letters or symbol in _FORCE_FIELD_ELEMENTS]
    return [symbol for symbol in found if symbol in known] or found


def _warn(message: str) -> None:
    warnings.warn(message, TautWarning, stacklevel=3)
