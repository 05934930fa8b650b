"""A GPU whose every buffer is guarded: the interpreter under TRITON_INTERPRET=1, and otherwise a real one."""

import dataclasses

import numpy as np
import pytest
import torch
import triton
from triton.runtime import interpreter

from taut.kernels.triton.gpu import Gpu
from taut.kernels.triton.launcher import Launcher

CANARY_BYTES, CANARY = 256, 0xA5


def mend_interpreter():
    """Triton 3.6 bounds a loop by int(array), which NumPy 2.4 refuses. It also spends half of its time on patching
    its language again at every inner call, and on checks for overflow whose results it drops."""
    patch_tensor, patch_language, patched = interpreter._patch_lang_tensor, interpreter._patch_lang, set()

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def call(self, *arguments, **named):
        if self.fn.__module__.startswith("triton.") and self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            patch_language(self.fn)
        return self.rewrite()(*arguments, **named)

    def start(function):
        patched.clear()
        return patch_language(function)

    interpreter._patch_lang_tensor, interpreter._patch_lang = patch_index_too, start
    interpreter.InterpretedFunction.__call__ = call
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


if triton.__version__.startswith("3.6."):
    mend_interpreter()


class GuardedLauncher(Launcher):
    """New tensors hold NaN, and lie between canaries."""

    def __init__(self):
        super().__init__(torch.device("cpu" if triton.knobs.runtime.interpret else "cuda"))
        self.guarded, self.bounds = [], np.zeros((2, 0), np.uint64)

    def empty(self, *shape, dtype=torch.float32):
        size = int(np.prod(shape)) * dtype.itemsize
        self.guarded.append(torch.full((size + 2 * CANARY_BYTES,), CANARY, dtype=torch.uint8, device=self.place))
        return self.guarded[-1][CANARY_BYTES:-CANARY_BYTES].fill_(0xFF).view(dtype).view(shape)

    def launch(self, kernel, grid, **arguments):
        tensors = [each for each in arguments.values() if isinstance(each, torch.Tensor) and each.numel()]
        sizes = [1 + sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True)) for t in tensors]
        spans = [(t.data_ptr(), t.data_ptr() + size * t.itemsize) for t, size in zip(tensors, sizes, strict=True)]
        self.bounds = np.array(spans, np.uint64).T
        super().launch(kernel, grid, **arguments)

    def check_access(self, pointers, mask):
        """A stray read leaves the canaries whole."""
        if (used := pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]).size:
            assert ((self.bounds[0] <= used.min()) & (used.max() < self.bounds[1])).any(), "outside every argument"

    def check_canaries(self):
        for whole in self.guarded:
            assert (whole[:CANARY_BYTES] == CANARY).all()
            assert (whole[-CANARY_BYTES:] == CANARY).all()


@pytest.fixture
def gpu(monkeypatch):
    """Also what the device "cuda" stands for."""
    launcher, builder = GuardedLauncher(), interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def checked_load(self, pointers, mask, *rest):
        launcher.check_access(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        launcher.check_access(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", checked_store)
    monkeypatch.setattr("taut.kernels.triton.gpu.open_gpu", lambda index, threads: Gpu(launcher, threads))
    yield Gpu(launcher, 1)
    launcher.check_canaries()
