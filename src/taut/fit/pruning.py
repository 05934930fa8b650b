"""Prune weights by Wanda's score or with SparseGPT, and quantize those that stay."""

import itertools
import re
from dataclasses import dataclass, field, replace

import numpy as np

from taut.fit.conversion import divided, to_half
from taut.fit.method import Method, Site
from taut.fit.pruning_pass import BLOCK_COLUMNS, inverse_factor, pruning_pass
from taut.fit.rotated import Rotated
from taut.fit.rounding import normalized
from taut.fit.transforms import balancing_transform
from taut.formats.composite import Blocks, Chain, Gather
from taut.formats.grouped import Grid, GroupedMatrix, pack_scales
from taut.formats.masked import MaskedCodes, MaskedFloats, pack_kept, pack_masks
from taut.formats.matrix import Matrix
from taut.formats.tiles import pack_codes
from taut.formats.transform import Transform, pad_columns
from taut.store.dtypes import to_bf16

GROUP = 64
_DAMPING = 0.01


@dataclass(frozen=True)
class Pattern:
    """A sparsity pattern: keep `kept` of each `window` neighbouring inputs, or with no window that share of a row."""

    kept: float
    window: int | None

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        if (found := re.fullmatch(r"([0-9]{1,2}):(2|4|8|16)", text)) and 0 < int(found[1]) <= int(found[2]):
            return cls(int(found[1]), int(found[2]))
        if found := re.fullmatch(r"([0-9]{1,2}(\.[0-9]*)?) ?%", text):
            return cls(1 - float(found[1]) / 100, None)
        raise ValueError(f"pattern is {text!r}; expected N:M with an M of 2, 4, 8 or 16, or a share to drop, like 50%")

    def choose(self, scores: np.ndarray) -> np.ndarray:
        """Return a mask of the highest scores in each window, or in each row."""
        outputs, inputs = scores.shape
        if self.window:
            scores = np.pad(scores, ((0, 0), (0, -inputs % self.window)), constant_values=-1).reshape(-1, self.window)
        count = int(self.kept) if self.window else max(1, round(self.kept * inputs))
        kept = np.zeros(scores.shape, bool)
        np.put_along_axis(kept, np.argpartition(-scores, count - 1, axis=1)[:, :count], True, axis=1)
        return kept.reshape(outputs, -1)[:, :inputs]


@dataclass(frozen=True)
class Sparse:
    """A pruned matrix before it is packed."""

    levels: np.ndarray  # Holds integers as [output][input], or at 16 bits the weights themselves.
    kept: np.ndarray
    steps: np.ndarray  # [output][group]
    bits: int
    group: int
    scale: float
    transform: Transform | None

    def pack(self) -> Matrix:
        if self.bits == 16:
            return MaskedFloats.of(to_bf16(self.levels * np.float32(self.scale)), self.kept)
        table = (*range(8), *range(-8, 0)) if self.bits == 4 else ()
        masks, codes = pack_masks(self.kept), self.levels.astype(np.int8).view(np.uint8) & (1 << self.bits) - 1
        run, starts = pack_kept(codes, masks, self.bits)
        grid, scales, (outputs, inputs) = Grid(self.bits, self.group, table), pack_scales(self.steps), self.kept.shape
        return MaskedCodes(outputs, inputs, grid, self.scale, run, scales, self.transform, masks=masks, starts=starts)

    def pack_dense(self) -> Matrix:
        codes = pack_codes((pad_columns(self.levels) + (1 << self.bits - 1)).astype(np.uint8), self.bits)
        grid, (outputs, inputs) = Grid.of_integers(self.bits, self.group), self.kept.shape
        return GroupedMatrix(outputs, inputs, grid, self.scale, codes, pack_scales(self.steps), self.transform)

    def columns(self, places: np.ndarray, groups: slice) -> "Sparse":
        transform = self.transform and Transform(self.transform.channel_scales[places], 1)
        levels, kept, steps = self.levels[:, places], self.kept[:, places], self.steps[:, groups]
        return replace(self, levels=levels, kept=kept, steps=steps, transform=transform)


