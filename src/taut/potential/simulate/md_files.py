"""Write an MD run's files: a trajectory, a log, and the state from which it resumes.

The state is replaced atomically, and says how much of the other two files belongs to it. Resuming truncates them to
that length.
"""

import contextlib
import dataclasses
import io
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import xxhash
from ase import Atoms

from taut.errors import InputError, OutputError
from taut.potential.data.structures import read_frames
from taut.potential.simulate.md_frames import BASIC_COLUMNS, COLUMNS
from taut.potential.simulate.uncertainty_tally import UncertaintyTally
from taut.store.staging import START_OVER, check_file_destination, claim, explaining, staged_file
from taut.system.files import flush_to_disk

STATE_VERSION = 2
_ENDING_BYTES = 128  # Every frame is longer than this.
_ARRAYS = ("positions", "velocities", "cell")


@dataclass(frozen=True)
class SavedState:
    run: dict[str, Any]  # The run resumes only if these settings are the same.
    step: int  # It is a multiple of RESUME_INTERVAL, so that resuming repeats the run exactly.
    reached: int
    interval: int
    frames: int
    log_bytes: int
    text_bytes: int  # Gives the length of an extended XYZ trajectory.
    ending: str  # Holds a checksum of the end of the trajectory.
    positions: np.ndarray
    velocities: np.ndarray
    cell: np.ndarray
    columns: list[str]  # Names the log's columns, which stay the same for the whole run.
    uncertainty: UncertaintyTally | None = None
    last_uncertain_frame: int | None = None  # Gives its step, which may be after the state's own.


