"""KVTC (Staniszewski and Łańcucki, 2025): principal components across layers, allocated bits, then DEFLATE."""

import zlib
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from taut.fit import transform_coding
from taut.fit.transform_coding import WIDTHS, Run
from taut.formats.grouped import Grid, GroupedMatrix, pack_scales
from taut.formats.tiles import pack_codes
from taut.formats.transform import padded
from taut.graph.plan import Linear, Project, Value
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.generate.engine import Engine, Executor, Feed
from taut.lm.models.source import Source
from taut.lm.state.layout import SIDES, Layer, angles_of
from taut.lm.state.prepared import Prepared
from taut.lm.state.sequence import Chunk, Sequence
from taut.store.checkpoint import Checkpoint

FIRST_EXACT, LAST_EXACT = 4, 128
CHUNK_TOKENS = 256
_GRID = Grid(8, 128)


@dataclass(frozen=True)
class Parked:
    """A conversation at rest. The tokens between the first and the last exact ones are in `chunks`."""

    tokens: np.ndarray
    long_context: bool
    first: bytes
    chunks: list[Chunk]
    last: bytes

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + len(self.first) + len(self.last) + sum(len(chunk.data) for chunk in self.chunks)


class _Product:
    """With a matrix of int8 values, on the kernels."""

    def __init__(self, matrix: np.ndarray, prepared: Prepared, device: Device) -> None:
        outputs, inputs = matrix.shape
        codes = np.full((outputs, padded(inputs)), 128, np.uint8)
        codes[:, :inputs] ^= matrix.view(np.uint8)
        scales = pack_scales(np.ones((outputs, -(-inputs // _GRID.group))))
        packed = GroupedMatrix(outputs, inputs, _GRID, 1.0, pack_codes(codes, 8), scales, None)
        weights = Weights(Checkpoint(prepared.file.path, {}), {"basis": packed})
        given, found = Value(0, inputs), Value(1, outputs)
        step = Project((given,), (found,), (Linear("basis", "up", outputs, inputs),))
        self._executor, self._outputs = Executor([step], weights, device, [given], [found]), outputs

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), self._outputs), np.float32)
        self._executor.run([Feed(self._executor.new_sequence(), [0] * len(rows), len(rows))], [rows], [found])
        return found


class Transform:
    """Of the keys, or of the values, of consecutive layers side by side."""

    def __init__(self, prepared: Prepared, name: str, width: int, device: Device) -> None:
        self._prepared, self._device = prepared, device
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
    def _forward(self) -> _Product:
        return _Product(self._basis, self._prepared, self._device)

    @cached_property
    def _backward(self) -> _Product:
        return _Product(self._basis.T, self._prepared, self._device)

    def coefficients(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._forward((rows - self._means) / self.spreads) * self._steps)

    def rows(self, coefficients: np.ndarray) -> np.ndarray:
        rows = self._backward(coefficients * self._steps)
        rows *= self.spreads
        rows += self._means
        return rows


def _inflate(data: bytes, size: int) -> np.ndarray:
    """Raises ValueError unless there are exactly `size` bytes."""
    inflater = zlib.decompressobj()
    try:
        found = inflater.decompress(data, size + 1)
    except zlib.error as problem:
        raise ValueError(problem) from None
    if len(found) != size or not inflater.eof:
        raise ValueError("coded tokens of the wrong length")
    return np.frombuffer(found, np.uint8)


def _deflate(parts: list[bytes]) -> bytes:
    """Rounded coefficients seldom repeat, so searching for matches only costs time."""
    deflater = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return deflater.compress(b"".join(parts)) + deflater.flush()


class Codec:
    """Parking and restoring are generators that pause after each chunk, so that a server can do other work."""

    def __init__(self, source: Source, engine: Engine) -> None:
        prepared, layers = Prepared(source, "kvtc"), engine.layout.layers
        counts = prepared.tensor("layers", np.int32, None).tolist()
        if sum(counts) != len(layers) or min(counts) < 1:
            raise prepared.damaged("layers")
        self._layers = layers
        self.blocks: list[tuple[list[Layer], list[Transform]]] = []
        for number, count in enumerate(counts):
            own = layers[sum(counts[:number]) :][:count]
            width = sum(layer.step.heads.kv * layer.step.heads.size for layer in own)
            self.blocks.append((own, [Transform(prepared, f"{number}.{side}", width, engine.device) for side in SIDES]))

    def park(self, sequence: Sequence) -> Generator[None, None, Parked]:
        length = len(sequence.tokens)
        start = sequence.coded[-1].stop if sequence.coded else min(FIRST_EXACT, length)
        while start < length - LAST_EXACT:
            stop = min(start + CHUNK_TOKENS, length - LAST_EXACT)
            sequence.coded.append(Chunk(stop, self._encode(sequence, np.arange(start, stop))))
            start = stop
            yield
        first, last = (
            self._copy_out(sequence, np.arange(*span)) for span in [(min(FIRST_EXACT, length),), (start, length)]
        )
        return Parked(np.array(sequence.tokens, np.int32), sequence.long_context, first, [*sequence.coded], last)

    def restore(self, parked: Parked, sequence: Sequence, length: int) -> Generator[None, None, None]:
        """Gives an empty sequence the first `length` tokens. Raises ValueError if they are damaged."""
        tokens, sequence.long_context = parked.tokens.tolist(), parked.long_context
        self._copy_in(parked.first, sequence, tokens[:FIRST_EXACT], length)
        for chunk in parked.chunks:
            if len(sequence.tokens) < length:
                self._decode(chunk.data, sequence, tokens[len(sequence.tokens) : chunk.stop], length)
                sequence.coded += [chunk] * (chunk.stop <= length)
                yield
        if len(sequence.tokens) < length:
            self._copy_in(parked.last, sequence, tokens[len(sequence.tokens) :], length)

    def _encode(self, sequence: Sequence, positions: np.ndarray) -> bytes:
        parts = []
        for layers, transforms in self.blocks:
            found = []
            for layer in layers:
                back = angles_of(layer.rope, -positions, sequence.long_context) / (
                    layer.rope.factor**2 if layer.rope else 1
                )
                found.append(
                    [side.reshape(len(positions), -1) for side in sequence.read(layer, layer.tables, positions, back)]
                )
            for transform, rows in zip(transforms, zip(*found, strict=True), strict=True):
                with np.errstate(all="ignore"):
                    parts.append(transform_coding.encode(transform.coefficients(np.hstack(rows)), transform.runs))
        return _deflate(parts)

    def _decode(self, coded: bytes, sequence: Sequence, tokens: list[int], length: int) -> None:
        start, count = len(sequence.tokens), min(len(tokens), length - len(sequence.tokens))
        sizes = [sum(run.bytes_for(len(tokens)) for run in side.runs) for _, sides in self.blocks for side in sides]
        parts = iter(np.split(_inflate(coded, sum(sizes)), np.cumsum(sizes)))
        for layers, sides in self.blocks:
            rows = [side.rows(transform_coding.decode(next(parts), side.runs, len(tokens))[:count]) for side in sides]
            for layer, keys, values in zip(layers, *(np.hsplit(side, len(layers)) for side in rows), strict=True):
                angles = angles_of(layer.rope, start + np.arange(count), sequence.long_context)
                sequence.write(layer, layer.tables, start, keys, values, angles)
        sequence.tokens += tokens[:count]

    def _slot_type(self, layer: Layer) -> np.dtype[np.void]:
        size = layer.step.heads.size
        return np.dtype(
            [("keys", "<i2", size), ("values", "<f2", size), ("key_step", "<f4", 1), ("value_scale", "<f4", 1)]
        )

    def _copy_out(self, sequence: Sequence, positions: np.ndarray) -> bytes:
        """The 16-bit numbers of an open page, found again from their floats."""
        parts = []
        for layer in self._layers:
            keys, values = sequence.read(layer, layer.tables, positions)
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
        start, count = len(sequence.tokens), min(len(tokens), length - len(sequence.tokens))
        kind = self._slot_type(self._layers[0])
        data = _inflate(coded, len(tokens) * sequence.layout.tables * kind.itemsize).view(kind)
        for layer in self._layers:
            slots = data[len(tokens) * layer.tables.start : len(tokens) * layer.tables.stop].reshape(len(tokens), -1)[
                :count
            ]
            sequence.write(
                layer, layer.tables, start, slots["keys"] * slots["key_step"], slots["values"] * slots["value_scale"]
            )
        sequence.tokens += tokens[:count]
