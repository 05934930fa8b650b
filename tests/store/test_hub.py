import errno
import fnmatch
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import tiny

import taut


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Stands a folder in for a hub repository, and returns the folder that downloads land in."""

    def start(repository):
        snapshot = tmp_path / "snapshot"
        snapshot.mkdir()

        def download(name, revision, allow_patterns, cache_dir):
            assert name == "someone/model"
            for path in repository.iterdir():
                if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                    shutil.copy(path, snapshot)
            return str(snapshot)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return snapshot

    return start


def test_only_the_weights_that_are_needed_are_fetched(publish, tmp_path):
    repository = tiny.save(tiny.build(), tmp_path / "repository", max_shard_size="100KB")
    strays = {"consolidated.safetensors", "pytorch_model.bin", "model.onnx"}
    for name in strays:
        (repository / name).write_bytes(b"stray")
    snapshot = publish(repository)
    assert taut.compress("someone/model", tmp_path / "out").source == "someone/model"
    assert {path.name for path in repository.iterdir()} - {path.name for path in snapshot.iterdir()} == strays


def test_a_compressed_model_loads_by_name(publish, compressed):
    publish(compressed)
    assert np.array_equal(taut.load("someone/model").logits([5, 6]), taut.load(compressed).logits([5, 6]))


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(publish, original, copy):
    repository = copy(original)
    tiny.edit_json(repository / "config.json", model_type="mamba")
    snapshot = publish(repository)
    with pytest.raises(taut.ModelError, match="mamba"):
        taut.load("someone/model")
    assert not (snapshot / "model.safetensors").exists()


def test_a_failed_download_is_one_line(monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("No route.\nA long account follows")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(taut.ModelError, match=r"^someone/model is not a folder.*No route\. Check[^\n]*$"):
        taut.load("someone/model")


def test_a_mistyped_path_is_not_looked_up(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("looked up"))
    monkeypatch.chdir(tmp_path)
    for path in (tmp_path / "absent", "./absent", "a/b/c"):
        with pytest.raises(taut.ModelError, match="There is no folder"):
            taut.load(path)


def test_offline_a_cache_without_the_licence_is_enough(monkeypatch, compressed):
    def offline(name, revision, allow_patterns, cache_dir):
        if "LICENSE" in allow_patterns:
            raise huggingface_hub.errors.IncompleteSnapshotError("LICENSE is missing", snapshot_path=compressed)
        return compressed

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    assert taut.load("someone/model").context_length == 160


def test_a_denied_download_and_a_full_disk_are_named(monkeypatch):
    denied, refusal = OSError("No connection"), OSError()
    denied.__cause__, refusal.response = refusal, SimpleNamespace(status_code=403)
    for problem, reason in [(denied, "access is denied"), (OSError(errno.ENOSPC, "No space"), "the disk is full")]:
        monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=problem))
        with pytest.raises(taut.ModelError, match=reason):
            taut.load("someone/model")
