"""Change the model store: claim a name, record how a model was pulled, and remove one."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from taut.errors import ModelError, OutputError
from taut.store.folder import MANIFEST, WEIGHTS, read_manifest
from taut.store.model_store import LAYOUT_FILE, LAYOUT_FORMAT, LAYOUT_VERSION, check_layout, folder_of, store_folder
from taut.store.replacing import finish_abandoned
from taut.store.staging import check_not_in_use, explaining, staged_file
from taut.store.stored_names import folder_name, name_of_folder
from taut.store.text import read_object
from taut.store.work_folders import discard, locked_folder, remove, remove_abandoned, resume_folder
from taut.system.files import is_link

_RECORDS, _UNFINISHED = ".pulls", ".unfinished"


@dataclass(frozen=True)
class PullRecord:
    """How a stored model was made. It lies outside the model's folder, since it may hold the user's paths."""

    origin: str  # It is a Hub name, or an absolute path.
    version: str  # It is the Hub's commit, or a hash of the sizes and times of local files.
    options: dict[str, Any]  # These were given. The keys are arguments of `taut.compress`, and `fit`.


def _record_path(name: str) -> Path:
    return store_folder() / _RECORDS / f"{folder_name(name)}.json"


def _weights_checksum(name: str) -> object:
    return read_manifest(folder_of(name)).files[WEIGHTS].get("xxh3")


def read_record(name: str) -> PullRecord | None:
    """Return the model's record, or None if it is missing, damaged or about other weights."""
    with contextlib.suppress(ModelError):
        match read_object(_record_path(name)):
            case {"origin": str(origin), "version": str(version), "options": dict(options), "weights": weights}:
                return PullRecord(origin, version, options) if weights == _weights_checksum(name) else None
    return None


def write_record(name: str, record: PullRecord) -> None:
    with explaining(path := _record_path(name)):
        path.parent.mkdir(exist_ok=True)
    _write_json(path, asdict(record) | {"weights": _weights_checksum(name)})


def _write_json(path: Path, values: dict[str, Any]) -> None:
    with staged_file(path) as staging:
        staging.write_text(json.dumps(values, indent=1) + "\n", encoding="utf-8", newline="\n")


def _work_of(name: str) -> tuple[Path, Path]:
    """Return the folders of a pull's own downloads, and of its fitted matrices."""
    return store_folder() / _UNFINISHED / folder_name(name), resume_folder(folder_of(name))


def download_folder(name: str) -> Path:
    """Return the folder that `claimed` yields. An interrupted pull may have left downloads there."""
    return _work_of(name)[0]


def bytes_in(*folders: Path) -> int:
    total = 0
    for path in (path for folder in folders for path in folder.rglob("*")):
        with contextlib.suppress(OSError):  # A running pull may have removed it.
            total += path.stat().st_size if path.is_file() and not path.is_symlink() else 0
    return total


def unfinished_pulls() -> dict[str, int]:
    """Return the bytes that each running or interrupted pull has saved, by the model's name."""
    names = (name_of_folder(path.name) for path in sorted((store_folder() / _UNFINISHED).glob("*")))
    return {name: bytes_in(*_work_of(name)) for name in names if name}


@contextlib.contextmanager
def claimed(name: str) -> Iterator[Path]:
    """Keep other runs from changing this model, and yield a folder for downloads.

    That folder is removed on success. After a failure it stays, with the fitted matrices, if either holds anything.
    """
    check_layout()
    store, (downloads, fitted) = store_folder(), _work_of(name)
    with contextlib.ExitStack() as stack:
        with explaining(store):
            downloads.parent.mkdir(parents=True, exist_ok=True)
            if not (store / LAYOUT_FILE).exists():
                _write_json(store / LAYOUT_FILE, {"format": LAYOUT_FORMAT, "version": LAYOUT_VERSION})
            if not stack.enter_context(locked_folder(downloads)):
                raise OutputError(f"Another run is pulling or removing {name}. Wait for it, or stop it.")
        try:
            yield downloads
        except BaseException:
            if not bytes_in(downloads, fitted):
                remove(downloads)
            raise
        remove(fitted)
        remove(downloads)


def check_removable(name: str) -> None:
    """Refuse a folder that taut did not make. TAUT_HOME may name a folder whose `models` holds other things."""
    folder = folder_of(name)
    with explaining(folder):
        held = {path.name for path in folder.iterdir()} if folder.is_dir() and not is_link(folder) else set()
    if held and not held & {MANIFEST, WEIGHTS}:
        raise OutputError(
            f"{folder} holds files that are not a taut model, so nothing was removed. If you mean to, delete it "
            "yourself."
        )


def remove_model(name: str) -> int:
    """Remove a model and any unfinished pull of it, and return the bytes that they took.

    If the model's folder is a link, only the link goes.
    """
    folder = folder_of(name)
    # A claim makes a folder, which a full disk may refuse. Without that folder, no pull is running.
    with claimed(name) if download_folder(name).exists() else contextlib.nullcontext():
        try:
            finish_abandoned(folder)
            check_not_in_use(folder, folder.glob("*.safetensors"))
            freed = bytes_in(*_work_of(name)) + (0 if is_link(folder) else bytes_in(folder))
            remove_abandoned(folder.parent)
            if os.path.lexists(folder):
                discard(folder)
            _record_path(name).unlink(missing_ok=True)
        except OSError as problem:
            raise OutputError(
                f"Cannot remove {name}: {problem.strerror or problem}. Close any program that runs it, and check the "
                f"permissions of {folder}."
            ) from None
    return freed
