"""Provide the helpers that the readers of text formats share."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.io import formats

from taut.potential.data.elements import HYDROGEN_ISOTOPES


@contextlib.contextmanager
def open_lines(path: Path) -> Iterator[io.TextIOWrapper]:
    with (
        formats.open_with_compression(str(path.absolute()), "rb") as file,
        io.TextIOWrapper(file, "utf-8-sig", "replace") as lines,
    ):
        yield lines


def parse(text: str, kind: str, **options: Any) -> Atoms:
    return ase.io.read(io.StringIO(text), format=kind, **options)


def without_isotopes(symbols: Sequence[str]) -> list[str]:
    return ["H" if symbol in HYDROGEN_ISOTOPES else symbol for symbol in symbols]


def set_elements(atoms: Atoms, symbols: Sequence[str], masses: Sequence[float] | None = None) -> None:
    """Set the elements, and keep the velocities. D and T become hydrogen with those isotopes' masses."""
    velocities, earlier_masses = atoms.get_velocities(), atoms.get_masses()
    atoms.symbols = without_isotopes(symbols)
    if masses is not None:
        atoms.set_masses(masses)
    elif not atoms.has("masses") and not HYDROGEN_ISOTOPES.keys().isdisjoint(symbols):
        atoms.set_masses([HYDROGEN_ISOTOPES.get(symbol) for symbol in symbols])
    if atoms.has("momenta") and not np.array_equal(atoms.get_masses(), earlier_masses):
        atoms.set_velocities(velocities)


def as_flag(word: str) -> str:
    """Return T or F for a logical value in any program's spelling."""
    spelled = word.strip(".").lower()
    if spelled not in ("t", "true", "1", "f", "false", "0"):
        raise ValueError(f"found {word[:20]!r} where T or F belongs")
    return "T" if spelled in ("t", "true", "1") else "F"
