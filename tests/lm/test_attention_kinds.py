"""Each method for the KV cache works with each kind of attention, or is refused by name."""

import json

import numpy as np
import pytest
import tiny
import tiny_families
import torch
from commands import output
from tiny_families import FULL, SLIDING

import taut
from taut.kernels.cpu import choose_cpu
from taut.lm.compression.latents import fit_latents
from taut.lm.generate.cache_settings import open_engine, open_offloading, read_settings
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.prefix_cache import run_through
from taut.lm.measure.analysis import analyze
from taut.lm.models.source import open_source
from taut.lm.state.eviction import Eviction, attention_weights
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.kv_pages import KvPages
from taut.lm.state.layout import Bases, Layout

TEXT = tiny.TOKENS[:260]
KINDS = {
    "gemma4": {"num_hidden_layers": 5, "layer_types": [FULL, SLIDING, FULL, SLIDING, FULL]},
    "gpt_oss": {},
    "llama4": {},
    "mistral4": {},
}
WITHOUT_LATENTS = [*KINDS][:-1]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    models = {name: tiny_families.build(name, max_position_embeddings=320, **KINDS[name]) for name in KINDS}
    return {name: tiny.save(model, tmp_path_factory.mktemp(name)) for name, model in models.items()}


def engine_of(folder, kv="f16", budget=None, policy=None):
    return open_engine(open_source(folder), choose_cpu(), read_settings(kv, budget, policy, None))


def read(engine, cuts=(260,)):
    """Return a sequence whose first 100 tokens are its prompt, and all its logits."""
    sequence = engine.new_sequence()
    sequence.prompt_length = 100
    feeds = (Feed(sequence, TEXT[len(sequence.tokens) : cut], cut - len(sequence.tokens)) for cut in cuts)
    return sequence, np.vstack([engine.forward(feed) for feed in feeds])


def usual_error(found, expected):
    return np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("name", KINDS)
def test_a_quantized_cache_is_close_however_the_tokens_arrive(folders, name):
    exact, errors = read(engine_of(folders[name]))[1], []
    for kv in ["q8", "q4", "qjl"][: 2 + (name in WITHOUT_LATENTS)]:
        engine = engine_of(folders[name], kv)
        found = read(engine)[1]
        assert np.array_equal(read(engine, [1, 127, 128, 129, 200, 260])[1], found)
        errors.append(usual_error(found[128:], exact[128:]))
    assert 0 < errors[0] < errors[1] / 4  # Its steps are 16 times as fine, but both round the queries to 8 bits.
    assert errors == sorted(errors)


@pytest.mark.parametrize(
    ("name", "policy"), [*((name, "fastgen") for name in KINDS), *((name, "rocketkv") for name in WITHOUT_LATENTS)]
)
def test_eviction_takes_only_from_layers_that_see_the_whole_past_and_share_nothing(folders, name, policy):
    engine = engine_of(folders[name], "f16", 40, policy)
    sequence, found = read(engine)
    assert np.array_equal(read(engine, [3, 99, 101, 164, 165, 260])[1], found)
    assert np.isfinite(found).all()
    assert sequence[Eviction].evicted_at == 228
    evicted = [bool((sequence[KvPages].slots[layer.tables] < 100).all()) for layer in engine.kv.layout.layers]
    assert evicted == {"gemma4": [True, False, False], "mistral4": [True, True]}.get(name, [False, True])
    if policy == "rocketkv":  # The index has no room for the other layers, which may have most of the heads.
        assert len(sequence[Eviction].index.data) == engine.kv.layout.layers[evicted.index(True)].step.heads.kv


def test_eviction_sees_the_attention_weights_of_transformers_in_latent_attention(folders, monkeypatch):
    seen, engine = [], engine_of(folders["mistral4"], "f16", 40, "fastgen")
    monkeypatch.setattr(
        "taut.lm.state.fastgen.attention_weights", lambda *given: seen.append(attention_weights(*given)) or seen[-1]
    )
    read(engine, [100])
    model = tiny_families.build("mistral4", max_position_embeddings=320)
    model.set_attn_implementation("eager")
    expected = model(torch.tensor([TEXT[:100]]), output_attentions=True).attentions[0][0, :, -64:]
    assert tiny.relative_error(seen[0], expected.numpy()) < 3e-3


