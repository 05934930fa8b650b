"""Name what a step reads and writes: values in buffers, and matrices in a checkpoint."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

Role = Literal[
    "embedding",
    "position",
    "query",
    "key",
    "value",
    "qkv",
    "output",
    "gate",
    "up",
    "down",
    "skip",
    "head",
    "router",
    "other",
]


@dataclass(frozen=True)
class Value:
    """A value is some columns of a buffer that has a row for each token. One step writes a buffer, once."""

    buffer: int
    width: int
    offset: int = 0

    def columns(self, start: int, width: int) -> "Value":
        return replace(self, offset=self.offset + start, width=width)

    def split(self, *widths: int) -> list["Value"]:
        return [self.columns(sum(widths[:index]), width) for index, width in enumerate(widths)]


@dataclass(frozen=True)
class Stack:
    """A stack is a tensor that holds one matrix for each expert. `index` picks one of them."""

    tensor: str
    count: int
    index: int


@dataclass(frozen=True)
class Band:
    """A band is a run of the rows of a taller tensor, from the row `first` on."""

    tensor: str
    rows: int  # The whole tensor has this many.
    first: int


@dataclass(frozen=True)
class Linear:
    """A linear layer has a name, a role and a shape. `Weights` finds its numbers."""

    name: str  # This is the checkpoint's name without ".weight". In a stack, the index follows it.
    role: Role
    outputs: int
    inputs: int
    bias: bool = False
    transposed: bool = False  # The checkpoint stores it as [input][output].
    sections: int = 1  # A fused gate and up projection has two, each with a row for every channel of the MLP.
    stack: Stack | None = None
    band: Band | None = None

    @property
    def layer(self) -> int | None:
        """Return the number of the model's layer that the matrix belongs to, or None for one outside the layers."""
        found = re.search(r"\.(\d+)\.", self.name)
        return int(found[1]) if found else None

    @property
    def tensor(self) -> str:
        holder = self.stack or self.band
        return holder.tensor if holder else f"{self.name}.weight"

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the tensor that holds the matrix in a checkpoint."""
        own = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        if self.stack:
            return self.stack.count, *own
        return (self.band.rows, own[1]) if self.band else own

    def cut_from(self, stored: np.ndarray) -> np.ndarray:
        """Return the matrix as [output][input], without a copy, from the tensor that holds it."""
        if self.stack:
            stored = stored[self.stack.index]
        elif self.band:
            stored = stored[self.band.first :][: self.inputs if self.transposed else self.outputs]
        return stored.T if self.transposed else stored

    @property
    def bias_tensor(self) -> tuple[str, tuple[int, ...]]:
        """Return the name and the shape of the tensor that holds the bias."""
        if self.stack:
            return f"{self.stack.tensor}_bias", (self.stack.count, self.outputs)
        return f"{self.name}.bias", (self.outputs,)

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {self.tensor: self.shape} | (dict([self.bias_tensor]) if self.bias else {})
