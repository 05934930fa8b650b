"""A hidden folder beside an output, in which long work keeps what it has finished, so that it can resume."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import xxhash

from taut.store.staging import claim, explaining

_PREFIX = ".taut-resume-"


def key_of(*facts: object) -> str:
    """A folder name that changes with any of the facts."""
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())


@contextlib.contextmanager
def workspace(output: Path, key: str) -> Iterator[Path]:
    """Work under another key is dropped. The folder outlives a kill or an interrupt, but not success or an error."""
    target = Path(os.path.realpath(output))
    root = target.with_name(_PREFIX + key_of(target.name))
    with explaining(output):
        root.mkdir(exist_ok=True)
        descriptor = os.open(root, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            claim(descriptor, output)
            for other in set(root.iterdir()) - {root / key}:
                shutil.rmtree(other, ignore_errors=True)
            (root / key).mkdir(exist_ok=True)
            try:
                yield root / key
            except Exception as problem:
                if not isinstance(problem, MemoryError):
                    shutil.rmtree(root, ignore_errors=True)
                raise
            shutil.rmtree(root, ignore_errors=True)
        finally:
            os.close(descriptor)