@pytest.mark.parametrize("name", WITHOUT_LATENTS)
def test_palu_at_full_rank_changes_nothing(folders, name):
    source, cpu = open_source(folders[name]), choose_cpu()
    fitted = fit_latents(source, [TEXT[:60]], cpu, lambda share: None, ratio=1)
    bases = [Bases(fitted[f"{layer}.keys"], fitted[f"{layer}.values"]) for layer in range(len(fitted) // 2)]
    engine = Engine(source.plan, source.weights, cpu, KvCache(Layout(source.plan.steps, bases=bases), cpu))
    assert usual_error(read(engine)[1], read(engine_of(folders[name]))[1]) < 5e-3  # The bases are stored in fp16.


@pytest.mark.parametrize("name", ["gemma4", "mistral4"])
def test_kvtc_restores_layers_of_different_widths(folders, name, tmp_path):
    (tmp_path / "text").write_text(tiny.PROSE)
    taut.compress(folders[name], tmp_path / "out", recipe="lossless", kv="kvtc", calibration=tmp_path / "text")
    source, settings = open_source(tmp_path / "out"), read_settings("f16", None, None, "memory")
    engine = open_engine(source, choose_cpu(), settings)
    codec, sequence, restored = (
        open_offloading(source, engine, settings).codec,
        engine.new_sequence(),
        engine.new_sequence(),
    )
    tokens = taut.load(tmp_path / "out").encode(tiny.PROSE)[:260]
    engine.forward(Feed(sequence, tokens, 0))
    run_through(codec.restore(run_through(codec.offload(sequence)), restored, 260))
    for layer in engine.kv.layout.layers:
        sides = (own[KvPages].read(layer, layer.tables, np.arange(260)) for own in (restored, sequence))
        for found, expected in zip(*sides, strict=True):
            assert tiny.relative_error(found[-128:], expected[-128:]) < 1e-6
            assert np.linalg.norm(found - expected) < 0.5 * np.linalg.norm(expected)


@pytest.mark.parametrize(("name", "widths"), [("gemma4", [[96, 96], [64, 64], [96, 96]]), ("mistral4", [[8, 40]] * 2)])
def test_analyze_takes_each_layer_at_its_own_width(folders, name, widths):
    found = analyze(open_source(folders[name]), None, 1, choose_cpu(), lambda *_: None)
    assert [[len(side) for side in layer] for layer in found.spectra] == widths


def test_a_latent_is_stored_once(folders):
    assert engine_of(folders["mistral4"]).kv.layout.bytes_for(64) == 2 * 64 * (2 * (8 + 48) + 8)


def test_what_latent_attention_cannot_use_is_refused_by_name(folders, tmp_path):
    for method, settings in [("qjl", {"kv": "qjl"}), ("palu", {"kv": "palu"}), ("rocketkv", {"kv_budget": 64})]:
        with pytest.raises(taut.InputError, match=f"latent attention, which cannot use {method}"):
            taut.load(folders["mistral4"], **settings)
    with pytest.raises(taut.InputError, match="cannot use palu"):
        taut.compress(folders["mistral4"], tmp_path / "out", kv="palu")


def test_a_policy_with_nothing_to_evict_says_so(tmp_path):
    with pytest.warns(taut.TautWarning, match="rocketkv has no effect"):
        taut.load(tiny.save(tiny_families.build("gemma4"), tmp_path), kv_budget=64)


def test_w4a16_leaves_the_projection_from_the_latent_whole_so_that_it_can_be_exported(tmp_path):
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "kv_lora_rank", "q_lora_rank"], 128)
    model = tiny_families.build("deepseek_v3", num_hidden_layers=1, qk_nope_head_dim=32, v_head_dim=32, **sizes)
    (tmp_path / "text").write_text(tiny.PROSE * 3)
    taut.compress(tiny.save(model, tmp_path / "model"), tmp_path / "out", recipe="w4a16", calibration=tmp_path / "text")
    output("export", tmp_path / "out", "--to", "compressed-tensors", "-o", tmp_path / "exported")
    config = json.loads((tmp_path / "exported" / "config.json").read_text())
    assert "model.layers.0.self_attn.kv_b_proj" in config["quantization_config"]["ignore"]
    found, expected = (taut.load(tmp_path / name).logits(TEXT[:40]) for name in ("exported", "out"))
    assert usual_error(found, expected) < 1e-5


def test_deepseek_v3_as_published_has_fp8_blocks_older_keys_and_a_layer_for_multi_token_prediction(tmp_path):
    model = tiny_families.build("deepseek_v3")
    folder, exact = tiny.save(model, tmp_path / "fp8"), tiny.save(model, tmp_path / "exact")
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    scaling = {key: rope[key] for key in rope.keys() - {"rope_type", "rope_theta"}} | {"type": "yarn"}
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    published = {"rope_theta": 10000, "rope_scaling": scaling, "quantization_config": quantization}
    published |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1}
    tiny.edit_json(folder / "config.json", "rope_parameters", "rope_interleave", "head_dim", **published)
    decoded = {}

    def quantize(tensors):
        for name in [name for name in tensors if "kv_b_proj" in name]:
            scales = torch.tensor([[0.01], [0.003]])
            by_row = scales.repeat_interleave(128, dim=0)[: len(tensors[name])]
            tensors[name], tensors[f"{name}_scale_inv"] = (tensors[name] / by_row).to(torch.float8_e4m3fn), scales
            decoded[name] = tensors[name].float() * by_row
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(2, 2)

    tiny.edit_tensors(folder, quantize)
    tiny.edit_tensors(exact, lambda tensors: tensors.update(decoded))
    with pytest.warns(taut.TautWarning, match="activation_scheme"):
        found = taut.load(folder, draft="none").logits(TEXT[:150])
    assert usual_error(found, taut.load(exact).logits(TEXT[:150])) < 1e-3