def slide(sparse: Sparse, window: int) -> tuple[Gather, Sparse]:
    """Apply SlideSparse: rewrite (`window` - 2):`window` sparsity as 2:4, over overlapping runs of four inputs."""
    outputs, inputs = sparse.kept.shape
    within = (2 * np.arange(window // 2 - 1)[:, None] + np.arange(4)).ravel()
    sources = (np.arange(0, inputs, window)[:, None] + within).ravel()
    left = np.pad(sparse.kept, ((0, 0), (0, -inputs % window))).reshape(outputs, -1, window).copy()
    taken = []
    for first in range(0, window - 2, 2):
        span = left[:, :, first : first + 4]
        taken.append(span & (span.cumsum(axis=2) <= 2))
        span &= ~taken[-1]
    sources = np.minimum(sources, inputs - 1)
    lifted, kept = sparse.columns(sources, slice(None)), np.concatenate(taken, axis=2).reshape(outputs, -1)
    group = sparse.group * len(within) // window
    return Gather.of(sources, inputs), replace(lifted, levels=lifted.levels * kept, kept=kept, group=group)


@dataclass(frozen=True)
class Pruned(Method):
    """SparseGPT, or without `update` Wanda. Below 16 bits, the kept weights are quantized in the same pass."""

    pattern: str = "2:4"
    bits: int = 16
    update: bool = True
    slide: bool = False  # Rewrites the pattern as 2:4.

    def __post_init__(self) -> None:
        Pattern.parse(self.pattern)
        self.require("bits", (4, 8, 16))
        if self.slide:
            self.require("pattern", ("6:8",))

    @property
    def needs_inputs(self) -> bool:
        return True

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        sparse = self.prune(weights, site, weights.shape[1])
        if not self.slide:
            return sparse.pack()
        gather, lifted = slide(sparse, 8)
        return Chain.of(gather, lifted.pack())

    def prune(self, weights: np.ndarray, site: Site, pruned_inputs: int) -> Sparse:
        """Prune the first `pruned_inputs` inputs, and keep the rest dense. It is a multiple of the group, or all."""
        pattern, (outputs, inputs), (rows, scale) = Pattern.parse(self.pattern), weights.shape, normalized(weights)
        kept = np.ones((outputs, inputs), bool)
        if not self.update:
            if pruned_inputs:
                kept[:, :pruned_inputs] = pattern.choose((np.abs(rows) * site.input_sizes)[:, :pruned_inputs])
            rows *= kept
            if self.bits == 16:
                return Sparse(rows, kept, np.empty((outputs, 0)), 16, GROUP, scale, None)
        transform, factor = site.share((Pruned, self.bits == 16), lambda: self._prepare(site))
        columns = pad_columns(rows / transform.channel_scales if transform else rows).T.copy()
        mask, levels = pad_columns(kept).T.copy(), np.zeros_like(columns)
        steps, half, span = np.zeros((-(-inputs // GROUP), outputs), np.float32), 1 << self.bits - 1, pattern.window

        def settle(j: int) -> np.ndarray:
            if self.update and j < pruned_inputs and j % (span or BLOCK_COLUMNS) == 0:
                part = slice(j, min(j + (span or BLOCK_COLUMNS), pruned_inputs))
                scores = np.square(columns[part] / factor.diagonal()[part, None]).T
                mask[part] = pattern.choose(scores if span else scores.reshape(1, -1)).reshape(scores.shape).T
            if self.bits == 16:
                levels[j] = columns[j] * mask[j]
                return np.asarray(levels[j])
            if j % GROUP == 0:
                group = columns[j : j + GROUP]
                steps[j // GROUP] = to_half(group[np.abs(group).argmax(axis=0), np.arange(outputs)] / -half)
            levels[j] = np.clip(np.rint(divided(columns[j], steps[j // GROUP])), -half, half - 1) * mask[j]
            return np.asarray(levels[j] * steps[j // GROUP])

        pruning_pass(columns, factor, settle)
        return Sparse(levels[:inputs].T, mask[:inputs].T, steps.T, self.bits, GROUP, scale, transform)

    def _prepare(self, site: Site) -> tuple[Transform | None, np.ndarray]:
        """Return the transform and GPTQ's factor. Scaling helps int8 inputs, but a rotation would fill the zeros."""
        moment, damping = site.moment, site.damping(_DAMPING, len(site.moment))
        if self.bits == 16:
            return None, inverse_factor(moment, damping, site.name)
        transform = balancing_transform(site.weight_energy, moment.diagonal(), 1)
        scales = transform.channel_scales
        return transform, inverse_factor(moment * scales * scales[:, None], damping, site.name)


@dataclass(frozen=True)
class Hybrid(Method):
    """SparseGPT at 2:4, except that the last outputs or inputs stay dense and absorb error."""

    by_inputs: bool = field(repr=False)  # It follows from the matrix's role, so a recipe file cannot set it.
    dense_share: float = 0.25
    bits: int = 8

    def __post_init__(self) -> None:
        self.require_between("dense_share", 0, 1)
        self.require("bits", (4, 8))

    @property
    def needs_inputs(self) -> bool:
        return True

    def sparse_channels(self, channels: int) -> int:
        return min(channels, round((1 - self.dense_share) * channels / GROUP) * GROUP) if self.dense_share else channels

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        (outputs, inputs), pruned = weights.shape, Pruned("2:4", self.bits)
        placed: list[tuple[int, int, Matrix]] = []
        if self.by_inputs:
            cut = self.sparse_channels(inputs)
            whole = pruned.prune(weights, site, cut)
            if cut:
                placed.append((0, 0, whole.columns(np.arange(cut), slice(-(-cut // GROUP))).pack()))
            if cut < inputs:
                placed.append((0, cut, whole.columns(np.arange(cut, inputs), slice(cut // GROUP, None)).pack_dense()))
        else:
            channels = outputs // site.sections
            cut = self.sparse_channels(channels)
            regions = [(0, cut, pruned), (cut, channels, Rotated(self.bits))]
            for section, (first, end, method) in itertools.product(range(0, outputs, channels), regions):
                if first < end:
                    placed.append((section + first, 0, method.fit(weights[section + first : section + end], site)))
        return Blocks.of(*placed)
