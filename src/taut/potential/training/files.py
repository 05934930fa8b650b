"""Training frames from the user's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from taut.errors import InputError, check_number
from taut.potential.charge_state import carried_state
from taut.potential.labels import LabelReader, check_named_keys
from taut.potential.model import Model
from taut.potential.structures import read_frames
from taut.potential.training.dataset import Dataset, hold_out
from taut.potential.training.frames import Frame


class FileSupply:
    made_here = False

    def __init__(
        self, paths: Sequence[Path], kind: str | None, keys: dict[str, str], validation: float, seed: int
    ) -> None:
        check_number("--validation", validation, 0, 0.5, "as a share of the frames")
        if not paths:
            raise InputError("No data is given. Name at least one file or folder.")
        if len({path.resolve() for path in paths}) < len(paths):
            raise InputError(
                "Some data is named twice, which would put the same frames in training and validation. Name it once."
            )
        self._frames: list[Frame] = []
        self._lines: list[str] = []
        self._settings = {"validation share": validation}
        distinct = len({path.name for path in paths}) == len(paths)
        readers = [LabelReader(keys) for _ in paths]
        for path, reader in zip(paths, readers, strict=True):
            self._read(path, path.name if distinct and path.name else str(path), kind, reader)
        check_named_keys(keys, set().union(*(reader.seen for reader in readers)), "the data")
        if all(frame.labels.energy is None and frame.labels.forces is None for frame in self._frames):
            raise InputError("The data has only stresses. Training needs energies or forces too.")
        hold_out(self._frames, validation, seed)

    def _read(self, path: Path, name: str, kind: str | None, reader: LabelReader) -> None:
        frames = []
        for index, atoms in enumerate(read_frames(path, kind)):
            try:
                labels = reader.read(atoms)
            except InputError as problem:
                raise InputError(f"Frame {index} of {path}: {problem}") from None
            atoms.calc = None
            frames.append(Frame(atoms, labels, name, str(atoms.info.get("config_type", "unnamed"))))
        reader.check(path)
        found = [
            f"{label} from " + " and ".join(f"{key!r} ({count:,})" for key, count in keys.items())
            if keys
            else f"no {label}"
            for label, keys in reader.used.items()
        ]
        atom_count = sum(len(frame.atoms) for frame in frames)
        self._lines.append(f"{name}: {len(frames):,} frames, {atom_count:,} atoms; {', '.join(found)}.")
        self._frames += frames

    def identity(self) -> dict[str, Any]:
        checksum = xxhash.xxh3_64()
        for frame in self._frames:
            atoms = frame.atoms
            checksum.update(repr((frame.source, frame.group, carried_state(atoms))).encode())
            for part in (atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, *vars(frame.labels).values()):
                checksum.update(np.asarray(part, np.float64).tobytes())
        return self._settings | {"data": checksum.hexdigest()}

    def first_frames(self) -> list[Frame]:
        return self._frames

    def more_frames(self, student: Model, data: Dataset, stage: int) -> list[Frame]:
        return []

    def origin(self) -> list[str]:
        return self._lines
