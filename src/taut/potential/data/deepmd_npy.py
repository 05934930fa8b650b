"""Read DeePMD-kit's training data: folders with `type.raw`, `type_map.raw` and `set.*/*.npy`, at any depth."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from taut.errors import InputError, TautWarning
from taut.potential.data.frame_names import listed
from taut.store.text import read_text

# Files with these suffixes also hold frames, and may lie among the systems.
_OTHER_DATA = {".xyz", ".extxyz", ".traj", ".db", ".aselmdb", ".h5", ".hdf5"}


def find_systems(folder: Path) -> list[Path]:
    """Return the folder's DeePMD systems, and warn of any other data in it, which is not read."""

    def refuse(problem: OSError) -> None:
        raise InputError(f"Cannot read {problem.filename}: {problem.strerror}. Check its permissions.")

    systems, others, seen = list[Path](), list[Path](), set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        here = Path(parent)
        systems += [here] * ("type.raw" in files)
        is_read = here.name.startswith("set.") and (here.parent / "type.raw").exists()
        if ("coord.npy" in files and not is_read) or ("coord.raw" in files and "type.raw" not in files):
            others.append(here)
        paths = (here / name for name in sorted(files))
        others += [path for path in paths if _OTHER_DATA.intersection(path.suffixes) or not path.exists()]
    if systems and others:
        names = listed([path.relative_to(folder).as_posix() for path in others], 10)
        warnings.warn(
            f"Of {folder}, only DeePMD's systems are read: the set.* folders beside a type.raw. That leaves out "
            f"{names}. Name other files separately, and give each system its type.raw.",
            TautWarning,
            stacklevel=2,
        )
    return systems


def read_system(system: Path, name: str) -> Iterator[Atoms]:
    """Yield a system's frames, with their labels under the usual keys and `name` as their config_type."""
    if not (system / "type_map.raw").exists():
        raise InputError(f"{system} has no type_map.raw to say which element each type is. Add one, a symbol a line.")
    symbols = read_text(system / "type_map.raw").split()
    if unknown := [symbol for symbol in symbols if symbol not in atomic_numbers]:
        raise InputError(f"{system / 'type_map.raw'} names {unknown[0]!r}; expected chemical symbols.")
    numbers = np.array([atomic_numbers[symbol] for symbol in symbols])
    types = np.array(read_text(system / "type.raw").split(), int)
    periodic = not (system / "nopbc").exists()
    if not (parts := sorted(system.glob("set.*"))):
        raise InputError(f"{system} has no set.* folder of .npy files. Convert it to DeePMD's npy form.")

    unused: set[str] = set()
    for part in parts:
        widths = {
            "coord": 3 * len(types),
            "box": 9,
            "energy": 1,
            "force": 3 * len(types),
            "virial": 9,
            "real_atom_types": len(types),
        }
        arrays = {key: np.load(part / f"{key}.npy") for key in widths if (part / f"{key}.npy").exists()}
        unused |= {path.name for path in part.glob("*.npy") if path.stem not in widths}
        if missing := [key for key in ("coord", "box")[: 1 + periodic] if key not in arrays]:
            raise InputError(
                f"{part} has no {missing[0]}.npy. Add it, or a file named nopbc for structures without a cell."
            )
        frames = arrays["coord"].size // widths["coord"]
        for key, array in arrays.items():
            if array.size != frames * widths[key]:
                raise InputError(
                    f"{part / key}.npy has {array.size:,} numbers; expected {widths[key]} for each of {frames} frames."
                )
            arrays[key] = array.reshape(frames, widths[key])
        for index in range(frames):
            own = arrays["real_atom_types"][index] if "real_atom_types" in arrays else types
            real = own != -1  # Such atoms only pad a frame.
            if not ((own[real] >= 0) & (own[real] < len(numbers))).all():
                raise InputError(f"{system} has atom types outside the {len(numbers)} of its type_map.raw. Check both.")
            cell = arrays["box"][index].reshape(3, 3) if periodic else None
            atoms = Atoms(
                numbers=numbers[own[real]],
                positions=arrays["coord"][index].reshape(-1, 3)[real],
                cell=cell,
                pbc=periodic,
            )
            atoms.info = {"config_type": name} | {
                key: arrays[key][index] for key in ("energy", "virial") if key in arrays
            }
            if "force" in arrays:
                atoms.arrays["force"] = arrays["force"][index].reshape(-1, 3)[real]
            yield atoms
    if unused:
        # The message names no system, so that it is shown only once.
        message = f"The DeePMD data has {listed(sorted(unused), 10)}, which taut does not use."
        warnings.warn(message, TautWarning, stacklevel=1)
