"""Damaged files give a result or one clear error: no other exception, no crash, and no great use of memory."""

import io
import json
import re
import shutil
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from potentials import VECTORS

import taut
from taut.lm.exchange.export import export_model
from taut.potential import Calculator
from taut.store.folder import describe_files

GOLDEN = Path(__file__).parents[1] / "golden"
ODD_VALUES = [None, True, -1, 0, 1, 3, 2**24, 2**31, 2**70, 0.5, 1e300, "", "x", [], [1], {}, {"x": 1}]
MOST_GROWTH_KB = 200_000
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="measures memory through /proc")


def with_odd_value(value, random):
    """One value somewhere in it is replaced or removed, also within a text that is JSON."""
    if isinstance(value, str) and value.startswith('{"'):
        return json.dumps(with_odd_value(json.loads(value), random))
    if not (isinstance(value, dict | list) and value) or random.random() < 0.1:
        return ODD_VALUES[random.integers(len(ODD_VALUES))]
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = "__metadata__" if "__metadata__" in keys and random.random() < 0.7 else keys[random.integers(len(keys))]
    if random.random() < 0.1:
        del value[key]
    else:
        value[key] = with_odd_value(value[key], random)
    return value


def damaged(name, data, random):
    if name.endswith(".json"):
        return json.dumps(with_odd_value(json.loads(data), random)).encode()
    if name.endswith(".pt"):
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
            for member in old.namelist():
                own = old.read(member)
                new.writestr(member, damaged(member, own, random) if member.endswith(".pkl") else own)
        return result.getvalue()
    start = 8 + int.from_bytes(data[:8], "little") if name.endswith((".safetensors", ".kv")) else 0
    if start and random.random() < 0.5:
        header = damaged(".json", data[8:start], random)
        header += b" " * (-(len(header) + 8) % 64)
        return len(header).to_bytes(8, "little") + header + data[start:]
    changed = np.frombuffer(data, np.uint8).copy()
    places = random.integers(start, len(data), 1 << random.integers(8 if start else 2))
    changed[places] = random.choice([0, 255, 127, *random.integers(256, size=3)], len(places))
    return changed.tobytes()


def run_model(folder):
    taut.load(folder).generate("A file.", max_tokens=2)
    export_model(folder, folder.with_name("out"), lambda _: None)


def run_cache(folder):
    tokens = np.load(GOLDEN / "cache-v1.npz")["tokens"].tolist()
    taut.load(folder, kv="palu").logits(tokens[:3])
    model = taut.load(folder, kv_store=folder / "store")
    "".join(model._reply([*tokens, 5], {"max_tokens": 1}, plain=True, chat=False))


def run_recurrent(folder):
    tokens = np.load(GOLDEN / "cache-v2.npz")["tokens"].tolist()
    model = taut.load(folder, kv_store=folder / "store")
    "".join(model._reply([*tokens, 5], {"max_tokens": 1}, plain=True, chat=False))


def run_potential(path):
    calculator = Calculator(path if (path / "taut.json").exists() else next(path.iterdir()))
    element = calculator._potential.model.architecture.elements[0]
    assert np.isfinite(calculator.get_forces(Atoms([element] * 2, [(0, 0, 0), (2, 0, 0)]))).all()


STORES = {"folder-v2-cache": "conversations-v1", "folder-recurrent": "conversations-v2"}
CASES = {
    **dict.fromkeys(["folder-v1", "folder-v2", "folder-v2-lossless", "folder-v2-sliced", "folder-v3"], run_model),
    "folder-v3-subblocks": run_model,
    "folder-v5-towers": run_model,
    "folder-v6-draft-head": run_model,
    "folder-v2-cache": run_cache,
    "folder-recurrent": run_recurrent,
    **dict.fromkeys(["potential-v1", "nano.dp", "charge.pt"], run_potential),
}


def try_damaged_copies(name, count, scratch):
    """Returns how many were refused, and the exceptions that were not taut's own."""
    folder, refused, faults = scratch / "model", 0, []
    for seed in range(count):
        shutil.rmtree(scratch)
        folder.mkdir(parents=True)
        shutil.copy(VECTORS / name, folder) if "." in name else shutil.copytree(
            GOLDEN / name, folder, dirs_exist_ok=True
        )
        if name in STORES:
            shutil.copytree(GOLDEN / STORES[name], folder / "store")
        random, files = (
            np.random.default_rng(seed),
            [f for f in sorted(folder.rglob("*.*")) if re.search(r"json|tensors|kv|dp|pt", f.suffix)],
        )
        file = random.choice(files + 3 * [each for each in files if each.suffix != ".json"])
        file.write_bytes(damaged(file.name, file.read_bytes(), random))
        if (manifest := folder / "taut.json").exists() and file != manifest:
            facts = json.loads(manifest.read_text())
            facts["files"] |= describe_files(folder, [own for own, entry in facts["files"].items() if entry], [])
            manifest.write_text(json.dumps(facts))
        try:
            with warnings.catch_warnings(action="ignore"):
                CASES[name](folder)
        except taut.TautError:
            refused += 1
        except Exception as problem:
            faults.append(f"seed {seed}, {file.name}: {problem!r:.200}")
    return refused, faults


def peak_kilobytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def check_damaged_copies(name, count, scratch):
    # The peak of resident memory is reset first. getrusage's peak includes earlier tests, even in a new process.
    Path("/proc/self/clear_refs").write_text("5")
    start = peak_kilobytes()
    refused, faults = try_damaged_copies(name, count, scratch)
    assert not faults, "\n".join(faults)
    assert peak_kilobytes() - start < MOST_GROWTH_KB, "memory grew"
    assert refused


@pytest.mark.parametrize("name", CASES)
def test_a_damaged_model_runs_or_is_refused(name, tmp_path, request):
    check_damaged_copies(name, request.config.getoption("--fuzz"), tmp_path)


def test_a_reader_that_takes_too_much_memory_is_caught_after_an_earlier_peak(tmp_path, monkeypatch):
    def greedy_reader(folder):
        np.ones(1100 * MOST_GROWTH_KB, np.uint8)
        raise taut.ModelError("It is damaged.")

    np.ones(1200 * MOST_GROWTH_KB, np.uint8)
    monkeypatch.setitem(CASES, "folder-v1", greedy_reader)
    with pytest.raises(AssertionError, match="memory grew"):
        check_damaged_copies("folder-v1", 1, tmp_path)
