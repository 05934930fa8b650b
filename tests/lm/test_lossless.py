"""Lossless recipes, and the way back to an ordinary checkpoint."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from commands import command
from fitting import fitted, normal
from hypothesis import given
from hypothesis import strategies as st
from tiny import TOKENS

import taut
from taut.fit.exact import Lossless
from taut.formats.dense import DenseMatrix
from taut.formats.lossless import ArchivedMatrix, LosslessMatrix, split_fields
from taut.lm.exchange.export import export_model
from taut.store.dtypes import BF16, same_bits, to_bf16

BOTH = ["lossless", "lossless-archive"]
EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16).view(BF16).reshape(256, 256)


@pytest.mark.parametrize("kind", [LosslessMatrix, ArchivedMatrix])
def test_every_bf16_pattern_comes_back(kind):
    assert same_bits(kind.of(EVERY_PATTERN).export(BF16), EVERY_PATTERN)
    assert same_bits(kind.of(EVERY_PATTERN.T[::2, 3:]).export(BF16), EVERY_PATTERN.T[::2, 3:])


@given(st.integers(1, 70), st.integers(1, 100), st.sampled_from([0, 0.02, 1e30]))
def test_any_shape_comes_back_through_both_forms(outputs, inputs, size):
    values = to_bf16(size * normal(outputs, inputs))
    assert same_bits(ArchivedMatrix.of(values).to_lossless(2).export(BF16), values)


def test_normal_weights_take_the_bits_that_their_exponents_call_for():
    values = to_bf16(0.02 * normal(1024, 2048))
    shares = np.bincount(split_fields(values)[0].ravel()) / values.size
    entropy, covered = -(shares * np.log2(shares + 1e-30)).sum(), np.sort(shares)[-7:].sum()
    assert (entropy, covered) == pytest.approx((2.54, 0.979), abs=0.01)
    assert 8 * LosslessMatrix.of(values).nbytes / values.size == pytest.approx(19 - 8 * covered, abs=0.01)
    assert 8 * ArchivedMatrix.of(values).nbytes / values.size < 1.01 * (8 + entropy)


def test_each_chunk_of_an_archive_decodes_alone_and_damage_is_noticed():
    values = to_bf16(normal(700, 2048))
    archive = ArchivedMatrix.of(values, 2)
    stream = archive.stream.copy()
    stream[: int(archive.ends[0])] = 7
    damaged, last = replace(archive, stream=stream), slice(2 * archive.chunk_rows, 700)
    assert np.array_equal(damaged.chunk_fields(last)[0], split_fields(values[last])[0])
    with pytest.raises(ValueError, match="cannot be decoded"):
        damaged.to_lossless(2)


@pytest.mark.parametrize("archive", [False, True])
def test_what_would_not_shrink_is_kept_as_it_is(archive):
    noise = np.random.default_rng(0).permutation(EVERY_PATTERN.ravel()).reshape(256, 256)
    for values in (noise, *(normal(64, 64).astype(dtype) for dtype in (np.float16, np.float32, np.float64))):
        matrix = fitted(Lossless(archive), values)
        assert isinstance(matrix, DenseMatrix)
        assert same_bits(matrix.export(BF16), values)
    assert fitted(Lossless(archive), to_bf16(np.full((256, 256), 0.5))).nbytes < 0.7 * 2 * 256 * 256


@pytest.mark.parametrize("recipe", BOTH)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_the_logits_and_the_exported_file_are_the_original_ones(tmp_path, recipe, model_type):
    sizes = {"n_embd": 128, "n_inner": 256} if model_type == "gpt2" else {"hidden_size": 128, "intermediate_size": 256}
    folder = tiny.save(tiny.build(model_type, **sizes).to(torch.bfloat16), tmp_path / "model")
    report = taut.compress(folder, tmp_path / "out", recipe=recipe)
    assert report.folder_bytes < 0.8 * report.source_bytes
    assert np.array_equal(taut.load(tmp_path / "out").logits(TOKENS[:40]), taut.load(folder).logits(TOKENS[:40]))
    status, _, errors = command("export", tmp_path / "out", "--to", "hf", "-o", tmp_path / "back")
    assert status == 0
    assert "bit for bit" in errors
    assert {path.name: path.read_bytes() for path in (tmp_path / "back").iterdir()} == {
        path.name: path.read_bytes() for path in folder.iterdir()
    }


@pytest.mark.parametrize("recipe", BOTH)
def test_tensors_of_every_kind_come_back_and_a_tied_one_is_stored_once(tmp_path, recipe):
    folder = tiny.save(tiny.build(tie_word_embeddings=True).to(torch.bfloat16), tmp_path / "model")
    plain = taut.compress(folder, tmp_path / "plain", recipe=recipe)

    def mix(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.layers.0.self_attn.k_proj.weight"] = torch.randn(36, 72, dtype=torch.float16)
        tensors["model.layers.1.self_attn.k_proj.weight"] = torch.randn(36, 72)
        tensors["model.layers.0.mlp.up_proj.weight"][3, :3] = torch.tensor([np.nan, np.inf, -0.0])
        tensors |= {"steps": torch.tensor(7), "padding.1": torch.ones(3, dtype=torch.bool), "empty": torch.ones(0, 4)}

    tiny.edit_tensors(folder, mix)
    report = taut.compress(folder, tmp_path / "out", recipe=recipe)
    assert report.folder_bytes - plain.folder_bytes < 270 * 72
    export_model(tmp_path / "out", tmp_path / "back", lambda _: None)
    assert (tmp_path / "back/model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_shards_come_back_as_one_file(tmp_path):
    model = tiny.build().to(torch.bfloat16)
    taut.compress(tiny.save(model, tmp_path / "model", max_shard_size="50KB"), tmp_path / "out", recipe="lossless")
    export_model(tmp_path / "out", tmp_path / "back", lambda _: None)
    found = safetensors.torch.load_file(tmp_path / "back/model.safetensors")
    assert found.keys() == model.state_dict().keys()
    assert all(torch.equal(found[name], tensor) for name, tensor in model.state_dict().items())


def test_export_says_when_it_rounds_and_replaces_nothing(original, compressed, tmp_path):
    assert "rounded to float32" in command("export", compressed, "--to", "hf", "-o", tmp_path / "back")[2]
    for model, name, complaint in [
        (compressed, "back", "already holds files"),
        (original, "new", "ordinary checkpoint"),
    ]:
        with pytest.raises(taut.TautError, match=complaint):
            export_model(model, tmp_path / name, pytest.fail)
