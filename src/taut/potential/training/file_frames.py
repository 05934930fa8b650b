"""Provide training frames from the user's files."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from taut.errors import InputError, TautWarning, check_number
from taut.potential.data.charge_state import carried_state
from taut.potential.data.frame_names import name_frames, with_places
from taut.potential.data.labels import LabelReader, check_named_keys
from taut.potential.data.structures import formula_summary, read_frames
from taut.potential.model import Model
from taut.potential.training.checkpoint import EarlierReading
from taut.potential.training.dataset import Dataset, hold_out
from taut.potential.training.frames import Frame


class FileFrames:
    generates_frames = False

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
        self._paths, self._kind, self._keys, self._seed = paths, kind, keys, seed
        distinct = len({path.name for path in paths}) == len(paths)
        readers = [LabelReader(keys) for _ in paths]
        for path, reader in zip(paths, readers, strict=True):
            self._read(path, path.name if distinct and path.name else str(path), kind, reader)
        check_named_keys(keys, set().union(*(reader.seen for reader in readers)), "the data")
        self._usable = [frame for frame in self._frames if frame.labels.kinds]
        if not any(frame.is_informative for frame in self._usable):
            if any(reader.switched_off for reader in readers):
                raise InputError("The data has no energy or forces with a weight above zero. Training needs some.")
            raise InputError("The data has only stresses. Training needs energies or forces too.")
        hold_out(self._usable, validation, seed)

    def _read(self, path: Path, name: str, kind: str | None, reader: LabelReader) -> None:
        frames = []
        for place, atoms, labels in reader.read_all(with_places(read_frames(path, kind), path, name)):
            atoms.calc = None
            frames.append(Frame(atoms, labels, name, str(atoms.info.get("config_type", "unnamed")), place=place))
        reader.check(path)
        found = [f"{label} from {_counted(keys)}" if keys else f"no {label}" for label, keys in reader.used.items()]
        parts = [", ".join(found)]
        parts += [f"weights from {_counted(reader.weight_keys)}"] * bool(reader.weight_keys)
        parts += [f"a weight of zero switches off {_counted(reader.switched_off)}"] * bool(reader.switched_off)
        parts += [f"formulas {formula_summary(frame.atoms for frame in frames)}"]
        atom_count = sum(len(frame.atoms) for frame in frames)
        self._lines.append(f"{name}: {len(frames):,} frames, {atom_count:,} atoms; {'; '.join(parts)}.")
        self._frames += frames

    def identity(self) -> dict[str, Any]:
        weights = np.array([frame.given_labels.weights for frame in self._frames])
        checksums = {"data": _checksum(self._frames), "label weights": xxhash.xxh3_64_hexdigest(weights.tobytes())}
        return self._settings | checksums

    def as_version_1(self) -> EarlierReading:
        """Read the data as runs with a version 1 checkpoint did: with equal weights, and drawing from all frames."""
        reader = LabelReader(self._keys, weighs=False)
        with warnings.catch_warnings(action="ignore", category=TautWarning):  # The first reading has warned already.
            labels = [reader.read(atoms) for path in self._paths for atoms in read_frames(path, self._kind)]
        pairs = [
            (frame, dataclasses.replace(frame, labels=own, held_out=False))
            for frame, own in zip(self._frames, labels, strict=True)
        ]
        earlier = [then for _, then in pairs]
        hold_out(earlier, self._settings["validation share"], self._seed, keeps_energies=False)
        changes = []
        if dropped := [now.place for now, then in pairs if now.labels.kinds != then.labels.kinds]:
            changes.append(
                "labels with a weight of zero or GPUMD's no-virial marker are now left out, in " + name_frames(dropped)
            )
        if len({weight for frame in self._frames for weight in frame.labels.weights if weight}) > 1:
            changes.append("the labels' weights now count")
        if learned := [now.place for now, then in pairs if now.held_out and not then.held_out]:
            changes.append(
                f"it has trained on {name_frames(learned)}, now held out, so the reported errors may be too low"
            )
        return EarlierReading(self._settings | {"data": _checksum(earlier)}, changes)

    def first_frames(self) -> list[Frame]:
        return self._usable

    def more_frames(self, student: Model, data: Dataset, stage: int) -> list[Frame]:
        return []

    def origin(self) -> list[str]:
        return self._lines


def _checksum(frames: list[Frame]) -> str:
    checksum = xxhash.xxh3_64()
    for frame in frames:
        atoms, labels = frame.atoms, frame.given_labels
        values = (labels.energy, labels.forces, labels.stress)
        checksum.update(repr((frame.source, frame.group, carried_state(atoms))).encode())
        for part in (atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, *values):
            checksum.update(np.asarray(part, np.float64).tobytes())
    return checksum.hexdigest()


def _counted(keys: Counter[str]) -> str:
    return " and ".join(f"{key!r} ({count:,})" for key, count in keys.items())
