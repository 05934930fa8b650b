"""Check the usual products against their twins, before a model trusts this GPU and compiler."""

import functools
from collections.abc import Callable

import numpy as np
from torch import Tensor

from taut.errors import TautError
from taut.formats.grouped import Grid, GroupedMatrix, pack_scales
from taut.formats.matrix import Matrix
from taut.formats.tiles import pack_codes
from taut.formats.transform import Transform
from taut.formats.trellis import Band, TrellisGrid
from taut.kernels.triton.launcher import Launcher
from taut.kernels.triton.matrix import FEW_ROWS, GpuMatrix
from taut.kernels.triton.trellis import BandStack, GpuBand

_TOLERANCE = 2e-3  # A few inputs may be rounded the other way.
_OUTPUTS, _INPUTS = 70, 1056


def check_plain_codes(launcher: Launcher) -> None:
    random = np.random.default_rng(0)
    grid = Grid(4, 128, tuple(random.integers(-64, 64, 16).tolist()))
    codes = pack_codes(random.integers(16, size=(_OUTPUTS, _INPUTS), dtype=np.uint8), grid.bits)
    scales = pack_scales(random.normal(size=(_OUTPUTS, -(-_INPUTS // grid.group))))
    matrix = GroupedMatrix(_OUTPUTS, _INPUTS, grid, 0.01, codes, scales, Transform(np.ones(_INPUTS, np.float32), 128))

    def multiply(x: Tensor) -> Tensor:
        own, y = GpuMatrix(launcher, matrix), launcher.empty(len(x), _OUTPUTS)
        own.multiply(own.prepare(x), y)
        return y

    _check(launcher, multiply, [matrix])


@functools.cache
def check_trellis_codes(launcher: Launcher, grids: tuple[TrellisGrid, ...]) -> None:
    """Check the very kernel that is compiled for a model with these grids."""
    random, transform = np.random.default_rng(0), Transform(np.ones(_INPUTS, np.float32), 256)
    codes = [random.integers(256, size=grid.shapes(_OUTPUTS, _INPUTS)[0], dtype=np.uint8) for grid in grids]
    bands = [Band.of(_OUTPUTS, grid, 0.01, own, transform) for grid, own in zip(grids, codes, strict=True)]

    def multiply(x: Tensor) -> Tensor:
        return BandStack(launcher, [GpuBand(launcher, band) for band in bands], grids).multiply(x).sum(0)

    _check(launcher, multiply, [*bands])


def _check(launcher: Launcher, multiply: Callable[[Tensor], Tensor], twins: list[Matrix]) -> None:
    """Check the kernels for few rows and for many."""
    advice = "Use the device cpu, and report this with the output of `python benchmarks/gpu.py`."
    for rows in (2, FEW_ROWS + 1):
        x = np.random.default_rng(rows).normal(size=(rows, _INPUTS)).astype(np.float32)
        try:
            with launcher.working():
                found = multiply(launcher.upload(x)).cpu().numpy()
        except MemoryError:
            raise
        except Exception as problem:  # Triton and the driver raise errors of every type.
            detail = (str(problem).strip().splitlines() or [""])[-1]
            raise TautError(f"A GPU kernel cannot run ({type(problem).__name__}: {detail:.300}). {advice}") from problem
        expected = np.hstack([twin.multiply(x) for twin in twins])
        if not (error := np.linalg.norm(found - expected) / np.linalg.norm(expected)) < _TOLERANCE:
            raise TautError(f"A GPU kernel is off by {error:.1e} from its twin; expected under {_TOLERANCE}. {advice}")
