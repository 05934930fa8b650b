"""Lock, flush, link, rename and remove files and folders, and find the system's folders for caches and large files."""

import contextlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

if sys.platform == "win32":
    from taut.system import windows_files as _system
else:
    from taut.system import posix_files as _system

_LARGE_FILES = "/var/tmp"


def open_descriptor(path: Path) -> int:
    """Open a folder in order to lock it, or a file or a folder to flush it. A link is refused, and a pipe never blocks.

    The descriptor does not keep the path from being renamed or removed. Close it with `close_descriptor`.
    """
    return _system.open_descriptor(path)


def close_descriptor(descriptor: int) -> None:
    _system.close_descriptor(descriptor)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[int]:
    """Yield the result of `open_descriptor`, and close it afterwards."""
    descriptor = open_descriptor(path)
    try:
        yield descriptor
    finally:
        close_descriptor(descriptor)


def open_removable(path: Path) -> io.FileIO:
    """Open a file for appending, without a buffer. It may be removed while it is open and locked."""
    return io.FileIO(path, "ab", opener=_system.open_removable)


def lock(descriptor: int) -> None:
    """Wait for an exclusive lock, which lasts until the descriptor is closed or the process dies.

    A file system without locks raises OSError.
    """
    _system.lock(descriptor)


def try_lock(descriptor: int) -> bool | None:
    """Lock without waiting. Return False if someone else holds the lock, and None on a file system without locks."""
    return _system.try_lock(descriptor)


def flush_to_disk(descriptor: int) -> None:
    """Wait until a file's contents, or the names in a folder, are on disk. The descriptor may be read-only."""
    _system.flush_to_disk(descriptor)


def is_link(path: Path) -> bool:
    """Return whether this is a symbolic link, or a junction of Windows, which pathlib takes for an ordinary folder."""
    return _system.is_link(path)


def hard_link(existing: Path, new: Path) -> None:
    """Give a file a second name. If it is a symbolic link, the link itself gets the name."""
    os.link(existing, new, follow_symlinks=False)


def link_or_copy(existing: Path, new: Path) -> None:
    """Make a file or a folder readable under a new name: by a symbolic link, by hard links, or else by a copy."""
    _system.link_or_copy(existing, new)


def files_in_use(paths: Iterable[Path]) -> list[Path]:
    """Return the files that cannot be removed because a program has them open or mapped. Only Windows has any."""
    return _system.files_in_use(paths)


# On Windows, a virus scanner opens each new file for a moment. The next three functions wait for that.


def replace_file(source: Path, target: Path) -> None:
    """Rename a file over `target` in one atomic step. On Windows, neither may be open or mapped."""
    _system.patiently(lambda: source.replace(target))


def rename_folder(source: Path, target: Path) -> None:
    """Rename a folder in one atomic step. An empty folder at `target` is replaced.

    On Windows, no file in the folder may be open or mapped.
    """
    _system.rename_folder(source, target)


def remove_folder(path: Path) -> None:
    """Remove a folder with its contents, as far as possible. On Windows, a file that is open or mapped stays."""
    try:
        _system.patiently(lambda: shutil.rmtree(path))
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def try_swap(first: Path, second: Path) -> bool:
    """Exchange the names of two folders in one atomic step. Return False where the system cannot."""
    return _system.try_swap(first, second)


def status_changed_ns(path: Path) -> int:
    """Return when the file was last written, linked or renamed. Unlike the modification time, no copy preserves it."""
    return _system.status_changed_ns(path)


def user_cache_folder() -> Path:
    """Return taut's folder for files that it can make again. The folder may not exist yet."""
    if own := os.environ.get("TAUT_CACHE_DIR"):  # XDG_CACHE_HOME would also move the Hub's downloads.
        return Path(own).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "taut"


def large_temporary_folder() -> Path:
    """Return a folder for large temporary files. /tmp is the last choice, since it is often held in memory."""
    on_disk = "TMPDIR" not in os.environ and os.access(_LARGE_FILES, os.W_OK)
    return Path(_LARGE_FILES if on_disk else tempfile.gettempdir())
