"""Define the uncompressed matrix, which is read in place from its checkpoint."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from taut.formats.matrix import Matrix, NativeForm
from taut.interrupts import interruptible
from taut.store.dtypes import FLOATS, dtype_name, widen


@dataclass(frozen=True, eq=False)
class DenseMatrix(Matrix, layout="dense"):
    values: np.ndarray  # [output][input], at any alignment.

    @classmethod
    def of(cls, values: np.ndarray) -> "DenseMatrix":
        return cls(values.shape[0], values.shape[1], values)

    def check(self) -> None:
        if self.values.shape != (self.outputs, self.inputs) or self.values.dtype not in FLOATS:
            raise ValueError(f"values of type {dtype_name(self.values.dtype)} and shape {self.values.shape}")

    @property
    def label(self) -> str:
        return dtype_name(self.values.dtype)

    @property
    def exact_dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def native_form(self) -> NativeForm:
        values = np.require(self.values, np.float32, ["C", "A"]) if self.values.dtype == np.float64 else self.values
        return NativeForm(dtype_name(values.dtype), {"values": values})

    def decode(self) -> np.ndarray:
        return widen(self.values)

    @interruptible
    def export(self, dtype: np.dtype[Any]) -> np.ndarray:
        return self.values
