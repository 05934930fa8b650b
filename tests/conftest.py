# ruff: noqa: E402
import gc
import os
import shutil
import sys
from dataclasses import replace

# These settings save most of the suite's CPU time. Libraries read them on import, and subprocesses inherit them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # An idle thread that spins takes the other worker's core.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # More only slow tiny products. Compression sets its own number.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each process would compile PyTorch's sources again.
sys.dont_write_bytecode = False
gc.set_threshold(50_000)  # The default scans the libraries' objects over and over.

import hypothesis
import potentials
import pytest
import tiny
import torch
from emulation import EMULATED, ONLY_ADD_INT8, EmulatedCpu

import taut
from taut.fit import low_bit_activations
from taut.kernels.cpu import Cpu, supported_tiers
from taut.lm.compression.effort import EFFORTS
from taut.lm.generate.draft_policy import DraftPolicy
from taut.lm.generate.pacing import CHUNK_ROWS, Pace, Pacer
from taut.lm.generate.step_times import StepTimes

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")

# When two threads make MKL's first call of a function, one may get only 11 bits (pytorch/pytorch#188792). The twins
# would then be wrong, so one thread makes those calls here.
for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf):
    for dtype in (torch.float32, torch.float64):
        function(torch.ones(1, dtype=dtype))


def pytest_addoption(parser):
    parser.addoption("--hub", action="store_true", help="also run the tests that download real models")
    parser.addoption("--slow", action="store_true", help="also run the tests that take half a minute or more")
    parser.addoption("--emulate", action="append", choices=EMULATED, help="run the kernel tests on this CPU instead")
    parser.addoption("--sanitized", action="append", metavar="SANITIZER:TIER", help="or in a sanitized build")
    parser.addoption("--wine", action="append", metavar="TIER", help="or in the build for Windows, under Wine")
    parser.addoption("--every-configuration", action="store_true", help="compile every width in every group size")
    parser.addoption("--fuzz", type=int, default=25, metavar="N", help="damaged copies of each file")
    parser.addoption("--llama-cpp", metavar="DIR", help="also run GGUF files in the llama-perplexity that is there")


def stand_ins(config):
    under_wine = [f"wine:{tier}" for tier in config.getoption("--wine") or []]
    return config.getoption("--emulate") or config.getoption("--sanitized") or under_wine


def pytest_collection_modifyitems(config, items):
    if stand_ins(config):
        config.hook.pytest_deselected(items=[item for item in items if "cpu" not in item.fixturenames])
        items[:] = [item for item in items if "cpu" in item.fixturenames]
    for item in items:
        for marker in ("hub", "slow"):
            if item.get_closest_marker(marker) and not config.getoption(marker):
                item.add_marker(pytest.mark.skip(reason=f"pass --{marker}"))


def pytest_collection_finish():
    gc.freeze()  # What has been imported stays, so no collection needs to scan it.


def pytest_generate_tests(metafunc):
    if "cpu" in metafunc.fixturenames:
        names = stand_ins(metafunc.config) or supported_tiers()
        if metafunc.definition.nodeid.startswith("tests/potential/"):
            names = [name for name in names if name not in ONLY_ADD_INT8]
        metafunc.parametrize("cpu", names, indirect=True, scope="session")


@pytest.fixture(scope="session")
def cpu(request):
    """Yield a device for each tier that was built and that this CPU runs."""
    if not stand_ins(request.config):
        yield Cpu(request.param, 2)
        return
    emulated = EmulatedCpu.named(request.param)
    yield emulated
    emulated.close()


@pytest.fixture(scope="session", autouse=True)
def timed_arithmetic_ratio():
    """Pin the ratio that gives w4a4 its group size, since it varies with the CPU and its load. Yield the real one."""
    timed = low_bit_activations.measured_ratio
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(low_bit_activations, "measured_ratio", lambda _: 2.0)  # It gives groups of 64.
        yield timed


@pytest.fixture(scope="session", autouse=True)
def untimed_steps():
    """Keep the scheduler from learning times, so that its batches do not vary with the machine's load.

    Yield the methods that were replaced.
    """
    methods = [(StepTimes, "record"), (DraftPolicy, "record_drafting"), (DraftPolicy, "end_step")]
    fixed = dict.fromkeys([*methods, (Pacer, "needs_gap")]) | {(Pacer, "choose"): Pace(CHUNK_ROWS)}
    real = {(owner, name): getattr(owner, name) for owner, name in fixed}
    with pytest.MonkeyPatch.context() as patch:
        for (owner, name), result in fixed.items():
            patch.setattr(owner, name, lambda *_, result=result: result)
        yield real


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    """Keep the tests away from the user's model store and chat history."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TAUT_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def timed(untimed_steps, monkeypatch):
    for (owner, name), method in untimed_steps.items():
        monkeypatch.setattr(owner, name, method)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Give the test a cache folder of its own, and return where GGUF files are repacked."""
    monkeypatch.setenv("TAUT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "gguf"


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """Save a tiny Llama with a tokenizer and a chat template. A test that changes it takes a `copy` first."""
    return tiny.save(tiny.build(), tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="session")
def compressed(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")
    taut.compress(original, folder)
    return folder


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """Compress a tiny Llama with a context of 1,024, a template with tools, and the files for Palu and KVTC."""
    source, folder = tmp_path_factory.mktemp("long"), tmp_path_factory.mktemp("served") / "tiny"
    tiny.save(tiny.build(max_position_embeddings=1024), source)
    tiny.save_tokenizer(source, template=tiny.TOOLS_TEMPLATE)
    (source / "text").write_text(tiny.PROSE * 4)
    taut.compress(source, folder, kv=["palu", "kvtc"], calibration=source / "text")
    return folder


@pytest.fixture(scope="session")
def potential(tmp_path_factory):
    """Save a random Nano potential for Cu, Ni and O."""
    return potentials.save(potentials.random_model(), tmp_path_factory.mktemp("potential") / "nano")


@pytest.fixture
def copy(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / f"copy of {folder.name}")


@pytest.fixture
def short_sampled_text(monkeypatch):
    """Make `taut.compress` sample a quarter of its usual calibration text. Do not use it to judge accuracy."""
    monkeypatch.setitem(EFFORTS, "normal", replace(EFFORTS["normal"], sampled_chunks=8, gradient_texts=2))
