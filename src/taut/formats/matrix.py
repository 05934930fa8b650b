"""What every stored form of a matrix provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from taut.interrupts import interruptible
from taut.store.dtypes import dtype_name, narrow

MAX_EXTENT = 1 << 24


@dataclass(frozen=True, eq=False)
class Matrix(ABC):
    """A linear map from `inputs` numbers to `outputs`. The constructor raises ValueError unless its fields agree."""

    outputs: int
    inputs: int

    def __post_init__(self) -> None:
        if not (0 < self.outputs <= MAX_EXTENT and 0 < self.inputs <= MAX_EXTENT):
            raise ValueError(f"the shape {self.outputs} x {self.inputs}")
        self.check()

    @abstractmethod
    def check(self) -> None: ...

    @property
    @abstractmethod
    def label(self) -> str:
        """The format, in a few words."""

    @abstractmethod
    def decode(self) -> np.ndarray:
        """The float32 [output][input] that this stands for."""

    def multiply(self, rows: np.ndarray) -> np.ndarray:
        """The kernels' twin: it rounds the inputs where they do."""
        return np.asarray(rows @ self.decode().T)

    def follow(self, later: np.ndarray) -> np.ndarray:
        """The map that applies this one and then `later`."""
        return np.asarray(later @ self.decode())

    @interruptible
    def export(self, dtype: np.dtype[Any]) -> np.ndarray:
        """The weights as a checkpoint holds them. An exact format keeps its own type, and every bit."""
        return narrow(self.decode(), dtype)

    @property
    def exact_dtype(self) -> np.dtype[Any] | None:
        """The type in which this matrix is exported without rounding, if it has one of its own."""
        return None

    def leaves(self) -> Iterator["Matrix"]:
        yield self

    @property
    def nbytes(self) -> int:
        values = (getattr(leaf, field.name) for leaf in self.leaves() for field in fields(leaf))
        return sum(value.nbytes for value in values if isinstance(value, np.ndarray))

    def expect(self, name: str, dtype: Any, *shape: int | None) -> None:
        """Checks the array in a field; None allows any length."""
        found = getattr(self, name)
        fits = found.ndim == len(shape) and all(
            size in (None, got) for size, got in zip(shape, found.shape, strict=True)
        )
        if found.dtype != dtype or not fits or not found.flags.aligned:
            raise ValueError(f"no aligned tensor {name} of type {dtype_name(np.dtype(dtype))} and shape {shape}")
