"""End a command on Ctrl-C or SIGTERM. It unwinds, which removes partial output, and a watchdog bounds the wait."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from taut.errors import TautError
from taut.system.process import CTRL_C, STOP_SIGNALS, handle_stop_signals, signal_self

_UNWINDING_MILLISECONDS = 1500  # The command has this long after the signal to clean up.
_SHUTDOWN_MILLISECONDS = 500  # The interpreter then has this long to exit, which a busy thread would prevent.


def exit_at_once_on_signals() -> None:
    """Exit on a signal without unwinding. At start-up there is nothing to clean up, and it would spoil an import."""
    handle_stop_signals(lambda number, _: os._exit(128 + number))


@contextlib.contextmanager
def unwinding_on_signals(*, saves_work: bool) -> Iterator[None]:
    """Turn Ctrl-C into KeyboardInterrupt and SIGTERM into SystemExit, and exit with 128 + the signal's number.

    A command that takes too long to unwind is ended as if it had been killed. One that `saves_work` only has to
    begin unwinding in time.
    """
    end_after: Callable[[int, int], None] = lambda milliseconds, status: None  # noqa: E731
    received = 0

    def unwind(number: int, _: FrameType | None) -> None:
        nonlocal received
        received = number
        if saves_work:
            end_after(0, 0)
        raise KeyboardInterrupt if number == CTRL_C else SystemExit(128 + number)

    def send_again(unraisable: "sys.UnraisableHookArgs") -> None:
        """Repeat the signal if its exception was raised in a finalizer, where Python would print and drop it."""
        if received and isinstance(unraisable.exc_value, KeyboardInterrupt | SystemExit):
            threading.Timer(0.05, signal_self, [received]).start()
        else:
            sys.__unraisablehook__(unraisable)

    watch: Callable[[int, int], None] | None = None
    with contextlib.suppress(ImportError):  # A GPU runs without the extension.
        from taut.kernels._native import end_after
        from taut.kernels._native import watch_signal as watch

    try:
        sys.unraisablehook = send_again
        handle_stop_signals(unwind)
        if watch:
            for number in STOP_SIGNALS:
                watch(number, _UNWINDING_MILLISECONDS)
        yield
    except BaseException as problem:
        # A library may turn the interrupt into an error of its own, as an extension does while it is imported.
        is_own_ending = isinstance(problem, TautError) or (
            isinstance(problem, SystemExit) and problem.code != 128 + received
        )
        if not received or is_own_ending:
            raise
        end_after(_SHUTDOWN_MILLISECONDS, 128 + received)
        raise SystemExit(128 + received) from None
    finally:
        exit_at_once_on_signals()
