"""Keys and tensors that published checkpoints and GGUF files have, and that the converters of the tests never write."""

import re

import gguf_models
import numpy as np
import pytest
import tiny
from gguf_files import SMALL, contents, edited, exported, tiny_file, write
from serving import served

import taut
from taut.lm.models.source import open_source
from taut.store import gguf_names, hub

pytestmark = pytest.mark.usefixtures("own_cache")


def logits(model):
    return taut.load(model, threads=1).logits(tiny.TOKENS[:60])


def file_of(name, folder):
    return exported(gguf_models.save(name, folder / "original"), folder / "model.gguf")


def test_suppressed_tokens_are_never_generated(tmp_path):
    """Gemma 4 12B suppresses the tokens that close an image or audio."""
    folder = tiny.save(tiny.build(**SMALL), tmp_path / "tiny")
    assert set(taut.load(folder, threads=1).generate("x", max_tokens=20)) - {"a", "b"}
    kept = taut.load(folder, threads=1).encode("ab")
    tiny.edit_json(folder / "generation_config.json", suppress_tokens=sorted({*range(tiny.VOCABULARY + 99)} - {*kept}))
    for model in (taut.load(each, threads=1) for each in (folder, exported(folder, tmp_path / "model.gguf"))):
        for options in ({}, {"temperature": 5, "top_p": 0.999, "seed": 0, "recommended_sampling": True}):
            text = model.generate("x", max_tokens=20, **options)
            assert len(text) == 20
            assert set(text) <= {"a", "b"}
    with served(folder) as server:
        assert set(server.complete("x", max_tokens=20, temperature=2, seed=0).choices[0].text) == {"a", "b"}
        (named,) = model.encode("c")
        assert server.complete("x", max_tokens=3, logit_bias={named: 100}).choices[0].text == "ccc"


def test_a_malformed_list_of_suppressed_tokens_is_named(original, copy):
    tiny.edit_json((folder := copy(original)) / "generation_config.json", suppress_tokens=["a"])
    with pytest.warns(taut.TautWarning, match="suppress_tokens"):
        assert taut.load(folder).generate("x", max_tokens=3, recommended_sampling=True)


def test_a_tokenizer_in_mistrals_own_format_is_named(original, copy):
    ((folder := copy(original)) / "tokenizer.json").rename(folder / "tekken.json")
    with pytest.raises(taut.ModelError, match=r"tekken\.json, use a GGUF file"):
        taut.load(folder).generate("x")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_moe", "qwen3moe.norm_top_k_prob", True),
        ("mixtral", "llama.attention.head_dim", 32),
        ("lfm2_moe", "lfm2moe.expert_weights_scale", 1.0),
    ],
)
def test_ollamas_keys_that_repeat_what_is_known_draw_no_warning(tmp_path, name, key, value):
    file = file_of(name, tmp_path)
    assert np.array_equal(logits(edited(file, tmp_path / "blob", {key: value})), logits(file))


def test_lfm2s_factor_on_its_experts_is_applied(tmp_path):
    blob = edited(file_of("lfm2_moe", tmp_path), tmp_path / "blob", {"lfm2moe.expert_weights_scale": 2.5})
    tiny.edit_json(tmp_path / "original" / "config.json", routed_scaling_factor=2.5)
    assert tiny.relative_error(logits(blob), logits(tmp_path / "original")) < 1e-4


def test_ollamas_gemma4_may_keep_its_tower_under_the_checkpoints_names(tmp_path):
    file = file_of("gemma4", tmp_path)
    blob = edited(file, tmp_path / "blob", tensors={"model.vision_tower.std_bias": np.ones(8, np.float32)})
    with pytest.warns(taut.TautWarning, match="tensors for images"):
        assert np.array_equal(logits(blob), logits(file))


def test_ollamas_glm_flash_swaps_the_lengths_of_a_head_and_of_the_latent(tmp_path):
    keys, tensors = contents(file := file_of("glm4_moe_lite", tmp_path))
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        assert keys[key] != keys[f"{key}_mla"]
        keys[key], keys[f"{key}_mla"] = keys[f"{key}_mla"], keys[key]
    keys = {key.replace("deepseek2.", "glm4moelite."): value for key, value in keys.items()}
    blob = write(tmp_path / "blob", keys | {"general.architecture": "glm4moelite"}, tensors)
    assert np.array_equal(logits(blob), logits(file))


