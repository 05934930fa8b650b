"""Handle this process's signals and forks, and run a child process under limits."""

import os
import signal
import sys
from collections.abc import Callable
from types import FrameType

CTRL_C = signal.SIGINT
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_SET_LIMITS = """
import contextlib, resource
for kind, most in [(resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, {memory_bytes})]:
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(kind, (most, most))
"""


def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    """Install `handler` for each stop signal that is not ignored. A shell starts background jobs with one ignored."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def signal_self(number: int) -> None:
    os.kill(os.getpid(), number)


def call_in_forked_children(function: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=function)


def succeeds_within_limits(code: str, standard_input: bytes, *, seconds: float, memory_bytes: int) -> bool:
    """Run Python code in a child process, and return whether it exits with status 0. A crash leaves no core dump."""
    import subprocess

    try:
        child = subprocess.run(
            [sys.executable, "-SP", "-c", _SET_LIMITS.format(memory_bytes=memory_bytes) + code],
            input=standard_input,
            capture_output=True,
            timeout=seconds,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
    except subprocess.TimeoutExpired:
        return False
    return child.returncode == 0
