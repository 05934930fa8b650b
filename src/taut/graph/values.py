"""Name what a step reads and writes: values in buffers, and matrices in a checkpoint."""

from dataclasses import dataclass, replace
from typing import Literal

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

    @property
    def tensor(self) -> str:
        return self.stack.tensor if self.stack else f"{self.name}.weight"
