"""Handle this process's signals and forks, and run a child process under limits."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import subprocess

CTRL_C = signal.SIGINT
if sys.platform == "win32":
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
    _SET_LIMITS = "import ctypes; ctypes.windll.kernel32.SetErrorMode(2)\n"  # A crash then opens no dialog.
else:
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
    _SET_LIMITS = """
import contextlib, resource
for kind, most in [(resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, {memory_bytes})]:
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(kind, (most, most))
"""

_POLL_SECONDS = 0.01


def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    """Install `handler` for each stop signal that is not ignored. A shell starts background jobs with one ignored."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def signal_self(number: int) -> None:
    if sys.platform == "win32":  # There, os.kill ends a process without running its handler.
        signal.raise_signal(number)
    else:
        os.kill(os.getpid(), number)


def call_in_forked_children(function: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


def shell_command(*arguments: str) -> str:
    """Return a command, or one argument, quoted so that the user can paste it into this system's shell."""
    if sys.platform == "win32":  # Both cmd and PowerShell take double quotes.
        import re

        return " ".join(each if re.fullmatch(r"[\w+=:./\\~-]+", each) else f'"{each}"' for each in arguments)
    import shlex

    return shlex.join(arguments)


def succeeds_within_limits(code: str, standard_input: bytes, *, seconds: float, memory_bytes: int) -> bool:
    """Run Python code in a child process, and return whether it exits with status 0. A crash leaves no core dump."""
    import subprocess
    import threading

    with subprocess.Popen(
        [sys.executable, "-SPX", "utf8", "-c", _SET_LIMITS.format(memory_bytes=memory_bytes) + code],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    ) as child:
        if sys.platform != "linux":  # Only Linux holds a process to RLIMIT_DATA.
            limits = child, time.monotonic() + seconds, memory_bytes
            threading.Thread(target=_kill_beyond_limits, args=limits, daemon=True).start()
        try:
            child.communicate(standard_input, timeout=seconds)
        except subprocess.TimeoutExpired:
            return False
        finally:
            child.kill()
    return child.returncode == 0


def _kill_beyond_limits(child: "subprocess.Popen[bytes]", deadline: float, memory_bytes: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(child.pid)
        while child.returncode is None:
            # On Windows, a virtual environment's Python only starts the real one, which ends when it does.
            resident = sum(each.memory_info().rss for each in [process, *process.children()])
            if resident > memory_bytes or time.monotonic() > deadline:
                child.kill()
            time.sleep(_POLL_SECONDS)
