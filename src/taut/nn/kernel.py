"""A packed matrix that multiplies tensors, and the custom ops through which autograd and torch.compile reach it."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from taut.errors import InputError, TautError
from taut.formats.composite import Composite
from taut.formats.lossless import ArchivedMatrix
from taut.formats.masked import ListedMatrix
from taut.formats.matrix import Matrix
from taut.graph.lowering import lower_mapping, product_plan
from taut.graph.plan import Linear, Plan
from taut.graph.weights import Weights
from taut.kernels.choice import choose_device
from taut.kernels.cpu import Cpu, choose_cpu
from taut.lm.generate.engine import Executor, Feed
from taut.store.checkpoint import Checkpoint
from taut.system.libraries import function_address

_SLAB_WEIGHTS = 1 << 21  # Decoded at a time for a gradient.
# The ops check ids and upload weights, so a CUDA graph must leave them out. Older releases have no tag for that.
_OP_SETTINGS: dict[str, Any] = {"mutates_args": ()}
if hasattr(torch.Tag, "cudagraph_unsafe") and "tags" in inspect.signature(torch.library.custom_op).parameters:
    _OP_SETTINGS["tags"] = (torch.Tag.cudagraph_unsafe,)
_handles = itertools.count()
# An op's arguments cannot be Python objects, so it names its matrix by a number.
_kernels: "weakref.WeakValueDictionary[int, Kernel]" = weakref.WeakValueDictionary()


@functools.cache
def torch_team() -> int:
    """The address of GOMP_parallel in torch's OpenMP runtime, or 0. Our own threads would fight with its idle ones."""
    return function_address(Path(torch.__file__).parent / "lib", "torch_cpu", "GOMP_parallel")


def torch_cpu() -> Cpu:
    return choose_cpu(torch.get_num_threads(), torch_team())


def gpu_of(tensor: torch.Tensor) -> Any:
    """None for a tensor that is not on one."""
    return choose_device(tensor.device, torch.get_num_threads()) if tensor.is_cuda else None


