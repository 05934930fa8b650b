"""Repack a GGUF file as a taut folder with the same values."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gguf import LlamaFileType

from taut.errors import ModelError
from taut.formats.dense import DenseMatrix
from taut.formats.ggml.repack import to_matrix
from taut.formats.ggml.types import GgmlType
from taut.formats.matrix import Matrix
from taut.formats.stored import describe_each
from taut.graph.values import Linear
from taut.lm.models.architectures import build_plan
from taut.lm.models.config import Config
from taut.lm.models.gguf.draft_head import head_tensors
from taut.lm.models.gguf.families import ARCHITECTURES, family_of_file
from taut.lm.models.gguf.family import PlannedModel
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.places import MatrixPlace
from taut.lm.models.gguf.reader import GgufFile, read_gguf
from taut.lm.models.gguf.tensors import FLOAT_TYPES, FileContents, FileTensors
from taut.lm.models.gguf.text_files import text_files, token_ids
from taut.lm.models.gguf.tokenizer import KEYS, Vocabulary
from taut.report.progress import Advance
from taut.store.dtypes import widen
from taut.store.folder import DRAFT_HEAD, FORMAT_VERSION, WEIGHTS, Manifest, describe_files, write_manifest
from taut.store.hf_config import CONFIG
from taut.store.tensor_stream import TensorStream

_ORIGINAL_BITS = 8  # A type with this many bits is close enough to the original to be compressed further.


def _architecture_of(file: GgufFile) -> str:
    kind, architecture = file.values.get("general.type"), file.values.get("general.architecture")
    if kind == "imatrix" or "imatrix.chunk_count" in file.values:
        problem = "is an importance matrix, which llama.cpp uses to quantize a model. Give the model's own file."
    elif kind == "adapter":
        problem = (
            "is a LoRA adapter, not a whole model. Merge it into its base with llama-export-lora, or give the "
            "adapter's PEFT folder."
        )
    elif kind in ("mmproj", "projector", "clip-vision") or architecture == "clip":
        problem = "is a projector for images or audio, and taut runs only text. Give the language model's file."
    elif not isinstance(architecture, str):
        problem = "names no architecture, so it holds no model. Give a model's file, or the first part of a split one."
    elif architecture not in ARCHITECTURES:
        problem = (
            f"has the architecture {architecture!r:.60}, and taut reads GGUF files of these: "
            f"{', '.join(ARCHITECTURES)}. Give the model's original folder or its name on the Hub."
        )
    elif not file.tensors:
        problem = "has a vocabulary but no weights. Give the whole model's file."
    elif file.values.get(f"{architecture}.attention.causal") is False:
        problem = "sets attention.causal to false, so it generates no text. Use a causal language model."
    else:
        return architecture
    raise ModelError(f"{file.path} {problem}")


def _growth(kind: GgmlType) -> float:
    """Return how many times larger a type is in its layout, as a small matrix of zeros shows."""
    rows = np.zeros((64, kind.row_bytes(1024)), np.uint8)
    return to_matrix(kind, rows).nbytes / rows.nbytes


class Repacking:
    """This is a GGUF file whose header has been checked in full."""

    def __init__(self, paths: Sequence[Path]) -> None:
        stored = read_gguf(paths)
        architecture = _architecture_of(stored)
        self._file = file = Metadata(stored, architecture)
        family = family_of_file(architecture, file)
        if family.mend:
            family.mend(file)
        if family.pre_tokenizer and file.get(f"{KEYS}pre", "default") == "default":
            file.values[f"{KEYS}pre"] = family.pre_tokenizer
        model_type, model_class = next(iter(family.model_types.items()))
        config: dict[str, Any] = {"architectures": [model_class], "model_type": model_type}
        for setting in family.settings:
            setting.read(file, config)
        checked = Config(config, file.path)
        model = PlannedModel(str(file.path), checked, build_plan(checked, FileContents(file, family)))
        try:
            self._head = head_tensors(file, family, model)
        except ModelError as problem:
            self._drop_head(problem)
        self._tensors = FileTensors(file, family, model, self._head)
        vocabulary = Vocabulary(file, file.vocabulary_size())
        config |= token_ids(vocabulary) | {"pad_token_id": vocabulary.roles.get("pad")}
        self._small_files = {CONFIG: config} | text_files(file, vocabulary)
        file.has("attention.causal")
        file.note_unread_keys()
        is_ollamas = file.path.resolve().name.startswith("sha256-")
        if is_ollamas and "chat_template" not in self._small_files["tokenizer_config.json"]:
            file.notes.append("has no chat template, and taut does not read Ollama's. It can only continue plain text.")

    def _drop_head(self, problem: ModelError) -> None:
        self._head = None
        self._file.notes.append(f"has a multi-token head that is not used, which only makes replies slower: {problem}")

    @property
    def disk_bytes(self) -> int:
        """Estimate the folder's size."""
        tensors = self._file.tensors.values()
        growth = {kind: _growth(kind) for kind in {tensor.kind for tensor in tensors} if kind.grows}
        return int(1.02 * sum(tensor.nbytes * growth.get(tensor.kind, 1) for tensor in tensors))

    def write(self, folder: Path, advance: Advance) -> dict[str, Any]:
        """Fill the empty folder, and return the facts about the file that a `Repacked` keeps."""
        for name, contents in self._small_files.items():
            text = json.dumps(contents, ensure_ascii=False, indent=None if name == "tokenizer.json" else 2)
            (folder / name).write_text(text + "\n", encoding="utf-8", newline="\n")
        written = _WeightsFile(self._tensors)
        written.write(folder / WEIGHTS, advance)
        try:
            if self._head:
                _WeightsFile(self._head).write(folder / DRAFT_HEAD, lambda _: None)
        except ModelError as problem:
            self._drop_head(problem)
            (folder / DRAFT_HEAD).unlink()
        files = describe_files(folder, [WEIGHTS, *[DRAFT_HEAD] * bool(self._head), *self._small_files], [])
        write_manifest(folder, Manifest(files, {}, FORMAT_VERSION))
        advance(1.0)
        notes = self._file.notes + [
            f"has {before / 1e6:,.1f} MB of {name}, for which taut has no layout of that size. It runs with the same "
            f"values in {after / 1e6:,.1f} MB."
            for name, (before, after) in written.grown.items()
        ]
        kind, types = self._file_type(written.weights), dict(written.weights.most_common())
        return {"file_type": kind, "weights_by_type": types, "originals": written.originals, "notes": notes}

    def _file_type(self, weights: Counter[str]) -> str:
        """Return the name that the file gives its mixture of types, unless its tensors contradict that."""
        usual, number = weights.most_common(1)[0][0], self._file.get("general.file_type")
        named = next((kind.name.partition("_")[2] for kind in LlamaFileType if kind.value == number), "")
        fits = any(named.startswith(kind[:4]) for kind in weights)
        return named if fits and (named in FLOAT_TYPES) == (usual in FLOAT_TYPES) else usual


