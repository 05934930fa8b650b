"""Decide where tensors live and how a kernel starts. Tests replace this to guard buffers or only to compile."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INTERPRETED_PROCESSORS = 2
# Given no limit, ptxas may choose to spill a few bytes so that one more program fits on a processor.
ALL_REGISTERS = {"maxnreg": 255}


class Launcher:
    def __init__(self, place: torch.device) -> None:
        self.place, self.is_real = place, place.type == "cuda"
        # The interpreter gets bf16 arithmetic and inline assembly wrong, so it runs kernels without them.
        self.is_native = self.is_real
        # Tensor cores drop the low bits of a float32 operand, so kernels round it first. The interpreter keeps them.
        self.uses_tf32 = self.is_real
        self.processors = (
            torch.cuda.get_device_properties(place).multi_processor_count if self.is_real else _INTERPRETED_PROCESSORS
        )
        self._lock = threading.RLock()
        self._capture_stream: Any = torch.cuda.Stream(place) if self.is_real else None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Admit one thread at a time, since a capture must see no other work, and set aside its torch settings."""
        with self._lock, contextlib.ExitStack() as settings:
            for setting in (torch.inference_mode, torch.set_grad_enabled, torch.autograd.set_multithreading_enabled):
                settings.enter_context(setting(False))
            settings.enter_context(torch.autocast(self.place.type, enabled=False))
            settings.enter_context(torch.cuda.device(self.place) if self.is_real else np.errstate(all="ignore"))
            # With TF32, forces would keep three digits. A setting that is left at "none" reads as the one before it,
            # so going through them in this order changes only those that the caller has set.
            levels: list[Any] = [torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul]
            for level in levels:
                if level.fp32_precision == "tf32":
                    level.fp32_precision = "ieee"
                    settings.callback(setattr, level, "fp32_precision", "tf32")
            try:
                yield
            except torch.OutOfMemoryError:
                raise MemoryError("The GPU is out of memory.") from None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def upload(self, array: np.ndarray) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # A mapped file is read-only, and is only read.
            source = torch.from_numpy(np.require(array, requirements=["C", "A"]))
        return self.empty(*source.shape, dtype=source.dtype).copy_(source)

    def launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        """Start a kernel. Multiplies and adds are fused unless the caller says otherwise, whatever Triton's default."""
        if all(grid):
            self._start(kernel, grid, {"enable_fp_fusion": True} | getattr(kernel, "launch_options", {}) | arguments)

    def _start(self, kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        kernel[grid](**arguments)

    def new_pool(self) -> Any:
        """Return memory that several graphs share. Each result must then be read before the next replay."""
        return torch.cuda.graph_pool_handle() if self.is_real else None

    def capture(self, work: Callable[[], Tensor], pool: Any = None) -> Callable[[], Tensor]:
        """Capture `work` as a graph. It may depend only on tensors that stay in place, and must be safe to repeat."""
        if not self.is_real:
            return work
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            work()  # Compiles the kernels and readies cuBLAS, which cannot be done during a capture.
        torch.cuda.current_stream().wait_stream(self._capture_stream)
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Freeing another graph would end the capture.
        try:
            with torch.cuda.graph(graph, pool, self._capture_stream, capture_error_mode="thread_local"):
                result = work()
        finally:
            if collects:
                gc.enable()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def wait(self) -> None:
        if self.is_real:
            torch.cuda.synchronize(self.place)


def download(tensor: Tensor, array: np.ndarray) -> None:
    torch.from_numpy(array).copy_(tensor.reshape(array.shape))
