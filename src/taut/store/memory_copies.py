"""Copy files into memory, where no other process can change them. A mapped file changes when it is overwritten."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from taut.errors import ModelError, TautWarning
from taut.system.machine import available_memory
from taut.system.memory import allocate

_READ_BYTES = 1 << 26  # Ctrl-C is noticed between reads.


def _versions(paths: Sequence[Path]) -> dict[Path, tuple[int, int, int]]:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):  # Whoever opens the file reports that.
            status = path.stat()
            found[path] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return found


@contextlib.contextmanager
def unchanged(paths: Sequence[Path]) -> Iterator[None]:
    """Raise if any of the files is written or replaced during the block."""
    before = _versions(paths)
    yield
    after = _versions(paths)
    if changed := [path for path in paths if before.get(path) != after.get(path)]:
        raise ModelError(f"{changed[0]} changed while it was being read. Wait until it is written, and try again.")


def read_into_memory(path: Path) -> memoryview:
    """Return a read-only copy of the file, on huge pages where the system has them."""
    with unchanged([path]), path.open("rb", buffering=0) as file:
        memory = allocate(max(1, os.fstat(file.fileno()).st_size))
        view, filled = memoryview(memory), 0
        while count := file.readinto(view[filled : filled + _READ_BYTES]):
            filled += count
    return view[:filled].toreadonly()


def fit_in_memory(paths: Sequence[Path]) -> bool:
    """Return whether copies of these files would fit in memory. If not, warn that they will be mapped."""
    needed, available = sum(size for _, size, _ in _versions(paths).values()), available_memory()
    if needed > available:
        warnings.warn(
            f"The weights in {paths[0].parent} take {needed / 1e6:,.0f} MB, and {available / 1e6:,.0f} MB of memory "
            "is available, so they are read from disk as they are needed. Overwriting them in place would then give "
            "wrong answers or a crash. To replace them, write a new folder and rename it.",
            TautWarning,
            stacklevel=2,
        )
    return needed <= available
