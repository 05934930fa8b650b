"""Append an MD run's uncertain frames to a file, as a pool of structures to label.

Each frame names its run and its step. So a resumed run reads where it left off from the file itself, and never removes
a whole frame from it, whatever the limit has become.
"""

import contextlib
import io
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from ase import Atoms
from ase.io.extxyz import key_val_str_to_dict

from taut.errors import OutputError, check_integer
from taut.potential.simulate.md_files import append_text, extxyz_text
from taut.store.staging import check_file_destination, claim, explaining
from taut.system.files import flush_to_disk, open_removable

DEFAULT_SPACING = 100


class UncertainFrames:
    def __init__(self, path: Path, spacing: int | None = None) -> None:
        if path.suffix.lower() not in (".extxyz", ".xyz"):
            raise OutputError(f"Cannot write the uncertain frames as {path}. End the name in .extxyz or .xyz.")
        self.path, self._spacing = path, DEFAULT_SPACING if spacing is None else spacing
        check_integer("--uncertain-spacing", self._spacing, 1)
        self.frames = 0
        self.last_step: int | None = None  # The step of the last frame that the run saved, to this file or another.

    def check(self, run: str, atoms: int, own_files: list[Path], *, resumes: bool, force: bool) -> None:
        """Raise unless the file may be written. A resumed run continues a file that holds its frames, and no other."""
        if os.path.realpath(self.path) in map(os.path.realpath, own_files):
            raise OutputError(
                f"Cannot save the uncertain frames to {self.path}, which the run also writes. Choose another name."
            )
        self._run, self._atoms, self._resumes = f"md-{run}", atoms, resumes
        with explaining(self.path):
            is_empty = self.path.is_file() and not self.path.stat().st_size
            check_file_destination(self.path, force=force or resumes or is_empty, inputs=own_files)
            if resumes and self.path.exists():
                self._whole_frames()

    @contextlib.contextmanager
    def opened(self, last_step: int | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with explaining(self.path):
                self._file: io.FileIO = stack.enter_context(open_removable(self.path))
                claim(self._file.fileno(), self.path)
                steps, size = self._whole_frames() if self._resumes else ([], 0)
                self._file.truncate(size)
            self.frames = len(steps)
            self.last_step = max(steps if last_step is None else [*steps, last_step], default=None)
            try:
                yield
            finally:
                if not self.frames:  # No program reads an empty file as a pool.
                    self.path.resolve().unlink(missing_ok=True)

    def _whole_frames(self) -> tuple[list[int], int]:
        """Return the steps of the file's whole frames, and their length in bytes. A kill may have cut the last one."""
        steps, size, count = [], 0, f"{self._atoms}\n".encode()
        with self.path.open("rb") as file:
            while lines := list(itertools.islice(file, self._atoms + 2)):
                whole = sum(line.endswith(b"\n") for line in lines)
                step = self._step_in(lines[1]) if whole > 1 else None
                if not count.startswith(lines[0]) or (whole > 1 and step is None):
                    raise OutputError(
                        f"{self.path} holds something other than this run's uncertain frames. Give --save-uncertain "
                        "another name."
                    )
                if step is not None and whole == self._atoms + 2:
                    steps.append(step)
                    size += sum(map(len, lines))
        return steps, size

    def _step_in(self, comment: bytes) -> int | None:
        """Return the step that a frame's comment line gives, or None if the frame is not this run's."""
        try:
            info = key_val_str_to_dict(comment.decode())
            return int(info["step"]) if info["run"] == self._run else None
        except Exception:  # Whatever else the line holds, the advice is the same.
            return None

    def wants(self, step: int, *, stops: bool) -> bool:
        """Return whether an uncertain frame is due. The one that stops the run need only be new."""
        return self.last_step is None or step >= self.last_step + (1 if stops else self._spacing)

    def add(self, frame: Atoms) -> None:
        frame.info["run"] = self._run
        with explaining(self.path):
            append_text(self._file, extxyz_text(frame))
            flush_to_disk(self._file.fileno())
        self.frames, self.last_step = self.frames + 1, frame.info["step"]
