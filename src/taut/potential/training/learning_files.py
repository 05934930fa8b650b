"""Keep an active learning run's labels and state in DIR.learning, beside the model.

Labels may have cost hours each. So each is saved as soon as it is known, and nothing here ever deletes one.
"""

import contextlib
import dataclasses
import io
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import xxhash
from ase import Atoms

from taut.errors import OutputError, TautError
from taut.potential.data.structures import read_frames, without_results
from taut.store.staging import claim, explaining, staged_file
from taut.store.text import read_object

VERSION = 1
ROUND, PICK = "learning_round", "learning_pick"  # A labelled frame's info says where it came from.


@dataclass
class LearningState:
    run: dict[str, Any]  # The run resumes only if these settings are the same.
    rounds: list[dict[str, Any]] = field(default_factory=list)  # Has a summary of each finished round.
    written: list[int] | None = None  # Holds the labels and steps of the model in DIR, once this run has written it.
    recipe: str | None = None  # Is a checksum of that model's data and options.
    model: str | None = None  # Is that model's fingerprint. It is None while the model is being written.


class LearningFiles:
    state: LearningState

    def __init__(self, output: Path) -> None:
        self.folder = output.with_name(output.name + ".learning")
        self.labels, self._state = self.folder / "labelled.extxyz", self.folder / "state.json"
        self.left_out = self.folder / "left-out.extxyz"
        self.frames: list[Atoms] = []
        self._left_out_frames: list[Atoms] = []

    @property
    def exists(self) -> bool:
        return self._state.exists()

    @contextlib.contextmanager
    def opened(self, run: dict[str, Any]) -> Iterator[None]:
        with explaining(self.folder):
            self.folder.mkdir(exist_ok=True)
            lock = (self.folder / ".lock").open("ab")
        with lock:
            claim(lock.fileno(), self.folder)
            self.frames = list(read_frames(self.labels, "extxyz")) if self.labels.exists() else []
            self.state = self._resumed(json.loads(json.dumps(run)))
            self._left_out_frames = list(read_frames(self.left_out, "extxyz")) if self.left_out.exists() else []
            self.save()
            yield

    def _resumed(self, run: dict[str, Any]) -> LearningState:
        advice = "Choose another output" + f", and give --data {self.labels} to keep its labels" * bool(self.frames)
        if not self.frames:
            return self._started_over(run, self._read_state(advice) if self.exists else LearningState(run))
        state = self._read_state(advice)
        if changed := [name for name, value in run.items() if state.run.get(name) != value]:
            raise OutputError(f"{self.folder} holds a run that differs in its {changed[0]}. {advice}.")
        return state

    def _started_over(self, run: dict[str, Any], earlier: LearningState) -> LearningState:
        """Clear a run that has no label yet, since its data and options may have changed."""
        if lost := earlier.rounds and earlier.rounds[-1].get("labels"):
            raise OutputError(
                f"{self.labels} is missing, and had {lost} labelled frames. Put it back, or delete {self.folder} to "
                "start over."
            )
        with explaining(self.folder):
            for path in [self.left_out, *self.folder.glob("picks-[0-9]*.extxyz")]:
                path.unlink(missing_ok=True)
        for number in range(len(earlier.rounds) + 1):
            shutil.rmtree(self.model_folder(number), ignore_errors=True)
        return dataclasses.replace(earlier, run=run, rounds=[])

    def _read_state(self, advice: str) -> LearningState:
        with contextlib.suppress(TautError):
            match stored := read_object(self._state):
                case {"version": int(version)} if version > VERSION:
                    advice = "It was written by a later taut, so upgrade"
                case {
                    "version": 1,
                    "run": dict(run),
                    "rounds": list(rounds),
                    "written": None | [int(), int()] as written,
                }:
                    if all(isinstance(each, dict) for each in rounds):
                        return LearningState(
                            run, rounds, written and list(written), *map(stored.get, ("recipe", "model"))
                        )
        raise OutputError(f"Cannot resume from {self._state}, which is missing or unreadable. {advice}.")

    def save(self) -> None:
        with staged_file(self._state) as file:
            file.write_text(
                json.dumps({"version": VERSION} | dataclasses.asdict(self.state), indent=1),
                encoding="utf-8",
                newline="\n",
            )

    def picks_file(self, number: int) -> Path:
        return self.folder / f"picks-{number}.extxyz"

    def model_folder(self, number: int) -> Path:
        return self.folder / f"model-{number}"

    def save_picks(self, number: int, picks: list[Atoms]) -> None:
        with staged_file(self.picks_file(number)) as file:
            ase.io.write(file, picks, format="extxyz")

    def next_pick(self, number: int) -> int:
        """Return the index of the round's first pick that the teacher has not been given."""
        tried = (frame.info for frame in self.frames + self._left_out_frames)
        return 1 + int(max((info.get(PICK, -1) for info in tried if info.get(ROUND) == number), default=-1))

    def add(self, frame: Atoms) -> None:
        self.frames.append(_append(self.labels, frame))

    def leave_out(self, frame: Atoms) -> None:
        self._left_out_frames.append(_append(self.left_out, frame))

    def checksum(self) -> str | None:
        return xxhash.xxh3_64_hexdigest(self.labels.read_bytes()) if self.frames else None


def _append(path: Path, frame: Atoms) -> Atoms:
    """Return the frame with the file's rounded numbers. A run continues from those, whether it was stopped or not."""
    text = io.StringIO()
    ase.io.write(text, frame, format="extxyz")
    with staged_file(path) as file:
        earlier = path.read_bytes().rstrip() + b"\n" if path.exists() else b""  # An editor may have changed its end.
        file.write_bytes(earlier + text.getvalue().encode())
    return ase.io.read(io.StringIO(text.getvalue()), format="extxyz")


def as_pick(atoms: Atoms, group: str) -> Atoms:
    """Return a copy without what describes the frame that it was made from, or what extended XYZ would garble."""
    atoms = without_results(atoms)
    atoms.info = {key: value for key, value in atoms.info.items() if _is_storable(value)}
    for key in [key for key in atoms.info if str(key).lower() in ("weight", "config_weight")]:
        del atoms.info[key]  # A weight of zero would switch the new label off.
    atoms.info["config_type"] = group
    atoms.arrays = {name: column for name, column in atoms.arrays.items() if name != "momenta" and _is_column(column)}
    return atoms


def _is_storable(value: object) -> bool:
    if isinstance(value, str):
        return bool(value.strip()) and value.isascii() and value.isprintable() and "\\" not in value
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(each, int | float | np.number) for each in value)
    return isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf"


def _is_column(column: np.ndarray) -> bool:
    is_words = column.dtype.kind in "UO" and all(str(text).split() == [text] for text in column.flat)
    return column.ndim <= 2 and (is_words or column.dtype.kind in "biuf")
