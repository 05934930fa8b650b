"""Find the folder of a model that is given as a path, a stored name, or a name on the Hugging Face Hub."""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from taut.errors import InputError, ModelError
from taut.interrupts import interruptible
from taut.store.checkpoint import ENTRY_FILES, read_index
from taut.store.folder import CARD, MANIFEST, NAMED_TEMPLATES, TOWERS, WEIGHTS
from taut.store.model_store import name_in_store, resolve, suggestion

# This matches what git allows in a reference.
_REVISION = re.compile(r"(?!.*\.\.)[^\s\x00-\x1f/~^:?*\[\\][^\s\x00-\x1f~^:?*\[\\]*")
_HUB_NAME = re.compile(rf"\w[\w.-]*(/\w[\w.-]*)?(@{_REVISION.pattern})?", re.ASCII)
_TAGGED_NAME = re.compile(r"(hf\.co/|huggingface\.co/)?([^/:@]+/[^/:@]+)(?::([^:@]+))?(@.*|)")
LATEST_TAG = "latest"  # Ollama puts the host before a name, and then gives it this tag if it has none.
NOT_OLLAMAS = "taut does not look up Ollama's names: on the Hugging Face Hub, most models are OWNER/REPO."
# A model runs without these.
_OPTIONAL_FILES = ("LICENSE", "NOTICE", CARD, "pytorch_model.bin.index.json", NAMED_TEMPLATES)
_WEIGHT_FILE = re.compile(r"[^*]*\.(safetensors|bin|gguf|pt|pth|pte|pt2)")
_OWN_CACHE: ContextVar[tuple[str, Path] | None] = ContextVar("own_cache", default=None)
_Answer = TypeVar("_Answer")


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise InputError(f"{name} is {value!r}; give a path.")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (Path's version raises for an unknown user)


def is_hub_name(name: str) -> bool:
    """Return whether this looks like a Hub name. One that starts with a local folder is taken for a mistyped path."""
    return bool(_HUB_NAME.fullmatch(name)) and not ("/" in name and os.path.isdir(name.split("/")[0]))  # noqa: PTH112


def split_tag(name: str) -> tuple[str, str] | None:
    """Return the Hub name and the tag in OWNER/REPO:TAG, which may end in @REVISION, or None for another name."""
    if not (found := _TAGGED_NAME.fullmatch(name)):
        return None
    host, repository, tag, revision = found.groups()
    return (repository + revision, tag or LATEST_TAG) if (host or tag) and is_hub_name(repository + revision) else None


def with_revision(model: str | os.PathLike[str], revision: str | None) -> str | os.PathLike[str]:
    """Return the model's name as NAME@REVISION, which every function that takes a Hub name understands."""
    if revision is None:
        return model
    if not isinstance(revision, str) or not _REVISION.fullmatch(revision):
        raise InputError(f"revision is {revision!r:.80}; give a branch, a tag or a commit, like 'main' or 'refs/pr/1'.")
    is_name = isinstance(model, str) and (is_hub_name(model) or split_tag(model))
    if os.path.exists(as_path("The model", model)) or not isinstance(model, str) or not is_name:  # noqa: PTH110
        raise InputError(
            f"revision is {revision!r:.80}, but {model} is a local path, and only a model on the Hugging Face Hub "
            "has revisions. Leave it out."
        )
    if "@" in model and model.partition("@")[2] != revision:
        raise InputError(f"{model} already names a revision, and revision is {revision!r:.80}. Give only one.")
    return f"{model.partition('@')[0]}@{revision}"


def locate(model: str | os.PathLike[str], small_files: Sequence[str], check_config: Callable[[Path], object]) -> Path:
    """Return the model's folder. `check_config` may refuse a Hub model before its weights are downloaded."""
    model = resolve(model)
    return complete(model, locate_small_files(model, small_files), check_config)


def is_local(model: str | os.PathLike[str], folder: Path) -> bool:
    """Return whether `folder`, which `model` led to, is the user's own and not a download."""
    return as_path("The model", model) == folder or bool(name_in_store(folder))


def locate_small_files(model: str | os.PathLike[str], small_files: Sequence[str]) -> Path:
    """Return the model's folder. For a Hub model, download everything but the weights."""
    path = as_path("The model", model)
    if os.path.isdir(path):  # noqa: PTH112 (Path's version raises for an overlong name)
        return path
    if os.path.isfile(path):  # noqa: PTH113
        raise ModelError(f"{path} is a file, and a model is a folder. Give the folder that holds config.json.")
    if not isinstance(model, str) or not is_hub_name(model):
        raise ModelError(
            f"There is no folder {path}. Give a model's folder, or its name on the Hugging Face Hub."
            f"{suggestion(os.fspath(model))}"
        )
    with _without_bars(TOWERS not in small_files):
        return download(model, [*small_files, MANIFEST, *(name for name in ENTRY_FILES if name.endswith(".json"))])


def complete(name: str | os.PathLike[str], folder: Path, check_config: Callable[[Path], object]) -> Path:
    """Download the weights of a Hub model whose small files are in `folder`, from the same commit."""
    if is_local(name, folder):
        return folder
    check_config(folder)
    model = os.fspath(name)
    if (folder / MANIFEST).exists():
        return download(model, [WEIGHTS, CARD], folder.name)
    for entry in ENTRY_FILES:
        if not entry.endswith(".json"):
            with _without_bars((folder / f"{entry}.index.json").exists()):  # Then there is hardly ever such a file.
                download(model, [entry], folder.name)
        elif (folder / entry).exists():
            download(model, sorted(set(read_index(folder / entry).values())), folder.name)
        if (folder / entry).exists():
            break
    return folder


def download(name: str, files: list[str], revision: str | None = None, cache: Path | None = None) -> Path:
    """Download files from the Hub, and return their folder.

    `revision` overrides one in the name. Pass the first download's commit, so that all files come from it.
    """
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    repository, _, named = name.partition("@")
    revision = revision or named or None
    if (own := _OWN_CACHE.get()) and own[0] == repository:
        cache = own[1]

    def is_cached(file: str) -> bool:
        return isinstance(try_to_load_from_cache(repository, file, cache, revision), str)

    def fetch(wanted: list[str]) -> Path:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted, cache_dir=cache))

    def request() -> Path:
        with _without_bars(all(map(is_cached, filter(_WEIGHT_FILE.fullmatch, files)))):
            try:
                return fetch(files)
            except getattr(errors, "IncompleteSnapshotError", ()):  # We are offline. Another library filled the cache.
                return fetch([file for file in files if not file.startswith(_OPTIONAL_FILES)])

    logging.getLogger("huggingface_hub._snapshot_download").addFilter(_is_worth_logging)
    return ask_hub(name, request)


