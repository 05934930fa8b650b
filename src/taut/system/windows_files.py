"""Implement taut.system.files for Windows. That module says what each function must do.

Windows neither removes nor replaces a file that is open or mapped, and does not rename a folder that holds one. It has
no locks on folders, so a folder's lock is a named event, which exists for as long as a process has it open.
"""

import contextlib
import ctypes
import errno
import gc
import msvcrt
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from taut.system import kernel32

assert sys.platform == "win32"

_READ_ATTRIBUTES, _DELETE, _WRITE = 0x80, 0x10000, 0x40000000  # These are kinds of access.
_SHARE_ALL = 7
_OPEN_EXISTING, _OPEN_ALWAYS = 3, 4
_ALLOW_FOLDER, _DO_NOT_FOLLOW = 0x02000000, 0x00200000
_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION, _NOT_EMPTY, _ALREADY_EXISTS = 5, 32, 33, 145, 183
_LOCKED_BYTE_HIGH = 1 << 30  # A lock keeps others from reading its bytes, so it lies far beyond the end of any file.
_UNIX_EPOCH_TICKS = 116_444_736_000_000_000  # Windows counts units of 100 ns from the year 1601.
_WAITS_SECONDS = (0, 0.02, 0.1, 0.4, 1.5)

_folder_locks: dict[int, int] = {}  # Holds the event of each descriptor that has locked a folder.


def _create(path: Path | str, access: int, disposition: int, flags: int) -> int:
    """Return a handle that keeps no one from renaming or removing the file."""
    handle: int = kernel32.CreateFileW(str(path), access, _SHARE_ALL, None, disposition, flags, None)
    if handle == kernel32.INVALID_HANDLE:
        raise kernel32.last_error(path)
    return handle


def _open_attributes(path: Path, flags: int) -> int:
    handle = _create(path, _READ_ATTRIBUTES, _OPEN_EXISTING, _ALLOW_FOLDER | flags)
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def _is_folder(descriptor: int) -> bool:
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def is_link(path: Path) -> bool:
    try:
        return path.lstat().st_reparse_tag in (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT)
    except OSError:
        return False


def open_descriptor(path: Path) -> int:
    if is_link(path):
        raise OSError(errno.ELOOP, "It is a link", str(path))
    return _open_attributes(path, _DO_NOT_FOLLOW)


def open_removable(path: str, flags: int) -> int:
    return msvcrt.open_osfhandle(_create(path, _WRITE | _READ_ATTRIBUTES, _OPEN_ALWAYS, 0), flags)


def close_descriptor(descriptor: int) -> None:
    event = _folder_locks.pop(descriptor, None)
    os.close(descriptor)
    if event:
        kernel32.CloseHandle(event)


def lock(descriptor: int) -> None:
    while (is_locked := try_lock(descriptor)) is False:
        time.sleep(0.05)  # Ctrl-C could not end a wait inside Windows.
    if is_locked is None:
        raise OSError(errno.ENOLCK, "This file system has no locks")


def try_lock(descriptor: int) -> bool | None:
    if _is_folder(descriptor):
        return descriptor in _folder_locks or _try_lock_folder(descriptor)
    if kernel32.LockFile(msvcrt.get_osfhandle(descriptor), 0, _LOCKED_BYTE_HIGH, 1, 0):
        return True
    return False if ctypes.get_last_error() == _LOCK_VIOLATION else None


def _try_lock_folder(descriptor: int) -> bool | None:
    name = ctypes.create_unicode_buffer(1 << 15)
    kernel32.GetFinalPathNameByHandleW(msvcrt.get_osfhandle(descriptor), name, len(name), 0)
    status = os.fstat(descriptor)
    if name.value.startswith("\\\\?\\UNC\\") or not status.st_ino:  # Another machine would not see the event.
        return None
    ctypes.set_last_error(0)
    event = kernel32.CreateEventW(None, False, False, f"Global\\taut-folder-{status.st_dev:x}-{status.st_ino:x}")
    error = ctypes.get_last_error()
    if not event:
        return False if error == _ACCESS_DENIED else None  # Another user's event cannot be opened.
    if error == _ALREADY_EXISTS:
        kernel32.CloseHandle(event)
        return False
    _folder_locks[descriptor] = event
    return True


def flush_to_disk(descriptor: int) -> None:
    if _is_folder(descriptor):  # NTFS keeps a journal of names.
        return
    handle = kernel32.ReOpenFile(msvcrt.get_osfhandle(descriptor), _WRITE, _SHARE_ALL, 0)  # Flushing needs this access.
    if handle == kernel32.INVALID_HANDLE:
        raise kernel32.last_error()
    try:
        if not kernel32.FlushFileBuffers(handle):
            raise kernel32.last_error()
    finally:
        kernel32.CloseHandle(handle)


def link_or_copy(existing: Path, new: Path) -> None:
    with contextlib.suppress(OSError):  # Only an administrator may, or anyone in Developer Mode.
        new.symlink_to(existing.absolute(), existing.is_dir())
    if os.path.lexists(new):
        return
    if existing.is_dir():
        new.mkdir()
        for inner in existing.iterdir():
            link_or_copy(inner, new / inner.name)
        return
    try:
        os.link(existing.resolve(), new)
    except OSError:  # They are on different drives.
        shutil.copyfile(existing, new)


def patiently(change: Callable[[], object]) -> None:
    for seconds in _WAITS_SECONDS:
        try:
            change()
        except OSError as problem:
            if problem.winerror not in (_ACCESS_DENIED, _SHARING_VIOLATION, _NOT_EMPTY):
                raise
        else:
            return
        gc.collect()  # A map that only garbage refers to still holds its file.
        time.sleep(seconds)
    change()


def files_in_use(paths: Iterable[Path]) -> list[Path]:
    found = []
    for path in paths:
        try:
            patiently(lambda: kernel32.CloseHandle(_create(path, _DELETE, _OPEN_EXISTING, _DO_NOT_FOLLOW)))  # noqa: B023
        except OSError as problem:
            if problem.winerror == _SHARING_VIOLATION:
                found.append(path)
    return found


def rename_folder(source: Path, target: Path) -> None:
    with contextlib.suppress(OSError):  # If it is not empty, the renaming fails.
        target.rmdir()
    patiently(lambda: source.rename(target))


def try_swap(first: Path, second: Path) -> bool:
    return False


def status_changed_ns(path: Path) -> int:
    descriptor = _open_attributes(path, 0)  # Here st_ctime is the time of creation.
    try:
        basic_info, times = 0, (ctypes.c_int64 * 5)()
        handle = msvcrt.get_osfhandle(descriptor)
        if not kernel32.GetFileInformationByHandleEx(handle, basic_info, times, ctypes.sizeof(times)):
            raise kernel32.last_error(path)
    finally:
        os.close(descriptor)
    _, _, written, changed, _ = times
    return 100 * (int(changed or written) - _UNIX_EPOCH_TICKS)  # FAT has no time of change.
