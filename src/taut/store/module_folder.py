"""Describe the folder of a PyTorch module: which files it carries, and which layer has which matrix."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from taut.errors import ModelError
from taut.store.folder import MODULE, NAMED_TEMPLATES
from taut.store.text import FETCH_AGAIN, read_object

SUBFOLDERS = "[0-9]_*/*"  # sentence-transformers keeps its pooling there.
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "*.jinja", "LICENSE*", "NOTICE*")
CARRIED_PATTERNS = (
    *_SMALL_FILES,
    f"{NAMED_TEMPLATES}/*.jinja",
    *(f"{SUBFOLDERS}.{ending}" for ending in ("json", "safetensors", "bin")),
)
# An adapter is merged, so transformers must not look for its weights.
_NEVER_CARRIED = (MODULE, "taut.json", "adapter_config.json")


def carried_files(folder: Path) -> tuple[str, ...]:
    """Return the files to copy from the original: the licence, and what a tokenizer or processor needs. Never code."""
    paths = {path for pattern in CARRIED_PATTERNS for path in folder.glob(pattern) if path.is_file()}
    names = sorted(path.relative_to(folder).as_posix() for path in paths)
    return tuple(name for name in names if name not in _NEVER_CARRIED and not name.endswith(".index.json"))


@dataclass(frozen=True)
class Contents:
    """The contents of module.json."""

    layers: dict[str, str]  # Names each packed layer's matrix.
    transposed: list[str]  # Lists the layers whose checkpoint stores [input][output].
    tensors: dict[str, str]  # Names the stored tensor of each other entry of the state dict.
    stacks: dict[str, int] = field(default_factory=dict)  # Counts the experts of each tensor that was split up.

    def write(self, folder: Path) -> None:
        entries = {key: value for key, value in vars(self).items() if value or key != "stacks"}
        (folder / MODULE).write_text(json.dumps(entries, indent=1) + "\n", encoding="utf-8", newline="\n")

    @classmethod
    def read(cls, folder: Path, matrices: set[str], tensors: set[str]) -> "Contents":
        entries: dict[str, Any] = {"stacks": {}} | read_object(folder / MODULE)
        match entries:
            case {
                "layers": dict(layers),
                "transposed": list(transposed),
                "tensors": dict(kept),
                "stacks": dict(stacks),
                **rest,
            } if not rest and all(type(count) is int and count > 0 for count in stacks.values()):
                experts = (f"{name}.{number}" for name, count in stacks.items() for number in range(count))
                listed = [
                    (layers.values(), matrices),
                    (kept.values(), tensors),
                    (transposed, layers),
                    (experts, layers),
                ]
                if all(isinstance(name, str) and name in known for names, known in listed for name in names):
                    return cls(layers, transposed, kept, stacks)
        raise ModelError(
            f"{folder / MODULE} is damaged: expected layers and tensors that the weights file has. {FETCH_AGAIN}"
        )
