"""Find a model's tensors under the names that its plan uses."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from taut.errors import ModelError
from taut.formats.dense import DenseMatrix
from taut.formats.matrix import Matrix
from taut.graph.lazy_matrices import LazyMatrices
from taut.graph.values import Linear
from taut.store.checkpoint import Checkpoint
from taut.store.dtypes import FLOATS, same_bits, widen
from taut.store.text import FETCH_AGAIN

# A multimodal wrapper stores its text model under one of these. The second also goes before the head.
WRAPPER_PREFIXES = ("model.language_model.", "language_model.")


def wrapped_name(name: str, prefix: str) -> str:
    if prefix.startswith("model."):
        return prefix + name.removeprefix("model.") if name.startswith("model.") else name
    return prefix + name


def unwrapped_name(stored: str) -> str:
    """Return the name that a tensor or a matrix of a wrapper has in the text model alone."""
    if stored.startswith(WRAPPER_PREFIXES[0]):
        return "model." + stored.removeprefix(WRAPPER_PREFIXES[0])
    return stored.removeprefix(WRAPPER_PREFIXES[1])


class Weights:
    """These are a checkpoint's tensors under their stored names, and packed matrices under the names of the plan."""

    def __init__(self, checkpoint: Checkpoint, packed: Mapping[str, Matrix] | None = None) -> None:
        self.checkpoint = checkpoint
        self.packed: Mapping[str, Matrix] = {} if packed is None else packed

    def release(self) -> None:
        """Give back the memory of all that has been read. It is read again when it is next needed."""
        self.checkpoint.release()
        if isinstance(self.packed, LazyMatrices):
            self.packed.release()

    def stored_name(self, name: str) -> str:
        """Return the checkpoint's name for a tensor that a plan names as a text-only model with a head does."""
        if name in self.checkpoint.tensors:
            return name
        # A model saved without its head drops the first word: "h.0.ln_1" for "transformer.h.0.ln_1".
        headless = name.partition(".")[2]
        spellings = (*(wrapped_name(name, prefix) for prefix in WRAPPER_PREFIXES), f"language_model.{headless}")
        return next((each for each in spellings if each in self.checkpoint.tensors), headless)

    def published_name(self, name: str) -> str:
        """Return a plan's name for a tensor or a matrix with the prefix that it has in a wrapper's checkpoint."""
        return wrapped_name(name, self._wrapper_prefix) if self._wrapper_prefix else name

    @cached_property
    def _wrapper_prefix(self) -> str | None:
        names = self.checkpoint.tensors
        return next((prefix for prefix in WRAPPER_PREFIXES if any(name.startswith(prefix) for name in names)), None)

    def _find(self, name: str) -> np.ndarray | None:
        return self.checkpoint.tensors.get(self.stored_name(name))

    def has_matrix(self, name: str) -> bool:
        return name in self.packed or self._find(f"{name}.weight") is not None

    def has_stack(self, tensor: str) -> bool:
        return f"{tensor.removesuffix('.weight')}.0" in self.packed or self._find(tensor) is not None

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        found = self._find(name)
        return None if found is None else found.shape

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
        """Return a matrix's floats as [output][input]. An uncompressed one is not copied."""
        if linear.name in self.packed:
            from taut.formats.decoding import decoded

            return decoded(self.matrix(linear))
        return linear.cut_from(self.tensor(linear.tensor, *linear.shape))

    def matrix(self, linear: Linear) -> Matrix:
        if packed := self.packed.get(linear.name):
            self._check_shape(linear.name, (packed.outputs, packed.inputs), (linear.outputs, linear.inputs))
            return packed
        return DenseMatrix.of(self.dense(linear))

    def vector(self, name: str, size: int) -> np.ndarray:
        return widen(self.tensor(name, size))

    def bias(self, linear: Linear) -> np.ndarray | None:
        if not linear.bias:
            return None
        name, shape = linear.bias_tensor
        stored = self.tensor(name, *shape)
        return widen(stored[linear.stack.index] if linear.stack else stored)
