"""Read and write LAMMPS data files, and read text dumps. Both have atom types where other formats have elements."""

import functools
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.io import formats

from taut.errors import TautWarning
from taut.potential.data.elements import UnknownElementError, element_of_type
from taut.potential.data.readers.text import open_lines, parse, set_elements, without_isotopes

_SECTIONS = re.compile(r"(Atoms|Masses|Velocities|Bonds|Angles|Dihedrals|Impropers|\w+ Type Labels|\w+ Coeffs)")
_NAME_COLUMNS = ("element", "typelabel", "type")


def read_data(path: Path) -> Iterator[Atoms]:
    """Read a data file. Elements come from type labels, from comments in the Masses section, and from the masses."""
    with open_lines(path) as file:
        title, *lines = file
    types: dict[str, int] = {}
    comments: dict[int, str] = {}
    kept, section = [title], ""
    for line in lines:
        content, _, comment = line.partition("#")
        words = content.split()
        if _SECTIONS.fullmatch(" ".join(words)):
            section = " ".join(words)
        elif words and section == "Atom Type Labels":
            types[words[1]] = int(words[0])
            continue
        elif words and section == "Masses":
            number = types.get(words[0]) or int(words[0])
            comments[number], line = comment.strip(), f"{number} {words[1]}\n"
        elif words and section == "Atoms":  # ASE sorts the atoms by ID, but not their labels.
            line = " ".join(str(types.get(word, word)) for word in words) + "\n"
        kept.append(line)
    stated = re.search(r"units = (\w+)", title)  # LAMMPS's write_data puts the units in the title.
    units = _physical_units(path, stated[1] if stated else "metal")
    atoms = parse("".join(kept), "lammps-data", units=units, Z_of_type=_AllHydrogen({0: 1}))
    labels, used = {number: label for label, number in types.items()}, atoms.arrays["type"].tolist()
    masses = dict(zip(used, atoms.get_masses().tolist(), strict=True)) if atoms.has("masses") else {}
    symbols = {
        number: element_of_type(
            path, f"type {number}", list(filter(None, [labels.get(number), comments.get(number)])), masses.get(number)
        )
        for number in sorted(set(used))
    }
    set_elements(atoms, [symbols[number] for number in used])
    yield atoms


def _physical_units(path: Path, units: str) -> str:
    """Replace the units lj by metal. A script that only builds a structure often leaves that default in place."""
    if units != "lj":
        return units
    message = f"{path} states the units lj, which have no scale. It is read in the units metal, with lengths in Å."
    warnings.warn(message, TautWarning, stacklevel=2)
    return "metal"


def write_data(path: Path, atoms: Atoms) -> None:
    """Write a data file with a type for each isotope. ASE would give all types of an element the first one's mass."""
    types = atoms.arrays.get("type", np.zeros(len(atoms), int))
    kinds = list(zip(types.tolist(), atoms.get_chemical_symbols(), atoms.get_masses().tolist(), strict=True))
    numbers = {kind: number for number, kind in enumerate(sorted(set(kinds)), 1)}
    typed, text = atoms.copy(), io.StringIO()
    typed.arrays["type"] = np.array([numbers[kind] for kind in kinds])
    ase.io.write(text, typed, format="lammps-data", specorder=[symbol for _, symbol, _ in numbers])
    masses = "".join(f"{number} {mass:.9g} # {symbol}\n" for (_, symbol, mass), number in numbers.items())
    with formats.open_with_compression(str(path), "w") as file:
        file.write(text.getvalue().replace("\nAtoms #", f"\nMasses\n\n{masses}\nAtoms #", 1))


class _AllHydrogen(dict[int, int]):
    """A map from every type to hydrogen. It stands in for the elements until the types in use are known."""

    def __missing__(self, number: int) -> int:
        return 1


def read_dump(path: Path) -> Iterator[Atoms]:
    """Read a text dump. Elements come from the element, type label and mass columns."""

    @functools.cache
    def element_of(names: tuple[str, ...], mass: str | None) -> str:
        numbers = [name for name in names if name.isdecimal()]
        what = f"type {numbers[0]}" if numbers else "an atom"
        return element_of_type(
            path, what, [name for name in names if name not in numbers], float(mass) if mass else None
        )

    with open_lines(path) as file:
        lines = (" ".join(line.split()) + "\n" for line in file if line.strip())
        head: list[str] = []
        units, count = "metal", 0
        for line in lines:
            if head[-1:] == ["ITEM: UNITS\n"]:
                units = _physical_units(path, line.strip())
            elif head[-1:] == ["ITEM: NUMBER OF ATOMS\n"]:
                count = int(line)
            elif not head and not line.startswith("ITEM:"):
                raise ValueError(f"found {line.strip()[:40]!r} where a frame should start")
            elif line.startswith("ITEM: BOX BOUNDS") and not re.search(r"( (pp|[fsm]{2})){3}$", line):
                raise ValueError("its BOX BOUNDS do not say which directions are periodic, as in pp pp ff")
            if not line.startswith("ITEM: ATOMS"):
                head.append(line)
                continue
            columns, rows = line.split()[2:], [row.split() for row in itertools.islice(lines, count)]
            whole = sum(len(row) == len(columns) and row[0] != "ITEM:" for row in rows)
            if whole < count:
                raise ValueError(f"only {whole} of its {count} atoms are complete")
            yield _parse_dump_frame(path, head, columns, rows, units, element_of)
            head = []
        if head:
            raise ValueError("the file ends before its atoms")


def read_binary_dump(path: Path) -> Iterator[Atoms]:
    raise UnknownElementError("it has atom types but no elements")


def _parse_dump_frame(
    path: Path,
    head: list[str],
    columns: list[str],
    rows: list[list[str]],
    units: str,
    element_of: Callable[[tuple[str, ...], str | None], str],
) -> Atoms:
    if "id" in columns:
        rows.sort(key=lambda row: int(row[columns.index("id")]))
    table = dict(zip(columns, zip(*rows, strict=True), strict=False))
    if set(table.get("element", ())) == {"C"}:  # LAMMPS calls every type C until dump_modify names them.
        if not all(11.9 < float(mass) < 13.1 for mass in set(table.get("mass", ()))):
            del table["element"]
        elif "mass" not in table and len(set(table.get("type", ()))) > 1:
            message = f"Every type in {path} is named C. If that is LAMMPS's default, set dump_modify element."
            warnings.warn(message, TautWarning, stacklevel=2)
    names = [table[name] for name in _NAME_COLUMNS if name in table]
    masses = table.get("mass")
    symbols = [element_of(tuple(own[k] for own in names), masses[k] if masses else None) for k in range(len(rows))]
    numeric = {name: values for name, values in table.items() if name not in _NAME_COLUMNS or values[0].isdecimal()}
    body = "".join(" ".join(row) + "\n" for row in zip(without_isotopes(symbols), *numeric.values(), strict=True))
    atoms = parse(f"{''.join(head)}ITEM: ATOMS element {' '.join(numeric)}\n{body}", "lammps-dump-text", units=units)
    set_elements(atoms, symbols, [float(mass) for mass in masses] if masses else None)
    if atoms.calc:
        atoms.calc.results.pop("energy", None)  # A dump has no energy, and ASE makes up a zero.
        atoms.calc.atoms = atoms.copy()
    return atoms