class _WeightsFile:
    """This writes the tensors of a model or of its draft head, and notes what types they had."""

    def __init__(self, tensors: FileTensors) -> None:
        self._tensors = tensors
        self.weights, self.originals = Counter[str](), list[str]()
        self.grown: dict[str, list[int]] = {}  # Holds a type's bytes in the file, and in its layout.

    def write(self, path: Path, advance: Advance) -> None:
        with path.open("w+b") as output:
            stream = TensorStream(output)
            for place in self._tensors.plain:
                stream.add(place.name, self._tensors.read_plain(place))
            stream.finish(describe_each(self._packed_matrices(stream, advance), stream.add))

    def _packed_matrices(self, stream: TensorStream, advance: Advance) -> Iterator[tuple[str, Matrix]]:
        """Yield the quantized matrices. Write the others, and the biases, under their names in a checkpoint."""
        places = self._tensors.matrices
        sizes = [len(place.linears) * place.linears[0].outputs * place.linears[0].inputs for place in places]
        bands: dict[str, list[tuple[Linear, Matrix]]] = {}  # These wait for the rest of their tensor.
        for number, place in enumerate(places):
            advance(0.9 * sum(sizes[:number]) / sum(sizes))
            linears, kinds = place.linears, [tensor.kind for tensor in self._tensors.stored_in(place)]
            for part, kind in zip(place.parts, kinds, strict=True):
                self.weights[kind.name] += len(linears) * len(part.rows) * linears[0].inputs
            self._write_bias(place, stream)
            matrices = self._tensors.read_matrices(place)
            if all(kind.name in FLOAT_TYPES for kind in kinds):
                if linears[0].band:
                    _write_bands(bands, [*zip(linears, matrices, strict=True)], stream)
                else:
                    _write_floats(place, matrices, stream)
                continue
            if all(kind.bits >= _ORIGINAL_BITS for kind in kinds):
                self.originals += [linear.name for linear in linears]
            for linear, matrix in zip(linears, matrices, strict=True):
                if grown := next((kind for kind in kinds if kind.grows), None):
                    both = self.grown.setdefault(grown.name, [0, 0])
                    both[:] = both[0] + linear.outputs * grown.row_bytes(linear.inputs), both[1] + matrix.nbytes
                yield linear.name, matrix
        yield from ((linear.name, matrix) for own in bands.values() for linear, matrix in own)

    def _write_bias(self, place: MatrixPlace, stream: TensorStream) -> None:
        if place.linears[0].bias:
            names = dict(linear.bias_tensor for linear in place.linears)
            for (name, shape), values in zip(
                names.items(), self._tensors.read_bias(place).reshape(len(names), -1), strict=True
            ):
                stream.add(name, values.reshape(shape))


def _write_bands(
    waiting: dict[str, list[tuple[Linear, Matrix]]], new: list[tuple[Linear, Matrix]], stream: TensorStream
) -> None:
    """Add bands of a tensor to those that wait, and write the tensor once it is whole."""
    first = new[0][0]
    own = waiting[first.tensor] = waiting.get(first.tensor, []) + new
    if sum(linear.outputs * linear.inputs for linear, _ in own) == math.prod(first.shape):
        values = [matrix.values for _, matrix in waiting.pop(first.tensor) if isinstance(matrix, DenseMatrix)]
        is_uniform = all(each.dtype == values[0].dtype for each in values)
        whole = np.empty(first.shape, values[0].dtype if is_uniform else np.float32)
        for (linear, _), band in zip(own, values, strict=True):
            linear.cut_from(whole)[:] = band if is_uniform else widen(band)
        stream.add(first.tensor, whole)


def _write_floats(place: MatrixPlace, matrices: Iterator[Matrix], stream: TensorStream) -> None:
    first = place.linears[0]
    values = (
        matrix.values.T if first.transposed else matrix.values for matrix in matrices if isinstance(matrix, DenseMatrix)
    )
    if first.stack:
        stream.add_stack(first.tensor, values)
        return
    for linear, own in zip(place.linears, values, strict=True):
        stream.add(linear.tensor, own)
