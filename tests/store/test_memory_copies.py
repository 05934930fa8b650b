"""Weights that are opened privately stay as they were, whatever happens to their files."""

import os

import adapters
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch

import taut
from taut.kernels.choice import choose_cpu
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.source import open_source
from taut.store import memory_copies


@pytest.fixture(params=["packed", "sharded", "pickled", "with an adapter"])
def folder(request, copy, tmp_path):
    if request.param == "packed":
        return copy(request.getfixturevalue("prepared"))
    folder = tiny.save(tiny.build(), tmp_path, max_shard_size="100KB" if request.param == "sharded" else "1GB")
    if request.param == "pickled":
        torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    if request.param == "with an adapter":
        adapters.tune(folder, folder, target_modules=["v_proj"])
    return folder


def test_overwriting_the_files_changes_nothing(folder):
    expected, source = taut.load(folder).logits([5, 6]), open_source(folder, private=True)
    engine = Engine(source.plan, source.weights, choose_cpu())
    prepared = {method: bytes(file.data) for method, file in source.cache_files.items()}
    assert len(prepared) == 2 * bool(source.manifest)
    for path in [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    source.weights.checkpoint.release()
    assert np.array_equal(engine.forward(Feed(engine.new_sequence(), [5, 6], 2)), expected)
    assert prepared == {method: bytes(file.data) for method, file in source.cache_files.items()}


def test_a_shard_that_changes_while_another_is_read_is_refused(tmp_path, monkeypatch):
    first, *_ = sorted(tiny.save(tiny.build(), tmp_path, max_shard_size="100KB").glob("*.safetensors"))

    def read(path):
        if path != first:
            os.utime(first, ns=(0, 0))
        return memory_copies.read_into_memory(path)

    monkeypatch.setattr("taut.store.tensor_file.read_into_memory", read)
    with pytest.raises(taut.ModelError, match=f"{first.name} changed while it was being read"):
        open_source(tmp_path, private=True)


def test_the_checksum_is_that_of_the_copy(compressed, monkeypatch):
    monkeypatch.setattr(
        "taut.store.tensor_file.read_into_memory", lambda path: memoryview(path.read_bytes()[:-4] + b"four")
    )
    with pytest.raises(taut.ModelError, match="is damaged or was changed"):
        open_source(compressed, private=True)


def test_weights_that_do_not_fit_are_mapped_with_a_warning(original, compressed, monkeypatch):
    monkeypatch.setattr(memory_copies, "available_memory", lambda: 1000)
    for folder in (original, compressed):
        with pytest.warns(taut.TautWarning, match="read from disk as they are needed"):
            assert not isinstance(open_source(folder, private=True).weights.checkpoint.files[0].data, memoryview)
