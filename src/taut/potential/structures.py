"""Structure files, in any format that ASE knows."""

import contextlib
import io
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from ase.io import formats

from taut.errors import InputError, OutputError, TautError
from taut.potential.npy_data import find_systems, read_system
from taut.store.hub import as_path
from taut.store.staging import staged_file

_FORMULAS_SHOWN = 4
_HIDDEN = "hidden_from_ase_"
_KEYS = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc"}
_COLUMNS = ("species", "pos", "mass", "masses", "momenta", "move_mask")
_FORTRAN_EXPONENT = re.compile(r"""(?<![^\s="'\[,])([-+]?\d*\.\d*)[dD]([-+]?\d+)(?![^\s"'\],])""")


def read_frames(path: Path, kind: str | None = None) -> Iterator[Atoms]:
    """`kind` is ASE's name for the format, where the file's name does not tell it."""
    name, count = str(path.absolute()), 0
    if kind is not None and kind not in formats.ioformats:
        raise InputError(f"ASE has no format {kind!r}. Run `ase info --formats` for their names.")
    try:
        if path.is_file() and not path.stat().st_size:
            raise ValueError("it is empty")
        if path.is_dir() and kind is None and (systems := find_systems(path)):
            kind = "DeePMD data"
            names = (
                system.relative_to(path).as_posix() if system != path else system.absolute().name for system in systems
            )
            frames = itertools.chain.from_iterable(map(read_system, systems, names))
        elif (kind := kind or formats.filetype(name)) == "extxyz":
            frames = itertools.chain(_read_xyz(name))
        else:
            frames = ase.io.iread(name, ":", kind, do_not_split_by_at_sign=True)
        for atoms in frames:
            _check_identities(atoms, path, kind)
            if kind.startswith("lammps-dump") and atoms.calc:
                atoms.calc.results.pop("energy", None)  # A dump has none, and ASE makes up a zero.
            yield atoms
            count += 1
    except (TautError, MemoryError):
        raise
    except formats.UnknownFileTypeError:
        raise InputError(
            f"Cannot tell the format of {path}. Give it a usual ending, or name one with --format."
        ) from None
    except Exception as problem:  # Each of ASE's readers fails in its own way.
        if isinstance(problem, OSError) and problem.strerror:
            raise InputError(f"Cannot read {path}: {problem.strerror}. Check the name and its permissions.") from None
        detail = " ".join(str(problem).split())[:200].rstrip(".") or "it is not laid out as expected"
        raise InputError(
            f"Cannot read frame {count} of {path} as {kind or 'a structure'}: {detail}. Check the file."
        ) from None
    if not count:
        raise InputError(
            f"{path} holds no structure in the format {kind}. Check the file, or name its format with --format."
        )


def _check_identities(atoms: Atoms, path: Path, kind: str) -> None:
    """ASE guesses where a file does not say what each atom is."""
    sites = atoms.info.get("occupancy")
    for site in sites.values() if isinstance(sites, dict) else ():
        if isinstance(site, dict) and (len(site) > 1 or min(site.values(), default=1) < 0.99):
            shares = ", ".join(f"{symbol} {share:g}" for symbol, share in site.items())
            raise InputError(
                f"{path} has a partly occupied site ({shares}). Give a supercell with one atom on each site."
            )
    by_type = np.array_equal(atoms.arrays.get("type", ()), atoms.numbers) and not atoms.has("masses")
    if kind.startswith("lammps-dump"):
        with formats.open_with_compression(str(path), "rb") as file:
            by_type = not re.search(rb"ITEM: ATOMS.* (element|mass)\b", file.read(4096))
    if kind.startswith("lammps") and by_type:
        raise InputError(
            f"{path} has atom types but no elements. Add a Masses section, or an element column to a dump."
        )


def _read_xyz(name: str) -> Iterator[Atoms]:
    """Frame by frame, because ASE would take a blank line for the end of the file."""
    with formats.open_with_compression(name, "rb") as file, io.TextIOWrapper(file, "utf-8-sig", "replace") as lines:
        filled = filter(str.strip, lines)
        header = next(filled, "")
        while header:
            if not header.strip().isdecimal():
                raise ValueError(f"found {header.strip()[:40]!r} where the number of atoms belongs")
            comment, *rows = list(itertools.islice(lines, int(header) + 1)) or [""]
            if len(rows) < int(header):
                raise ValueError(f"the file ends after {len(rows)} of its {int(header)} atoms")
            frame = [header, _respelled(comment), *rows]
            while (header := next(filled, "")).lstrip().startswith("VEC"):
                frame.append(header)
            atoms = ase.io.read(io.StringIO(_FORTRAN_EXPONENT.sub(r"\1e\2", "".join(frame))), format="extxyz")
            atoms.info = {key.removeprefix(_HIDDEN): value for key, value in atoms.info.items()}
            if atoms.has("mass") and not atoms.has("masses"):
                atoms.set_masses(atoms.arrays.pop("mass"))
            yield atoms


