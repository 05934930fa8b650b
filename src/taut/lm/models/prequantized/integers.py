"""Read the integers and scales of GPTQ, AWQ and compressed-tensors checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from taut.formats.int32_packing import unpack_words, word_count
from taut.formats.matrix import MAX_EXTENT
from taut.lm.models.config import Config
from taut.lm.models.prequantized.repacking import Integers
from taut.store.dtypes import FLOATS, dtype_name

# A layer's tensors have these names. Each method uses some of them.
PARTS = (
    *("qweight", "qzeros", "scales", "g_idx"),
    *("weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Gives each output's place among the eight in an int32.


@dataclass(frozen=True)
class Layer:
    """The tensors of one matrix. Its methods raise ValueError, saying what is wrong."""

    tensors: Mapping[str, np.ndarray]
    name: str

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def get(self, part: str, dtypes: tuple[Any, ...], *shape: int | None) -> np.ndarray:
        found = self.tensors.get(f"{self.name}.{part}")
        if found is None:
            raise ValueError(f"no tensor {part}")
        fits = found.ndim == len(shape) and all(
            want in (None, got) for want, got in zip(shape, found.shape, strict=True)
        )
        if found.dtype not in dtypes or not fits or not found.size:
            expected = " x ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(
                f"{part} as {dtype_name(found.dtype)} of shape {found.shape}, where {expected} is expected"
            )
        return found

    def words(self, part: str, *shape: int | None) -> np.ndarray:
        return self.get(part, (np.int32,), *shape)

    def groups(self, part: str, inputs: int, count: int, size: int) -> np.ndarray:
        """Return the group of each input. A `size` of -1 means the whole row."""
        groups = np.arange(inputs) // (inputs if size < 1 else size)
        if self.has(part) and (listed := self.get(part, (np.int32, np.int64), inputs)).max() >= 0:
            groups = listed
        if groups.min() < 0 or groups.max() != count - 1:
            raise ValueError(f"{count} scales in a row, for groups numbered {groups.min()} to {groups.max()}")
        return groups


Reader = Callable[[Layer], Integers]


def gptq_reader(settings: Config) -> Reader:
    bits, size = settings.integer("bits", least=2, most=8), settings.integer("group_size", -1, least=-1)
    key = "checkpoint_format" if settings.has("checkpoint_format") else "format"
    stored_less_one = settings.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq"
    for key in ("dynamic", "rotation", "adapter", "is_marlin_format"):
        if settings.values.get(key):
            raise settings.refuse(key, "none, since taut reads plain GPTQ")

    def read(layer: Layer) -> Integers:
        scales = layer.get("scales", FLOATS, None, None).T
        (outputs, count), packed = scales.shape, layer.words("qweight", None, len(scales)).T
        inputs = (
            len(layer.get("g_idx", (np.int32, np.int64), None)) if layer.has("g_idx") else packed.shape[1] * 32 // bits
        )
        layer.words("qweight", word_count(inputs, bits), outputs)
        words = layer.words("qzeros", count, word_count(outputs, bits))
        if stored_less_one and 32 % bits == 0:
            # The writer subtracted 1 from all fields of an int32 at once, so a zero point of 0 borrowed from its
            # neighbour.
            zeros = unpack_words(words.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits, outputs)
        else:
            zeros = unpack_words(words, bits, outputs) + np.uint8(stored_less_one) & (1 << bits) - 1
        return Integers(
            bits, unpack_words(packed, bits, inputs), scales, zeros.T, layer.groups("g_idx", inputs, count, size)
        )

    return read


def awq_reader(settings: Config) -> Reader:
    settings.integer("bits", 4, least=4, most=4)
    size, key = settings.integer("group_size", 128, least=-1), "version" if settings.has("version") else "format"
    if str(settings.values.get(key) or "gemm").lower() != "gemm":
        raise settings.refuse(key, "gemm")

    def read(layer: Layer) -> Integers:
        scales = layer.get("scales", FLOATS, None, None).T
        outputs, count = scales.shape
        if outputs % 8:
            raise ValueError(f"{outputs} outputs, where a multiple of 8 is expected")

        def unpack(words: np.ndarray) -> np.ndarray:
            return (
                unpack_words(words, 4, outputs).reshape(len(words), -1, 8)[..., _AWQ_PLACES].reshape(len(words), -1).T
            )

        codes, zeros = (
            unpack(layer.words("qweight", None, outputs // 8)),
            unpack(layer.words("qzeros", count, outputs // 8)),
        )
        return Integers(4, codes, scales, zeros, layer.groups("g_idx", codes.shape[1], count, size))

    return read


def compressed_tensors_reader(settings: Config) -> Reader:
    """Return a reader that infers bits and groups from the tensors, and never runs the config's patterns."""
    groups, schemes = settings.section("config_groups"), set()
    for name in groups.values:
        weights = groups.section(name).section("weights")
        if weights.choice("type", ["int", "float"], "int") == "float" or not weights.values:
            continue
        implied = "group" if weights.has("group_size") else "channel"
        grouped = weights.choice("strategy", ["group", "channel", "tensor"], implied) == "group"
        size = weights.integer("group_size") if grouped else -1
        schemes.add((weights.integer("num_bits", least=2, most=8), size, weights.flag("symmetric", True)))

    def read(layer: Layer) -> Integers:
        if is_packed := layer.has("weight_packed"):
            outputs, inputs = layer.get("weight_shape", (np.int32, np.int64), 2).tolist()
            stored = layer.words("weight_packed", outputs, None)
        else:
            stored = layer.get("weight", (np.int8,), None, None)
            outputs, inputs = stored.shape
        one_scale = layer.has("weight_scale") and layer.tensors[f"{layer.name}.weight_scale"].shape == (1,)
        scales = layer.get("weight_scale", FLOATS, *([1] if one_scale else [outputs, None]))
        scales = np.broadcast_to(scales, (outputs, scales.shape[-1]))
        count, has_zeros = scales.shape[1], layer.has("weight_zero_point")
        fitting = [
            (bits, size, symmetric)
            for bits, size, symmetric in sorted(schemes)
            if 0 < inputs <= MAX_EXTENT
            and (not is_packed or stored.shape[1] == word_count(inputs, bits))
            and count == (1 if size < 0 else -(-inputs // size))
            and (symmetric or has_zeros)
        ]
        if not fitting:
            raise ValueError("tensors that suit none of the schemes in config.json")
        bits, size, _ = fitting[0] if is_packed else fitting[-1]
        middle = 1 << bits - 1
        zeros = np.full(scales.shape, middle, np.uint8)
        if has_zeros and layer.tensors[f"{layer.name}.weight_zero_point"].dtype == np.int32:
            zeros = unpack_words(layer.words("weight_zero_point", word_count(outputs, bits), count).T, bits, outputs).T
        elif has_zeros:
            zeros += layer.get("weight_zero_point", (np.int8,), *([1] if one_scale else scales.shape)).view(np.uint8)
        codes = unpack_words(stored, bits, inputs) if is_packed else stored.view(np.uint8) + np.uint8(middle)
        if max(codes.max(), zeros.max()) >= 2 * middle:
            raise ValueError(f"integers of more than {bits} bits")
        return Integers(bits, codes, scales, zeros, layer.groups("weight_g_idx", inputs, count, size))

    return read
