"""Replace the model in a folder, and keep the folder's other files as the very same files.

Those files are first hard-linked into the new folder, so they are in place at every moment. Then the folders swap
names, and whatever only the old one holds is moved over. The old folder is named NAME.replaced-XXXXXXXX until it is
empty. It is emptied file by file, so the next run can finish what a killed one began.
"""

import contextlib
import filecmp
import glob
import itertools
import os
import secrets
import shutil
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path

import xxhash

from taut.errors import TautWarning
from taut.store.folder import MANIFEST, WEIGHTS
from taut.store.written_files import WrittenFiles
from taut.system.files import flush_to_disk, hard_link, is_link, opened, rename_folder, try_lock, try_swap

_MOST_NAME_BYTES = 230  # Leaves room for the ending in a name of 255 bytes.


def replace_model(new: Path, target: Path) -> None:
    """Put `new` in the place of `target`. It must be a complete folder beside `target`, locked by the caller."""
    aside = target.with_name(_aside_prefix(target) + secrets.token_hex(4))
    with opened(target) as descriptor:
        try_lock(descriptor)  # Keeps other runs from cleaning up the old folder as abandoned.
        _link_other_files(target, new)
        try:
            rename_folder(new, aside)
            if not try_swap(aside, target):
                rename_folder(aside, new)
                rename_folder(target, aside)
                rename_folder(new, target)
        finally:
            if aside.exists():
                _finish(aside, target)


def finish_abandoned(target: Path) -> None:
    """Finish or undo a replacement of `target` that was killed."""
    for aside in sorted(target.parent.glob(glob.escape(_aside_prefix(target)) + "[0-9a-f]" * 8)):
        with contextlib.suppress(OSError), opened(aside) as descriptor:
            if not try_lock(descriptor):
                continue
            if not any(aside.iterdir()):
                aside.rmdir()
            elif WrittenFiles(aside).entries and (_is_vacant(target) or WrittenFiles(target).entries):
                _finish(aside, target)


def _aside_prefix(target: Path) -> str:
    name = os.fsencode(target.name)
    return f"{target.name if len(name) <= _MOST_NAME_BYTES else xxhash.xxh3_64_hexdigest(name)}.replaced-"


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not is_link(path)


def _paths_in(folder: Path) -> Iterator[Path]:
    """Yield everything under a folder. Unlike `rglob`, this does not follow a junction to files that lie elsewhere."""
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in folders + files)
        folders[:] = [name for name in folders if not is_link(Path(parent, name))]


def _is_vacant(path: Path) -> bool:
    return not path.exists() or not any(path.iterdir())


def _link_other_files(old: Path, new: Path) -> None:
    """Hard-link the user's files into the new folder. What cannot be linked, as on FAT, is moved later."""
    written = WrittenFiles(old)

    def link(folder: Path) -> None:
        for path in folder.iterdir():
            name = path.relative_to(old).as_posix()
            with contextlib.suppress(OSError):
                if _is_folder(path):
                    (new / name).mkdir(path.stat().st_mode | stat.S_IRWXU, exist_ok=True)
                    link(path)
                    if any(own.startswith(f"{name}/") for own in written.names):
                        (new / name).rmdir()  # Succeeds only if it held nothing but the old model's files.
                elif not written.is_outdated(name):
                    hard_link(path, new / name)

    link(old)
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)


def _finish(aside: Path, target: Path) -> None:
    if _is_vacant(target):
        rename_folder(aside, target)
        return
    with contextlib.suppress(OSError), opened(target.parent) as descriptor:
        flush_to_disk(descriptor)  # The new names must be on disk before any old file goes.
    emptying = _Emptying(aside, target)
    try:
        emptying.run()
    except OSError as problem:
        warnings.warn(
            f"{target} is complete, but {problem.filename} could not be moved or removed ({problem.strerror}). "
            f"Take what you need from {aside}, and delete it.",
            TautWarning,
            stacklevel=2,
        )
    if emptying.kept:
        warnings.warn(
            f"Files that you had edited in {target} were replaced: {', '.join(emptying.kept)}. "
            f"Your versions are kept there as {', '.join(emptying.kept.values())}.",
            TautWarning,
            stacklevel=2,
        )


class _Emptying:
    """The job of emptying the old folder: it removes the old model's files, and moves all others to `target`."""

    def __init__(self, aside: Path, target: Path) -> None:
        self._aside, self._target = aside, target
        self._old, self._new = WrittenFiles(aside), WrittenFiles(target)
        self.kept: dict[str, str] = {}  # Holds the new name of each edited file.

    def run(self) -> None:
        read_only = {
            path.relative_to(self._aside): path.stat().st_mode
            for path in _paths_in(self._aside)
            if _is_folder(path) and not path.stat().st_mode & stat.S_IWUSR
        }
        for relative, mode in read_only.items():  # A read-only folder can be neither moved nor emptied.
            (self._aside / relative).chmod(mode | stat.S_IWUSR)
        self._return_subfolders()
        # Detecting an edit needs the checksummed files and the manifest, so decide every move before removing any.
        names = sorted(self._files_in(self._aside), key=lambda name: (name == MANIFEST, name == WEIGHTS, name))
        moves = [(name, self._place_for(name)) for name in names]
        folders = [path for path in _paths_in(self._aside) if _is_folder(path)]
        for name, place in moves:
            if place:
                place.parent.mkdir(parents=True, exist_ok=True)
                (self._aside / name).rename(place)
            elif name != MANIFEST:
                (self._aside / name).unlink()
        for folder in sorted(folders, reverse=True):
            folder.rmdir()
        (self._aside / MANIFEST).unlink()
        self._aside.rmdir()
        for relative, mode in read_only.items():
            (self._target / relative).chmod(mode)

    def _return_subfolders(self) -> None:
        """Move the user's own folders back whole, so that a program that works inside one can go on."""
        listed = {name.partition("/")[0] for name in self._old.names | self._new.names}
        for folder in [*filter(_is_folder, self._aside.iterdir())]:
            place = self._target / folder.name
            with contextlib.suppress(OSError):
                if folder.name in listed:
                    continue
                if not os.path.lexists(place):
                    folder.rename(place)
                elif _is_folder(place) and all(self._is_linked(name) for name in self._files_in(place)):
                    try_swap(folder, place)

    def _files_in(self, folder: Path) -> Iterator[str]:
        root = self._aside if folder.is_relative_to(self._aside) else self._target
        return (path.relative_to(root).as_posix() for path in _paths_in(folder) if not _is_folder(path))

    def _is_linked(self, name: str) -> bool:
        try:
            return os.path.samestat((self._aside / name).lstat(), (self._target / name).lstat())
        except OSError:
            return False

    def _place_for(self, name: str) -> Path | None:
        """Return where an old file goes, or None if it is to be removed."""
        path, place = self._aside / name, self._target / name
        if name in (MANIFEST, WEIGHTS) or self._is_linked(name):
            return None
        if not os.path.lexists(place) and not self._old.is_outdated(name):
            return place
        is_same = path.is_file() and place.is_file() and filecmp.cmp(path, place, shallow=False)
        if is_same or not self._old.is_edited(name):
            return None
        endings = itertools.chain([".edited"], (f".edited-{number}" for number in itertools.count(2)))
        self.kept[name] = next(
            free
            for free in (name + ending for ending in endings)
            if not any(os.path.lexists(folder / free) for folder in (self._aside, self._target))
        )
        return self._target / self.kept[name]
