"""Define the input transform T of y = P T x: channel scales, then a block Hadamard transform."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

UNIT_INPUTS = 32
MAX_BLOCK = 4096


def padded(inputs: int) -> int:
    return -(-inputs // UNIT_INPUTS) * UNIT_INPUTS


def pad_columns(rows: np.ndarray) -> np.ndarray:
    extra = -rows.shape[1] % UNIT_INPUTS
    return np.pad(rows, ((0, 0), (0, extra))) if extra else rows


def pad_square(matrix: np.ndarray) -> np.ndarray:
    extra = -len(matrix) % UNIT_INPUTS
    return np.pad(matrix, (0, extra)) if extra else matrix


@functools.cache
def _sylvester(size: int) -> np.ndarray:
    index = np.arange(size)
    signs = 1 - 2 * (np.bitwise_count(index[:, None] & index) & 1).astype(np.float32)
    return np.asarray(signs / np.float32(np.sqrt(size)))


def block_bounds(width: int, block: int) -> list[int]:
    """Return where each block starts, and then the end. What follows the whole blocks is cut into powers of two."""
    bounds = [0]
    while left := width - bounds[-1]:
        bounds.append(bounds[-1] + min(block, 1 << left.bit_length() - 1))
    return bounds


def hadamard(rows: np.ndarray, block: int) -> np.ndarray:
    """Apply the block Hadamard transform, which is orthonormal and its own inverse."""
    if block == 1:
        return rows
    result = np.empty(rows.shape, rows.dtype)
    for start, end in itertools.pairwise(block_bounds(rows.shape[1], block)):
        np.matmul(rows[:, start:end], _sylvester(end - start), out=result[:, start:end])
    return result


@dataclass(frozen=True, eq=False)
class Transform:
    channel_scales: np.ndarray  # These are float32, exact in BF16 and not zero.
    block: int  # A block of 1 only scales.

    def __post_init__(self) -> None:
        if self.block != 1 and not (UNIT_INPUTS <= self.block <= MAX_BLOCK and self.block.bit_count() == 1):
            raise ValueError(f"Hadamard blocks of {self.block}")

    def apply(self, inputs: np.ndarray) -> np.ndarray:
        """Return rows of inputs as the packed matrix sees them, padded to a multiple of 32."""
        return hadamard(pad_columns(inputs * self.channel_scales), self.block)

    def unfold(self, folded: np.ndarray) -> np.ndarray:
        """Return P T, the weights that multiply the original inputs."""
        return np.asarray(hadamard(folded, self.block)[:, : len(self.channel_scales)] * self.channel_scales)
