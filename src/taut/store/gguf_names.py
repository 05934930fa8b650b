"""Find the GGUF file, or the parts of a split one, that a path or a name on the Hugging Face Hub stands for."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from taut.errors import ModelError
from taut.store import hub
from taut.store.model_store import suggestion
from taut.store.text import FETCH_AGAIN, read_start

MAGIC = b"GGUF"
USUAL_TAG = "Q4_K_M"  # llama.cpp and Ollama also choose this where a name has no tag.
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_NOT_A_MODEL = re.compile(r"(?i)mmproj|^(?!.*[-._]I?Q\d).*imatrix")  # A model may be named Q4_0-imatrix.
_DRAFT_HEAD = re.compile(r"(?i)^mtp/|(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$")  # It works only beside its model.
_HUB_LINK = re.compile(
    r"https://(?:hf|huggingface)\.co/(?P<name>[^/]+/[^/?]+)"
    r"(?:/(?:blob|resolve|tree)/(?P<revision>[^/?]+)(?:/(?P<file>[^?]+\.gguf))?)?/?(?:\?.*)?"
)
_OLLAMA_NAME = re.compile(r"\w[\w.-]{1,80}:\w[\w.-]{0,80}", re.ASCII)
_EARLIER_FORMATS = (b"lmgg", b"fmgg", b"tjgg")


def is_gguf(path: Path) -> bool:
    """Return whether the file is a GGUF file, whatever its name. Raise if only its name says so."""
    start = read_start(path, "Check its permissions.")
    if start.startswith(_EARLIER_FORMATS):
        raise ModelError(f"{path} is in the GGML format, which came before GGUF. Use a GGUF file of the model.")
    if path.suffix.lower() == ".gguf" and not start.startswith(MAGIC):
        found = f"starts with {start[:16]!r}" if start else "is empty"
        raise ModelError(f"{path} is not a GGUF file: it {found}, and one starts with {MAGIC!r}. {FETCH_AGAIN}")
    return start.startswith(MAGIC)


def whole_name(name: str) -> str:
    """Return a file's name without the number of its part."""
    return _PART.sub("", name)


def _part_names(name: str) -> list[str]:
    if not (found := _PART.search(name)) or not int(found[2]):
        return [name]
    return [_PART.sub(f"-{number + 1:05}-of-{found[2]}", name) for number in range(int(found[2]))]


def parts_of(path: Path) -> list[Path]:
    """Return all parts of the file that `path` is any part of."""
    parts = [path.with_name(name) for name in _part_names(path.name)]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise ModelError(f"{missing} is missing, and it is one of the model's {len(parts)} parts. {FETCH_AGAIN}")
    return parts


def _models_among(names: Iterable[str]) -> list[str]:
    """Return the first part of each GGUF file that may hold a language model."""
    files = (name for name in names if name.lower().endswith(".gguf") and not _DRAFT_HEAD.search(name))
    return sorted({_part_names(name)[0] for name in files if not _NOT_A_MODEL.search(PurePosixPath(name).name)})


def _stem(name: str) -> str:
    return PurePosixPath(whole_name(name)).stem


def _tagged(models: list[str], tag: str) -> list[str]:
    """Return the models that a tag names: by their whole name, or else by its last words, or else by any."""
    word = re.escape(tag)
    for pattern in (rf"(^|/){word}(\.gguf)?$", rf"(?<!UD)[-._]{word}\.gguf$", rf"(^|[-./]){word}[-./]"):
        if found := [name for name in models if re.search(pattern, whole_name(name), re.IGNORECASE)]:
            return found
    return []


def _tags(models: list[str]) -> list[str]:
    """Return a tag for each model: what follows the words that all their names start with."""
    stems = [*map(_stem, models)]
    shared = len(re.sub(r"[^-.]*$", "", os.path.commonprefix(stems)))  # noqa: RUF071
    tags = [stem[shared:] for stem in stems]
    return [tag if _tagged(models, tag) == [name] else whole_name(name) for tag, name in zip(tags, models, strict=True)]