def test_ollamas_smallest_gemma3_has_a_cap_that_the_model_lacks(tmp_path):
    settings = gguf_models.GEMMA | {"num_hidden_layers": 26, "layer_types": None, "query_pre_attn_scalar": 64}
    _, file = tiny_file(tmp_path, "gemma3_text", **settings)
    capped = edited(file, tmp_path / "capped.gguf", {"gemma3.final_logit_softcapping": 30.0})
    blob = edited(capped, tmp_path / "blob", {"gemma3.rope.local.freq_base": 1e4})
    assert np.array_equal(logits(blob), logits(file))
    assert not np.array_equal(logits(capped), logits(file))


def kind_of(name):
    return "Q8_0" if re.search(r"ffn_(up|gate|down)(_exps)?\.|attn_q(kv)?\.|ssm_(out|alpha)", name) else "F32"


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5", "gemma4"])
def test_a_matrix_may_have_a_scale_beside_it(tmp_path, name):
    """llama.cpp's converter writes one for NVFP4 and FP8. Gemma 4 has tensors of its own with such names."""
    keys, tensors = contents(write(tmp_path / "plain.gguf", *contents(file_of(name, tmp_path)), kind_of))
    scaled, random = dict(tensors), np.random.default_rng(0)
    for own, values in tensors.items():
        if own.endswith("weight") and kind_of(own) == "Q8_0" and own.replace(".weight", ".scale") not in tensors:
            scales = 2 ** random.integers(1, 5, (*values.shape[:-2], 1, 1)).astype(np.float32)
            scaled |= {own: values * scales, own.replace(".weight", ".scale"): 1 / scales.ravel()}
    assert len(scaled) > len(tensors)
    file = write(tmp_path / "scaled.gguf", keys, scaled, kind_of)
    found, expected = open_source(file), open_source(tmp_path / "plain.gguf")
    for linear in expected.plan.linears().values():
        assert np.array_equal(found.weights.dense(linear), expected.weights.dense(linear))
    assert tiny.relative_error(logits(file), logits(tmp_path / "plain.gguf")) < 1e-4


def test_scales_that_cannot_be_applied_are_named(tmp_path):
    keys, tensors = contents(tiny_file(tmp_path)[1])

    def with_tensor(name, count, kind="Q8_0"):
        added = {f"blk.0.attn_q.{name}": np.full(count, 2, np.float32)}
        return write(tmp_path / f"{name}{count}.gguf", keys, tensors | added, lambda _: kind)

    with pytest.warns(taut.TautWarning, match="does not apply that: input_scale"):
        open_source(with_tensor("input_scale", 1))
    with pytest.raises(taut.ModelError, match=r"attn_q\.scale has the shape \(3,\)"):
        open_source(with_tensor("scale", 3))
    with pytest.raises(taut.ModelError, match=r"does not apply.*attn_q\.scale"):
        open_source(with_tensor("scale", 1, "F16"))


@pytest.mark.parametrize(
    ("tag", "model", "others"),
    [
        (None, "gpt-oss-20b-MXFP4.gguf", ["eagle3-gpt-oss-20b-Q8_0.gguf", "eagle3-gpt-oss-20b-BF16.gguf"]),
        ("Q8_0", "gemma-4-12B-it-Q8_0.gguf", ["MTP/gemma-4-12B-it-MTP-Q8_0.gguf", "mtp-gemma-4-12B-it-Q8_0.gguf"]),
        ("Q8_0", "Qwen3.6-27B-MTP-Q8_0.gguf", ["dflash-Qwen3.6-27B-Q8_0.gguf"]),
    ],
)
def test_draft_heads_in_a_repository_are_passed_over(tmp_path, monkeypatch, tag, model, others):
    for name in (model, *others):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setattr(hub, "list_files", lambda _: [model, *others])
    monkeypatch.setattr(hub, "download", lambda *_: tmp_path)
    assert gguf_names.on_hub("someone/model", tag) == [tmp_path / model]
