"""Find a model's tensors under the names that its plan uses."""

import numpy as np

from taut.errors import ModelError
from taut.formats.dense import DenseMatrix
from taut.formats.matrix import Matrix
from taut.graph.values import Linear
from taut.store.checkpoint import Checkpoint
from taut.store.dtypes import FLOATS, same_bits, widen
from taut.store.text import FETCH_AGAIN


class Weights:
    def __init__(self, checkpoint: Checkpoint, packed: dict[str, Matrix] | None = None) -> None:
        self.checkpoint = checkpoint
        self.packed = packed or {}

    def stored_name(self, name: str) -> str:
        # A model saved without its head drops the prefix: "h.0.ln_1" for "transformer.h.0.ln_1".
        return name if name in self.checkpoint.tensors else name.partition(".")[2]

    def _find(self, name: str) -> np.ndarray | None:
        return self.checkpoint.tensors.get(self.stored_name(name))

    def has_matrix(self, name: str) -> bool:
        return name in self.packed or self._find(f"{name}.weight") is not None

    def has_stack(self, tensor: str) -> bool:
        return f"{tensor.removesuffix('.weight')}.0" in self.packed or self._find(tensor) is not None

    def same_matrix(self, first: str, second: str) -> bool:
        left, right = self._find(f"{first}.weight"), self._find(f"{second}.weight")
        same = left is not None and right is not None and same_bits(left, right)
        self.checkpoint.release()
        return same

    def tensor(self, name: str, *shape: int) -> np.ndarray:
        """Return a float tensor in the type that it is stored in."""
        found = self._find(name)
        if found is None:
            raise ModelError(f"{self.checkpoint.entry} lacks {name}, which config.json calls for. {FETCH_AGAIN}")
        if found.dtype not in FLOATS:
            raise ModelError(
                f"{self.checkpoint.entry} stores {name} as {found.dtype}, so it is already quantized. "
                "Use the original BF16, fp16 or fp32 weights."
            )
        self._check_shape(name, found.shape, shape)
        return found

    def _check_shape(self, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if found != expected:
            raise ModelError(
                f"{self.checkpoint.entry} has {name} with shape {found}, where config.json implies {expected}. "
                "Use the config.json that came with these weights."
            )

    def dense(self, linear: Linear) -> np.ndarray:
        """Return an uncompressed matrix as [output][input], without a copy."""
        if stack := linear.stack:
            return np.asarray(self.tensor(stack.tensor, stack.count, linear.outputs, linear.inputs)[stack.index])
        if linear.transposed:
            return self.tensor(linear.tensor, linear.inputs, linear.outputs).T
        return self.tensor(linear.tensor, linear.outputs, linear.inputs)

    def matrix(self, linear: Linear) -> Matrix:
        if packed := self.packed.get(linear.name):
            self._check_shape(linear.name, (packed.outputs, packed.inputs), (linear.outputs, linear.inputs))
            return packed
        return DenseMatrix.of(self.dense(linear))

    def vector(self, name: str, size: int) -> np.ndarray:
        return widen(self.tensor(name, size))

    def bias(self, linear: Linear) -> np.ndarray | None:
        return self.vector(f"{linear.name}.bias", linear.outputs) if linear.bias else None
