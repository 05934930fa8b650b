"""Work with pipes, terminals and sockets."""

import errno
import io
import os
import select
import stat
import sys
import time
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    import socket

if sys.platform == "win32":
    import ctypes
    import msvcrt

    from taut.system import kernel32


def prepare_standard_streams() -> None:
    """Make Windows read and write files and pipes in UTF-8, and obey escape codes in a console, as other systems do."""
    if sys.platform == "win32":
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and "PYTHONIOENCODING" not in os.environ:
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        for descriptor in (1, 2):
            if (mode := _console_mode(descriptor)) is not None:
                obey_escape_codes = 4
                kernel32.SetConsoleMode(msvcrt.get_osfhandle(descriptor), mode | obey_escape_codes)


def is_terminal(stream: IO[str] | None) -> bool:
    """Return whether a person is at the other end. On Windows, `isatty` alone would say so of the device NUL too."""
    if not stream or not stream.isatty():
        return False
    return sys.platform != "win32" or _console_mode(stream.fileno()) is not None


def _console_mode(descriptor: int) -> int | None:
    """Return the flags of a Windows console, or None if this is not one."""
    if sys.platform == "win32" and os.isatty(descriptor):
        mode = ctypes.c_ulong()
        if kernel32.GetConsoleMode(msvcrt.get_osfhandle(descriptor), ctypes.byref(mode)):
            return mode.value
    return None


def is_broken_pipe(problem: OSError) -> bool:
    """Return whether a write failed because its reader has gone. Windows reports that as an invalid argument."""
    if sys.platform == "win32" and problem.errno == errno.EINVAL:
        return problem.winerror is None and problem.filename is None
    return problem.errno == errno.EPIPE


def is_pipe(descriptor: int) -> bool:
    """Return whether this is a pipe, or a socket, which some parent processes use in place of one."""
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def wait_until_readable(pipe: int, seconds: float) -> bool:
    """Return whether the pipe has data, or is closed, within this time."""
    if sys.platform == "win32":  # There, select takes only sockets.
        handle, waiting, deadline = msvcrt.get_osfhandle(pipe), ctypes.c_ulong(), time.monotonic() + seconds
        while kernel32.PeekNamedPipe(handle, None, 0, None, ctypes.byref(waiting), None) and not waiting.value:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True
    return bool(select.select([pipe], [], [], seconds)[0])


def drop_stalled_connections(listener: "socket.socket", seconds: int) -> None:
    """Have the system drop a connection whose peer has read nothing for this long, where it can."""
    import socket

    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)
