"""Create and clean up the hidden folders that hold unfinished work.

A live run holds a lock on its folder, so a folder that is not locked was left by a killed run.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from taut.system.files import opened, remove_folder, rename_folder, try_lock

_PARTIAL = ".taut-partial-"
_RESUME = ".taut-resume-"
_IDLE_SECONDS = 3600


def resume_folder(target: Path) -> Path:
    """Return the folder that keeps the finished steps of the work on `target`."""
    return target.with_name(_RESUME + xxhash.xxh3_64_hexdigest(ascii((target.name,)).encode()))


@contextlib.contextmanager
def locked_folder(path: Path) -> Iterator[bool]:
    """Create the folder if need be, and lock it. Yield False if another run holds it or has just removed it."""
    path.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(opened(path))
            is_ours = try_lock(descriptor) is not False and os.path.samestat(os.fstat(descriptor), path.stat())
        except FileNotFoundError:
            is_ours = False
        yield is_ours


@contextlib.contextmanager
def partial_folder(target: Path) -> Iterator[Path]:
    """Yield a new, locked folder beside `target`, and remove it afterwards unless it was renamed."""
    while True:  # Another run may remove it as abandoned in the instant before it is locked.
        folder = target.with_name(_PARTIAL + secrets.token_hex(8))
        with locked_folder(folder) as is_ours:
            if is_ours:
                try:
                    yield folder
                finally:
                    remove(folder)
                return


def remove(path: Path) -> None:
    """Remove a file or a whole folder, as far as possible. Links are not followed."""
    with contextlib.suppress(OSError):
        path.unlink()
    remove_folder(path)


def discard(path: Path) -> None:
    """Remove a folder or a link to one. It is renamed first, so that a killed run leaves no half under its name."""
    rename_folder(path, doomed := path.with_name(_PARTIAL + secrets.token_hex(8)))
    remove(doomed)


def remove_if_abandoned(path: Path) -> None:
    with contextlib.suppress(OSError), opened(path) as descriptor:
        if try_lock(descriptor):
            remove(path)


def partial_folders(folder: Path) -> list[Path]:
    """Return the unfinished work in `folder`, of live runs and of killed ones."""
    return [path for path in folder.glob(_PARTIAL + "?" * 16) if path.is_dir()]


def remove_abandoned(folder: Path, output_name: str | None = None) -> None:
    """Remove what killed runs were writing in `folder`."""
    for path in partial_folders(folder):
        remove_if_abandoned(path)
    # Release 0.1.0 wrote single files without a lock, so only a file's name or its age shows that its run is over.
    for path in folder.glob(_PARTIAL + "?" * 8 + "-*"):
        with contextlib.suppress(OSError):
            is_superseded = output_name is not None and path.name[len(_PARTIAL) + 9 :] == output_name[-100:]
            if is_superseded or time.time() - path.stat().st_mtime > _IDLE_SECONDS:
                path.unlink()
