import errno
import fnmatch
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import adapters
import huggingface_hub
import numpy as np
import pytest
import tiny

import taut
from taut.store.hub import with_revision


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Stands a folder in for a hub repository, and returns the folder that downloads land in."""

    commits = {}

    def download(name, revision, allow_patterns, cache_dir):
        if (name, revision or "main") not in commits:
            known = name in {name for name, _ in commits}
            error = (
                huggingface_hub.errors.RevisionNotFoundError
                if known
                else huggingface_hub.errors.RepositoryNotFoundError
            )
            raise error("404", response=Mock(headers={}))
        repository, snapshot = commits[name, revision or "main"]
        for file in (path.relative_to(repository) for path in repository.rglob("*") if path.is_file()):
            if any(fnmatch.fnmatch(str(file), pattern) for pattern in allow_patterns):
                (snapshot / file).parent.mkdir(exist_ok=True)
                shutil.copy(repository / file, snapshot / file)
        return str(snapshot)

    def start(repository, name="someone/model", revision="main"):
        (snapshot := tmp_path / f"{len(commits):040x}").mkdir()
        commits[name, revision] = commits[name, snapshot.name] = repository, snapshot
        return snapshot

    def list_files(name, revision=None):
        download(name, revision, [], None)
        repository, _ = commits[name, revision or "main"]
        return [str(path.relative_to(repository)) for path in repository.rglob("*") if path.is_file()]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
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


def test_a_model_that_generates_no_text_is_refused_before_its_weights_are_fetched(publish, original, copy):
    repository = copy(original)
    tiny.edit_json(repository / "config.json", model_type="mamba", architectures=["MambaModel"])
    snapshot = publish(repository)
    with pytest.raises(taut.ModelError, match="MambaModel"):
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


def logits_of(model):
    return taut.load(model).logits(adapters.TOKENS)


def test_a_revision_is_a_branch_a_tag_or_a_commit(publish, original, compressed, tmp_path):
    publish(compressed)
    commit = publish(original, revision="refs/pr/1").name
    for revision, folder in [("main", compressed), ("refs/pr/1", original), (commit, original)]:
        assert np.array_equal(logits_of(f"someone/model@{revision}"), logits_of(folder))
    report = taut.compress("someone/model", tmp_path / "out", revision="refs/pr/1", recipe="lossless")
    assert report.source == "someone/model@refs/pr/1"
    with pytest.raises(taut.ModelError, match=r"no branch, tag or commit 'v9'"):
        taut.load("someone/model@v9")


def test_a_revision_that_cannot_be_used_is_refused(original):
    assert with_revision("a/b@v1", "v1") == with_revision("a/b", "v1") == "a/b@v1"
    for model, revision, complaint in [
        (str(original), "v1", "local path"),
        ("a/b@v1", "v2", "already names a revision"),
        *(("a/b", revision, "give a branch") for revision in ("", "../x", "/x", "v 1", 3)),
    ]:
        with pytest.raises(taut.InputError, match=complaint):
            with_revision(model, revision)


def test_named_templates_are_fetched(publish, original, copy, tmp_path):
    (templates := (repository := copy(original)) / "additional_chat_templates").mkdir()
    (templates / "tool_use.jinja").write_text(tiny.TOOLS_TEMPLATE)
    publish(repository)
    taut.compress("someone/model", tmp_path / "out", recipe="lossless")
    snapshot = publish(tmp_path / "out", "someone/packed")
    taut.load("someone/packed")
    assert (snapshot / "additional_chat_templates/tool_use.jinja").read_text() == tiny.TOOLS_TEMPLATE


def test_an_adapter_leads_to_its_base_at_the_revision_that_it_names(publish, original, compressed, tmp_path):
    tuned = adapters.tune(original, tmp_path / "adapter")
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="someone/base", revision="v1")
    publish(compressed, "someone/base")
    publish(original, "someone/base", "v1")
    publish(tmp_path / "adapter")
    expected = adapters.logits(tuned)
    assert tiny.relative_error(logits_of("someone/model"), expected) < adapters.TOLERANCE

    # Many repositories have the merged model too, and the adapter must not be applied to that a second time.
    publish(tiny.save(tuned.merge_and_unload(), tmp_path / "adapter"), "someone/both")
    assert tiny.relative_error(logits_of("someone/both"), expected) < adapters.TOLERANCE
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="someone/gone")
    with pytest.warns(taut.TautWarning, match="is not applied, because its base model, someone/gone,"):
        assert tiny.relative_error(logits_of("someone/both"), expected) < adapters.TOLERANCE
