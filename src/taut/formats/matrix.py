"""Define what every format of a matrix provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from taut.interrupts import interruptible
from taut.store.dtypes import dtype_name, narrow

MAX_EXTENT = 1 << 24
# Each class that can be stored enters itself here, under the name that files give its layout.
LAYOUTS: dict[str, type["Matrix"]] = {}


@dataclass(frozen=True)
class NativeForm:
    """The fields of a matrix record. The storage of this name, in csrc/linear_*/kernels, checks and reads them."""

    storage: str
    arrays: dict[str, np.ndarray]
    numbers: dict[str, float] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    tables: Sequence[np.ndarray] = ()  # Holds up to two tables of levels, each of at most 256 bytes.


@dataclass(frozen=True, eq=False)
class Matrix(ABC):
    """A linear map from `inputs` numbers to `outputs`. The constructor raises ValueError unless its fields agree."""

    outputs: int
    inputs: int

    def __init_subclass__(cls, layout: str | None = None) -> None:
        if layout and LAYOUTS.setdefault(layout, cls) is not cls:
            raise TypeError(f"{LAYOUTS[layout].__name__} already has the layout {layout}")

    def __post_init__(self) -> None:
        if not (0 < self.outputs <= MAX_EXTENT and 0 < self.inputs <= MAX_EXTENT):
            raise ValueError(f"the shape {self.outputs} x {self.inputs}")
        self.check()

    @abstractmethod
    def check(self) -> None:
        """Raise ValueError, naming what was found, unless the fields agree. They may come from a damaged file."""

    @property
    @abstractmethod
    def label(self) -> str:
        """Name the format in a few words."""

    @abstractmethod
    def decode(self) -> np.ndarray:
        """Return the weights as float32 [output][input]."""

    def multiply(self, rows: np.ndarray) -> np.ndarray:
        """Multiply rows as the kernels' twin, rounding the inputs where the kernels do."""
        return np.asarray(rows @ self.decode().T)

    def native_form(self) -> NativeForm:
        """Describe this matrix to the CPU kernels."""
        raise ValueError(f"no single kernel reads {self.label}")

    def follow(self, later: np.ndarray) -> np.ndarray:
        """Return the map that applies this one and then `later`."""
        return np.asarray(later @ self.decode())

    @interruptible
    def export(self, dtype: np.dtype[Any]) -> np.ndarray:
        """Return the weights as a checkpoint holds them. An exact format keeps its own type, and every bit."""
        return narrow(self.decode(), dtype)

    @property
    def exact_dtype(self) -> np.dtype[Any] | None:
        """Return the type in which this matrix is exported without rounding, if it has one of its own."""
        return None

    def leaves(self) -> Iterator["Matrix"]:
        yield self

    @property
    def nbytes(self) -> int:
        values = (getattr(leaf, own.name) for leaf in self.leaves() for own in fields(leaf))
        return sum(value.nbytes for value in values if isinstance(value, np.ndarray))

    def expect(self, name: str, dtype: Any, *shape: int | None) -> None:
        """Check the type and shape of the array in a field. None allows any length."""
        found = getattr(self, name)
        fits = found.ndim == len(shape) and all(
            size in (None, got) for size, got in zip(shape, found.shape, strict=True)
        )
        if found.dtype != dtype or not fits or not found.flags.aligned:
            raise ValueError(f"no aligned tensor {name} of type {dtype_name(np.dtype(dtype))} and shape {shape}")
