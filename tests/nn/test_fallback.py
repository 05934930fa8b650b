"""A text model that the engine does not run generates through transformers, and gives what `generate` gives."""

import importlib.util
import json
import shutil
import warnings

import float_checkpoints
import numpy as np
import pytest
import tiny
import torch
import transformers
from commands import command
from serving import running

import taut
import taut.nn
from taut.nn.layers import Packed

pytestmark = pytest.mark.filterwarnings("ignore:.*runs in transformers")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
GEMMA_3N = {
    "head_dim": 18,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "laurel_rank": 4,
    "activation_sparsity_pattern": [0.0, 0.0],
}
MODELS = {
    "cohere": {},
    "olmoe": EXPERTS,
    "qwen2_moe": EXPERTS | {"moe_intermediate_size": 44, "shared_expert_intermediate_size": 40},
    "gemma3n_text": GEMMA_3N,
    "mamba": {},
    "jamba": EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": 8},
}
PROMPTS = ["The ferry crossed at dawn.", "The ferry crossed twice", "A"]
HI = [{"role": "user", "content": "Hi"}]


def saved(folder, kind):
    return tiny.save(tiny.build(kind, **MODELS[kind]), folder)


@pytest.fixture(scope="module")
def olmoe(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("olmoe"), "olmoe")


def generated(reference, folder, tokens, count):
    found = reference.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)[0, len(tokens) :]
    return transformers.AutoTokenizer.from_pretrained(folder).decode(found, skip_special_tokens=True)


@pytest.mark.parametrize("kind", MODELS)
def test_replies_are_those_of_generate_together_and_after_one_another(tmp_path, kind):
    reference = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path, kind))
    with pytest.warns(taut.TautWarning, match=f"{kind}.*runs in transformers. That is slower"):
        model = taut.load(tmp_path, threads=1, lookup=True)
    expected = [generated(reference, tmp_path, model.encode(prompt), 6) for prompt in PROMPTS]
    assert model.batch(PROMPTS, max_tokens=6) == expected
    assert ["".join(model.stream(prompt, max_tokens=6)) for prompt in [*PROMPTS[:2], *PROMPTS[1:]]] == [
        *expected[:2],
        *expected[1:],
    ]
    assert tiny.relative_error(model.logits(tiny.TOKENS[:20]), tiny.reference_logits(tmp_path, tiny.TOKENS[:20])) < 1e-4


@pytest.mark.parametrize("kind", ["olmoe", "gemma3n_text", "jamba"])
def test_the_server_reuses_prefixes_where_the_cache_allows_it(tmp_path, kind):
    reference = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path, kind))
    with running(tmp_path) as server:
        for prompt in (tiny.TOKENS[:90], tiny.TOKENS[:100]):
            found = server.complete(prompt, max_tokens=4)
            assert found.choices[0].text == generated(reference, tmp_path, prompt, 4)
        assert (found.usage.prompt_tokens_details.cached_tokens > 60) == (kind != "jamba")
        assert server.scheduler.memory.used > 0 or kind == "jamba"


def test_a_compressed_model_runs_packed_with_grammars_and_from_the_command_line(olmoe, tmp_path):
    report = taut.compress(olmoe, folder := tmp_path / "packed", recipe="q8", threads=1)
    assert report.packed_weights > 2 * 4 * 3 * 72 * 172
    model, reference = taut.load(folder, threads=1), taut.nn.load(folder)
    assert isinstance(model._engine._model.model.layers[1].mlp.experts.down_proj[3], Packed)
    expected = generated(reference, folder, model.encode(HI), 6)
    assert model.chat(HI, max_tokens=6) == expected
    assert json.loads(model.chat(HI, json_schema={"enum": ["ebb", "flood"]})) in ("ebb", "flood")
    status, printed, errors = command("run", folder, "Hi", "--max-tokens", 6, "--threads", 1)
    assert (status, printed, errors.count("slower")) == (0, expected + "\n", 1)
    with running(folder) as server:
        with (folder / "weights.safetensors").open("r+b") as file:  # The server has a copy of its own.
            file.write(bytes((folder / "weights.safetensors").stat().st_size))
        assert server.chat(HI, max_tokens=6).choices[0].message.content == expected


