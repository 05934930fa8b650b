"""Compress a matrix without changing any weight."""

from dataclasses import dataclass

import numpy as np

from taut.fit.method import Method, Site
from taut.formats.dense import DenseMatrix
from taut.formats.lossless import ArchivedMatrix, LosslessMatrix
from taut.formats.matrix import Matrix
from taut.store.dtypes import BF16


@dataclass(frozen=True)
class Lossless(Method):
    """Lossless coding of BF16 weights. A matrix of another type, or one that does not shrink, is kept as it is."""

    archive: bool = False

    def __str__(self) -> str:
        return "their original bits"

    @property
    def allows_look_up(self) -> bool:
        return True

    @property
    def is_exact(self) -> bool:
        return True

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        raw = DenseMatrix.of(weights)
        if weights.dtype != BF16:
            return raw
        packed = (ArchivedMatrix if self.archive else LosslessMatrix).of(weights, site.device.threads)
        return packed if packed.nbytes < raw.nbytes else raw
