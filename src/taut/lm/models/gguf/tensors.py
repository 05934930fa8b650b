"""Read a GGUF file's tensors as a plan names them, one matrix at a time, with llama.cpp's changes undone."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from taut.errors import ModelError
from taut.formats.composite import Blocks, Chain, Gather
from taut.formats.dense import DenseMatrix
from taut.formats.grouped import GroupedMatrix
from taut.formats.levels import LevelMatrix
from taut.formats.matrix import Matrix
from taut.graph.weights import Weights
from taut.lm.models.gguf.family import Family, PlannedModel
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.orders import whole_blocks
from taut.lm.models.gguf.places import MatrixPlace, Part, PlainPlace, find_places
from taut.lm.models.gguf.reader import GgufTensor, damaged
from taut.store.checkpoint import Checkpoint

FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
# A converter may join these tensors, one above the next.
_FUSED = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}
_FUSED_INTO = {member: fused for fused, members in _FUSED.items() for member in members}
_INPUT_SCALE = ".input_scale"
_UNAPPLIED = (
    "also says how to quantize its activations, and taut does not apply that: input_scale. Its weights keep their "
    "values."
)
_OTHER_MODELS = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\.|blk\.\d+\.nextn\.")


def _with_module(name: str, module: str) -> str:
    return re.sub(r"\w+(?=\.\w+$)", module, name)


def _fused_name(name: str) -> str | None:
    module = name.split(".")[-2:][0]
    return _with_module(name, _FUSED_INTO[module]) if module in _FUSED_INTO else None


class FileContents(Weights):
    """These stand in for the weights while an architecture asks which matrices there are."""

    def __init__(self, file: Metadata, family: Family) -> None:
        super().__init__(Checkpoint(file.path))
        self._names, self._family = file.tensors.keys(), family

    def has_matrix(self, name: str) -> bool:
        found = self._family.find(f"{name}.weight")
        return bool(found) and all(each.name in self._names or _fused_name(each.name) in self._names for each in found)

    def has_stack(self, tensor: str) -> bool:
        return self.has_matrix(f"{tensor.removesuffix('.weight')}.0")


@dataclass(frozen=True)
class _Rows:
    """These rows of a tensor, or of each matrix in a stack, hold one part."""

    tensor: GgufTensor
    first: int
    count: int
    factors: np.ndarray | None = None  # Each multiplies one matrix of the stack.

    def factor(self, expert: int) -> float:
        return 1.0 if self.factors is None else float(self.factors[expert])

    def read(self, expert: int) -> np.ndarray:
        return self.tensor.read_rows(expert * self.tensor.shape[-2] + self.first, self.count)


class FileTensors:
    """These are a file's tensors, checked against the plan before any is read."""

    def __init__(self, file: Metadata, family: Family, model: PlannedModel, head: "FileTensors | None" = None) -> None:
        """`head` has the tensors of the file that a draft head uses."""
        self._file, self._model = file, model
        # A wrong size must not cost memory. The checks below name the tensor, when the sizes are merely near.
        planned, stored = model.plan.weight_count(), sum(math.prod(each.shape) for each in file.tensors.values())
        if planned > 4 * stored:
            raise damaged(file.path, f"its keys describe {planned:,} weights, and its tensors have {stored:,}")
        places = [*find_places(family, model, file.tensors)]
        if unknown := next((place for place in places if not place.parts), None):
            raise ModelError(f"taut does not know where {file.path} keeps {unknown.name}. Use the original folder.")
        self.matrices = [place for place in places if isinstance(place, MatrixPlace)]
        self.plain = [place for place in places if isinstance(place, PlainPlace)]
        self._heights = {part.name: len(part.rows) for place in self.matrices for part in place.parts}
        self._used: set[str] = {*head._used} if head else set()
        self._plain_names = {part.name for place in self.plain for part in place.parts}
        for place in self.matrices:
            for part in place.parts:
                self._weight_rows(place, part)
                self._bias_rows(place, part)
        for plain in self.plain:
            for part in plain.parts:
                self._factors(self._tensor(part.name, plain.shape_in_file(model, part)), 1)
        self._check_unused()
        self._note_blanks()

    def _tensor(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        if not (tensor := self._file.tensors.get(name)):
            raise damaged(self._file.path, f"it lacks the tensor {name}, which its keys call for")
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise damaged(tensor.path, f"the tensor {name} has the shape {tensor.shape}, where its keys imply {shape}")
        if not tensor.kind.holds_weights or (tensor.kind.block > 1 and tensor.shape[-1] != shape[-1]):
            raise damaged(tensor.path, f"the tensor {name} has the type {tensor.kind.name}, which cannot hold it")
        self._used.add(name)
        return GgufTensor(name, tensor.kind, shape, tensor.path, tensor.start)

    def _rows(self, name: str, part: Part, stack: tuple[int, ...], width: tuple[int, ...]) -> _Rows:
        """Find a part's rows in the tensor of this name, or in one that joins it with others."""
        count, fused = len(part.rows), _fused_name(name)
        if name in self._file.tensors or fused not in self._file.tensors:
            return _Rows(self._tensor(name, (*stack, count, *width)), 0, count)
        members = [_with_module(part.name, member) for member in _FUSED[fused.split(".")[-2]]]
        heights = [self._heights.get(member, 0) for member in members]
        return _Rows(
            self._tensor(fused, (*stack, sum(heights), *width)), sum(heights[: members.index(part.name)]), count
        )

    def _weight_rows(self, place: MatrixPlace, part: Part) -> _Rows:
        rows = self._rows(part.name, part, (len(place.linears),) * place.is_stack, (place.linears[0].inputs,))
        return replace(rows, factors=self._factors(rows.tensor, len(place.linears)))

    def _factors(self, tensor: GgufTensor, count: int) -> np.ndarray | None:
        """Return the scale of each whole matrix, which a tensor from an NVFP4 or FP8 checkpoint has beside it."""
        name = f"{tensor.name.removesuffix('.weight')}.scale"
        if name not in self._file.tensors or name in self._plain_names or tensor.kind.name in FLOAT_TYPES:
            return None
        return self._tensor(name, (count,)).read_floats()

    def _bias_rows(self, place: MatrixPlace, part: Part) -> _Rows | None:
        names = self._file.tensors
        if not place.linears[0].bias or (part.bias_name not in names and _fused_name(part.bias_name) not in names):
            return None  # llama.cpp takes most biases only where a file has them.
        return self._rows(part.bias_name, part, (len(place.linears),) * place.is_stack, ())

    def _check_unused(self) -> None:
        unused = [name for name in self._file.tensors if name not in self._used and not name.endswith(_INPUT_SCALE)]
        if any(name.endswith(_INPUT_SCALE) for name in self._file.tensors) and _UNAPPLIED not in self._file.notes:
            self._file.notes.append(_UNAPPLIED)
        layers = [f"blk.{number}." for number in range(self._model.layer_count, self._file.integer("block_count"))]
        others = [name for name in unused if _OTHER_MODELS.match(name) or name.startswith(tuple(layers))]
        if unknown := sorted({*unused} - {*others}):
            raise ModelError(
                f"{self._file.path} has tensors that taut does not apply, and that would change its results: "
                f"{', '.join(unknown):.300}. Use another GGUF file of the model, or its original folder."
            )
        if others:
            self._file.notes.append(
                f"has {len(others):,} tensors for images, audio or draft tokens, such as {others[0]:.100}. "
                "They are not used."
            )

    def _note_blanks(self) -> None:
        """Look for the zeros that a download leaves if it sets the file's size first. GGUF has no checksums."""
        matrices = {tensor.name: tensor for place in self.matrices for tensor in self.stored_in(place)}
        blank = [
            name
            for name, tensor in matrices.items()
            if not any(tensor.read_rows(row, 1).any() for row in (0, tensor.row_count // 2, tensor.row_count - 1))
        ]
        if blank:
            self._file.notes.append(
                f"seems to have only zeros in {len(blank):,} of its matrices, such as {blank[0]:.100}, as an "
                "unfinished download does. If its replies make no sense, download it again."
            )

    def stored_in(self, place: MatrixPlace) -> list[GgufTensor]:
        """Return the tensors that a place's rows come from."""
        return [self._weight_rows(place, part).tensor for part in place.parts]

    def read_matrices(self, place: MatrixPlace) -> Iterator[Matrix]:
        """Yield the matrix of each of the place's linear layers."""
        sources = [self._weight_rows(place, part) for part in place.parts]
        order, inputs = place.parts[0].tensor.columns, place.linears[0].inputs
        columns = order(self._model, inputs) if order else None
        for expert in range(len(place.linears)):
            yield _joined(place.parts, sources, expert, columns)

    def read_bias(self, place: MatrixPlace) -> np.ndarray:
        """Return the biases as [expert][output]."""
        bias = np.zeros((len(place.linears), place.linears[0].outputs), np.float32)
        for part in place.parts:
            if rows := self._bias_rows(place, part):
                bias[:, part.rows] = rows.tensor.read_floats()[..., rows.first : rows.first + rows.count]
        return bias

    def read_plain(self, place: PlainPlace) -> np.ndarray:
        values = np.empty(place.shape or (1,), np.float32)
        for part in place.parts:
            form = part.tensor
            tensor = self._tensor(part.name, place.shape_in_file(self._model, part))
            stored, factors = tensor.read_floats().reshape(len(part.rows), *place.shape[1:]), self._factors(tensor, 1)
            with np.errstate(all="ignore"):
                stored = stored if factors is None else stored * factors
                stored = form.from_file(self._model, stored) if form.from_file else stored
            if not np.isfinite(stored).all():
                raise damaged(self._file.path, f"the tensor {part.name} has values that it cannot have")
            values[part.rows] = (
                stored[..., np.argsort(form.columns(self._model, place.shape[-1]))] if form.columns else stored
            )
        return (values - np.float32(place.offset or 0)).reshape(place.shape)


def _joined(parts: Sequence[Part], sources: Sequence[_Rows], expert: int, columns: np.ndarray | None) -> Matrix:
    """Put the parts' rows in their places. Where parts differ in type or scale, each run of one becomes a band."""
    first = sources[0]
    if len(parts) == 1 and (np.diff(parts[0].rows) == 1).all():
        return _in_order(first, expert, first.read(expert), columns)
    order = np.argsort(np.concatenate([part.rows for part in parts]))
    pieces = [source.read(expert) for source in sources]
    if all((each.tensor.kind, each.factor(expert)) == (first.tensor.kind, first.factor(expert)) for each in sources):
        return _in_order(first, expert, np.concatenate(pieces)[order], columns)
    owners = np.repeat(np.arange(len(parts)), [len(piece) for piece in pieces])[order]
    within = np.concatenate([np.arange(len(piece)) for piece in pieces])[order]
    bands = []
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(owners)]):
        owner = owners[start]
        bands.append((start, 0, _in_order(sources[owner], expert, pieces[owner][within[start:stop]], columns)))
    joined = Blocks.of(*bands)
    return DenseMatrix.of(joined.decode()) if all(each.tensor.kind.name in FLOAT_TYPES for each in sources) else joined


def _in_order(source: _Rows, expert: int, rows: np.ndarray, columns: np.ndarray | None) -> Matrix:
    """Return the matrix with its columns in the plan's order. If that would split blocks, reorder its input."""

    def as_matrix(stored: np.ndarray) -> Matrix:
        matrix = source.tensor.as_matrix(stored)
        if source.factors is None:
            return matrix
        assert isinstance(matrix, GroupedMatrix | LevelMatrix)
        return replace(matrix, scale=matrix.scale * source.factor(expert))

    if columns is None:
        return as_matrix(rows)
    if (blocks := whole_blocks(columns, source.tensor.kind.block)) is None:
        return Chain.of(Gather.of(columns, len(columns)), as_matrix(rows))
    return as_matrix(rows.reshape(len(rows), len(blocks), -1).take(np.argsort(blocks), 1).reshape(len(rows), -1))
