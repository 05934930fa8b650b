"""Multiply tensors by a packed matrix, through custom ops that autograd and torch.compile understand."""

import functools
import inspect
import itertools
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch

from taut.errors import InputError, TautError
from taut.formats.matrix import Matrix
from taut.graph.lowering import lower_product
from taut.graph.operations import look_up, runnable
from taut.graph.packed_operator import PackedOperator, allows_look_up, check_row_indices, row_slabs
from taut.graph.steps import embed_record
from taut.graph.values import Value
from taut.kernels.choice import choose_device
from taut.kernels.cpu import Cpu, choose_cpu
from taut.system.libraries import function_address

# The ops check ids and upload weights, so a CUDA graph must leave them out. Older releases have no tag for that.
_OP_SETTINGS: dict[str, Any] = {"mutates_args": ()}
if hasattr(torch.Tag, "cudagraph_unsafe") and "tags" in inspect.signature(torch.library.custom_op).parameters:
    _OP_SETTINGS["tags"] = (torch.Tag.cudagraph_unsafe,)
_handles = itertools.count()
# An op's arguments cannot be Python objects, so it names its matrix by a number.
_kernels: "weakref.WeakValueDictionary[int, Kernel]" = weakref.WeakValueDictionary()


@functools.cache
def torch_team() -> int:
    """Return the address of torch's GOMP_parallel, or 0. Our own threads would fight with its idle ones."""
    return function_address(Path(torch.__file__).parent / "lib", "torch_cpu", "GOMP_parallel")


def torch_cpu() -> Cpu:
    return choose_cpu(torch.get_num_threads(), torch_team())


def gpu_of(tensor: torch.Tensor) -> Any:
    """Return the GPU that a tensor is on, or None."""
    return choose_device(tensor.device, torch.get_num_threads()) if tensor.is_cuda else None