def _respelled(comment: str) -> str:
    """ASE knows its keys and columns in one letter case only, and would take a crystal for a cluster."""

    def column(match: re.Match[str]) -> str:
        return f"{match[1].lower() if match[1].lower() in _COLUMNS else match[1]}:{match[2].upper()}:"

    comment = re.sub(r"(?i)(?<!\S)(lattice|properties|pbc)(?=\s*=)", lambda key: _KEYS[key[1].lower()], comment)
    comment = re.sub(r"Properties\s*=\s*\S+", lambda own: re.sub(r"(?i)(\w+):([rils]):", column, own[0]), comment)
    return re.sub(r"(?<!\S)(stress|virial)(?=\s*=)", _HIDDEN + r"\1", comment)  # Under these it refuses six numbers.


def read_structure(path: Path, kind: str | None = None) -> Atoms:
    """The last frame, without the results that it carries, which would go stale when an atom moves."""
    for frame in read_frames(path, kind):
        atoms = frame
    if not len(atoms):
        raise InputError(f"{path} holds no atoms. Give a structure with at least one.")
    stale = re.compile(r"(^|_)(energy|energies|forces?|stress|stresses|virials?)($|_)", re.IGNORECASE)
    atoms.info = {key: value for key, value in atoms.info.items() if not stale.search(key)}
    atoms.arrays = {key: value for key, value in atoms.arrays.items() if not stale.search(key)}
    atoms.calc = None
    return atoms


def choose_structure(name: str, kind: str | None = None, at_least: float = 0) -> Atoms:
    """A file, or else an element's usual crystal, repeated until each side is `at_least` so long."""
    path = as_path("The structure", name)
    if name not in chemical_symbols[1:] or path.is_file():
        return read_structure(path, kind)
    from ase.build import bulk

    for shape in ("cubic", "orthorhombic"):
        with contextlib.suppress(ValueError, RuntimeError, KeyError):
            atoms = bulk(name, **{shape: True})
            return atoms.repeat(np.maximum(1, np.ceil(at_least / atoms.cell.lengths())).astype(int))
    raise InputError(f"There is no file {name}, and no simple crystal of {name} is built in. Give a structure file.")


def formula_summary(frames: Iterable[Atoms]) -> str:
    """Return one short line of the formulas in these frames, so that a misread element is seen at once."""
    counts: Counter[str] = Counter()
    elements: set[int] = set()
    for atoms in frames:
        counts[atoms.get_chemical_formula("metal")] += 1
        elements.update(atoms.numbers.tolist())
    if len(counts) <= _FORMULAS_SHOWN:
        return ", ".join(formula for formula, _ in counts.most_common())
    commonest = ", ".join(formula for formula, _ in counts.most_common(_FORMULAS_SHOWN - 1))
    symbols = " ".join(chemical_symbols[number] for number in sorted(elements))
    return f"{commonest} and {len(counts) - _FORMULAS_SHOWN + 1:,} other formulas, of the elements {symbols}"


def format_to_write(path: Path) -> str:
    try:
        kind: str = formats.filetype(str(path.absolute()), read=False)
        if formats.ioformats[kind].can_write:
            return kind
    except (formats.UnknownFileTypeError, KeyError):
        pass
    raise OutputError(
        f"Cannot tell which format to write {path} in. End its name in .extxyz, .cif, .vasp or another that ASE writes."
    )


def check_writable(path: Path, atoms: Atoms) -> None:
    """Some formats cannot hold some structures, which is best learned before the work."""
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder, path.name), path, atoms)


def write_structure(path: Path, atoms: Atoms) -> None:
    with staged_file(path) as staging:
        _write(staging, path, atoms)


def _write(file: Path, named: Path, atoms: Atoms) -> None:
    kind = format_to_write(named)
    try:
        ase.io.write(str(file), atoms, format=kind, **({"masses": True} if kind == "lammps-data" else {}))
    except (OSError, MemoryError):
        raise
    except Exception as problem:
        detail = f"{type(problem).__name__}: " + " ".join(str(problem).split())[:200].rstrip(".")
        raise OutputError(f"ASE cannot write this structure to {named} as {kind} ({detail}). Use .extxyz.") from None