class Kernel:
    """Immutable, so copies of a module share it. Any thread may call it. A GPU gets it with its first input."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix.to_lossless(torch.get_num_threads()) if isinstance(matrix, ArchivedMatrix) else matrix
        self.outputs, self.inputs, self.handle = matrix.outputs, matrix.inputs, next(_handles)
        self._linear = Linear("weight", "other", matrix.outputs, matrix.inputs)
        self._weights = Weights(Checkpoint(Path("PackedLinear")), {"weight": self.matrix})
        self._maps: dict[int, Callable[[np.ndarray, np.ndarray, np.ndarray | None], None]] = {}
        self._tables: dict[int, Executor] = {}
        self._programs: dict[object, Any] = {}
        _kernels[self.handle] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.matrix,)

    def __deepcopy__(self, _: object) -> "Kernel":
        return self

    @property
    def allows_look_up(self) -> bool:
        return not isinstance(self.matrix, Composite | ListedMatrix)

    def _program_on(self, gpu: Any) -> Any:
        from taut.kernels.triton.executor import Program

        if gpu.launcher not in self._programs:
            records = lower_mapping(product_plan(self._linear), self._weights, gpu.threads)
            self._programs[gpu.launcher] = Program(gpu.launcher, records)
        return self._programs[gpu.launcher]

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if not ((x.is_cpu or x.is_cuda) and x.is_floating_point() and x.ndim and x.shape[-1] == self.inputs):
            raise InputError(
                f"A packed layer got {x.dtype} of shape {tuple(x.shape)} on {x.device}; expected floats on the CPU "
                f"or a GPU, with {self.inputs} in the last dimension. Check the input."
            )
        if gpu := gpu_of(x):
            rows: torch.Tensor = self._program_on(gpu).map(x.detach().reshape(-1, self.inputs).float().contiguous())
            return (rows if bias is None else rows + bias.detach()).reshape(*x.shape[:-1], self.outputs).to(x.dtype)
        if (run := self._maps.get(threads := torch.get_num_threads())) is None:
            run = torch_cpu().compile_map(lower_mapping(product_plan(self._linear), self._weights, threads))
            self._maps[threads] = run
        result = torch.empty((*x.shape[:-1], self.outputs), dtype=torch.float32, device="cpu")
        run(_floats(x), result.numpy(), None if bias is None else _floats(bias))
        return result if x.dtype == torch.float32 else result.to(x.dtype)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        if ids.dtype not in (torch.int32, torch.int64):
            raise InputError(f"A packed embedding got {ids.dtype}; expected int32 or int64. Give it token ids.")
        listed = ids.reshape(-1).tolist()
        if listed and not 0 <= min(listed) <= max(listed) < self.outputs:
            raise IndexError(f"A packed embedding of {self.outputs} rows got ids from {min(listed)} to {max(listed)}.")
        if gpu := gpu_of(ids):
            with gpu.launcher.working():
                found: torch.Tensor = self._program_on(gpu).matrices[0].look_up(ids.int().reshape(-1).contiguous())
            return found.reshape(*ids.shape, self.inputs).contiguous()
        if (table := self._tables.get(threads := torch.get_num_threads())) is None:
            (plan := Plan()).embed(self._linear)
            table = self._tables[threads] = Executor(plan.steps, self._weights, torch_cpu(), [], [plan.result])
        rows = torch.empty((len(listed), self.inputs), dtype=torch.float32, device="cpu")
        table.run([Feed(table.new_sequence(), listed, len(listed))], [], [rows.numpy()])
        return rows.reshape(*ids.shape, self.inputs)

    def decode(self, place: torch.device) -> torch.Tensor:
        if self.allows_look_up:
            return self.look_up(torch.arange(self.outputs, device=place))
        return torch.tensor(self.matrix.decode(), device=place)

    def multiply_back(self, gradient: torch.Tensor) -> torch.Tensor:
        """gradient W. Rounding the inputs counts as the identity."""
        rows = gradient.reshape(-1, self.outputs).float()
        if not self.allows_look_up:
            total = rows @ self.decode(rows.device)
        else:
            total, step = rows.new_zeros(len(rows), self.inputs), max(64, _SLAB_WEIGHTS // self.inputs)
            for ids in torch.arange(self.outputs, device=rows.device).split(step):
                total.addmm_(rows[:, int(ids[0]) :][:, :step], self.look_up(ids))
        return total.reshape(*gradient.shape[:-1], self.inputs).to(gradient.dtype)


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
    return _find(handle).multiply_back(gradient)


@torch.library.custom_op("taut::embedding", **_OP_SETTINGS)
def _embedding(ids: torch.Tensor, handle: int, width: int) -> torch.Tensor:
    return _find(handle).look_up(ids)


_linear.register_fake(lambda x, bias, handle, outputs: x.new_empty((*x.shape[:-1], outputs)))
_linear_backward.register_fake(lambda gradient, handle, inputs: gradient.new_empty((*gradient.shape[:-1], inputs)))
_embedding.register_fake(lambda ids, handle, width: ids.new_empty((*ids.shape, width), dtype=torch.float32))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, _, ctx.handle, _ = inputs
    ctx.inputs = x.shape[-1]
    ctx.kernel = (
        _kernels.get(ctx.handle) if type(ctx.handle) is int else None
    )  # Keeps it alive until the backward pass.


def _pass_back(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    of_input = _linear_backward(gradient, ctx.handle, ctx.inputs) if ctx.needs_input_grad[0] else None
    of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
    return of_input, of_bias, None, None


_linear.register_autograd(_pass_back, setup_context=_remember)


def linear(x: torch.Tensor, kernel: Kernel, bias: torch.Tensor | None) -> torch.Tensor:
    """Where nothing watches, it skips the dispatcher, which takes as long as a small product."""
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