def in_folder(folder: Path) -> list[Path] | None:
    """Return the parts of the folder's only GGUF model, or None if it has none."""
    models = _models_among(path.name for path in folder.glob("*") if path.is_file())
    if len(models) > 1:
        raise ModelError(
            f"{folder} holds several GGUF files: {', '.join(models):.400}. Give one, such as {folder / models[0]}."
        )
    if not models and (deeper := _models_among(map(str, folder.glob("*/*.gguf")))):
        raise ModelError(f"{folder} holds no model, but a folder in it does. Give its file, such as {deeper[0]}.")
    return parts_of(folder / models[0]) if models else None


def _files_on_hub(repository: str, tag: str | None) -> list[str]:
    """List a repository's files. Without a connection, list those downloaded before, if they include the model."""
    try:
        return hub.list_files(repository)
    except ModelError:
        snapshot = hub.downloaded(repository)
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")] if snapshot else []
        if len(_chosen(_models_among(names), tag)) != 1:
            raise
        return names


def _chosen(models: list[str], tag: str | None) -> list[str]:
    return models if tag is None and len(models) == 1 else _tagged(models, tag or USUAL_TAG)


def on_hub(repository: str, tag: str | None) -> list[Path] | None:
    """Download the one model that the tag names, and return its parts. With no tag and no GGUF file, return None."""
    files = _files_on_hub(repository, None if tag == hub.LATEST_TAG else tag)
    if not (parts := choose_parts(repository, files, tag)):
        return None
    return parts_of(hub.download(repository, [*map(glob.escape, parts)]) / parts[0])


def choose_parts(repository: str, files: Iterable[str], tag: str | None) -> list[str] | None:
    """Return the names of the parts of the one model among a repository's files that the tag names."""
    wants_gguf, tag = tag is not None, None if tag == hub.LATEST_TAG else tag
    models = _models_among(files)
    name = repository.partition("@")[0]
    if not models:
        if not wants_gguf:
            return None
        raise ModelError(
            f"{name} has no GGUF model. To use its other weights, give only {repository}.{suggestion(name)}"
        )
    found = _chosen(models, tag)
    if len(found) != 1:
        tags = [own for own, model in zip(_tags(models), models, strict=True) if not found or model in found]
        raise ModelError(
            f"{name} has {len(found) or 'no'} GGUF files with the tag {tag or USUAL_TAG!r:.60}. Choose one of "
            f"{', '.join(tags):.1000}, as in {name}:{tags[0]}."
        )
    return _part_names(found[0])


def is_gguf_name(model: str | os.PathLike[str]) -> bool:
    """Return whether a model is given as a GGUF file or as OWNER/REPO:TAG, without downloading it."""
    if os.path.isfile(path := hub.as_path("The model", model)):  # noqa: PTH113
        return is_gguf(path)
    return not os.path.exists(path) and isinstance(model, str) and bool(hub.split_tag(model))  # noqa: PTH110


def find_gguf(model: str | os.PathLike[str]) -> list[Path] | None:
    """Return the parts of a model that is given as a GGUF file or as OWNER/REPO:TAG, and None for any other."""
    path = hub.as_path("The model", model)
    if os.path.isfile(path):  # noqa: PTH113 (Path's version raises for an overlong name)
        return parts_of(path) if is_gguf(path) else None
    if os.path.exists(path):  # noqa: PTH110
        return None
    if isinstance(model, str) and (tagged := hub.split_tag(model)):
        return on_hub(*tagged)
    if isinstance(model, str) and (link := _HUB_LINK.fullmatch(model)):
        name = link["name"] + (f":{link['file']}" if link["file"] else "")
        name += f"@{link['revision']}" if link["revision"] not in (None, "main") else ""
        raise ModelError(f"{model:.300} is a link, and taut takes a name on the Hub. Give {name:.300}.")
    if path.suffix.lower() == ".gguf":
        raise ModelError(f"There is no file {path}. Give a GGUF file, or OWNER/REPO:TAG on the Hugging Face Hub.")
    if isinstance(model, str) and _OLLAMA_NAME.fullmatch(model):
        raise ModelError(
            f"There is no file or folder {model}, and {hub.NOT_OLLAMAS} If Ollama has pulled it, give the path that "
            f"`ollama show --modelfile {model}` prints after FROM.{suggestion(model)}"
        )
    return None
