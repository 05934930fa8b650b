"""Give Ctrl-C another meaning for a while."""

import contextlib
import signal
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def calling_on_ctrl_c(handler: Callable[[], None]) -> Iterator[None]:
    """Have Ctrl-C call `handler` in the main thread. This also takes the signal away from any native watchdog."""
    earlier = signal.signal(signal.SIGINT, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
