"""Turns what a user calls a model, a folder or a name on the Hugging Face Hub, into a folder."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from taut.errors import InputError, ModelError
from taut.store.checkpoint import ENTRY_FILES, read_index
from taut.store.folder import CARD, MANIFEST, WEIGHTS

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_Answer = TypeVar("_Answer")


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise InputError(f"{name} is {value!r}; give a path.")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (Path's version raises for an unknown user)


def is_hub_name(name: str) -> bool:
    """A name under a folder that exists here is a mistyped path instead."""
    return bool(_HUB_NAME.fullmatch(name)) and not ("/" in name and os.path.isdir(name.split("/")[0]))  # noqa: PTH112


def locate(model: str | os.PathLike[str], small_files: Sequence[str], vet: Callable[[Path], object]) -> Path:
    """`vet` sees a hub model's small files, and may refuse it before any weights are downloaded."""
    path = as_path("The model", model)
    if os.path.isdir(path):  # noqa: PTH112 (Path's version raises for an overlong name)
        return path
    if os.path.isfile(path):  # noqa: PTH113
        raise ModelError(f"{path} is a file, and a model is a folder. Give the folder that holds config.json.")
    if not isinstance(model, str) or not is_hub_name(model):
        raise ModelError(f"There is no folder {path}. Give a model's folder, or its name on the Hugging Face Hub.")

    folder = download(model, [*small_files, MANIFEST, *(name for name in ENTRY_FILES if name.endswith(".json"))])
    vet(folder)
    if (folder / MANIFEST).exists():
        return download(model, [WEIGHTS, CARD], folder.name)
    for entry in ENTRY_FILES:
        if not entry.endswith(".json"):
            download(model, [entry], folder.name)
        elif (folder / entry).exists():
            download(model, sorted(set(read_index(folder / entry).values())), folder.name)
        if (folder / entry).exists():
            break
    return folder


def download(name: str, files: list[str], revision: str | None = None, cache: Path | None = None) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        _ask_hub(name, lambda: snapshot_download(name, revision=revision, allow_patterns=files, cache_dir=cache))
    )


def list_files(name: str) -> list[str]:
    from huggingface_hub import list_repo_files

    return _ask_hub(name, lambda: list_repo_files(name))


def _ask_hub(name: str, request: Callable[[], _Answer]) -> _Answer:
    from huggingface_hub import errors

    try:
        return request()
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on its page, then run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "the Hub has no public model of that name. Check the spelling, or run `hf auth login`"
    except Exception as problem:  # The hub's HTTP client has its own family of errors.
        detail = (str(problem).strip().splitlines() or [type(problem).__name__])[0].rstrip(".")
        reason = f"{detail}. Check the name and the connection"
    raise ModelError(f"{name} is not a folder here, and cannot be fetched from the Hugging Face Hub: {reason}.")
