"""Export a taut model as a GGUF file, with the same codes and scales."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from taut.errors import OutputError
from taut.formats.composite import Chain, Gather
from taut.formats.matrix import Matrix
from taut.graph.attention import Angles, Attend
from taut.graph.plan import Experts
from taut.graph.steps import Activate, Add, Embed, Normalize, Project
from taut.lm.exchange.gguf_blocks import encode, kind_of, scale_blocks
from taut.lm.exchange.gguf_tokenizer import add_tokenizer
from taut.lm.exchange.hf_checkpoint import Exported, advice_to_refit, original_of
from taut.lm.generate.sampling import read_declared_sampling, read_suppression
from taut.lm.models.gguf.families import MODEL_TYPES, family_of_model
from taut.lm.models.gguf.family import Family, PlannedModel, Written
from taut.lm.models.gguf.orders import whole_blocks
from taut.lm.models.gguf.places import HEAD, MatrixPlace, Part, PlainPlace, find_places
from taut.lm.models.gguf.text_files import SAMPLING_KEYS, SUPPRESSED_KEY
from taut.lm.models.source import Source
from taut.lm.models.wrappers import text_config
from taut.store.dtypes import raw_bytes, widen
from taut.store.staging import check_free_space, staged_file

_FILE_TYPES = {Kind.F32: "ALL_F32", Kind.Q4_K: "MOSTLY_Q4_K_M", Kind.Q5_K: "MOSTLY_Q5_K_M"}
_DECODER_STEPS = (Embed, Angles, Normalize, Project, Activate, Add, Attend, Experts)
_FOLDED = "No code changed, but the model's multipliers went into its floats and into its fp16 scales."
_VALUE_TYPES = {int: gguf.GGUFValueType.UINT32}  # The library chooses the others well.


@dataclass(frozen=True)
class _Tensor:
    name: str
    kind: Kind
    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_to_byte_shape(self.shape, self.kind))


def _floats(name: str, values: np.ndarray) -> _Tensor:
    return _Tensor(name, Kind.F32, values.shape, lambda: values.astype(np.float32))


def _reordered_part(matrix: Matrix, columns: np.ndarray) -> Matrix | None:
    """Return the matrix that has its columns in this order, if this one reorders its inputs so."""
    match matrix:
        case Chain(parts=(Gather(sources=sources), inner)) if np.array_equal(sources, columns):
            return inner
    return None


class _Tensors:
    def __init__(self, source: Source, family: Family, model: PlannedModel) -> None:
        self._source, self._weights, self._family, self._model = source, source.weights, family, model
        self.has_factors = False

    def __iter__(self) -> Iterator[_Tensor]:
        places = [*find_places(self._family, self._model)]
        table = places[0]
        if isinstance(table, MatrixPlace) and table.linears[0].role == "head" and not self._family.ties_head:
            head = Part(replace(table.parts[0].tensor, name=HEAD), table.parts[0].rows)
            first_plain = next(number for number, place in enumerate(places) if isinstance(place, PlainPlace))
            places.insert(first_plain, replace(table, parts=[head]))
        for place in places:
            if not place.parts:
                raise self._model.refuse(f"the tensor {place.name}")
            for part in place.parts:
                if isinstance(place, PlainPlace):
                    yield self._plain(place, part)
                else:
                    yield self._matrix(place, part)
                    yield from self._bias(place, part)

    def _matrix(self, place: MatrixPlace, part: Part) -> _Tensor:
        matrices = [self._weights.matrix(linear) for linear in place.linears]
        columns = part.tensor.columns(self._model, matrices[0].inputs) if part.tensor.columns else None
        if columns is not None and not place.is_stack and (inner := _reordered_part(matrices[0], columns)):
            matrices, columns = [inner], None
        kinds = [*map(kind_of, matrices)]
        for linear, matrix, kind in zip(place.linears, matrices, kinds, strict=True):
            if kind is None:
                raise OutputError(
                    f"Cannot export {self._source.name} to GGUF: {linear.name} has {matrix.label} of a kind that no "
                    "GGUF type holds exactly, and rounding it again would lose accuracy. "
                    + advice_to_refit(self._source, "gguf-q4_k")
                )
            if kind != kinds[0]:
                raise self._model.refuse(f"experts in different formats, such as {linear.name}")
        kind, inputs, blocks = kinds[0], matrices[0].inputs, None
        assert kind is not None
        factors = self._factors(part)
        if is_widened := factors is not None and matrices[0].exact_dtype is not None:
            kind = Kind.F32
        if columns is not None:
            blocks = whole_blocks(columns, gguf.GGML_QUANT_SIZES[kind][0])
            if blocks is None:
                raise OutputError(
                    f"Cannot export {self._source.name} to GGUF: llama.cpp has the columns of {place.name} in an order "
                    f"that would split its blocks of {kind.name}. " + advice_to_refit(self._source, "gguf-iq4_nl")
                )

        def rows_of(matrix: Matrix) -> np.ndarray:
            if factors is not None and is_widened:
                return np.asarray(matrix.decode()[part.rows] * factors[:, None]).view(np.uint8)
            rows = np.ascontiguousarray(encode(matrix, kind)[part.rows])
            if factors is not None and not scale_blocks(rows, kind, factors):
                raise OutputError(
                    f"Cannot export {self._source.name} to GGUF: llama.cpp needs the model's multipliers in the "
                    f"weights of {place.name}, and the scales of {kind.name} cannot hold them. "
                    + advice_to_refit(self._source, "lossless")
                )
            return rows

        def make() -> np.ndarray:
            rows = np.stack([*map(rows_of, matrices)])
            return rows if blocks is None else rows.reshape(*rows.shape[:2], len(blocks), -1)[:, :, blocks]

        return _Tensor(part.name, kind, (*(len(matrices),) * place.is_stack, len(part.rows), inputs), make)

    def _factors(self, part: Part) -> np.ndarray | None:
        """Return a factor for each row, or None if they are all one."""
        factors = np.full(len(part.rows), part.tensor.factors(self._model) if part.tensor.factors else 1, np.float32)
        self.has_factors |= (differ := bool((factors != 1).any()))
        return factors if differ else None

    def _bias(self, place: MatrixPlace, part: Part) -> Iterator[_Tensor]:
        first = place.linears[0]
        if first.bias and part.tensor.bias == "refused":
            raise self._model.refuse("a bias after attention" if first.role == "output" else f"a bias in {first.name}")
        if first.bias or part.tensor.bias == "required":
            found = map(self._weights.bias, place.linears)
            biases = np.stack([np.zeros(first.outputs) if bias is None else bias for bias in found])[:, part.rows]
            biases = biases if (factors := self._factors(part)) is None else biases * factors
            yield _floats(part.bias_name, biases if place.is_stack else biases[0])

    def _plain(self, place: PlainPlace, part: Part) -> _Tensor:
        form, values = part.tensor, np.atleast_1d(widen(self._weights.tensor(place.name, *place.shape)))[part.rows]
        values = values if place.offset is None else values + np.float32(place.offset)
        values = values[..., form.columns(self._model, place.shape[-1])] if form.columns else values
        values = form.to_file(self._model, values) if form.to_file else values
        return _floats(part.name, values.reshape(place.shape_in_file(self._model, part)))


def _add_keys(writer: gguf.GGUFWriter, keys: dict[str, Any]) -> None:
    for key, value in keys.items():
        writer.add_key_value(key, value, _VALUE_TYPES.get(type(value), gguf.GGUFValueType.get_type(value)))


def _add_sampling(writer: gguf.GGUFWriter, source: Source) -> None:
    """Write the model's sampling settings, which llama.cpp uses unless its user names others."""
    for name, value in read_declared_sampling(source.folder).items():
        key, kind = SAMPLING_KEYS[name]
        if kind is int:
            writer.add_int32(key, min(int(value), source.plan.vocabulary))
        else:
            writer.add_float32(key, float(value))
    writer.add_array(SUPPRESSED_KEY, [*read_suppression(source.folder, source.plan.vocabulary)])


