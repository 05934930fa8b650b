"""Save and load the checkpoint from which a stopped run resumes. It is replaced atomically, and holds no pickles."""

import contextlib
import dataclasses
import json
import math
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from taut.errors import OutputError, TautWarning
from taut.potential.architecture import Architecture
from taut.potential.data.frame_names import Place
from taut.potential.data.labels import Labels
from taut.potential.model import Model
from taut.potential.training.frames import Frame
from taut.store.staging import START_OVER, claim, explaining, staged_file
from taut.store.work_folders import remove_abandoned
from taut.system.files import open_removable

VERSION = 2  # Version 1 lacks the labels' weights, the frames' places and the outliers.
_DAMAGED = "is damaged, or is not a checkpoint"


@dataclass(frozen=True)
class Snapshot:
    start: Model
    facts: dict[str, Any]
    arrays: dict[str, np.ndarray]
    frames: list[Frame]  # Holds only the frames that the run generated itself.


@dataclass(frozen=True)
class EarlierReading:
    """A description of how the same data was read by the release that saved version 1 checkpoints."""

    identity: dict[str, Any]
    changes: list[str]  # Has a clause for each way in which the data is used differently now.


def path_for(output: Path) -> Path:
    return output.with_name(output.name + ".checkpoint")


def stored_model(output: Path, role: str) -> object:
    """Return the fingerprint of the "starting model" or "teacher" in the checkpoint for `output`, if there is one."""
    with contextlib.suppress(Exception), np.load(path_for(output)) as file:  # Loading will report any damage.
        stored = json.loads(file["facts"].item())["identity"][role]
        return stored[0] if isinstance(stored, list) else stored
    return None


class Checkpoint:
    def __init__(self, output: Path, identity: dict[str, Any], as_version_1: Callable[[], EarlierReading]) -> None:
        """Place the checkpoint beside `output`. A run resumes from it only if `identity` is the same."""
        self._as_version_1 = as_version_1
        self.path, self._identity = path_for(output), json.loads(json.dumps(identity))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        lock = self.path.with_name(f".{self.path.name}.lock")
        with explaining(self.path):
            file = open_removable(lock)
        with file:
            claim(file.fileno(), self.path)
            remove_abandoned(self.path.parent, self.path.name)
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)

    def load(self, *, force: bool) -> Snapshot | None:
        """Return the saved snapshot, if any. With `force`, ignore one that is damaged or from another run."""
        if not os.path.lexists(self.path):
            return None
        try:
            with np.load(self.path) as file:
                if file.zip.testzip():  # NumPy alone would miss damage to an array's header.
                    raise ValueError("A checksum is wrong.")
                arrays = dict(file)
            facts = json.loads(arrays.pop("facts").item())
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise ValueError("Some numbers are not finite.")
            reading = self._as_version_1() if facts["version"] == 1 else EarlierReading({}, [])
            changed = self._differences(facts["version"], facts["identity"], reading)
            if not changed:
                start = Model(Architecture.from_json(facts["architecture"]), _section(arrays, "start."))
                # If the labels are now used differently, the best loss so far is not comparable.
                progress = facts["run"] | ({"best_loss": math.inf} if reading.changes else {})
                self._warn_of(reading.changes)
                return Snapshot(start, progress, _section(arrays, "run."), _unpack(facts["frames"], arrays))
            problem = f"is from an unfinished run that differs in its {changed[0]}"
        except TautWarning:  # The caller has made warnings errors.
            raise
        except Exception:  # Whatever the damage, the advice is the same.
            problem = _DAMAGED
        if force:
            return None
        raise OutputError(f"{self.path} {problem}. {START_OVER}")

    def _differences(self, version: int, earlier: dict[str, Any], reading: EarlierReading) -> list[str]:
        if version not in (1, VERSION):
            return ["version"]
        expected = self._identity | json.loads(json.dumps(reading.identity))
        names = [name for name in expected if version > 1 or name != "label weights"]
        return [name for name in names if earlier.get(name) != expected[name]]

    def _warn_of(self, changes: list[str]) -> None:
        if changes:
            warnings.warn(
                f"{self.path} is from an earlier release of taut. The run resumes, but {'; '.join(changes)}. What it "
                "has learned so far stays. To start over, delete the checkpoint.",
                TautWarning,
                stacklevel=3,
            )

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Report a snapshot as damaged if it was read but does not hold what this run needs."""
        try:
            yield
        except (ValueError, TypeError, KeyError):
            raise OutputError(f"{self.path} {_DAMAGED}. Delete it to start over, or choose another output.") from None

    def save(self, snapshot: Snapshot) -> None:
        frames = snapshot.frames
        facts = {
            "version": VERSION,
            "identity": self._identity,
            "architecture": dataclasses.asdict(snapshot.start.architecture),
            "run": snapshot.facts,
            "frames": [_describe(frame) for frame in frames],
        }
        arrays: dict[str, Any] = {f"start.{name}": weight for name, weight in snapshot.start.weights.items()}
        arrays |= {f"run.{name}": array for name, array in snapshot.arrays.items()}
        if frames:
            columns = [(frame.atoms.numbers, frame.atoms.positions, frame.given_labels.forces) for frame in frames]
            arrays["atoms"] = np.concatenate([np.column_stack(parts) for parts in columns])  # type: ignore[arg-type]
        with staged_file(self.path) as staging, staging.open("wb") as file:
            np.savez(file, facts=json.dumps(facts).encode(), **arrays)


def _section(arrays: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _describe(frame: Frame) -> list[Any]:
    atoms, labels = frame.atoms, frame.given_labels
    shape = [len(atoms), atoms.cell.array.tolist(), atoms.pbc.tolist()]
    stress = None if labels.stress is None else labels.stress.tolist()
    roles = [frame.source, frame.group, frame.held_out, frame.pseudo_labelled]
    return [*shape, labels.energy, stress, *roles, labels.weights, frame.place]


def _unpack(descriptions: list[list[Any]], arrays: dict[str, np.ndarray]) -> list[Frame]:
    frames, start = list[Frame](), 0
    for count, cell, periodic, energy, stress, source, group, held_out, pseudo_labelled, *added in descriptions:
        weights, place = added or ((1.0, 1.0, 1.0), (source, len(frames)))
        numbers, positions, forces = np.split(arrays["atoms"][start : start + count], [1, 4], axis=1)
        atoms = Atoms(numbers=numbers[:, 0].astype(int), positions=positions, cell=cell, pbc=periodic)
        frames.append(
            Frame(
                atoms,
                Labels(energy, forces, stress and np.array(stress), tuple(weights)),
                source,
                group,
                held_out=held_out,
                pseudo_labelled=pseudo_labelled,
                place=Place(*place),
            )
        )
        start += count
    return frames
