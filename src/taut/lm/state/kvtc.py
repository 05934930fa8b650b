"""KVTC (Staniszewski and Łańcucki, 2025) compresses an offloaded KV cache.

It takes principal components across layers, allocates bits to them, and then applies DEFLATE.
"""

import zlib
from collections.abc import Generator
from functools import cached_property

import numpy as np

from taut.fit import transform_coding
from taut.fit.transform_coding import WIDTHS, Run
from taut.formats.grouped import Grid, GroupedMatrix, pack_scales
from taut.formats.tiles import pack_codes
from taut.formats.transform import padded
from taut.graph.packed_operator import PackedOperator
from taut.kernels.device import Device
from taut.lm.models.source import Source
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.kv_pages import KvPages
from taut.lm.state.layout import SIDES, Layer, angles_of
from taut.lm.state.offloaded import (
    CHUNK_TOKENS,
    FIRST_EXACT,
    LAST_EXACT,
    Chunk,
    CodedChunks,
    Offloaded,
    recurrent_states,
)
from taut.lm.state.prepared import Prepared
from taut.lm.state.recurrent import RecurrentState
from taut.lm.state.sequence import Sequence

_GRID = Grid(8, 128)


def _int8_operator(matrix: np.ndarray, device: Device) -> PackedOperator:
    outputs, inputs = matrix.shape
    codes = np.full((outputs, padded(inputs)), 128, np.uint8)
    codes[:, :inputs] ^= matrix.view(np.uint8)
    scales = pack_scales(np.ones((outputs, -(-inputs // _GRID.group))))
    return PackedOperator(GroupedMatrix(outputs, inputs, _GRID, 1.0, pack_codes(codes, 8), scales, None), device)


class Transform:
    """A transform maps the keys, or the values, of consecutive layers to their principal components and back."""

    def __init__(self, prepared: Prepared, name: str, width: int, device: Device) -> None:
        self._device = device
        self.runs = [Run(*run) for run in prepared.tensor(f"{name}.runs", np.int32, None, 2).tolist()]
        if not self.runs or any(run.size < 1 or run.bits not in WIDTHS[1:] for run in self.runs):
            raise prepared.damaged(f"{name}.runs")
        count = sum(run.size for run in self.runs)
        self._basis = prepared.tensor(f"{name}.basis", np.int8, count, width)
        self._steps = prepared.tensor(f"{name}.steps", np.float32, count)
        self._means, self.spreads = (
            prepared.tensor(f"{name}.{part}", np.float32, width) for part in ("means", "spreads")
        )

    @cached_property
    def _forward(self) -> PackedOperator:
        return _int8_operator(self._basis, self._device)

    @cached_property
    def _backward(self) -> PackedOperator:
        return _int8_operator(self._basis.T, self._device)

    def coefficients(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._forward.multiply((rows - self._means) / self.spreads) * self._steps)

    def rows(self, coefficients: np.ndarray) -> np.ndarray:
        rows = self._backward.multiply(coefficients * self._steps)
        rows *= self.spreads
        rows += self._means
        return rows


def _inflate(data: bytes, size: int) -> np.ndarray:
    """Raise ValueError unless there are exactly `size` bytes."""
    inflater = zlib.decompressobj()
    try:
        found = inflater.decompress(data, size + 1)
    except zlib.error as problem:
        raise ValueError(problem) from None
    if len(found) != size or not inflater.eof:
        raise ValueError("coded tokens of the wrong length")
    return np.frombuffer(found, np.uint8)


def _deflate(parts: list[bytes]) -> bytes:
    """Use Huffman codes alone. Rounded coefficients seldom repeat, so searching for matches only costs time."""
    deflater = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return deflater.compress(b"".join(parts)) + deflater.flush()


def _widths(layers: list[Layer]) -> np.ndarray:
    """Return how many numbers a token has in each layer, as [keys, values][layer]."""
    return np.array([[layer.step.heads.kv * size for size in layer.sizes] for layer in layers]).T


class Codec:
    """Offloading and restoring are generators that pause after each chunk, so that a server can do other work."""

    def __init__(self, source: Source, cache: KvCache) -> None:
        prepared, layers = Prepared(source, "kvtc"), cache.layout.layers
        counts = prepared.tensor("layers", np.int32, None).tolist()
        if sum(counts) != len(layers) or min(counts, default=1) < 1:
            raise prepared.damaged("layers")
        self._layers, self._layout = layers, cache.layout
        self.blocks: list[tuple[list[Layer], list[Transform]]] = []
        for number, count in enumerate(counts):
            own = layers[sum(counts[:number]) :][:count]
            widths = zip(SIDES, _widths(own).sum(axis=1).tolist(), strict=True)
            sides = [Transform(prepared, f"{number}.{side}", width, cache.device) for side, width in widths]
            self.blocks.append((own, sides))
        cache.save_before_freeing(self._code_whole_chunks, LAST_EXACT + CHUNK_TOKENS)

    def suits(self, stored_length: int, prompt_length: int) -> bool:
        """Say whether the keys of a stored sequence were rotated as this prompt's will be."""
        return self._layout.is_long(stored_length) == self._layout.is_long(prompt_length)

    def offload(self, sequence: Sequence) -> Generator[None, None, Offloaded]:
        length, coded = len(sequence.tokens), CodedChunks.of(sequence)
        while coded.stop < length - LAST_EXACT:
            self._code_chunk(sequence, coded)
            yield
        first = coded.first or self._copy_out(sequence[KvPages], np.arange(min(FIRST_EXACT, length)))
        last = self._copy_out(sequence[KvPages], np.arange(coded.stop, length))
        tokens, long_context = np.array(sequence.tokens, np.int32), sequence[KvPages].long_context
        return Offloaded(tokens, long_context, first, [*coded.chunks], last, recurrent_states(sequence))

    def _code_whole_chunks(self, sequence: Sequence) -> None:
        """Code the tokens that a window is about to leave behind. A basis spans all layers, so it needs them all."""
        coded = CodedChunks.of(sequence)
        while coded.stop + CHUNK_TOKENS <= len(sequence.tokens) - LAST_EXACT:
            self._code_chunk(sequence, coded)

    def _code_chunk(self, sequence: Sequence, coded: CodedChunks) -> None:
        pages, stop = sequence[KvPages], min(coded.stop + CHUNK_TOKENS, len(sequence.tokens) - LAST_EXACT)
        coded.first = coded.first or self._copy_out(pages, np.arange(FIRST_EXACT))
        coded.chunks.append(Chunk(stop, self._encode(pages, np.arange(coded.stop, stop))))

    def restore(self, offloaded: Offloaded, sequence: Sequence, length: int) -> Generator[None, None, None]:
        """Give an empty sequence the first `length` tokens. Raise ValueError if they are damaged.

        With recurrent layers, that must be the length of one of the stored states.
        """
        tokens, coded = offloaded.tokens.tolist(), CodedChunks.of(sequence)
        sequence[KvPages].long_context = offloaded.long_context
        self._copy_in(offloaded.first, sequence, tokens[:FIRST_EXACT], length)
        for chunk in offloaded.chunks:
            if len(sequence.tokens) < length:
                self._decode(chunk.data, sequence, tokens[len(sequence.tokens) : chunk.stop], length)
                if chunk.stop <= length:
                    coded.first, coded.chunks = offloaded.first, [*coded.chunks, chunk]
                yield
        if len(sequence.tokens) < length:
            self._copy_in(offloaded.last, sequence, tokens[len(sequence.tokens) :], length)
        if sequence.tokens and (recurrent := sequence.find(RecurrentState)):
            recurrent.restore(offloaded.states.get(len(sequence.tokens), {}), len(sequence.tokens))

    def _encode(self, pages: KvPages, positions: np.ndarray) -> bytes:
        parts = []
        for layers, transforms in self.blocks:
            found = []
            for layer in layers:
                back = angles_of(layer.rope, -positions, pages.long_context) / (
                    layer.rope.factor**2 if layer.rope else 1
                )
                found.append(
                    [side.reshape(len(positions), -1) for side in pages.read(layer, layer.tables, positions, back)]
                )
            for transform, rows in zip(transforms, zip(*found, strict=True), strict=True):
                with np.errstate(all="ignore"):
                    parts.append(transform_coding.encode(transform.coefficients(np.hstack(rows)), transform.runs))
        return _deflate(parts)

    def _decode(self, coded: bytes, sequence: Sequence, tokens: list[int], length: int) -> None:
        pages = sequence[KvPages]
        start, count = len(sequence.tokens), min(len(tokens), length - len(sequence.tokens))
        sizes = [sum(run.bytes_for(len(tokens)) for run in side.runs) for _, sides in self.blocks for side in sides]
        parts = iter(np.split(_inflate(coded, sum(sizes)), np.cumsum(sizes)))
        for layers, sides in self.blocks:
            rows = [side.rows(transform_coding.decode(next(parts), side.runs, len(tokens))[:count]) for side in sides]
            by_layer = map(np.hsplit, rows, _widths(layers).cumsum(axis=1)[:, :-1])
            for layer, keys, values in zip(layers, *by_layer, strict=True):
                angles = angles_of(layer.rope, start + np.arange(count), pages.long_context)
                pages.write(layer, layer.tables, start, keys, values, angles)
        sequence.extend(tokens[:count])

    def _slot_type(self, layer: Layer) -> np.dtype[np.void]:
        keys, values = layer.sizes
        return np.dtype(
            [("keys", "<i2", keys), ("values", "<f2", values), ("key_step", "<f4", 1), ("value_scale", "<f4", 1)]
        )

    def _copy_out(self, pages: KvPages, positions: np.ndarray) -> bytes:
        """Recover the 16-bit numbers of an open page from their floats."""
        parts = []
        for layer in self._layers:
            keys, values = pages.read(layer, layer.tables, positions)
            slots = np.zeros(keys.shape[:2], self._slot_type(layer))
            with np.errstate(all="ignore"):
                slots["key_step"] = np.maximum(np.abs(keys).max(axis=2, keepdims=True), 2.0**-40) / np.float32(32767)
                slots["value_scale"] = np.exp2(
                    np.clip(np.frexp(np.abs(values).max(axis=2, keepdims=True))[1] - 1, -24, 126)
                )
                slots["keys"], slots["values"] = np.rint(keys / slots["key_step"]), values / slots["value_scale"]
            parts.append(slots.tobytes())
        return _deflate(parts)

    def _copy_in(self, coded: bytes, sequence: Sequence, tokens: list[int], length: int) -> None:
        pages = sequence[KvPages]
        start, count = len(sequence.tokens), min(len(tokens), length - len(sequence.tokens))
        sizes = [len(tokens) * layer.step.heads.kv * self._slot_type(layer).itemsize for layer in self._layers]
        for layer, data in zip(
            self._layers, np.split(_inflate(coded, sum(sizes)), np.cumsum(sizes, dtype=int)), strict=False
        ):
            slots = data.view(self._slot_type(layer)).reshape(len(tokens), -1)[:count]
            pages.write(
                layer, layer.tables, start, slots["keys"] * slots["key_step"], slots["values"] * slots["value_scale"]
            )
        sequence.extend(tokens[:count])