class MdFiles:
    def __init__(self, trajectory: Path) -> None:
        if trajectory.suffix.lower() not in (".extxyz", ".xyz", ".traj"):
            raise OutputError(f"Cannot write a trajectory as {trajectory}. End its name in .extxyz, .xyz or .traj.")
        self.trajectory = trajectory
        self.log = trajectory.with_name(trajectory.name + ".log")
        self.state = trajectory.with_name(trajectory.name + ".state")
        self.frames, self._ending = 0, ""
        self._binary = trajectory.suffix.lower() == ".traj"

    def find_saved(self, *, force: bool) -> SavedState | None:
        """Return the state to resume from. If there is none, check that the files may be written, and return None."""
        resumes = not force and self.state.is_file() and self.trajectory.is_file()
        check_file_destination(self.trajectory, force=force or resumes)
        for path in (self.log, self.state):
            check_file_destination(path, force=force or self.state.is_file())
        if not resumes:
            return None
        try:
            with np.load(self.state) as file:
                facts = json.loads(file["facts"].item())
                if (version := facts.pop("version")) not in (1, STATE_VERSION):
                    raise OutputError(f"{self.state} was written by a later taut. Upgrade taut to resume it.")
                if version == 1:
                    facts |= {"run": facts["run"] | {"barostat": "iso"}, "columns": list(BASIC_COLUMNS)}
                elif facts["uncertainty"] is not None:
                    facts["uncertainty"] = UncertaintyTally(**facts["uncertainty"])
                saved = SavedState(**facts, **{name: file[name].astype(np.float64) for name in _ARRAYS})
            if _is_sound(saved):
                return saved
        except OutputError:
            raise
        except Exception:  # Whatever the damage, the advice is the same.
            pass
        raise OutputError(f"Cannot resume: {self.state} is damaged. {START_OVER}")

    @contextlib.contextmanager
    def opened(self, saved: SavedState, *, resumes: bool) -> Iterator[None]:
        with explaining(self.trajectory):
            if not resumes and not self.state.exists():
                self._write_state(saved)  # Claims the other two files, in case the run is killed at once.
            with self.log.open("ab", buffering=0) as self._log:
                claim(self._log.fileno(), self.trajectory)
                if not resumes:
                    self._write_state(saved)
                with self.trajectory.open("ab", buffering=0) as self._frames:
                    if resumes and not saved.frames and self._frames.tell() and not self._starts_at(saved):
                        raise self._changed(self.trajectory)
                    self._truncate(saved)
                    yield

    def _truncate(self, saved: SavedState) -> None:
        for path, size in ((self.trajectory, saved.text_bytes), (self.log, saved.log_bytes)):
            if path.stat().st_size < size:
                raise OutputError(f"Cannot resume: {path} is shorter than it was at step {saved.step}. {START_OVER}")
        if saved.frames and self._find_ending(saved) != saved.ending:
            raise self._changed(self.trajectory)
        if saved.frames and not self._log_has_its_lines(saved):
            raise self._changed(self.log)
        if self._binary and saved.frames:
            self._keep_binary_frames(saved)
        else:
            self._frames.truncate(saved.text_bytes)
        self._log.truncate(saved.log_bytes)
        self.frames, self._ending = saved.frames, saved.ending

    def _changed(self, path: Path) -> OutputError:
        return OutputError(f"Cannot resume: {path} is no longer what the run wrote. {START_OVER}")

    def _log_has_its_lines(self, saved: SavedState) -> bool:
        """Return whether the saved length ends just after the header and one line for each frame."""
        with self.log.open("rb") as log:
            return sum(map(len, itertools.islice(log, saved.frames + 1))) == saved.log_bytes

    def _starts_at(self, saved: SavedState) -> bool:
        """Return whether the trajectory is this run's, for a run that was killed before it saved a checksum."""
        try:
            first = next(read_frames(self.trajectory, "traj" if self._binary else "extxyz"))
        except InputError:
            return not self.log.stat().st_size  # The log's first line follows the first whole frame.
        same_size = first.positions.shape == saved.positions.shape
        return first.info.get("step") == 0 and same_size and np.allclose(first.positions, saved.positions, atol=1e-6)

    def _find_ending(self, saved: SavedState) -> str | None:
        if not self._binary:
            with self.trajectory.open("rb") as file:
                file.seek(max(0, saved.text_bytes - _ENDING_BYTES))
                return _checksum(file.read(min(saved.text_bytes, _ENDING_BYTES)))
        try:
            with ase.io.Trajectory(self.trajectory) as written:
                return _checksum(written[saved.frames - 1].positions.tobytes())
        except Exception:  # Whatever the damage, the advice is the same.
            return None

    def _keep_binary_frames(self, saved: SavedState) -> None:
        self._frames.close()  # Only text is written through it, and Windows cannot replace an open file.
        with staged_file(self.trajectory) as staging, ase.io.Trajectory(staging, "w") as kept:
            try:
                with ase.io.Trajectory(self.trajectory) as written:
                    for index in range(saved.frames):
                        kept.write(written[index])
            except Exception as problem:
                if isinstance(problem, OSError) and problem.errno:
                    raise
                raise OutputError(
                    f"Cannot resume: {self.trajectory} has lost frames since step {saved.step}. {START_OVER}"
                ) from None

    def add(self, frame: Atoms, line: str) -> None:
        if self._binary:
            if "force_uncertainty" in frame.arrays:  # The format drops arrays that ASE does not know, but keeps `info`.
                frame.info["force_uncertainty"] = frame.arrays["force_uncertainty"]
            with ase.io.Trajectory(self.trajectory, "a" if self.frames else "w") as trajectory:
                trajectory.write(frame)
            self._ending = _checksum(frame.positions.tobytes())
        else:
            append_text(self._frames, text := extxyz_text(frame))
            self._ending = _checksum(text.encode())
        append_text(self._log, line)
        self.frames += 1

    def mark(self, earlier: SavedState) -> SavedState:
        """Return the state, changed to match the files as they are now."""
        log_bytes, text_bytes = self.log.stat().st_size, 0 if self._binary else self.trajectory.stat().st_size
        return dataclasses.replace(
            earlier, frames=self.frames, log_bytes=log_bytes, text_bytes=text_bytes, ending=self._ending
        )

    def save(self, saved: SavedState) -> None:
        with self.trajectory.open("rb") as frames:
            flush_to_disk(frames.fileno())
        flush_to_disk(self._log.fileno())
        self._write_state(saved)

    def _write_state(self, saved: SavedState) -> None:
        facts = {"version": STATE_VERSION} | {name: value for name, value in vars(saved).items() if name not in _ARRAYS}
        with staged_file(self.state) as staging, staging.open("wb") as file:
            np.savez(file, facts=json.dumps(facts, default=vars), **{name: getattr(saved, name) for name in _ARRAYS})


def _is_sound(saved: SavedState) -> bool:
    counts = (saved.step, saved.reached, saved.interval - 1, saved.frames, saved.log_bytes, saved.text_bytes)
    tally = saved.uncertainty
    return (
        isinstance(saved.run, dict)
        and all(type(count) is int and count >= 0 for count in (*counts, saved.last_uncertain_frame or 0))
        and tuple(saved.columns) in (BASIC_COLUMNS, COLUMNS[:-1], COLUMNS)
        and (tally is None or tally.is_sound())
    )


def extxyz_text(frame: Atoms) -> str:
    text = io.StringIO()
    ase.io.write(text, frame, format="extxyz")
    return text.getvalue()


def _checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data[-_ENDING_BYTES:])


def append_text(file: io.FileIO, text: str) -> None:
    """Append all of the text or none of it, even when the disk fills."""
    before, data = os.fstat(file.fileno()).st_size, memoryview(text.encode())
    try:
        while data:
            data = data[file.write(data) :]
    except BaseException:
        file.truncate(before)
        raise
