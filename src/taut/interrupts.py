"""Let Ctrl-C through while NumPy or LAPACK is in one long call.

Python runs signal handlers only in the main thread, and only between two calls into a library. One product or
factorization of a large layer takes minutes, so such work runs in another thread while the main one waits.
"""

import atexit
import contextvars
import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

_WAKE_SECONDS = 0.05  # A signal that is delivered to another thread does not wake the main one.
_UNWINDING_SECONDS = 0.3  # This is enough for Python code and taut's own kernels to stop.
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def interruptible(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make signal handlers run on time during `function`, provided that its long calls release the GIL.

    When a handler raises, the caller gets the exception at once. The function is stopped as soon as its current
    library call returns, which may be later, so it must change nothing that the caller will use again.
    """

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if threading.current_thread() is not threading.main_thread():
            return function(*arguments, **options)
        return _Worker(functools.partial(function, *arguments, **options)).result()

    return call


class _Worker(threading.Thread, Generic[_Result]):
    def __init__(self, work: Callable[[], _Result]) -> None:
        super().__init__(name="taut interruptible work", daemon=True)
        self._work, self._numpy_settings = work, contextvars.copy_context()  # np.errstate is a context variable.
        self._results: list[_Result] = []
        self._problems: list[BaseException] = []
        self._finished = threading.Event()
        self._abandoned = False

    def run(self) -> None:
        try:
            if not self._abandoned:
                self._results.append(self._numpy_settings.run(self._work))
        except BaseException as problem:
            if not self._abandoned:
                self._problems.append(problem)
        finally:
            del self._work  # Its arguments may be gigabytes.
            self._finished.set()

    def result(self) -> _Result:
        try:
            self.start()
            while not self._finished.wait(_WAKE_SECONDS):
                pass
        except BaseException:
            self._abandon()
            raise
        self.join()  # The next worker then takes over this one's malloc arena, with its free memory.
        if self._problems:
            raise self._problems.pop()
        return self._results.pop()

    def _abandon(self) -> None:
        self._abandoned = True
        if self.ident and not self._finished.is_set():
            # A thread ends on SystemExit without a message, wherever it is raised.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident), ctypes.py_object(SystemExit))
            self._finished.wait(_UNWINDING_SECONDS)


@atexit.register
def _wait_for_abandoned_calls() -> None:
    """Wait at exit for interrupted library calls to return.

    OpenBLAS frees its buffers at exit, and a call that is still using them would crash or hang. A script that dies of
    KeyboardInterrupt need not wait: Python ends it by the signal, which skips that clean-up.
    """
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        return
    while any(isinstance(thread, _Worker) and thread.is_alive() for thread in threading.enumerate()):
        time.sleep(_WAKE_SECONDS)
