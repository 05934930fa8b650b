"""Use the main commands as a user does, on any system. These tests need neither PyTorch nor the shared fixtures."""

import json
import re
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

GOLDEN = Path(__file__).parents[1] / "golden"
ON_WINDOWS = sys.platform == "win32"
RULES = [Path(__file__).with_name("windows_rules.py")] if sys.platform == "linux" else ["-m", "taut"]
QUICK = ["--effort", "quick", "--calibration", "../text.txt", "--threads", 1]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Yield a folder with an uncompressed model. No code page of Windows can spell its name."""
    folder = tmp_path_factory.mktemp("żółw 模型")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        taut("export", GOLDEN / "folder-v3", "--to", "hf", "-o", "original")
    (folder / "text.txt").write_text("".join(f"Ferry {n} left at {n * 37 % 101}.\n" for n in range(500)), "utf-8")
    return folder


@pytest.fixture
def here(root, request, monkeypatch):
    (folder := root / request.node.name[5:25]).mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TAUT_HOME", str(folder / "home"))
    monkeypatch.setenv("TAUT_CACHE_DIR", str(folder / "cache"))
    return folder


def line(*arguments):
    return [sys.executable, "-P", *map(str, [*RULES, *arguments])]


def taut(*arguments, given="", status=0):
    done = subprocess.run(line(*arguments), input=given.encode(), capture_output=True)
    assert done.returncode == status, done.stderr.decode()
    return (done.stderr if status else done.stdout).decode()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_compressing_replaces_a_model_and_leaves_no_work_behind(here):
    taut("compress", "../original", "-o", "small", "--recipe", "lossless")
    (here / "small/notes.txt").write_bytes(b"mine")
    taut("compress", "../original", "-o", "small", "--bits", 7, "--force", *QUICK)
    assert names_in(here) == ["small"]
    assert (here / "small/notes.txt").read_bytes() == b"mine"
    assert b"\r" not in (here / "small/taut.json").read_bytes() + (here / "small/README.md").read_bytes()


def test_a_prompt_arrives_unchanged_from_an_argument_and_from_a_pipe(here):
    (here / "żółw.txt").touch()  # A wildcard would match it.
    ask = ["--max-tokens", 12, "--temperature", 0, "--threads", 1]
    answer = taut("run", GOLDEN / "folder-v3", "ż*", *ask)
    assert answer.strip() and answer == taut("run", GOLDEN / "folder-v3", "-", *ask, given="ż*")


def test_a_gguf_file_is_exported_and_run(here):
    taut("compress", "../original", "-o", "small", "--recipe", "gguf-q8_0", *QUICK)
    taut("export", "small", "--to", "gguf", "-o", "small.gguf")
    assert taut("run", "small.gguf", "a", "--max-tokens", 2, "--threads", 1)
    taut("cache", "clear")
    assert names_in(here / "cache/gguf") == []


def test_a_stored_model_is_pulled_served_and_removed(here):
    taut("pull", "../original", "--name", "tiny:q8", "--recipe", "lossless")
    assert names_in(here / "home/models") != [] and "tiny:q8" in taut("list")
    with subprocess.Popen(line("serve", "--port", 0, "--threads", 1), stderr=subprocess.PIPE) as server:
        try:
            address = next(
                found[0] for text in server.stderr if (found := re.search(rb"http://[\d.:]+", text))
            ).decode()
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            body = json.dumps({"model": "tiny:q8", "prompt": "a", "max_tokens": 3}).encode()
            request = urllib.request.Request(f"{address}/v1/completions", body, {"Content-Type": "application/json"})
            assert json.load(fetch(request))["usage"]["completion_tokens"] > 0
            assert fetch(address).headers.get_content_type() == "text/html"
        finally:
            server.send_signal(signal.SIGTERM)
    taut("rm", "tiny:q8")
    assert [name for name in names_in(here / "home/models") if name.startswith((".taut-", "tiny"))] == []


@pytest.mark.parametrize("name", ["cu.extxyz", "cu.traj"])
def test_dynamics_resumes(root, monkeypatch, name):
    monkeypatch.chdir(root)
    run = ["potential", "md", "starter", "Cu", "--temperature", 300, "--threads", 1, "-o", name]
    taut(*run, "--steps", 100)
    before = (root / name).stat().st_size
    taut(*run, "--steps", 200)
    assert (root / name).stat().st_size > before


@pytest.mark.skipif(not ON_WINDOWS, reason="only Windows has these limits")
def test_what_windows_cannot_do_is_refused_by_name(here):
    assert "cannot be built on Windows" in taut("potential", "lammps", status=1)
    taut("compress", "../original", "-o", "small", "--recipe", "lossless")
    with (here / "small/weights.safetensors").open("rb"):
        assert "is in use" in taut("compress", "../original", "-o", "small", "--force", status=1)
