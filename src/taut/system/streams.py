"""Work with pipes, terminals and sockets."""

import contextlib
import os
import select
import stat
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import socket


def is_pipe(descriptor: int) -> bool:
    """Return whether this is a pipe, or a socket, which some parent processes use in place of one."""
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def wait_until_readable(pipe: int, seconds: float) -> bool:
    """Return whether the pipe has data, or is closed, within this time."""
    return bool(select.select([pipe], [], [], seconds)[0])


def enable_line_editing() -> None:
    """Give `input()` cursor keys and a history, where Python has readline."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401


def drop_stalled_connections(listener: "socket.socket", seconds: int) -> None:
    """Have the system drop a connection whose peer has read nothing for this long, where it can."""
    import socket

    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)