def _describe(source: Source) -> tuple[Family, PlannedModel]:
    config = text_config(source.config)
    if (model_type := config.values["model_type"]) not in MODEL_TYPES:
        raise OutputError(
            f"Cannot export {source.name} to GGUF: it is of the type {model_type}, and taut writes GGUF files of "
            f"these: {', '.join(MODEL_TYPES)}. Run it with taut, or export it with --to hf."
        )
    model = PlannedModel(source.name, config, source.plan)
    family = family_of_model(model_type, model)
    source.plan.require_steps("The GGUF export", *_DECODER_STEPS, *family.steps)
    return family, model


def export_gguf(source: Source, output: Path, advance: Callable[[float], None]) -> Exported:
    family, model = _describe(source)
    written = Written()
    for setting in family.settings:
        setting.write(model, written)
    writer = gguf.GGUFWriter(None, family.architecture)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_keys(writer, {f"{family.architecture}.{key}": value for key, value in written.keys.items()})
    planned = _Tensors(source, family, model)
    tensors = [*planned, *(_floats(*named) for named in written.tensors.items())]
    add_tokenizer(
        writer, source, original_of(source, quoted=False), family.pre_tokenizer if family.any_pre_tokenizer else None
    )
    _add_sampling(writer, source)
    matrices, weights = Counter[Kind](), Counter[Kind]()
    for tensor in tensors:
        size = int(np.prod(tensor.byte_shape))
        writer.add_tensor_info(tensor.name, tensor.byte_shape, np.dtype(np.uint8), size, tensor.kind)
        matrices[tensor.kind] += len(tensor.shape) > 1
        weights[tensor.kind] += int(np.prod(tensor.shape))
    usual = weights.most_common(1)[0][0]
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual.name}")])
    sizes = np.cumsum([np.prod(tensor.byte_shape) for tensor in tensors]).tolist()
    check_free_space(output, sizes[-1])
    with staged_file(output) as staging:
        try:
            writer.write_header_to_file(staging)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor, reached in zip(tensors, sizes, strict=True):
                writer.write_tensor_data(raw_bytes(tensor.make()))
                source.weights.checkpoint.release()
                advance(reached / sizes[-1])
        finally:
            writer.close()
    kinds = ", ".join(f"{count} {kind.name}" for kind, count in matrices.most_common() if count)
    changes = _FOLDED if planned.has_factors else "No weight was rounded again."
    return Exported(output.stat().st_size, f"{changes} Its matrices are {kinds}.")
