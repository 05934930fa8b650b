"""Implement taut.system.files for Linux and macOS. That module says what each function must do."""

import contextlib
import ctypes
import errno
import fcntl
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

assert sys.platform != "win32"


def open_descriptor(path: Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def open_removable(path: str, flags: int) -> int:
    return os.open(path, flags, 0o666)


def close_descriptor(descriptor: int) -> None:
    os.close(descriptor)


def lock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_EX)


def try_lock(descriptor: int) -> bool | None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as problem:
        return False if problem.errno in (errno.EAGAIN, errno.EACCES) else None
    return True


def flush_to_disk(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
        with contextlib.suppress(OSError):  # A network share may refuse.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def is_link(path: Path) -> bool:
    return path.is_symlink()


def link_or_copy(existing: Path, new: Path) -> None:
    new.symlink_to(existing.absolute())


def patiently(change: Callable[[], object]) -> None:
    change()


def files_in_use(paths: Iterable[Path]) -> list[Path]:
    return []


def rename_folder(source: Path, target: Path) -> None:
    source.rename(target)


def try_swap(first: Path, second: Path) -> bool:
    library, exchange = ctypes.CDLL(None), 2  # This is both RENAME_SWAP and RENAME_EXCHANGE.
    if sys.platform == "darwin":
        return bool(library.renamex_np(bytes(first), bytes(second), exchange) == 0)
    current_folder = -100  # AT_FDCWD
    rename = getattr(library, "renameat2", None)
    return bool(rename and rename(current_folder, bytes(first), current_folder, bytes(second), exchange) == 0)


def status_changed_ns(path: Path) -> int:
    return path.stat().st_ctime_ns
