"""An uncompressed matrix, used where its checkpoint holds it."""

from dataclasses import dataclass

import numpy as np

from taut.store.dtypes import widen


@dataclass(frozen=True, eq=False)
class DenseMatrix:
    values: np.ndarray  # [output][input]; BF16, fp16 or fp32.

    @property
    def outputs(self) -> int:
        return int(self.values.shape[0])

    @property
    def inputs(self) -> int:
        return int(self.values.shape[1])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def decode(self) -> np.ndarray:
        return widen(self.values)
