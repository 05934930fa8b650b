"""Keep the models of a comparison, each in a folder that is named after its recipe."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from taut.errors import OutputError
from taut.store.carrying import carry_files
from taut.store.own_files import own_files
from taut.store.staging import check_destination, explaining, staged_folder
from taut.store.stored_names import name_from


def folders_for(names: Iterable[str], parent: Path, *, force: bool) -> dict[str, Path]:
    """Choose each recipe's folder, and raise now if one of them cannot be written."""
    folders: dict[str, Path] = {}
    for name in names:
        stem = name_from(Path(name).name.removesuffix(".toml"))
        candidates = (parent / (f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
        folders[name] = next(folder for folder in candidates if folder not in folders.values())
    if parent.exists() and not parent.is_dir():
        raise OutputError(f"Cannot keep the models in {parent}: it is a file. Give a folder.")
    for folder in folders.values() if parent.exists() else [parent]:
        check_destination(folder, force=force)
    return folders


def keep_model(model: Path, target: Path, *, force: bool) -> None:
    with explaining(target):
        target.parent.mkdir(exist_ok=True)
    with staged_folder(target, force=force, needed_bytes=0) as staging:
        carry_files(model, staging, tuple(own_files(model)))
