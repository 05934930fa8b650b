"""The output appears whole or not at all, and nothing that the user had is lost."""

import signal
import subprocess
import sys

import pytest

import taut
from taut.store import staging
from taut.store.staging import staged_folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_destination_is_checked_before_the_model_is_opened(tmp_path):
    (tmp_path / "file").write_text("mine")
    for output, complaint in [("missing/out", "does not exist"), ("file", "it is a file"), (".", "not a taut model")]:
        with pytest.raises(taut.OutputError, match=complaint):
            taut.compress(tmp_path / "no model", tmp_path / output, force=True)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_source_is_never_the_output(original, copy):
    folder = copy(original)
    with pytest.raises(taut.OutputError, match="own folder"):
        taut.compress(folder, folder, force=True)


@pytest.mark.parametrize("atomic", [True, False])
def test_force_replaces_the_model_and_keeps_everything_else(original, compressed, copy, monkeypatch, atomic):
    if not atomic:
        monkeypatch.setattr(staging, "_swap_at_once", lambda *_: False)
    folder = copy(compressed)
    (folder / "notes").mkdir()
    (folder / "notes/config.json").write_text("mine")
    before = contents(folder)
    with pytest.raises(taut.OutputError, match="--force"):
        taut.compress(original, folder, recipe="q8")
    assert contents(folder) == before
    taut.compress(original, folder, recipe="q8", force=True)
    assert '"q8"' in (folder / "taut.json").read_text()
    assert (folder / "notes/config.json").read_text() == "mine"
    assert list(folder.parent.iterdir()) == [folder]
    taut.load(folder)


def test_too_little_space_is_reported_first(tmp_path):
    with (
        pytest.raises(taut.OutputError, match="MB free"),
        staged_folder(tmp_path / "a", force=False, needed_bytes=2**60),
    ):
        pytest.fail("the work started")


def test_a_folder_that_appears_meanwhile_is_left_alone(tmp_path):
    with pytest.raises(taut.OutputError), staged_folder(tmp_path / "a", force=True, needed_bytes=0):
        (tmp_path / "a").mkdir()
        (tmp_path / "a/thesis").write_text("mine")
    assert list(contents(tmp_path).values()) == [b"mine"]


def test_two_runs_side_by_side_do_not_clear_each_other_away(tmp_path):
    with staged_folder(tmp_path / "a", force=False, needed_bytes=0) as first:
        (first / "part").write_text("a")
        with staged_folder(tmp_path / "b", force=False, needed_bytes=0) as second:
            (second / "part").write_text("b")
    assert sorted(contents(tmp_path).values()) == [b"a", b"b"]


def test_a_full_disk_leaves_the_old_model_and_the_finished_steps(original, compressed, copy):
    folder = copy(compressed)
    before = contents(folder)
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30000, 30000)); import taut.__main__"
    command = [sys.executable, "-B", "-c", limited, "compress", original, "-o", folder, "--force"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"Error: Cannot write {folder}: File too large")
    assert contents(folder) == before
    (saved,) = set(folder.parent.iterdir()) - {folder}
    assert f"resumes from {saved}" in result.stderr


@pytest.mark.parametrize("stage", ["Compressing", "Measuring"])
def test_a_kill_leaves_nothing_that_loads_and_the_next_run_tidies_up(original, compressed, copy, stage):
    folder = copy(compressed)
    before = contents(folder)
    script = """if True:
        import os, sys, taut
        def die(stage, share):
            if stage == sys.argv[3] and share > 0.3:
                os.kill(os.getpid(), 9)
        taut.compress(sys.argv[1], sys.argv[2], force=True, progress=die)
    """
    assert subprocess.run([sys.executable, "-c", script, original, folder, stage]).returncode == -signal.SIGKILL
    assert contents(folder) == before
    leftovers = set(folder.parent.iterdir()) - {folder}
    assert leftovers
    for leftover in leftovers:
        with pytest.raises(taut.ModelError):
            taut.load(leftover)
    taut.compress(original, folder, force=True)
    assert list(folder.parent.iterdir()) == [folder]
    assert (folder / "weights.safetensors").read_bytes() == (compressed / "weights.safetensors").read_bytes()
