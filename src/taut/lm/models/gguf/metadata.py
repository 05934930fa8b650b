"""Read a GGUF file's keys with their types checked, and remember which were read, so that the rest can be named."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from taut.errors import ModelError
from taut.lm.models.config import Config
from taut.lm.models.gguf.reader import GgufFile, damaged

# These describe the file, or serve images, audio or code completion. None changes the logits of a text.
_HARMLESS_KEYS = re.compile(
    r"general\.(?!sampling\.)|quantize\.|split\.|vision\.|audio\.|mm\.|training\."
    r"|(image|video|vision|audio)_\w*(token_\w+)$|spatial_merge_size|n_deepstack_layers|deepstack_mapping"
    r"|rope\.(dimension_sections|mrope_\w+|section_order|scaling\.finetuned)|mrope_sections|tensor_data_layout"
    r"|norm_top_k_prob$|attention\.head_dim$"  # With these, Ollama repeats what the architecture or other keys imply.
    r"|tokenizer\.(huggingface\.json|chat_templates|ggml\.(\w+_token_ids?|add_\w+_token|clean_spaces))$"
)


class Metadata(Config):
    """This holds a file's keys, without the architecture's name before them, and its tensors. Both may be edited."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        super().__init__({key.removeprefix(f"{architecture}."): value for key, value in file.values.items()}, file.path)
        self.tensors = dict(file.tensors)
        self.notes: list[str] = []  # Each becomes a warning whenever the model is opened.
        self._read: set[str] = set()

    def has(self, key: str) -> bool:
        self._read.add(key)
        return key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        """Return a value without checking its type."""
        return self._get(key, default)

    def refuse(self, key: str, expected: str) -> ModelError:
        found = f"sets {key} to {self.values[key]!r:.80}" if self.has(key) else f"does not set {key}"
        return ModelError(f"{self.path} {found}; expected {expected}. Download it again, or use another file.")

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self._get(key, default), str):
            raise self.refuse(key, "text")
        return value

    def items(self, key: str, *kinds: type, default: list[Any] | None = None) -> list[Any]:
        """Return an array, whose items all have one of these types."""
        values = self._get(key, default)
        if not isinstance(values, list) or (values and type(values[0]) not in kinds):
            raise self.refuse(key, f"a list of {kinds[0].__name__}")
        return values

    def layer_count(self) -> int:
        """Count the model's layers, without the last ones that only predict draft tokens."""
        blocks = self.integer("block_count", most=1024)
        return blocks - self.integer("nextn_predict_layers", 0, least=0, most=blocks - 1)

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """Return a whole number for each layer. The file may give one for them all."""
        layers = self.layer_count()
        if not isinstance(self._get(key, None), list):
            return [self.integer(key, default, least=0)] * layers
        if len(values := self.items(key, int, bool)) not in (layers, self.integer("block_count")) or min(values) < 0:
            raise self.refuse(key, f"a whole number for each of the {layers} layers")
        return values[:layers]

    def shared_by_layers(self, key: str, default: int | None = None) -> int:
        """Return the one positive number that all layers have, apart from those with a zero."""
        if len(values := {*self.per_layer(key, default)} - {0}) != 1:
            raise self.refuse(key, "the same positive number for every layer")
        return int(values.pop())

    def take_divisors(self, name: str, count: int) -> np.ndarray:
        """Remove a tensor of positive numbers that belongs in the config, and return it."""
        if not (tensor := self.tensors.pop(name, None)) or tensor.shape != (count,):
            raise damaged(self.path, f"it has no tensor {name} of {count} numbers")
        if (values := tensor.read_floats()).min() <= 0:
            raise damaged(self.path, f"the tensor {name} has a number that is not positive")
        return values.astype(np.float64)

    def has_tensor(self, name: str) -> bool:
        """Return whether there is a tensor of this name, in which {layer} stands for any layer."""
        pattern = re.compile(re.escape(name).replace(r"\{layer\}", r"\d+"))
        return any(map(pattern.fullmatch, self.tensors))

    def vocabulary_size(self) -> int:
        table = self.tensors.get("token_embd.weight")
        if not table or len(table.shape) != 2:
            raise damaged(self.path, "it has no matrix token_embd.weight")
        return table.shape[0]

    def rename(self, key: str, usual: str) -> None:
        """Move a key to its usual name, unless that is set too."""
        if key in self.values:
            self.values.setdefault(usual, self.values.pop(key))

    def rename_tensors(self, ending: str, usual: str) -> None:
        """Give the tensors whose names end so their usual ending, unless that name is taken."""
        for name in [name for name in self.tensors if f".{name}".endswith(f".{ending}")]:
            if (new := name.removesuffix(ending) + usual) not in self.tensors:
                self.tensors[new] = self.tensors.pop(name)

    def split_matrices(self, ending: str, upper: str, lower: str, lower_rows: int) -> None:
        """Split each layer's matrix of this name into two, of which the second has its last rows."""
        for name, whole in [*self.tensors.items()]:
            names = [name.removesuffix(ending) + part for part in (upper, lower)]
            if not name.endswith(f".{ending}") or any(part in self.tensors for part in names):
                continue
            if len(whole.shape) != 2 or (rows := whole.shape[0] - lower_rows) <= 0:
                raise damaged(self.path, f"the tensor {name:.100} has the shape {whole.shape}, which its keys rule out")
            del self.tensors[name]
            self.tensors[names[0]] = replace(whole, shape=(rows, whole.shape[1]))
            start = whole.start + rows * whole.row_bytes
            self.tensors[names[1]] = replace(whole, shape=(lower_rows, whole.shape[1]), start=start)

    def note_unread_keys(self) -> None:
        unread = [key for key in self.values if key not in self._read and not _HARMLESS_KEYS.match(key)]
        if unread := [key for key in unread if self.values[key] not in (0, "", []) or key.endswith("_id")]:
            listed = ", ".join(f"{key:.80} = {self.values[key]!r:.40}" for key in unread)
            self.notes.append(
                f"sets {listed:.1000}, which taut does not apply. Its results may differ from llama.cpp's."
            )
