"""Run GPTQ on other tools' quantization grids, so that exporting copies the codes and rounds nothing again."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from taut.errors import ModelError
from taut.fit.conversion import divided, float_grid, to_half
from taut.fit.exact import Lossless
from taut.fit.gptq import Feedback, error_feedback, no_feedback
from taut.fit.method import Method, Quantizer, Site
from taut.fit.rotated import DAMPING, LOOKED_UP_DAMPING
from taut.fit.rounding import Rounded, ScaleSearch, scale_factors, search_codes
from taut.fit.statistics import largest_size
from taut.formats.affine import COARSE_GROUPS, SteppedMatrix
from taut.formats.grouped import Grid, GroupedMatrix, pack_scales
from taut.formats.levels import LevelMatrix, pack_parameters
from taut.formats.matrix import Matrix
from taut.formats.numbers import IQ4_NL_LEVELS
from taut.formats.tiles import pack_codes, tiled
from taut.store.slabs import slabs

BLOCK = 32
COARSE_BLOCK = COARSE_GROUPS * BLOCK
_LARGEST_WEIGHT = 65504


@dataclass(frozen=True, kw_only=True)
class ExportGrid(Quantizer):
    """A method for another tool's format. With no scale for the whole matrix, fp16 scales bound the weights."""

    scale_tries: int = 32
    calibrated: bool = True

    def __post_init__(self) -> None:
        self.require_between("scale_tries", 1, 256)

    @abstractmethod
    def fit_whole_blocks(self, weights: np.ndarray, site: Site) -> Matrix: ...

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        method = self.for_inputs(weights.shape[1])
        if not isinstance(method, ExportGrid):
            return method.fit(weights, site)
        if (largest := largest_size(weights)) > _LARGEST_WEIGHT:
            raise ModelError(
                f"{site.name} has a weight of {largest:.3g}, and {method} holds up to {_LARGEST_WEIGHT:,}. "
                "Choose another recipe."
            )
        return method.fit_whole_blocks(weights, site)

    def feedback(self, site: Site, group: int) -> Feedback:
        if site.inputs is None or not self.calibrated:
            return no_feedback(site.readers[0].shape[1])
        damping = site.damping(LOOKED_UP_DAMPING if site.looked_up else DAMPING, len(site.moment))
        return site.share((ExportGrid, group), lambda: error_feedback(site.moment, group, damping, site.name))

    def round(self, weights: np.ndarray, site: Site, search: ScaleSearch) -> Rounded:
        found = [
            search_codes(slab, search, self.feedback(site, search.group), site.device) for _, slab in slabs(weights)
        ]
        return Rounded(*map(np.concatenate, zip(*found, strict=True)))


def _integer_matrix(grid: Grid, codes: np.ndarray, scales: np.ndarray) -> GroupedMatrix:
    return GroupedMatrix(len(codes), codes.shape[1], grid, 1.0, pack_codes(codes, grid.bits), pack_scales(scales), None)


@dataclass(frozen=True)
class PlainBlocks(ExportGrid):
    """llama.cpp's Q4_0, Q5_0 and Q8_0: an fp16 scale for each 32 integers."""

    bits: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("bits", [4, 5, 8])

    def __str__(self) -> str:
        return f"Q{self.bits}_0"

    def for_inputs(self, inputs: int) -> Method:
        return Lossless() if inputs % BLOCK else self

    def fit_whole_blocks(self, weights: np.ndarray, site: Site) -> Matrix:
        # llama.cpp never writes -128, so some of its kernels may not handle it.
        grid, unused = Grid.of_integers(self.bits, BLOCK), int(self.bits == 8)
        found = self.round(
            weights, site, ScaleSearch(grid.levels[unused:], BLOCK, scale_factors(grid, self.scale_tries))
        )
        return _integer_matrix(grid, found.codes + np.uint8(unused), found.scales)


@dataclass(frozen=True)
class CurvedBlocks(ExportGrid):
    """llama.cpp's IQ4_NL. Its levels are too wide for the int8 kernels, so taut multiplies it in fp32."""

    def __str__(self) -> str:
        return "IQ4_NL"

    @property
    def rough_bits(self) -> float:
        return 4.5

    def for_inputs(self, inputs: int) -> Method:
        return Lossless() if inputs % BLOCK else self

    def fit_whole_blocks(self, weights: np.ndarray, site: Site) -> Matrix:
        levels = np.array(IQ4_NL_LEVELS, np.float32)
        factors = np.linspace(0.8, 1.15, self.scale_tries) / np.resize(levels[[0, -1]], self.scale_tries)
        found = self.round(weights, site, ScaleSearch(levels, BLOCK, factors))
        grid = float_grid(str(self), levels, BLOCK, "f16")
        scales = pack_parameters(found.scales.astype(np.float16))
        return LevelMatrix(len(weights), weights.shape[1], grid, 1.0, pack_codes(found.codes, 4), scales)


