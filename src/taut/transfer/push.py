"""Implement `taut push`: publish a taut folder on the Hugging Face Hub, in one commit."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token

from taut.errors import InputError, ModelError, OutputError, TautError
from taut.interrupts import interruptible
from taut.store import hub
from taut.store.folder import CARD, MANIFEST
from taut.store.model_store import resolve, suggestion, summarize
from taut.store.own_files import own_files, verify_folder
from taut.transfer.public_files import LICENCE_KEYS, public_files

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FIRST_FILES = {".gitattributes", CARD, "LICENSE"}  # A repository that was made on the Hub's site starts with these.
_LOG_IN = "Run `hf auth login` with a token that may write, or set HF_TOKEN"


@dataclass(frozen=True)
class Pushed:
    repository: str
    url: str
    commit: str
    private: bool
    files: list[str]
    left_out: list[str]  # These are in the folder, but are no part of the model.


def push(model: str, repository: str, *, private: bool = False, licence: str | None = None) -> Pushed:
    """Publish a stored model or a taut folder. A `repository` without an owner belongs to the token's user."""
    folder = hub.as_path("The model", resolve(model))
    if not (folder / MANIFEST).is_file():
        raise ModelError(
            f"{model:.300} is neither a stored model nor a taut folder. Give one that `taut pull` or `taut compress` "
            f"made.{suggestion(model)}"
        )
    if not _REPOSITORY.fullmatch(repository):
        raise InputError(f"The repository is {repository!r:.120}; give OWNER/NAME, or NAME for one of your own.")
    if not get_token():
        raise OutputError(f"Cannot push {model}: there is no Hugging Face token. {_LOG_IN}.")
    verify_folder(folder)
    api, names = HfApi(), own_files(folder)
    with _explaining(repository):
        user = api.whoami()["name"]
    repository = repository if "/" in repository else f"{user}/{repository}"
    files = public_files(folder, names, repository, _card_metadata(api, summarize(model, folder).source), licence)
    with _explaining(repository):
        outdated, is_private = _check_repository(api, repository, private=private)
        api.create_repo(repository, private=private, exist_ok=True)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, content) for name, content in files.items()),
            *(CommitOperationDelete(name) for name in outdated if name not in files),
        ]
        commit = interruptible(api.create_commit)(repository, operations, commit_message="Upload a taut model")
    left_out = sorted({path.name for path in folder.iterdir()} - {name.partition("/")[0] for name in files})
    return Pushed(repository, f"{api.endpoint}/{repository}", commit.oid, is_private, sorted(files), left_out)


def _card_metadata(api: HfApi, source: str | None) -> dict[str, Any]:
    """Return the card's entries for the original and its licence, if that is a model on the Hub."""
    original = re.split("[:@]", source or "")[0]
    if original.count("/") != 1 or not _REPOSITORY.fullmatch(original):
        return {}
    try:
        card = hub.ask_hub(original, lambda: api.model_info(original)).card_data
    except ModelError:
        return {}
    licence = {key: card.get(key) for key in LICENCE_KEYS if card and card.get(key)}
    return {"base_model": original, "base_model_relation": "quantized"} | licence


def _check_repository(api: HfApi, repository: str, *, private: bool) -> tuple[list[str], bool]:
    """Return the files of the taut model that is there now, and whether the repository will be private."""
    try:
        info = api.model_info(repository)
    except errors.RepositoryNotFoundError:
        return [], private
    if private and not info.private:
        raise OutputError(f"{repository} exists and is public. Make it private on its page, or choose another name.")
    names = [file.rfilename for file in info.siblings or ()]
    if MANIFEST in names:
        with tempfile.TemporaryDirectory() as cache:
            return own_files(hub.download(repository, [MANIFEST], info.sha, Path(cache)), names), bool(info.private)
    if others := sorted({*names} - _FIRST_FILES):
        raise OutputError(
            f"{repository} holds files that are not a taut model, such as {others[0]:.100}, and a push could overwrite "
            "them. Choose a new repository."
        )
    return [], bool(info.private)


@contextlib.contextmanager
def _explaining(repository: str) -> Iterator[None]:
    try:
        yield
    except TautError:
        raise
    except Exception as problem:  # The hub's HTTP client has its own family of errors.
        status = getattr(getattr(problem, "response", None), "status_code", None)
        detail = (str(problem).strip().splitlines() or [type(problem).__name__])[0].rstrip(".")
        reason = {
            401: f"the Hub does not accept the token. {_LOG_IN}",
            403: f"the token may not write there. Check the owner's name. {_LOG_IN}",
        }.get(status or 0, f"{detail:.300}. Check the name and the connection, and push again")
        raise OutputError(f"Cannot push to {repository}: {reason}.") from None