@contextlib.contextmanager
def downloading_into(repository: str, cache: Path) -> Iterator[None]:
    """Put this repository's files in a cache of their own, which can be deleted without touching the user's."""
    before = _OWN_CACHE.set((repository, cache))
    try:
        yield
    finally:
        _OWN_CACHE.reset(before)


@contextlib.contextmanager
def _without_bars(hide: bool) -> Iterator[None]:
    """Hide the Hub library's progress bars, which it also draws for cached files. The user's own setting wins."""
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    with contextlib.ExitStack() as stack:
        if hide and constants.HF_HUB_DISABLE_PROGRESS_BARS is None and not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        yield


def downloaded(name: str) -> Path | None:
    """Return the folder of a repository's files that were downloaded before, without asking the Hub."""
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return None


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filter out the warning about missing files, since taut asks for files that a model need not have."""
    return not str(record.msg).startswith("No files matched")


def list_files(name: str) -> list[str]:
    from huggingface_hub import list_repo_files

    repository, _, revision = name.partition("@")
    return ask_hub(name, lambda: list_repo_files(repository, revision=revision) if revision else list_repo_files(name))


@interruptible
def ask_hub(name: str, request: Callable[[], _Answer]) -> _Answer:
    from huggingface_hub import errors

    try:
        return request()
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms on its page, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        reason = f"it has no branch, tag or commit {name.partition('@')[2] or 'main'!r}. Choose one that its page lists"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "the Hub has no public model of that name. Check the spelling, or run `hf auth login`"
    except Exception as problem:  # The hub's HTTP client has its own family of errors.
        detail = (str(problem).strip().splitlines() or [type(problem).__name__])[0].rstrip(".")
        if getattr(getattr(problem.__cause__ or problem, "response", None), "status_code", None) in (401, 403):
            reason = "access is denied. Run `hf auth login`, with a token that may read gated models"
        elif isinstance(problem, OSError) and problem.errno == errno.ENOSPC:
            reason = "the disk is full. Free some space, or set HF_HOME to a folder on another disk"
        else:
            reason = f"{detail}. Check the name and the connection"
    advice = suggestion(name) or ("" if "/" in name.partition("@")[0] else f" {NOT_OLLAMAS}")
    raise ModelError(f"{name} is not a folder here, and cannot be fetched from the Hugging Face Hub: {reason}.{advice}")
