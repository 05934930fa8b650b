"""Choose the reader for a format, and check the results of the formats that ASE reads directly."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import ase.io
from ase import Atoms
from ase.io import formats

from taut.errors import TautWarning
from taut.potential.data.readers import lammps, named_atoms, poscar, xyz
from taut.potential.data.readers.text import open_lines

_READERS: dict[str, Callable[[Path], Iterator[Atoms]]] = {
    "extxyz": xyz.read_xyz,
    "lammps-data": lammps.read_data,
    "lammps-dump-text": lammps.read_dump,
    "lammps-dump-binary": lammps.read_binary_dump,
    "vasp": poscar.read_poscar,
    "cif": named_atoms.read_cif,
    "proteindatabank": named_atoms.read_pdb,
    "gromacs": named_atoms.read_gro,
    "gromos": named_atoms.read_gromos,
    "gpumd": named_atoms.read_old_gpumd,
    "dlp4": functools.partial(named_atoms.read_dl_poly, kind="dlp4"),
    "dlp-history": functools.partial(named_atoms.read_dl_poly, kind="dlp-history"),
}
# Each frame has this line once. ASE's readers of these formats stop early without an error.
_FRAME_MARKS = {
    "vasp-out": r"-+ Iteration +\d+\( *1\)",
    "vasp-xml": r"<calculation>",
    "vasp-xdatcar": r"Direct configuration=",
    "lammps-data": r"Atoms\s*(#|$)",
    "sdf": r"M  END",
    "mol": r"M  END",
    "gromos": r"POSITION",
    "cfg": r"Number of particles",
    "xsf": r"PRIMCOORD",
    "dlp-history": r"timestep ",
    "runnerdata": r"begin\b",
    "espresso-out": r"Self-consistent Calculation",
}
_ENDINGS = {"dump": "lammps-dump-text", "lammpstrj": "lammps-dump-text", "data": "lammps-data", "lmp": "lammps-data"}
_HOW_TO_NAME = {
    "extxyz": "Write chemical symbols, or declare atomic numbers with Properties=Z:I:1:pos:R:3.",
    "lammps-data": "Name each type in a Masses section, as in `1 40.078 # Ca`.",
    "lammps-dump-text": "Dump an element column, and name the types with dump_modify element.",
    "lammps-dump-binary": "Write a text dump with an element column, and name the types with dump_modify element.",
    "vasp": "Add a line of symbols above the line of atom counts.",
    "cif": "Add an _atom_site_type_symbol column.",
    "proteindatabank": "Write each atom's element in columns 77 and 78.",
}


def find_format(path: Path) -> str:
    """Detect the format. ASE alone would miss a LAMMPS dump with another first line, or data with another suffix."""
    kind = formats.filetype(str(path.absolute()))
    if kind == "runnerdata" and not _count_lines(path, _FRAME_MARKS[kind]):  # Both programs use the ending .data.
        return "lammps-data"
    return str(_ENDINGS.get(kind, kind))


def how_to_name_elements(kind: str | None) -> str:
    return _HOW_TO_NAME.get(kind or "", "Convert it to extended XYZ, with a chemical symbol for each atom.")


def read_format(path: Path, kind: str) -> Iterator[Atoms]:
    name, count = str(path.absolute()), 0
    for atoms in (
        _READERS[kind](path) if kind in _READERS else ase.io.iread(name, ":", kind, do_not_split_by_at_sign=True)
    ):
        yield atoms
        count += 1
    if kind in _FRAME_MARKS and 0 < count < (started := _count_lines(path, _FRAME_MARKS[kind])):
        warnings.warn(
            f"{path} starts {started:,} frames, but only {count:,} could be read as {kind}. The others are cut off, "
            "follow a blank line, or are more than this format holds.",
            TautWarning,
            stacklevel=2,
        )
    if kind == "xyz" and _count_lines(path, r"(?i:.*\blattice\s*=)"):
        warnings.warn(f"The format xyz ignores the cell in {path}. Use --format extxyz.", TautWarning, stacklevel=2)


def _count_lines(path: Path, start: str) -> int:
    pattern = re.compile(rf"\s*{start}")
    with open_lines(path) as lines:
        return sum(1 for line in lines if pattern.match(line))
