"""Tell which files of a folder taut wrote, and which of those their owner has edited since."""

import contextlib
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from taut.errors import ModelError
from taut.store.folder import CARD, MANIFEST, MODULE, POTENTIAL, WEIGHTS, checksum_of, describe_files
from taut.store.text import read_object

_MANIFEST_START = re.compile(rb'\{\s*"format":\s*"taut"')
_WRITING_NS = 2_000_000_000  # This is ample time to write or copy a folder's small files.


class WrittenFiles:
    """The files that a manifest lists. It may be of any version, since nothing else in it is read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.entries: dict[str, Any] = {}
        self.has_card = False
        self._originals: object = None
        if not (folder / MANIFEST).is_file():
            return
        try:
            match read_object(folder / MANIFEST):
                case {"format": "taut", "version": int(), "files": dict(files), **rest}:
                    self.entries, self.has_card = files, bool(rest.get("about"))
                    self._originals = rest.get("originals")
        except ModelError:
            with contextlib.suppress(OSError), (folder / MANIFEST).open("rb") as file:
                if _MANIFEST_START.match(file.read(100)):  # It was cut short, or spoiled by an edit.
                    self.entries = {name: {} for name in (WEIGHTS, MODULE, POTENTIAL)}

    def is_model(self) -> bool:
        """Return whether the folder holds a model, even a damaged one. A stray copy of a manifest does not count."""
        if not self.entries:
            return False
        is_alone = [path.name for path in self._folder.iterdir()] == [MANIFEST]
        return is_alone or (self._folder / WEIGHTS).is_file() or bool(self._intact)

    @property
    def names(self) -> set[str]:
        """Return the files that taut is known to have written. Some, such as a licence, are not needed for loading."""
        return {*self.entries, *(self._originals if isinstance(self._originals, dict) else ())}

    def lists(self, name: str) -> bool:
        return name == MANIFEST or name in self.entries

    def is_outdated(self, name: str) -> bool:
        """Return whether the file belongs to this model, and so must go when the model is replaced."""
        was_written = name in self.names or (name == CARD and self.has_card)
        return self.lists(name) or (was_written and not self.is_edited(name))

    def is_edited(self, name: str) -> bool:
        """Return whether the owner has edited the file, by its checksum or else by its modification time."""
        if name in (MANIFEST, WEIGHTS):
            return False
        if self.entries.get(name):
            return name not in self._intact
        if isinstance(self._originals, dict):
            path = self._folder / name
            return not path.is_file() or checksum_of(path) != self._originals.get(name)
        # Release 0.1.0 kept no checksums of editable files. It wrote the listed ones along with the checksummed ones,
        # and the card along with the manifest.
        modified = self._modified(name)
        checksummed = [self._modified(other) for other in {WEIGHTS, *self._intact} if (self._folder / other).exists()]
        if name not in self.entries and abs(modified - self._modified(MANIFEST)) <= _WRITING_NS:
            return False
        return modified > max(checksummed or [self._modified(MANIFEST)]) + _WRITING_NS

    def _modified(self, name: str) -> int:
        return (self._folder / name).lstat().st_mtime_ns

    @cached_property
    def _intact(self) -> set[str]:
        """Return the files that match their checksums, other than the weights."""
        intact = set()
        for name, entry in self.entries.items():
            with contextlib.suppress(OSError, ValueError):
                has_checksum = entry and name != WEIGHTS and (self._folder / name).is_file()
                if has_checksum and describe_files(self._folder, [name], [])[name] == entry:
                    intact.add(name)
        return intact
