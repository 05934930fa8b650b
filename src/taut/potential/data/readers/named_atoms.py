"""Read formats whose atoms may have only names, such as CA or OW1, from which ASE would take the first letters."""

import re
from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.io import formats
from ase.io.cif import CIFBlock, parse_cif

from taut.errors import InputError
from taut.potential.data.elements import element_of_type, elements_of_names, plain_symbol
from taut.potential.data.readers.text import open_lines, parse, set_elements

_CIF_SYMBOLS, _CIF_LABELS = "_atom_site_type_symbol", "_atom_site_label"


def _elements_in_residues(path: Path, names: list[str], residues: list[str]) -> list[str]:
    """Return each atom's element. An atom named like its residue, such as CA in CA, is an ion."""
    names = [
        name.capitalize() if name.rstrip("+-") == residue.rstrip("+-") and plain_symbol(name.capitalize()) else name
        for name, residue in zip(names, residues, strict=True)
    ]
    ions = {name for name, residue in zip(names, residues, strict=True) if name.upper() == residue.upper()}
    elements = {name: symbol for name in ions if (symbol := plain_symbol(name))}
    elements |= elements_of_names(path, [name for name in names if name not in elements])
    return [elements[name] for name in names]


def read_pdb(path: Path) -> Iterator[Atoms]:
    """Read every model of a PDB file. A cell applies to all the models after it, and the last model needs no END."""
    frame: list[str] = []
    settings: dict[str, str] = {}
    with open_lines(path) as lines:
        for line in lines:
            if line.startswith(("CRYST1", "ORIGX")):
                settings[line[:6]] = line
            elif line.startswith(("ATOM", "HETATM")):
                frame.append(line.rstrip("\n").ljust(80))
            elif line.lstrip().startswith(("ATOM", "HETATM")):
                raise ValueError(f"the record {line.strip()[:30]!r} does not start in the first column")
            elif line.startswith(("END", "MODEL")) and frame:
                yield _parse_pdb_frame(path, settings, frame)
                frame = []
    if frame:
        yield _parse_pdb_frame(path, settings, frame)


def _parse_pdb_frame(path: Path, settings: dict[str, str], rows: list[str]) -> Atoms:
    if len({row[16] for row in rows} - {" "}) > 1:
        raise InputError(f"{path} has alternate locations for some atoms. Keep one location of each.")
    if settings.get("CRYST1", "").split()[1:4] == ["1.000"] * 3:  # In PDB files, this means no cell.
        del settings["CRYST1"]
    stated = [plain_symbol(row[76:78].strip().capitalize()) for row in rows]
    unstated = [row for row, symbol in zip(rows, stated, strict=True) if not symbol]
    names, residues = [row[12:16].strip() for row in unstated], [row[17:21].strip() for row in unstated]
    inferred = iter(_elements_in_residues(path, names, residues))
    atoms = parse("".join([*settings.values(), *(f"{row[:76]} H\n" for row in rows)]), "proteindatabank")
    set_elements(atoms, [symbol or next(inferred) for symbol in stated])
    return atoms


def read_gro(path: Path) -> Iterator[Atoms]:
    with open_lines(path) as file:
        lines = "".join(file).rstrip().split("\n")
    start = 0
    while start < len(lines):
        count = int(lines[start + 1])
        frame = lines[start : start + count + 3]
        start += count + 3
        if len(frame) < count + 3:
            raise ValueError(f"the file ends before its {count} atoms and its cell")
        atoms = parse("\n".join(frame), "gromacs")
        names, residues = [row[10:15].strip() for row in frame[2:-1]], [row[5:10].strip() for row in frame[2:-1]]
        set_elements(atoms, _elements_in_residues(path, names, residues))
        yield atoms


def read_gromos(path: Path) -> Iterator[Atoms]:
    with open_lines(path) as file:
        text = file.read()
    atoms = parse(text, "gromos")
    block = text.partition("POSITION")[2].partition("\nEND")[0]
    rows = [words for words in map(str.split, block.splitlines()) if len(words) >= 7]
    set_elements(atoms, _elements_in_residues(path, [words[2] for words in rows], [words[1] for words in rows]))
    yield atoms


def read_dl_poly(path: Path, kind: str) -> Iterator[Atoms]:
    for atoms in ase.io.iread(str(path.absolute()), ":", kind, do_not_split_by_at_sign=True):
        endings = atoms.arrays.get("dlp4_labels", [""] * len(atoms))
        names = [symbol + ending for symbol, ending in zip(atoms.symbols, endings, strict=True)]
        elements = elements_of_names(path, names)
        set_elements(atoms, [elements[name] for name in names])
        if atoms.calc:
            atoms.calc.atoms = atoms.copy()
        yield atoms


def read_cif(path: Path) -> Iterator[Atoms]:
    """Read a CIF file. ASE alone would read SI1 as sulphur, and FE3+ as fluorine."""
    with formats.open_with_compression(str(path.absolute()), "rb") as file:
        blocks = list(parse_cif(file))
    for block in blocks:
        tags = dict(block)
        if not any(tag.startswith(("_atom_site_fract", "_atom_site_cartn")) for tag in tags):
            continue  # Such a block describes the publication.
        names = [str(name) for name in np.ravel(tags.get(_CIF_SYMBOLS, tags.get(_CIF_LABELS, "?")))]
        if _CIF_SYMBOLS in tags:
            names = [name.capitalize() if plain_symbol(name.capitalize()) else name for name in names]
        formula = re.findall(r"[A-Z][a-z]?", str(tags.get("_chemical_formula_sum", "")))
        elements = elements_of_names(path, names, formula)
        yield CIFBlock(block.name, tags | {_CIF_SYMBOLS: [elements[name] for name in names]}).get_atoms()


def read_old_gpumd(path: Path) -> Iterator[Atoms]:
    """Read GPUMD's former xyz.in, which has only types and masses."""
    with open_lines(path) as file:
        lines = list(file)
    atoms = parse("".join(lines), "gpumd")
    atoms.pbc = [word != "0" for word in lines[1].split()[:3]]
    masses = atoms.get_masses().tolist()
    elements = {mass: element_of_type(path, "an atom", [], mass) for mass in dict.fromkeys(masses)}
    set_elements(atoms, [elements[mass] for mass in masses])
    yield atoms