class Kernel:
    """A kernel puts a packed operator in reach of tensors. A GPU gets the matrix with its first input.

    It is immutable, so copies of a module share it, and any thread may call it.
    """

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = runnable(matrix, torch.get_num_threads())
        self.outputs, self.inputs, self.handle = matrix.outputs, matrix.inputs, next(_handles)
        self._operators: dict[int, PackedOperator] = {}  # There is one for each thread count that torch has had.
        self._programs: dict[object, Any] = {}
        self._tables: dict[object, Any] = {}
        _kernels[self.handle] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.matrix,)

    def __deepcopy__(self, _: object) -> "Kernel":
        return self

    @property
    def allows_look_up(self) -> bool:
        return allows_look_up(self.matrix)

    def _on_cpu(self) -> PackedOperator:
        if (threads := torch.get_num_threads()) not in self._operators:
            self._operators[threads] = PackedOperator(self.matrix, torch_cpu())
        return self._operators[threads]

    def _on_gpu(self, gpu: Any) -> Any:
        """Return the operator's program, which takes tensors that are on the GPU already."""
        from taut.kernels.triton.executor import Program

        if gpu.launcher not in self._programs:
            self._programs[gpu.launcher] = Program(gpu.launcher, lower_product(self.matrix))
        return self._programs[gpu.launcher]

    def _table_on_gpu(self, gpu: Any) -> Any:
        """Return a table that reads the matrices of the operator's program."""
        from taut.kernels.triton.table import GpuTable

        if gpu.launcher not in self._tables:
            bound = look_up(self.matrix, embed_record(), Value(0, self.inputs))
            self._tables[gpu.launcher] = GpuTable(
                gpu.launcher, bound.record, self._on_gpu(gpu).matrices[: len(bound.matrices)]
            )
        return self._tables[gpu.launcher]

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if not ((x.is_cpu or x.is_cuda) and x.is_floating_point() and x.ndim and x.shape[-1] == self.inputs):
            raise InputError(
                f"A packed layer got {x.dtype} of shape {tuple(x.shape)} on {x.device}; expected floats on the CPU "
                f"or a GPU, with {self.inputs} in the last dimension. Check the input."
            )
        if gpu := gpu_of(x):
            rows: torch.Tensor = self._on_gpu(gpu).map(x.detach().reshape(-1, self.inputs).float().contiguous())
            return (rows if bias is None else rows + bias.detach()).reshape(*x.shape[:-1], self.outputs).to(x.dtype)
        result = torch.empty((*x.shape[:-1], self.outputs), dtype=torch.float32, device="cpu")
        self._on_cpu().multiply_into(_floats(x), result.numpy(), None if bias is None else _floats(bias))
        return result if x.dtype == torch.float32 else result.to(x.dtype)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        if ids.dtype not in (torch.int32, torch.int64):
            raise InputError(f"A packed embedding got {ids.dtype}; expected int32 or int64. Give it token ids.")
        if not (gpu := gpu_of(ids)):
            return torch.from_numpy(self._on_cpu().decode_rows(ids.numpy()))
        check_row_indices(self.matrix, ids.reshape(-1).tolist())
        with gpu.launcher.working():
            found: torch.Tensor = self._table_on_gpu(gpu).look_up(ids.int().reshape(-1).contiguous())
        return found.reshape(*ids.shape, self.inputs).contiguous()

    def decode(self, place: torch.device, rows: slice = slice(None)) -> torch.Tensor:
        if self.allows_look_up:
            return self.look_up(torch.arange(self.outputs, device=place)[rows])
        return torch.tensor(self.matrix.decode()[rows], device=place)

    def multiply_transposed(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return gradient W, the gradient of the inputs. Their rounding in the forward pass counts as the identity."""
        rows = gradient.reshape(-1, self.outputs).float()
        if gpu_of(rows):
            total = rows.new_zeros(len(rows), self.inputs)
            for slab in row_slabs(self.matrix):
                total.addmm_(rows[:, slab], self.decode(rows.device, slab))
        else:
            total = torch.from_numpy(self._on_cpu().multiply_transposed(_floats(rows), _add_product))
        return total.reshape(*gradient.shape[:-1], self.inputs).to(gradient.dtype)


def _add_product(total: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    torch.from_numpy(total).addmm_(torch.from_numpy(left), torch.from_numpy(right))


def _floats(tensor: torch.Tensor) -> np.ndarray:
    if tensor.requires_grad or tensor.dtype != torch.float32 or not tensor.is_contiguous():
        tensor = tensor.detach().float().contiguous()
    return tensor.numpy()


def _find(handle: int) -> Kernel:
    if (kernel := _kernels.get(handle)) is None:
        raise TautError(
            "This graph was traced from a packed layer that no longer exists. Trace the loaded module again."
        )
    return kernel


@torch.library.custom_op("taut::linear", **_OP_SETTINGS)
def _linear(x: torch.Tensor, bias: torch.Tensor | None, handle: int, outputs: int) -> torch.Tensor:
    return _find(handle).multiply(x, bias)


@torch.library.custom_op("taut::linear_backward", **_OP_SETTINGS)
def _linear_backward(gradient: torch.Tensor, handle: int, inputs: int) -> torch.Tensor:
    return _find(handle).multiply_transposed(gradient)


@torch.library.custom_op("taut::embedding", **_OP_SETTINGS)
def _embedding(ids: torch.Tensor, handle: int, width: int) -> torch.Tensor:
    return _find(handle).look_up(ids)


_linear.register_fake(lambda x, bias, handle, outputs: x.new_empty((*x.shape[:-1], outputs)))
_linear_backward.register_fake(lambda gradient, handle, inputs: gradient.new_empty((*gradient.shape[:-1], inputs)))
_embedding.register_fake(lambda ids, handle, width: ids.new_empty((*ids.shape, width), dtype=torch.float32))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, _, ctx.handle, _ = inputs
    ctx.inputs = x.shape[-1]
    # This keeps the kernel alive until the backward pass.
    ctx.kernel = _kernels.get(ctx.handle) if type(ctx.handle) is int else None


def _pass_back(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    of_input = _linear_backward(gradient, ctx.handle, ctx.inputs) if ctx.needs_input_grad[0] else None
    of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
    return of_input, of_bias, None, None


_linear.register_autograd(_pass_back, setup_context=_remember)


def linear(x: torch.Tensor, kernel: Kernel, bias: torch.Tensor | None) -> torch.Tensor:
    """Skip torch's dispatcher where nothing traces the call, since it takes as long as a small product."""
    if (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or type(x) is not torch.Tensor
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    ):
        return _linear(x, bias, kernel.handle, kernel.outputs)  # type: ignore[no-any-return]
    return kernel.multiply(x, bias)


def embedding(ids: torch.Tensor, kernel: Kernel) -> torch.Tensor:
    return _embedding(ids, kernel.handle, kernel.inputs)  # type: ignore[no-any-return]
