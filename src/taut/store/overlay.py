"""Show the files of several folders as one, through a temporary folder of links."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

from taut.errors import OutputError
from taut.store.work_folders import remove_if_abandoned
from taut.system.files import close_descriptor, link_or_copy, lock, open_descriptor

_PREFIX = "taut-overlay-"


class Overlay:
    """A folder of links that lasts as long as this object. The next process removes one that a killed one left."""

    def __init__(self, name: str, files: Mapping[str, Path]) -> None:
        try:
            _remove_abandoned()
            root = Path(tempfile.mkdtemp(prefix=_PREFIX))
            descriptor = open_descriptor(root)
            weakref.finalize(self, _remove, root, descriptor, os.getpid())
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                lock(descriptor)
            self.folder = root / (name or "model")
            self.folder.mkdir()
            for link, target in files.items():
                link_or_copy(target, self.folder / link)
        except OSError as problem:
            raise OutputError(
                f"Cannot make a temporary folder for {name}: {problem.strerror}. Set TMPDIR to a writable folder."
            ) from None


def _remove(root: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave it.
        shutil.rmtree(root, ignore_errors=True)
    close_descriptor(descriptor)


def _remove_abandoned() -> None:
    for root in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if any(root.iterdir()):  # An empty one may be about to be locked.
                remove_if_abandoned(root)
