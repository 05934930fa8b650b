"""Older and Ollama's forms of the files of gpt-oss, Gemma 4 and DeepSeek, and what llama.cpp cannot run of them."""

import gguf_models
import numpy as np
import pytest
import tiny
from gguf_files import contents, edited, exported, write

import taut
from taut.lm.models.source import open_source

pytestmark = pytest.mark.usefixtures("own_cache")


def logits(model):
    return taut.load(model, threads=1).logits(tiny.TOKENS[:100])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("files"), ("gpt_oss", "deepseek_v3", "gemma4")
    return {name: exported(gguf_models.save(name, folder / name), folder / f"{name}.gguf") for name in names}


@pytest.mark.parametrize(("name", "unquantized"), [("gpt_oss", "inp"), ("deepseek_v3", "attn_k_b"), ("gemma4", "inp")])
def test_stacks_of_experts_and_of_heads_keep_every_value(tmp_path, files, name, unquantized):
    kinds = lambda own: "F16" if unquantized in own else "MXFP4" if "exps" in own else "Q8_0"  # noqa: E731
    file = write(tmp_path / "mixed.gguf", *contents(files[name]), kinds)
    packed, floats = open_source(file), open_source(write(tmp_path / "decoded.gguf", *contents(file)))
    for linear in packed.plan.linears().values():
        assert np.array_equal(packed.weights.matrix(linear).decode(), floats.weights.dense(linear))
    found, expected = logits(file), logits(tmp_path / "decoded.gguf")
    assert np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.08


def test_an_older_deepseek_file_has_one_matrix_for_all_heads(tmp_path, files):
    keys, tensors = contents(files["deepseek_v3"])
    for layer in ("blk.0", "blk.1"):
        parts = tensors.pop(f"{layer}.attn_k_b.weight").mT, tensors.pop(f"{layer}.attn_v_b.weight")
        tensors[f"{layer}.attn_kv_b.weight"] = np.concatenate(parts, axis=1).reshape(-1, parts[1].shape[2])
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        keys[key] = keys.pop(f"{key}_mla")
    with pytest.warns(taut.TautWarning, match="older form"):
        assert np.array_equal(logits(write(tmp_path / "old.gguf", keys, tensors)), logits(files["deepseek_v3"]))


def test_gpt_oss_keeps_its_unrounded_yarn_though_llama_cpp_does_not(tmp_path):
    source = gguf_models.save("gpt_oss", tmp_path / "original")
    tiny.edit_json(source / "config.json", rope_parameters=gguf_models.YARN | {"truncate": False})
    with pytest.warns(taut.TautWarning, match="rounds the bounds"):
        file = exported(source, tmp_path / "model.gguf")
    older = edited(file, tmp_path / "older.gguf", {"gpt-oss.rope.scaling.yarn_truncate": None})
    assert all(tiny.relative_error(logits(each), logits(source)) < 1e-4 for each in (file, older))


def test_ollamas_gpt_oss_has_names_of_its_own(tmp_path, files):
    keys, tensors = contents(files["gpt_oss"])
    keys = {key.replace("gpt-oss.", "gptoss."): value for key, value in keys.items()}
    keys |= {"general.architecture": "gptoss", "gptoss.expert_feed_forward_length": None}
    for usual, own in [("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm")]:
        tensors = {name.replace(usual, own): values for name, values in tensors.items()}
    assert np.array_equal(logits(write(tmp_path / "blob", keys, tensors)), logits(files["gpt_oss"]))


def test_gemma4_files_have_keys_and_values_that_their_shared_layers_never_read(tmp_path, files):
    unread = {"blk.3.attn_k.weight": np.ones((128, 128), np.float32)}
    assert np.array_equal(logits(edited(files["gemma4"], tmp_path / "a.gguf", {}, unread)), logits(files["gemma4"]))


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("llama4", {"attention_chunk_size": 64}, "chunks"),
        ("llama4", {"use_qk_norm": False}, "use_qk_norm"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"rope_parameters": gguf_models.YARN}, "mscale"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_not_exported(tmp_path, name, change, complaint):
    tiny.edit_json(gguf_models.save(name, tmp_path / "original") / "config.json", **change)
    with pytest.raises(taut.OutputError, match=complaint):
        exported(tmp_path / "original", tmp_path / "model.gguf")
