"""Open the device that a user names. A GPU is used only when it is asked for."""

import re

from taut.errors import InputError, TautError
from taut.extras import require_extra
from taut.kernels.cpu import choose_cpu
from taut.kernels.device import Device, choose_threads


def choose_device(name: object, threads: int | None = None) -> Device:
    """Return the device for "cpu", "cuda", "cuda:N" or a torch.device."""
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", str(name).strip().lower())):
        raise InputError(f"The device is {name!r:.40}; give cpu, cuda, or cuda:N for one of several GPUs.")
    if match[0] == "cpu":
        return choose_cpu(threads)
    require_extra("gpu", f"The device {match[0]}", "torch", "triton")
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        raise TautError(
            f"Triton is {triton.__version__}, and taut needs 3.6, which comes with PyTorch 2.10. "
            "Run `pip install -U 'taut[gpu]'`."
        )
    from taut.kernels.triton.gpu import open_gpu

    return open_gpu(int(match[1] or 0), choose_threads(threads))
