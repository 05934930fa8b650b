"""Keep the repacked copies of GGUF files in the user's cache folder.

An entry is named after its file's path, size and times, so finding it reads nothing of the file. It holds a record, and
a model's folder with the file's name. Whoever changes the cache holds a lock on its folder.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from taut.errors import ModelError, OutputError
from taut.report.terminal import note, progress_display
from taut.store.gguf_names import whole_name
from taut.store.memory_copies import unchanged
from taut.store.staging import flush
from taut.store.text import read_object
from taut.store.work_folders import partial_folder, remove, remove_abandoned
from taut.store.workspace import key_of
from taut.system.files import lock, opened, rename_folder, status_changed_ns, try_lock, user_cache_folder

_VERSION = 2  # Raise it whenever the same file would be repacked differently.
_RECORD = "source.json"
_MODEL = "model"


@dataclass(frozen=True)
class Repacked:
    """This is the record of an entry."""

    key: str
    paths: list[str]  # These are the file's parts, with links resolved.
    name: str
    file_bytes: int
    file_type: str  # It is a name such as Q4_K_M.
    weights_by_type: dict[str, int]
    originals: list[str]  # These matrices have 8 bits or more, so they may be rounded again.
    notes: list[str]  # Each is a sentence without its subject, which is the file.

    @property
    def entry(self) -> Path:
        return cache_folder() / self.key

    @property
    def folder(self) -> Path:
        return self.entry / _MODEL / self.name


def cache_folder() -> Path:
    return user_cache_folder() / "gguf"


def _key(paths: Sequence[Path]) -> str:
    from importlib.metadata import version  # Only a GGUF file should pay for this import.

    stamps = [(os.path.realpath(path), path.stat()) for path in paths]
    facts = [(path, status.st_size, status.st_mtime_ns, status_changed_ns(Path(path))) for path, status in stamps]
    return key_of(_VERSION, version("taut"), facts)


def read_record(entry: Path) -> Repacked | None:
    """Return an entry's record, or None if it is missing, damaged or of another release."""
    with contextlib.suppress(ModelError, TypeError):
        values = read_object(entry / _RECORD)
        if values.pop("checksum", None) == key_of(_VERSION, values) and values["key"] == entry.name:
            return Repacked(**values)
    return None


def entries() -> list[Path]:
    return sorted(path for path in cache_folder().glob("[0-9a-f]" * 16) if path.is_dir())


def is_current(record: Repacked) -> bool:
    """Return whether the entry's file still exists, unchanged."""
    try:
        return _key([*map(Path, record.paths)]) == record.key
    except OSError:
        return False


@contextlib.contextmanager
def _changing_cache() -> Iterator[Path]:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with opened(folder.resolve()) as descriptor:
            if try_lock(descriptor) is False:
                note("Waiting for another run that is repacking a GGUF file.")
                lock(descriptor)
            remove_abandoned(folder)
            yield folder
    except OSError as problem:
        raise OutputError(
            f"Cannot write to taut's cache, {folder}: {problem.strerror or problem}. Free some space there, as with "
            "`taut cache clear`, or set TAUT_CACHE_DIR to another folder."
        ) from None


def remove_entries(chosen: Sequence[Path]) -> None:
    """Remove entries, and whatever killed runs left. A running model keeps the weights that it has mapped."""
    with _changing_cache():
        for entry in chosen:
            remove(entry / _RECORD)
            remove(entry)
            if entry.exists():
                raise OutputError(f"Cannot remove {entry}. Check its permissions.")


def repacked(paths: Sequence[Path]) -> Repacked:
    """Return the record of the file's copy, after making the copy if there is none."""
    return read_record(cache_folder() / _key(paths)) or _repack(paths)


def _repack(paths: Sequence[Path]) -> Repacked:
    from taut.lm.models.gguf.repacking import Repacking  # Its imports would slow every later start.

    with unchanged(paths):
        key, repacking = _key(paths), Repacking(paths)
    real, name = [os.path.realpath(path) for path in paths], whole_name(paths[0].name)
    with _changing_cache() as folder:
        if record := read_record(folder / key):
            return record
        for entry in entries():  # These are copies of what the file was before.
            if entry.name == key or ((other := read_record(entry)) and other.paths == real):
                remove(entry)
        if (free := shutil.disk_usage(folder).free) < (needed := repacking.disk_bytes):
            raise OSError(0, f"the copy of {name} takes {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free")
        note(f"Repacking {name} once, into {folder / key}. `taut cache` lists and clears such copies.")
        with partial_folder(folder / key) as staging, progress_display() as progress:
            (staging / _MODEL / name).mkdir(parents=True)
            facts = repacking.write(staging / _MODEL / name, lambda share: progress("Repacking", share))
            record = Repacked(key, real, name, sum(path.stat().st_size for path in paths), **facts)
            values = asdict(record) | {"checksum": key_of(_VERSION, asdict(record))}
            (staging / _RECORD).write_text(json.dumps(values), encoding="utf-8", newline="\n")
            if _key(paths) != key:
                raise ModelError(
                    f"{paths[0]} changed while it was being read. Wait until it is written, and try again."
                )
            flush(*staging.rglob("*"), staging)
            rename_folder(staging, folder / key)
    return record
