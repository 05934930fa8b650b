"""Warn when compressing a pruned checkpoint has filled in its zeros."""

import warnings
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from taut.errors import TautWarning
from taut.formats.matrix import Matrix
from taut.store.dtypes import widen

_LEAST_PRUNED_SHARE = 0.2  # 6:8 sparsity has 25% zeros, and weights that were once rounded to 4 bits have about 15%.
_SAMPLED_ROWS = 64
_SAMPLED_MATRICES = 8
_Item = TypeVar("_Item")


def is_pruned(weights: np.ndarray) -> bool:
    if not weights.size:
        return False
    rows = np.linspace(0, len(weights) - 1, _SAMPLED_ROWS).astype(int)
    return bool(_LEAST_PRUNED_SHARE <= np.mean(widen(weights[rows]) == 0) < 1)


def spread_sample(pruned: Sequence[_Item]) -> Sequence[_Item]:
    """Pick a few of the matrices. Decoding those is enough to see what a recipe does."""
    return pruned[:: max(1, -(-len(pruned) // _SAMPLED_MATRICES))]


def count_zeros(original: np.ndarray, packed: Matrix, rewritten: np.ndarray | None = None) -> tuple[int, int]:
    """Count the original's zeros, and those that are kept. `rewritten` is the matrix that was fitted."""
    zeros = widen(original) == 0
    fitted_zeros = zeros if rewritten is None else widen(rewritten) == 0
    return int(zeros.sum()), int((packed.decode()[fitted_zeros] == 0).sum())


def warn_of_lost_zeros(model: str, recipe: str, counts: Iterable[tuple[int, int]]) -> None:
    zeros, kept = np.sum([(0, 0), *counts], axis=0)
    if kept < zeros:
        warnings.warn(
            f"{model} is pruned, and {recipe} gives about {max(0.01, 1 - kept / zeros):.0%} of its zeros other "
            "values, so the result is no longer as sparse. The recipes lossless, nf4 and nvfp4 keep every zero.",
            TautWarning,
            stacklevel=3,
        )
