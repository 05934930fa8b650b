"""Prepare a taut folder's files for publishing: complete the card, and take out the paths of this machine."""

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import xxhash
import yaml

from taut.errors import ModelError, TautWarning
from taut.store.folder import CARD, MANIFEST
from taut.store.own_files import LICENCE_PREFIXES
from taut.store.text import as_markdown_text, read_object, read_text

# transformers saves paths under such keys, and a report may name its source and its texts by theirs.
_PATH_KEY = re.compile(r".*_(path|file|dir)|source|recipe|calibration|held_out")
_PATH = re.compile(r"[/\\]|~|\.\.?[/\\]|[A-Za-z]:[/\\]")
# Under any other key, only a path in someone's home is safe to cut, since a token may start with a slash.
_IN_A_HOME = re.compile(r"(/home|/Users|/root|[A-Za-z]:[/\\]Users)[/\\].+")
_SETTINGS_FILE = re.compile(r"(.*/)?(\w*config|special_tokens_map|taut)\.json")
_FRONT_MATTER = re.compile(r"---\r?\n(.*?)\r?\n---\r?\n", re.DOTALL)
_LOCAL_USE = "In this folder:"
LICENCE_KEYS = ("license", "license_name", "license_link")


def public_files(
    folder: Path, names: Sequence[str], repository: str, metadata: dict[str, Any], licence: str | None
) -> dict[str, Path | bytes]:
    """Return each file's path, or its new contents. The folder itself is left as it is."""
    changed, found = dict[str, bytes](), dict[str, str]()
    for name in filter(_SETTINGS_FILE.fullmatch, names):
        if (public := _without_paths(values := read_object(folder / name), found)) != values:
            changed[name] = json.dumps(public, indent=2).encode() + b"\n"
    card = read_text(folder / CARD, ModelError) if CARD in names else ""
    for path in sorted(found, key=len, reverse=True):
        card = card.replace(as_markdown_text(path), as_markdown_text(found[path])).replace(path, found[path])
    for place in (folder.absolute(), Path.home()):
        if place.name and re.search(rf"(?<![\w.]){re.escape(str(place))}(?!\w)", card):
            raise ModelError(f"{folder / CARD} mentions {place}, which is a folder of this machine. Take that out.")
    changed[CARD] = _completed(card, repository, metadata, licence, folder / CARD).encode()
    manifest = json.loads(changed.get(MANIFEST) or (folder / MANIFEST).read_bytes())
    for name, content in changed.items():
        checksum = xxhash.xxh3_64_hexdigest(content)
        if manifest["files"].get(name):
            manifest["files"][name] = {"bytes": len(content), "xxh3": checksum}
        elif name != MANIFEST and isinstance(manifest.get("originals"), dict):
            manifest["originals"][name] = checksum
    changed[MANIFEST] = json.dumps(manifest, indent=1).encode() + b"\n"
    return {**{name: folder / name for name in names}, **changed}


def _without_paths(value: Any, found: dict[str, str], key: str = "") -> Any:
    """Cut each path down to its last name, and note both in `found`."""
    if isinstance(value, dict):
        return {own: _without_paths(inner, found, own) for own, inner in value.items()}
    if isinstance(value, list):
        return [_without_paths(inner, found, key) for inner in value]
    if isinstance(value, str) and _IN_A_HOME.fullmatch(value):
        return found.setdefault(value, PureWindowsPath(value).name)  # That class splits at both kinds of slash.
    if isinstance(value, str) and _PATH_KEY.fullmatch(key) and (_PATH.match(value) or value.count("/") > 1):
        if "://" in value or "@" in value.split("/")[min(1, value.count("/"))]:  # It is a link, or has a revision.
            return value
        return found.setdefault(value, PureWindowsPath(value).name)
    return value


def _completed(card: str, repository: str, metadata: dict[str, Any], licence: str | None, path: Path) -> str:
    """Add the metadata that the card lacks, and the commands for a model on the Hub. A given licence replaces any."""
    head = _FRONT_MATTER.match(card)
    try:
        own = {**(yaml.safe_load(head[1]) or {})} if head else {}
    except (yaml.YAMLError, TypeError):
        raise ModelError(f"{path} starts with metadata that is not a YAML mapping. Correct it.") from None
    body = card[head.end() if head else 0 :].strip()
    if "taut run ." in body:
        body = re.sub(r"From the Hub:\n\n    taut pull \S+\n\n", "", body)  # It was pulled from another repository.
        body = body.replace(_LOCAL_USE, f"From the Hub:\n\n    taut pull {repository}\n\n{_LOCAL_USE}", 1)
    entries: dict[str, Any] = {"library_name": "taut", "tags": ["taut"]}
    for layer in (metadata, own, {"license": licence} if licence else {}):
        if "license" in layer and layer["license"] != entries.get("license"):  # The name and link were of another.
            entries = {key: value for key, value in entries.items() if key not in LICENCE_KEYS}
        entries |= layer
    if "license" not in entries and not any(file.name.startswith(LICENCE_PREFIXES) for file in path.parent.iterdir()):
        problem = "The licence of this model is not known, so its card names none. Give the original's with --license."
        warnings.warn(problem, TautWarning, stacklevel=4)
    return f"---\n{yaml.safe_dump(entries, sort_keys=False, allow_unicode=True)}---\n\n{body}\n"
