"""Read VASP's POSCAR and CONTCAR, including the old form that has no line of element names."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from ase import Atoms
from ase.data import atomic_numbers
from ase.io import ParseError
from ase.io.vasp import atomtypes_outpot

from taut.errors import TautWarning
from taut.potential.data.elements import UnknownElementError
from taut.potential.data.readers.text import as_flag, open_lines, parse

_NAMES = 5  # The names are on the line after the title, the scale and the cell.
_COUNTS_AND_MODE = re.compile(r"(?im)^[ \t]*\d+[ \t\d]*\n[ \t]*(sel|dir|car)")


def read_poscar(path: Path) -> Iterator[Atoms]:
    with open_lines(path) as file:
        lines = list(file)
    if (frames := len(_COUNTS_AND_MODE.findall("".join(lines[_NAMES:])))) > 1:
        message = f"{path} holds {frames} structures, and only the first is read. Split it, or convert it to .extxyz."
        warnings.warn(message, TautWarning, stacklevel=2)
    if counts := _counts(lines[_NAMES]):
        lines.insert(_NAMES, " ".join(_find_names(path, lines[0], len(counts))) + "\n")
    if lines[_NAMES + 2].lstrip().lower().startswith("s"):  # ASE would free a coordinate that is marked f or .FALSE.
        for index in range(_NAMES + 4, min(len(lines), _NAMES + 4 + sum(_counts(lines[_NAMES + 1])))):
            words = lines[index].split()
            lines[index] = " ".join(words[:3] + [as_flag(word) for word in words[3:6]]) + "\n"
    yield parse("".join(lines), "vasp")


def _counts(line: str) -> list[int]:
    return [int(word) for word in re.split(r"[^\s\d]", line)[0].split()]


def _find_names(path: Path, title: str, count: int) -> list[str]:
    """Take the element names from the POTCAR, as VASP does, or else from the title, where people put them."""
    try:
        return list(atomtypes_outpot(path.absolute(), count))
    except ParseError:
        pass
    names = []
    for word in re.findall(r"[A-Za-z\d]+", title):
        symbols = re.findall(r"[A-Z][a-z]*", word)
        is_acronym = len(word) > 2 and word.isalpha() and word.isupper()
        if word[0].isupper() and not is_acronym and all(atomic_numbers.get(symbol) for symbol in symbols):
            names += symbols
    names = names if len(names) == count else list(dict.fromkeys(names))  # A title may read "Cu, from Cu.cif".
    if len(names) != count:
        raise UnknownElementError(f"it has no line of element names, and its title does not name exactly {count}")
    warnings.warn(
        f"{path} has no line of element names, so {' '.join(names)} was taken from its title. Check the formula.",
        TautWarning,
        stacklevel=2,
    )
    return names
