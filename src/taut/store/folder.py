"""Read and write the manifest of a taut folder, and check the folder's files against it.

A taut folder holds one weights file, the model's own small files, and a manifest with their checksums.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from taut.errors import ModelError
from taut.interrupts import interruptible
from taut.store.checkpoint import ENTRY_FILES
from taut.store.memory_copies import fit_in_memory
from taut.store.tensor_file import TensorFile
from taut.store.text import FETCH_AGAIN, read_object

FORMAT_VERSION = 3
_SUBFOLDER_VERSION = 4  # Only a folder with named templates gets this, so that earlier releases still open the others.
UNSTACKED_VERSION = 5  # A module's folder gets this only if it has packed experts.
_TOWERS_VERSION = 5  # A language model's folder gets this only if it has towers.
_DRAFT_HEAD_VERSION = 6  # The same goes for a draft head.
LATEST_VERSION = 6
MANIFEST = "taut.json"
# The name is not model.safetensors, so a loader that does not know the format finds no weights instead of wrong ones.
WEIGHTS = "weights.safetensors"
TOWERS = "towers.safetensors"  # It has a multimodal model's other parts, and is checked only by what reads it.
DRAFT_HEAD = "draft_head.safetensors"  # It has a multi-token prediction head, and is checked in the same way.
_OPTIONAL_PARTS = {TOWERS: _TOWERS_VERSION, DRAFT_HEAD: _DRAFT_HEAD_VERSION}
CARD = "README.md"
REPACKED = ", repacked"  # A recipe ends in this if another tool's quantized values were kept as they are.
POTENTIAL = "potential.json"  # Only the folder of an interatomic potential has it.
MODULE = "module.json"  # Only the folder of a PyTorch module has it.
NAMED_TEMPLATES = "additional_chat_templates"  # This subfolder has a NAME.jinja for each template but the default one.


@dataclass(frozen=True)
class Manifest:
    files: dict[str, dict[str, Any]]  # Holds each file's size and checksum, or {} if its owner may edit it.
    about: dict[str, Any]  # Says how the model was made, and what was measured.
    version: int = 1  # This is the oldest format version that can describe this folder.


def is_taut_folder(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (
        (folder / WEIGHTS).exists() and not any((folder / name).exists() for name in ENTRY_FILES)
    )


def _fingerprint(path: Path) -> dict[str, Any]:
    checksum, size = xxhash.xxh3_64(), 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum.update(block)
            size += len(block)
    return {"bytes": size, "xxh3": checksum.hexdigest()}


def describe_files(folder: Path, checksummed: list[str], editable: list[str]) -> dict[str, dict[str, Any]]:
    """Return the files' entries for a manifest."""
    return {name: _fingerprint(folder / name) for name in checksummed} | {name: {} for name in editable}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    version = max(manifest.version, _SUBFOLDER_VERSION if any("/" in name for name in manifest.files) else 0)
    version = max([version, *(_OPTIONAL_PARTS.get(name, 0) for name in manifest.files)])
    content = {"format": "taut", "version": version, "files": manifest.files, "about": manifest.about}
    _write_with_originals(folder, content)


def record_originals(folder: Path) -> None:
    """Bring the manifest of a new folder up to date with the files that were written after it."""
    if (folder / MANIFEST).exists():
        _write_with_originals(folder, read_object(folder / MANIFEST))


def _write_with_originals(folder: Path, content: dict[str, Any]) -> None:
    """Write the manifest, with the original checksums of the editable files.

    Loading ignores those checksums. They tell --force which files the owner has edited.
    """
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    editable = [name for name in names if name != MANIFEST and not content["files"].get(name)]
    originals = {name: checksum_of(folder / name) for name in editable}
    (folder / MANIFEST).write_text(
        json.dumps(content | {"originals": originals}, indent=1) + "\n", encoding="utf-8", newline="\n"
    )


def checksum_of(path: Path) -> str:
    return str(_fingerprint(path)["xxh3"])


def _is_own_name(name: str) -> bool:
    """Return whether a name from a manifest stays inside its folder."""
    own = name.removeprefix(f"{NAMED_TEMPLATES}/")
    return own == Path(own).name


def named_templates(folder: Path) -> list[str]:
    return sorted(f"{NAMED_TEMPLATES}/{path.name}" for path in folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    match read_object(path):
        case {"format": "taut", "version": int(version)} if version > LATEST_VERSION:
            raise ModelError(
                f"{path} has format version {version}, and this release reads up to {LATEST_VERSION}. Upgrade taut."
            )
        case {
            "format": "taut",
            "version": 1 | 2 | 3 | 4 | 5 | 6 as version,
            "files": dict(files),
            "about": dict(about),
        }:
            plain = all(_is_own_name(name) and isinstance(entry, dict) for name, entry in files.items())
            if plain and files.get(WEIGHTS):
                return Manifest(files, about, version)
    raise ModelError(f"{path} is damaged: expected a format, a version and a list of files. {FETCH_AGAIN}")


def open_weights(folder: Path, manifest: Manifest) -> TensorFile:
    """Check every file of the folder against the manifest, and return the mapped weights."""
    return open_tensor_files(folder, manifest, [WEIGHTS])[WEIGHTS]


def open_tensor_files(
    folder: Path, manifest: Manifest, names: Sequence[str], *, private: bool = False
) -> dict[str, TensorFile]:
    """Check every file but the towers and the draft head against the manifest, and open the named ones.

    Those are checked in the memory that holds them, so the bytes that were checked are the ones that are used.
    """
    private = private and fit_in_memory([folder / name for name in names])
    opened = {name: TensorFile(folder / name, private=private) for name in names}
    for name, expected in manifest.files.items():
        path = folder / name
        if name in _OPTIONAL_PARTS and name not in opened:
            continue
        if not path.is_file():
            raise ModelError(f"{path} is missing, though {MANIFEST} lists it. {FETCH_AGAIN}")
        if not expected:
            continue
        if file := opened.get(name):  # Hashing a mapping also pages it in, which the first token would have to do.
            found = {"bytes": len(file.data), "xxh3": interruptible(xxhash.xxh3_64_hexdigest)(file.data)}
        else:
            found = _fingerprint(path)
        if found != expected:
            on_purpose = (
                ""
                if name in (WEIGHTS, *_OPTIONAL_PARTS)
                else " If you changed it on purpose, set its entry there to {}."
            )
            raise ModelError(
                f"{path} is damaged or was changed: it has {found['bytes']} bytes and checksum {found['xxh3']}, "
                f"where {MANIFEST} lists {expected.get('bytes')} and {expected.get('xxh3')}.{on_purpose} {FETCH_AGAIN}"
            )
    return opened


def folder_bytes(folder: Path) -> int:
    paths = [*folder.iterdir(), *folder.glob("[0-9]_*/*"), *(folder / name for name in named_templates(folder))]
    return sum(path.stat().st_size for path in paths if path.is_file())
