"""Where tensors live and how a kernel starts. Tests replace this, to guard the buffers or only to compile."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INTERPRETED_PROCESSORS = 2


class Launcher:
    def __init__(self, place: torch.device) -> None:
        self.place, self.is_real = place, place.type == "cuda"
        # The interpreter gets bf16 arithmetic and inline assembly wrong, so it runs kernels without them.
        self.is_native = self.is_real
        self.processors = (
            torch.cuda.get_device_properties(place).multi_processor_count if self.is_real else _INTERPRETED_PROCESSORS
        )
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """For one thread at a time, since a capture must see no other work."""
        with self._lock, torch.inference_mode(False), torch.no_grad(), torch.autocast(self.place.type, enabled=False):
            try:
                with torch.cuda.device(self.place) if self.is_real else np.errstate(all="ignore"):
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
        if all(grid):
            kernel[grid](**arguments)

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`work` may depend on nothing but tensors that stay where they are, and must be harmless to repeat."""
        if not self.is_real:
            return work
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # Compiles the kernels, which cannot be done during a capture.
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def wait(self) -> None:
        if self.is_real:
            torch.cuda.synchronize(self.place)


def download(tensor: Tensor, array: np.ndarray) -> None:
    torch.from_numpy(array).copy_(tensor.reshape(array.shape))
