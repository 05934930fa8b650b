"""Give the C allocator's free memory back to the system."""

import contextlib
import ctypes
import sys


def trim_heap() -> None:
    """glibc keeps the small blocks that a program has freed, such as a tokenizer's, until it is told otherwise."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # musl has no such function.
            ctypes.CDLL(None).malloc_trim(0)
