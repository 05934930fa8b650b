"""Find the models in the user's store, which holds one taut folder for each name."""

import contextlib
import difflib
import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from taut.errors import ModelError, TautWarning
from taut.store.folder import MANIFEST, REPACKED, folder_bytes
from taut.store.stored_names import DEFAULT_TAG, canonical, folder_name, name_of_folder
from taut.store.text import read_object
from taut.system.data_folder import user_data_folder

LAYOUT_VERSION = 1
LAYOUT_FILE = ".store.json"  # A store without it has the first layout.
LAYOUT_FORMAT = "taut-store"


@dataclass(frozen=True)
class StoredModel:
    name: str
    folder: Path
    nbytes: int
    modified: float  # It is in Unix seconds.
    source: str | None
    recipe: str | None
    kl: float | None


def store_folder() -> Path:
    """Return the store's folder, which may not exist yet."""
    return user_data_folder() / "models"


def check_layout() -> None:
    path = store_folder() / LAYOUT_FILE
    if not os.path.exists(path):  # noqa: PTH110 (Path's version raises for a folder that may not be read)
        return
    with contextlib.suppress(ModelError):
        layout = read_object(path)
        if layout.get("format") == LAYOUT_FORMAT and layout.get("version") == LAYOUT_VERSION:
            return
    raise ModelError(
        f"{path} is damaged or was written by a later release: expected layout version {LAYOUT_VERSION}. Upgrade "
        "taut, or set TAUT_HOME to another folder."
    )


def stored_names() -> list[str]:
    store = store_folder()
    try:
        own_names = [path.name for path in store.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as problem:
        raise ModelError(f"Cannot read the model store, {store}: {problem.strerror}. Check its permissions.") from None
    check_layout()
    return sorted(name for own in own_names if (name := name_of_folder(own)) and os.path.isdir(store / own))  # noqa: PTH112


def stored_models() -> list[StoredModel]:
    """Return every stored model, in the order of their names."""
    return [summarize(name, folder_of(name)) for name in stored_names()]


def folder_of(name: str) -> Path:
    """Return the folder that a model of exactly this name has, or would have."""
    return store_folder() / folder_name(name)


def full_name(name: object) -> str | None:
    """Return the stored model's name that `name` stands for. A name's tag may be left out if it has only one."""
    if not (wanted := canonical(name)):
        return None
    names = stored_names()
    tagged = [own for own in names if own.partition(":")[0] == wanted]
    return wanted if wanted in names else tagged[0] if len(tagged) == 1 else None


def find_stored(name: str) -> StoredModel | None:
    """Return the stored model of this name, in any case of letters. No path and no Hub name is looked up."""
    found = full_name(name)
    return summarize(found, folder_of(found)) if found else None


def resolve(model: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Return the folder of a stored name, and anything else unchanged. A local path wins over a stored name."""
    found = name_meant_by(model)
    return folder_of(found) if found else model


def name_meant_by(model: str | os.PathLike[str]) -> str | None:
    """Return the stored name that a command's argument stands for. Warn if a local path hides it."""
    if not isinstance(model, str):
        return None
    if not os.path.lexists(model):
        return full_name(model)
    with contextlib.suppress(ModelError):  # A local path works whatever state the store is in.
        if (hidden := full_name(model)) and os.path.realpath(model) != os.path.realpath(folder_of(hidden)):
            problem = (
                f"{model} is taken as the local path ./{model}. For the stored model, give {unhidden_name(hidden)}."
            )
            warnings.warn(problem, TautWarning, stacklevel=1)
    return None


def unhidden_name(name: str) -> str:
    """Return a stored name in a form that reaches the store from the current folder."""
    return f"{name}:{DEFAULT_TAG}" if ":" not in name and os.path.lexists(name) else name


def name_in_store(folder: Path) -> str | None:
    """Return the stored name of the model in `folder`, or None if that is not in the store."""
    return name_of_folder(folder.name) if folder.parent == store_folder() else None


def near_names(name: str) -> list[str]:
    """Return the stored names that may have been meant, best first."""
    names, wanted = stored_names(), name.lower().rpartition("/")[2].partition("@")[0]
    base = wanted.partition(":")[0]
    close = difflib.get_close_matches(base, {own.partition(":")[0] for own in names}, cutoff=0.75)
    near = [own for other in close for own in names if own.partition(":")[0] == other]
    return [*dict.fromkeys([*near, *(own for own in names if len(base) > 2 and base in own)])][:4]


def suggestion(name: str) -> str:
    """Return a sentence to add to the error for an unknown name, or nothing if no stored name is near it."""
    near = [own for own in near_names(name) if own != name]
    return f" Did you mean the stored model {' or '.join(near)}?" if near else ""


def made_from(source: str) -> list[str]:
    """Return the names of the stored models whose report gives this source."""
    return [model.name for model in stored_models() if model.source and model.source.lower() == source.lower()]


def summarize(name: str, folder: Path) -> StoredModel:
    """Describe any model's folder without opening its weights. What a damaged folder does not tell is None or 0."""
    about, nbytes, modified = {}, 0, 0.0
    with contextlib.suppress(OSError):
        nbytes, modified = folder_bytes(folder), folder.stat().st_mtime
        modified = (folder / MANIFEST).stat().st_mtime
    with contextlib.suppress(ModelError):
        about = found if isinstance(found := read_object(folder / MANIFEST).get("about"), dict) else {}
    source, recipe = (value if isinstance(value := about.get(key), str) else None for key in ("source", "recipe"))
    kl = None if recipe and recipe.endswith(REPACKED) else about.get("kl")  # That zero is not against the original.
    is_number = isinstance(kl, float) and math.isfinite(kl)
    return StoredModel(name, folder, nbytes, modified, source, recipe, kl if is_number else None)
