"""Describe the folder of a PyTorch module: which files it carries, and which layer has which matrix."""

import json
from dataclasses import dataclass
from pathlib import Path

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

    def write(self, folder: Path) -> None:
        (folder / MODULE).write_text(json.dumps(vars(self), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path, matrices: set[str], tensors: set[str]) -> "Contents":
        match read_object(folder / MODULE):
            case {"layers": dict(layers), "transposed": list(transposed), "tensors": dict(kept), **rest} if not rest:
                listed = [(layers.values(), matrices), (kept.values(), tensors), (transposed, layers)]
                if all(isinstance(name, str) and name in known for names, known in listed for name in names):
                    return cls(layers, transposed, kept)
        raise ModelError(
            f"{folder / MODULE} is damaged: expected layers and tensors that the weights file has. {FETCH_AGAIN}"
        )
