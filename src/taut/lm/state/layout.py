"""Describe what each attention layer keeps in its pages. The attention kernels' contract gives the bytes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from taut.graph.attention import Angles, Attend, Rope
from taut.graph.lowering import StateFields
from taut.graph.steps import Step
from taut.kernels.device import PAGE_SLOTS
from taut.kernels.program import floats

LINE_BYTES = 64
SIDES = ("keys", "values")
# Each encoding packs a value in this many bits. Palu's latents use the encoding f16.
VALUE_BITS = {"f16": 16, "q8": 8, "q4": 4, "qjl": 2}


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@dataclass(frozen=True)
class Bases:
    """These are Palu's orthonormal bases for one layer, as [group of KV heads][head and dimension][rank]."""

    keys: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Layer:
    step: Attend
    rope: Rope | None
    tables: slice  # There is a page table for each KV head, or for each group that shares latents.
    observed: slice  # These are its columns among the queries of all layers.
    evicts: bool  # A policy may evict its tokens: it sees all of the past, and no other layer reads its pages.
    numbers: dict[str, float]
    names: dict[str, str]
    arrays: dict[str, np.ndarray] = field(repr=False)
    page_bytes: tuple[int, int]  # These are the sizes of an open and of a packed page.

    @property
    def sizes(self) -> tuple[int, int]:
        """Return the sizes of a key and of a value."""
        return self.step.heads.sizes


class Layout:
    """The `layers` are those with pages of their own. One that shares an earlier layer's is among the `readers`."""

    def __init__(self, steps: Sequence[Step], encoding: str = "f16", bases: Sequence[Bases] | None = None) -> None:
        self.encoding = encoding
        self.packs, self.has_latents = encoding != "f16", bool(bases)
        self.layers: list[Layer] = []
        self.readers: dict[Attend, Layer] = {}
        self.tables = self.observed_width = 0
        ropes = {step.outputs[0]: step.rope for step in steps if isinstance(step, Angles)}
        attending = [step for step in steps if isinstance(step, Attend)]
        shared, owners = {step.shared for step in attending}, dict[Attend, Layer]()
        for step in attending:
            source = step.shared or step
            if source in owners:
                self.readers[step] = owners[source]
                continue
            rope, evicts = ropes.get(step.inputs[-1]), not step.is_local and source not in shared
            owners[source] = self._add(step, rope, evicts, bases[len(self.layers)] if bases else None)
        sizes = [layer.page_bytes for layer in self.layers for _ in range(layer.tables.start, layer.tables.stop)]
        self.page_bytes = np.array(sizes, np.int64).reshape(-1, 2)
        self.long_after = next((rope.long_after for rope in ropes.values() if rope.long_after), None)

    def _add(self, step: Attend, rope: Rope | None, evicts: bool, bases: Bases | None) -> Layer:
        heads = step.heads
        tables, key_width, value_width = heads.kv, heads.size, heads.value_size
        numbers: dict[str, float] = {"head_size": heads.size, "latent": heads.latent, "evicts": int(evicts)}
        arrays = {"sketch": sketch_matrix(heads.size)} if self.encoding == "qjl" else {}
        if bases:
            tables, key_width, value_width = len(bases.keys), bases.keys.shape[2], bases.values.shape[2]
            numbers["group_heads"] = heads.kv // tables
            arrays = {"key_bases": floats(bases.keys), "value_bases": floats(bases.values)}
        numbers |= {"key_width": key_width, "value_width": value_width, "first_table": self.tables, "writes": 1}
        rows = slice(self.tables, self.tables + tables)
        columns = slice(self.observed_width, self.observed_width + heads.queries * (heads.size + heads.latent))
        names, sizes = {"encoding": self.encoding}, self._sizes(key_width, value_width)
        self.layers.append(Layer(step, rope, rows, columns, evicts, numbers, names, arrays, sizes))
        self.tables, self.observed_width = rows.stop, columns.stop
        return self.layers[-1]

    def _sizes(self, key_width: int, value_width: int) -> tuple[int, int]:
        padded, channel = round_up(value_width, 16), 4 + PAGE_SLOTS * VALUE_BITS[self.encoding] // 8
        keys = round_up(key_width, 16) * channel
        if self.encoding == "qjl":
            keys = LINE_BYTES + PAGE_SLOTS * (4 + (2 * padded + round_up(padded, 32)) // 8)
        return PAGE_SLOTS * (2 * key_width + 2 * padded + 8), keys + padded * channel

    @property
    def fields(self) -> StateFields:
        """Return what describes each step's pages to the kernels."""
        return {layer.step: (layer.numbers, layer.arrays, layer.names) for layer in self.layers} | {
            step: (layer.numbers | {"writes": 0}, layer.arrays, layer.names) for step, layer in self.readers.items()
        }

    def is_long(self, length: int) -> bool:
        """Say whether LongRoPE rotates a sequence of this length by its long frequencies."""
        return self.long_after is not None and length > self.long_after

    def page_counts(self, tokens: int) -> np.ndarray:
        """Return how many open and packed pages a table has, if nothing is evicted from it."""
        pages = -(-tokens // PAGE_SLOTS)
        packed = max(0, pages - 2) if self.packs else 0
        return np.array([pages - packed, packed])

    def bytes_for(self, tokens: int) -> int:
        """Return the size of the pages of a sequence from which nothing is evicted."""
        return int(self.page_bytes.sum(axis=0) @ self.page_counts(tokens))


@functools.cache
def sketch_matrix(size: int) -> np.ndarray:
    """Return QJL's projection as [dimension][bit]: orthogonal blocks, scaled to a normal vector's mean length."""
    bits, random = 2 * round_up(size, 16), np.random.default_rng(0)
    blocks = [np.linalg.qr(random.normal(size=(size, size)))[0] for _ in range(-(-bits // size))]
    length = math.sqrt(2) * math.exp(math.lgamma((size + 1) / 2) - math.lgamma(size / 2))
    return floats(np.hstack(blocks)[:, :bits] * length)


def angles_of(rope: Rope | None, positions: np.ndarray, long_context: bool) -> np.ndarray:
    """Return [position][cosines, then sines], by which the kernels rotate keys."""
    if rope is None:
        return np.zeros((len(positions), 0), np.float32)
    frequencies = rope.long_frequencies if long_context and rope.long_frequencies else rope.frequencies
    angles = positions.astype(np.float32)[:, None] * np.array(frequencies, np.float32)
    return floats(np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(rope.factor))


@functools.lru_cache(8)
def past_angles(rope: Rope, pages: int, long_context: bool) -> np.ndarray:
    """Return [page][cosines, then sines][slot], for keys that are rebuilt from latents."""
    angles = angles_of(rope, np.arange(pages * PAGE_SLOTS), long_context)
    return floats(angles.reshape(pages, PAGE_SLOTS, -1).transpose(0, 2, 1))
