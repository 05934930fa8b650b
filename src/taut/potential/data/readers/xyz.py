"""Read extended XYZ, with keys in any letter case, as GPUMD allows."""

import itertools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from ase.io.extxyz import key_val_str_to_dict

from taut.errors import TautWarning
from taut.potential.data.elements import HYDROGEN_ISOTOPES, UnknownElementError, plain_symbol
from taut.potential.data.readers.text import as_flag, open_lines, parse, without_isotopes

_HIDDEN = "hidden_from_ase_"
_KEYS = {key.lower(): key for key in ("Lattice", "Properties", "pbc", "charge", "multiplicity", "spin", "charge_spin")}
_KEY = re.compile(rf"(?i)(?<!\S)({'|'.join(_KEYS)})(?=\s*=)")
_COLUMNS = ("species", "pos", "mass", "masses", "momenta", "move_mask")
_FORTRAN_EXPONENT = re.compile(r"""(?<![^\s="'\[,])([-+]?\d*\.\d*)[dD]([-+]?\d+)(?![^\s"'\],])""")
_SYMBOLS = frozenset(chemical_symbols)


def read_xyz(path: Path) -> Iterator[Atoms]:
    """Read frame by frame, because ASE would take a blank line for the end of the file."""
    with open_lines(path) as lines:
        filled = filter(str.strip, lines)
        header = next(filled, "")
        while header:
            if not header.strip().isdecimal():
                raise ValueError(f"found {header.strip()[:40]!r} where the number of atoms belongs")
            comment, *rows = list(itertools.islice(lines, int(header) + 1)) or [""]
            if len(rows) < int(header):
                raise ValueError(f"the file ends after {len(rows)} of its {int(header)} atoms")
            vectors = []
            while (header := next(filled, "")).lstrip().startswith("VEC"):
                vectors.append(header)
            yield _parse_frame(path, _respelled(comment), rows, vectors)


def _parse_frame(path: Path, comment: str, rows: list[str], vectors: list[str]) -> Atoms:
    info = {} if vectors else _parse_comment(_FORTRAN_EXPONENT.sub(r"\1e\2", comment))
    if "Lattice" not in info and (key := _cell_under_another_key(info)):
        message = f"{path} has {key}= but no Lattice=, so it is read without a cell. For a crystal, give Lattice=."
        warnings.warn(message, TautWarning, stacklevel=2)
    columns = _columns(str(info.get("Properties", "species:S:1:pos:R:3")))
    rows, symbols = _plain_rows(rows, columns)
    body = _FORTRAN_EXPONENT.sub(r"\1e\2", "".join(rows + vectors))
    text = f"{len(rows)}\n{comment.rstrip()}\n{body}"
    atoms = parse(text, "extxyz", properties_parser=lambda _: info)
    atoms.info = {key.removeprefix(_HIDDEN): value for key, value in atoms.info.items()}
    if "Z" in columns and symbols and (wrong := np.flatnonzero(atoms.symbols != without_isotopes(symbols))).size:
        raise ValueError(
            f"atom {wrong[0]} is {symbols[wrong[0]]} by its species and {atoms.numbers[wrong[0]]} by its Z"
        )
    if atoms.has("mass") and not atoms.has("masses"):
        atoms.set_masses(atoms.arrays.pop("mass"))
    if not atoms.has("masses") and not HYDROGEN_ISOTOPES.keys().isdisjoint(symbols):
        atoms.set_masses([HYDROGEN_ISOTOPES.get(symbol) for symbol in symbols])
    return atoms


def _respelled(comment: str) -> str:
    """Normalize the letter case of keys and columns. ASE knows only one, and would take a crystal for a cluster."""

    def column(match: re.Match[str]) -> str:
        return f"{match[1].lower() if match[1].lower() in _COLUMNS else match[1]}:{match[2].upper()}:"

    comment = _KEY.sub(lambda key: _KEYS[key[1].lower()], comment)
    comment = re.sub(r"Properties\s*=\s*\S+", lambda own: re.sub(r"(?i)(\w+):([rils]):", column, own[0]), comment)
    return re.sub(r"(?<!\S)(stress|virial)(?=\s*=)", _HIDDEN + r"\1", comment)  # ASE refuses six numbers there.


def _parse_comment(comment: str) -> dict[str, Any]:
    info: dict[str, Any] = key_val_str_to_dict(comment) if comment.strip() else {}
    for key in re.findall(r"""(?<!\S)(Lattice|pbc|Properties)\s*=\s*(?:["'\[{]|\w+:)""", comment):
        if key not in info:
            raise ValueError(f"an unclosed quote or bracket in its comment line hides {key}=")
    if re.search(r"(?<!\S)pbc\s*=\s*\w+\s+[TFtf01]\s", comment + " "):
        raise ValueError('the values of pbc need quotes, as in pbc="T T F"')
    if "pbc" in info:  # ASE takes any text that it cannot parse for true.
        words = re.findall(r"[^\s,]+", " ".join(map(str, np.ravel(info["pbc"]))))
        words = list(words[0]) if len(words) == 1 and re.fullmatch("(?i)[tf]{3}", words[0]) else words
        if len(words) not in (1, 3):
            raise ValueError(f'pbc has {len(words)} values; expected three, as in pbc="T T F"')
        try:
            info["pbc"] = [as_flag(word.removesuffix(".0")) == "T" for word in words] * (3 // len(words))
        except ValueError as problem:
            raise ValueError(f"in pbc, {problem}") from None
    return info


def _cell_under_another_key(info: dict[str, Any]) -> str | None:
    return next((key for key in info if key.lower() in ("cell", "box") and np.size(info[key]) in (3, 6, 9)), None)


def _columns(properties: str) -> dict[str, tuple[str, range]]:
    """Return the type of each column, and its places in a row."""
    fields, columns, start = properties.split(":"), {}, 0
    for name, kind, width in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        columns[name] = kind, range(start, start + int(width))
        start += int(width)
    if columns.keys().isdisjoint({"pos", "positions"}):
        raise ValueError("its Properties have no column pos:R:3")
    if columns.keys().isdisjoint({"species", "symbols", "Z", "numbers"}):
        raise UnknownElementError("its Properties have no column of elements")
    return columns


def _plain_rows(rows: list[str], columns: dict[str, tuple[str, range]]) -> tuple[list[str], list[str]]:
    """Return the rows with symbols and flags as ASE spells them, and the symbols, which may be D or T."""
    flags = [place for kind, places in columns.values() if kind == "L" for place in places]
    species = columns["species"][1][0] if "species" in columns else None
    width, plain, symbols = max(places.stop for _, places in columns.values()), [], []
    for index, row in enumerate(rows):
        words = row.split()
        if len(words) < width:
            raise ValueError(f"atom {index} has {len(words)} of the {width} columns")
        for place in flags:
            words[place] = as_flag(words[place])
        if species is not None:
            symbols.append(words[species] if words[species] in _SYMBOLS else _symbol(index, words[species]))
            words[species] = "H" if symbols[-1] in HYDROGEN_ISOTOPES else symbols[-1]
        plain.append(" ".join(words) + "\n")
    return plain, symbols


def _symbol(index: int, name: str) -> str:
    if symbol := plain_symbol(name.capitalize()):
        return symbol
    doubt = "could be an atom type or an atomic number" if name.isdecimal() else "is no element"
    raise UnknownElementError(f"atom {index} is {name[:20]!r}, which {doubt}")