def test_a_text_model_inside_a_wrapper_ends_at_the_tokens_of_its_text_config(tmp_path):
    text = tiny.build("cohere").config
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlavaConfig(vision_config=vision | {"intermediate_size": 16}, text_config=text)
    torch.manual_seed(0)
    reference = transformers.LlavaForConditionalGeneration(config).eval()
    (tiny.save(reference, tmp_path) / "generation_config.json").unlink()
    model = taut.load(tmp_path, threads=1)
    expected = reference(torch.tensor([tiny.TOKENS[:9]])).logits[0].detach().numpy()
    assert tiny.relative_error(model.logits(tiny.TOKENS[:9]), expected) < 1e-5
    assert (model.context_length, model._source.end_tokens) == (160, {tiny.EOS})


def test_a_wrapper_whose_other_parts_do_not_load_runs_its_text_model(tmp_path):
    saved(tmp_path, "gemma3n_text")
    expected, text = (
        tiny.reference_logits(tmp_path, tiny.TOKENS[:9]),
        json.loads((tmp_path / "config.json").read_text()),
    )
    wrapper = {"model_type": "gemma3n", "architectures": ["Gemma3nForConditionalGeneration"], "text_config": text}
    small = {"hidden_size": 16, "conf_num_hidden_layers": 1, "conf_num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(wrapper | {"audio_config": small}))
    tiny.edit_tensors(
        tmp_path,
        lambda tensors: tensors.update(
            {name.replace("model.", "model.language_model.", 1): tensors.pop(name) for name in [*tensors]}
        ),
    )
    np.testing.assert_allclose(taut.load(tmp_path, threads=1).logits(tiny.TOKENS[:9]), expected, atol=1e-5)


@pytest.mark.parametrize("option", [{"kv": "q8"}, {"kv_budget": 64}, {"kv_store": "memory"}, {"draft": "."}])
def test_an_option_that_only_the_engine_has_is_refused_by_name(olmoe, option):
    with pytest.raises(taut.InputError, match=f"olmoe.*no use for {next(iter(option))}\\."):
        taut.load(olmoe, **option)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM, which generates no text"),
        ({"model_type": "olmoe", "is_causal": False}, "is_causal"),
        ({"model_type": "vit"}, "vit, which generates no text"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "an encoder-decoder"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}, "Neither taut's engine nor"),
    ],
)
def test_a_model_that_continues_no_text_is_refused_and_its_code_is_not_run(olmoe, copy, config, named):
    (folder := copy(olmoe)).joinpath("config.json").write_text(json.dumps(config))
    (folder / "homemade.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    with (
        warnings.catch_warnings(action="error", category=taut.TautWarning),
        pytest.raises(taut.ModelError, match=named),
    ):
        taut.load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("form", ["fp8 blocks", "modelopt fp8 blocks"])
def test_a_quantized_checkpoint_is_refused_since_transformers_may_misread_it(tmp_path, form):
    float_checkpoints.quantized(tmp_path, form, "cohere")
    with pytest.raises(taut.ModelError, match=r"is quantized, with (fp8|modelopt).*original"):
        taut.load(tmp_path / "model")
    with pytest.raises(taut.ModelError, match="already compressed"):
        taut.compress(tmp_path / "model", tmp_path / "packed")
    (tmp_path / "model" / "hf_quant_config.json").unlink(missing_ok=True)
    shutil.copy(tmp_path / "decoded" / "config.json", tmp_path / "model")
    with pytest.raises(taut.ModelError, match=r"leaves out .*weight_scale"):
        taut.load(tmp_path / "model")


def test_a_kernel_that_the_config_names_is_not_fetched(olmoe, copy):
    tiny.edit_json((folder := copy(olmoe)) / "config.json", attn_implementation="someone/kernel")
    assert taut.load(folder)._engine._model.config._attn_implementation == "sdpa"


def test_a_missing_library_is_named(olmoe, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "transformers" else find(name))
    with pytest.raises(taut.TautError, match=r"olmoe.*needs transformers.*taut\[transformers\]"):
        taut.load(olmoe)
