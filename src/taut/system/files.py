"""Lock, flush, link and rename files and folders, and find the system's folders for caches and large files."""

import contextlib
import ctypes
import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

_LARGE_FILES = "/var/tmp"


def open_descriptor(path: Path) -> int:
    """Open a file or a folder in order to lock or flush it. A symbolic link is refused, and a pipe never blocks."""
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[int]:
    """Yield the result of `open_descriptor`, and close it afterwards."""
    descriptor = open_descriptor(path)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def lock(descriptor: int) -> None:
    """Wait for an exclusive lock, which lasts until the descriptor is closed or the process dies.

    A file system without locks raises OSError.
    """
    fcntl.flock(descriptor, fcntl.LOCK_EX)


def try_lock(descriptor: int) -> bool | None:
    """Lock without waiting. Return False if someone else holds the lock, and None on a file system without locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as problem:
        return False if problem.errno in (errno.EAGAIN, errno.EACCES) else None
    return True


def flush_to_disk(descriptor: int) -> None:
    """Wait until a file's contents, or the names in a folder, are on disk. The descriptor may be read-only."""
    os.fsync(descriptor)


def hard_link(existing: Path, new: Path) -> None:
    """Give a file a second name. If it is a symbolic link, the link itself gets the name."""
    os.link(existing, new, follow_symlinks=False)


def symbolic_link(existing: Path, new: Path) -> None:
    new.symlink_to(existing.absolute())


def rename_folder(source: Path, target: Path) -> None:
    """Rename a folder in one atomic step. An empty folder at `target` is replaced."""
    source.rename(target)


def try_swap(first: Path, second: Path) -> bool:
    """Exchange the names of two folders in one atomic step. Return False where the system cannot."""
    current_folder, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(current_folder, bytes(first), current_folder, bytes(second), exchange) == 0)


def status_changed_ns(path: Path) -> int:
    """Return when the file was last written, linked or renamed. Unlike the modification time, no copy preserves it."""
    return path.stat().st_ctime_ns


def user_cache_folder() -> Path:
    """Return taut's folder for files that it can make again. The folder may not exist yet."""
    if own := os.environ.get("TAUT_CACHE_DIR"):  # XDG_CACHE_HOME would also move the Hub's downloads.
        return Path(own).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "taut"


def large_temporary_folder() -> Path:
    """Return a folder for large temporary files. /tmp is the last choice, since it is often held in memory."""
    on_disk = "TMPDIR" not in os.environ and os.access(_LARGE_FILES, os.W_OK)
    return Path(_LARGE_FILES if on_disk else tempfile.gettempdir())
