"""Compiles every launch that the checks make, for two generations of GPU, and reads what came out."""

import itertools
import re
import subprocess
from functools import partial

import packed
import pytest
import torch
import triton
from gpu_checks import ALIGNED_CHECKS, CHECKS, check_attention, check_look_up, check_potential, check_product
from triton.backends.compiler import GPUTarget

from taut.graph.attention import Heads
from taut.kernels.triton.edges import NO_PAIR
from taut.kernels.triton.gpu import Gpu
from taut.kernels.triton.launcher import Launcher

# sm_86 and sm_89 run sm_80's kernels with less shared memory than an A100, so theirs is the limit.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
# Every width of the usual recipes, and one format for each other way to decode. All of them would take minutes more.
USUAL_ALIGNED = [
    *(f"aligned product, {bits} bits" for bits in range(2, 9)),
    *(f"aligned product, {name}" for name in ("stepped", "shifted 4", "4-bit pairs", "masked 4", "masked bf16")),
    *(f"aligned product, {name}" for name in ("4 bits f32", "3 bits nested", "lossless", "bf16", "fp32")),
    *(f"aligned look-up, {name}" for name in ("4 bits", "6 bits", "lossless", "trellis")),
    "aligned product, trellis",
    "aligned transform",
    "aligned decoding",
]


class AbsentDriver:
    """Takes a launch through Triton's own specializing and compiling. A device's number is its capability."""

    capability = 0

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class CompilingLauncher(Launcher):
    def __init__(self, folder):
        super().__init__(torch.device("cpu"))
        self.is_native = self.uses_tf32 = True
        self.folder, self.seen, self.faults = folder, set(), []
        self.driver = AbsentDriver()
        triton.runtime.driver.set_active(self.driver)

    def empty(self, *shape, dtype=torch.float32):
        return torch.full(shape, NO_PAIR.value if dtype == torch.int64 else 0, dtype=dtype)

    def _start(self, kernel, grid, arguments):
        assert "enable_fp_fusion" in arguments, "Triton's default depends on its release"
        assert max(grid[1:], default=0) < 1 << 16
        multiplies = kernel.__name__ in ("attend_kernel", "bands_kernel")
        multiplies = multiplies or (arguments.get("pairs_each") and arguments["x"] is not None)
        for self.driver.capability in SHARED_BYTES:
            compiled, capability = kernel.warmup(grid=grid, **arguments), self.driver.capability
            if compiled.hash not in self.seen:
                self.seen.add(compiled.hash)
                faults = self.inspect(compiled, capability, multiplies)
                self.faults += [f"{kernel.__name__}, sm_{capability}: {fault}" for fault in faults]

    def inspect(self, compiled, capability, multiplies):
        (cubin := self.folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin], text=True)
        if stack := int(re.search(r"STACK:(\d+)", usage)[1]):
            yield f"spills {stack} bytes"
        if compiled.metadata.shared > SHARED_BYTES[capability]:
            yield f"takes {compiled.metadata.shared} bytes of shared memory"
        if multiplies and not re.search(r"mma\.sync|wgmma\.mma_async", compiled.asm["ptx"]):
            yield "leaves the tensor cores unused"


def further_checks():
    """Those that differ from the usual ones only in a constant."""
    for bits in range(1, 9):
        for group in (32, 64, 128):
            for check in (check_product, check_look_up):
                make = partial(packed.random_grouped, bits=bits, group=group)
                name = f"{check.__name__}, {bits} bits in groups of {group}"
                yield name, partial(check, make=make)
                yield f"aligned {name}", partial(check, make=make, aligned=True)
    for size in (16, 32, 64, 80, 96, 128, 256, 512):
        for encoding in ("f16", "q8", "q4"):
            settings = {"heads": Heads(2, 1, size), "rotary": size, "window": None, "encoding": encoding}
            yield f"attention, {encoding}, {size}", partial(check_attention, **settings)
    for latent, encoding in itertools.product((256, 512), ("f16", "q8", "q4")):
        settings = {"heads": Heads(2, 1, 64, latent), "rotary": 64, "window": None, "encoding": encoding}
        yield f"latent attention, {encoding}, {latent}", partial(check_attention, **settings)
    for channels in (8, 16, 32, 64, 128):
        for degree in (2, 3, 4):
            yield (
                f"potential, {channels}, {degree}",
                partial(check_potential, guarded=True, channels=channels, degree=degree),
            )


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("--every-configuration"):
        checks = CHECKS | ALIGNED_CHECKS | dict(further_checks())
    else:
        checks = CHECKS | {name: ALIGNED_CHECKS[name] for name in USUAL_ALIGNED}
    metafunc.parametrize("check", checks.values(), ids=checks)


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    return CompilingLauncher(tmp_path_factory.mktemp("cubins"))


def test_no_spills_and_tensor_cores_where_meant(launcher, check):
    launcher.faults.clear()
    assert list(check(Gpu(launcher, 1)))
    assert not launcher.faults
