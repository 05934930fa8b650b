"""Export a taut model as a GGUF file, with the same codes and scales."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from gguf import MODEL_ARCH
from gguf import GGMLQuantizationType as Kind

from taut.errors import OutputError
from taut.graph.plan import Experts
from taut.graph.steps import Normalize
from taut.graph.values import Linear
from taut.lm.exchange.gguf_blocks import encode, kind_of
from taut.lm.exchange.gguf_model import LLAMAS, Description
from taut.lm.exchange.gguf_tokenizer import add_tokenizer
from taut.lm.exchange.hf_checkpoint import Exported, advice_to_refit, original_of
from taut.lm.generate.sampling import read_declared_sampling
from taut.lm.models.source import Source
from taut.store.dtypes import raw_bytes
from taut.store.staging import check_free_space, staged_file

_FILE_TYPES = {Kind.F32: "ALL_F32", Kind.Q4_K: "MOSTLY_Q4_K_M", Kind.Q5_K: "MOSTLY_Q5_K_M"}
_TABLE_NAMES = {"embedding": "token_embd", "head": "output"}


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


class _Tensors:
    def __init__(self, description: Description) -> None:
        self._description, self._source = description, description.source
        self._weights, self._architecture = description.source.weights, description.architecture
        self._names = gguf.get_tensor_name_map(self._architecture, len(description.layers))

    def __iter__(self) -> Iterator[_Tensor]:
        plan = self._source.plan
        in_experts = {name for step in plan.mixtures for expert in step.experts for name in expert.linears()}
        linears = [w for w in plan.linears().values() if w.name not in in_experts]
        embedding = linears[0]
        for linear in linears:
            yield from self._product(
                linear, _TABLE_NAMES.get("embedding" if linear is embedding else linear.role) or self._name(linear.name)
            )
        if embedding.role == "head" and self._architecture == MODEL_ARCH.GPTNEOX:
            yield self._matrix("output", [embedding], np.arange(embedding.outputs))
        for step in plan.steps:
            if isinstance(step, Normalize):
                yield from self._norm(step)
        for layer, step in enumerate(plan.mixtures):
            yield from self._experts(step, f"blk.{layer}")

    def _name(self, name: str) -> str:
        if (known := self._names.get_name(name)) is None:
            raise self._description.refuse(f"the tensor {name}")
        return known

    def _product(self, linear: Linear, name: str) -> Iterator[_Tensor]:
        rows, bias = self._row_order(linear), self._weights.bias(linear)
        yield self._matrix(name, [linear], rows)
        if (
            bias is not None
            and linear.role == "output"
            and self._architecture in (MODEL_ARCH.QWEN3, MODEL_ARCH.QWEN3MOE)
        ):
            raise self._description.refuse("a bias after attention")
        if bias is None and self._architecture == MODEL_ARCH.GPTNEOX and linear.role in ("qkv", "output"):
            bias = np.zeros(linear.outputs)
        if bias is not None:
            yield _floats(f"{name}.bias", bias[rows])

    def _row_order(self, linear: Linear) -> np.ndarray:
        rows, size = np.arange(linear.outputs), self._description.heads.size
        if self._architecture in LLAMAS and linear.role in ("query", "key"):
            return rows.reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()
        if self._architecture == MODEL_ARCH.GPTNEOX and linear.role == "qkv":
            return rows.reshape(-1, 3, size).swapaxes(0, 1).ravel()
        return rows

    def _matrix(self, name: str, linears: Sequence[Linear], rows: np.ndarray) -> _Tensor:
        matrices = [self._weights.matrix(linear) for linear in linears]
        kinds = [*map(kind_of, matrices)]
        for linear, matrix, kind in zip(linears, matrices, kinds, strict=True):
            if kind is None:
                raise OutputError(
                    f"Cannot export {self._source.name} to GGUF: {linear.name} has {matrix.label} of a kind that no "
                    "GGUF type holds exactly, and rounding it again would lose accuracy. "
                    + advice_to_refit(self._source, "gguf-q4_k")
                )
            if kind != kinds[0]:
                raise self._description.refuse(f"experts in different formats, such as {linear.name}")
        kind, shape = kinds[0], (len(rows), linears[0].inputs)
        assert kind is not None
        return _Tensor(f"{name}.weight", kind, shape, lambda: np.stack([encode(m, kind)[rows] for m in matrices]))

    def _norm(self, norm: Normalize) -> Iterator[_Tensor]:
        name, gain = self._name(norm.name), replace(norm, factor=1.0).gain(self._weights)
        if self._architecture == MODEL_ARCH.GEMMA3 and name.endswith("attn_q_norm"):
            gain *= self._description.layers[0].scale / self._description.fixed_scale
        yield _floats(f"{name}.weight", gain)
        if norm.centered:
            yield _floats(f"{name}.bias", self._weights.vector(f"{norm.name}.bias", norm.size))

    def _experts(self, step: Experts, layer: str) -> Iterator[_Tensor]:
        yield _floats(f"{layer}.ffn_gate_inp.weight", self._weights.matrix(step.router).decode())
        for family in zip(*(expert.linears().values() for expert in step.experts), strict=True):
            roles = ["gate", "up"] if family[0].sections == 2 else [family[0].role]
            for role, rows in zip(roles, np.split(np.arange(family[0].outputs), len(roles)), strict=True):
                tensor = self._matrix(f"{layer}.ffn_{role}_exps", family, rows)
                yield replace(tensor, shape=(len(family), *tensor.shape))


def _add_sampling(writer: gguf.GGUFWriter, source: Source) -> None:
    """Write the model's sampling settings, which llama.cpp uses unless its user names others."""
    adders: dict[str, Callable[[float], None]] = {
        "temperature": lambda value: writer.add_sampling_temp(float(value)),
        "top_k": lambda value: writer.add_sampling_top_k(min(int(value), source.plan.vocabulary)),
        "top_p": lambda value: writer.add_sampling_top_p(float(value)),
        "min_p": lambda value: writer.add_sampling_min_p(float(value)),
        "repetition_penalty": lambda value: writer.add_sampling_penalty_repeat(float(value)),
    }
    for name, value in read_declared_sampling(source.folder).items():
        adders[name](value)


def export_gguf(source: Source, output: Path, advance: Callable[[float], None]) -> Exported:
    description = Description(source)
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[description.architecture])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    of_settings = [_floats(*named) for named in description.write(writer).items()]
    tensors = [*_Tensors(description), *of_settings]
    add_tokenizer(writer, source, original_of(source, quoted=False))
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
            for tensor, written in zip(tensors, sizes, strict=True):
                writer.write_tensor_data(raw_bytes(tensor.make()))
                source.weights.checkpoint.release()
                advance(written / sizes[-1])
        finally:
            writer.close()
    kinds = ", ".join(f"{count} {kind.name}" for kind, count in matrices.most_common() if count)
    return Exported(output.stat().st_size, f"No weight was rounded again. Its matrices are {kinds}.")