@dataclass(frozen=True)
class SteppedBlocks(ExportGrid):
    """llama.cpp's Q4_K, Q5_K and Q6_K. In Q6_K, each two neighbouring blocks of 16 get the same step.

    The coarse scales are computed from the original weights. A block's steps are chosen when GPTQ reaches it.
    """

    bits: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("bits", self.widths)

    def __str__(self) -> str:
        return f"Q{self.bits}_K"

    @property
    def widths(self) -> range:
        return range(4, 7)

    def for_inputs(self, inputs: int) -> Method:
        if inputs % COARSE_BLOCK == 0:
            return self
        plain = PlainBlocks(8 if self.bits == 6 else 5, scale_tries=self.scale_tries, calibrated=self.calibrated)
        return plain.for_inputs(inputs)

    def fit_whole_blocks(self, weights: np.ndarray, site: Site) -> Matrix:
        shifted = self.bits < 6
        grid = Grid(4, BLOCK, tuple(range(16))) if self.bits == 4 else Grid(self.bits, BLOCK)
        parts = [self._fit_slab(slab, grid, shifted, site) for _, slab in slabs(weights)]
        codes, steps, coarse, zeros, offsets = map(np.concatenate, zip(*parts, strict=True))
        if not shifted:
            zeros, offsets = zeros[:, :0], offsets[:, :0]
        shape = len(weights), weights.shape[1]
        return SteppedMatrix(
            *shape, grid, 1.0, codes, steps, None, coarse_scales=coarse, zeros=zeros, coarse_offsets=offsets
        )

    def _fit_slab(self, slab: np.ndarray, grid: Grid, shifted: bool, site: Site) -> list[np.ndarray]:
        blocks, top = slab.reshape(len(slab), -1, COARSE_GROUPS, BLOCK), (1 << self.bits) - 1
        lows, highs = blocks.min(axis=3, initial=0), blocks.max(axis=3, initial=0)
        if shifted:
            coarse, offsets = to_half((highs - lows).max(axis=2) / (62 * top)), to_half(-lows.min(axis=2) / 62)
            side = max(1, round(self.scale_tries**0.5))
            shares = np.linspace(1.03, 0.78 if self.bits == 4 else 0.9, side)
            pairs = np.stack(np.meshgrid(shares, shares), axis=-1).reshape(-1, 2)
            search = ScaleSearch(np.arange(top + 1.0), BLOCK, pairs, offset_steps=_for_blocks(offsets), most_steps=63)
        else:
            coarse = to_half(np.maximum(highs, -lows).max(axis=2) / (60 * top))
            offsets = coarse
            search = ScaleSearch(grid.levels, BLOCK, scale_factors(grid, self.scale_tries), most_steps=127)
        found = search_codes(
            slab, replace(search, scale_steps=_for_blocks(coarse)), self.feedback(site, BLOCK), site.device
        )
        steps = np.rint(divided(found.scales, _for_blocks(coarse))).astype(np.int8)
        zeros = np.rint(divided(found.offsets, _for_blocks(offsets))).astype(np.uint8)
        return [pack_codes(found.codes, self.bits), *map(tiled, (steps, coarse, zeros, offsets))]


def _for_blocks(coarse: np.ndarray) -> np.ndarray:
    return np.repeat(coarse, COARSE_GROUPS, axis=1)


@dataclass(frozen=True)
class PlainGroups(ExportGrid):
    """compressed-tensors' symmetric integers. A scale is positive, and exact in both BF16 and fp16."""

    bits: int
    group: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("bits", [4, 8])
        self.require("group", [32, 64, 128, 256])

    def __str__(self) -> str:
        return f"groups of {self.group}"

    def for_inputs(self, inputs: int) -> Method:
        return Lossless() if inputs % BLOCK else replace(self, group=int(np.gcd(self.group, inputs)))

    def fit_whole_blocks(self, weights: np.ndarray, site: Site) -> Matrix:
        grid = Grid.of_integers(self.bits, self.group)
        shares = np.linspace(1.0, 0.7 if self.bits == 4 else 0.97, self.scale_tries)
        found = self.round(weights, site, ScaleSearch(grid.levels, self.group, shares / grid.levels[-1], plain=True))
        return _integer_matrix(grid, found.codes, found.scales)
