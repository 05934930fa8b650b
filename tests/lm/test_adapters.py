"""A PEFT adapter is merged as PEFT applies it, or is refused by name."""

import dataclasses
import gc
import json
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
import warnings

import adapters
import numpy as np
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from adapters import TOKENS, TOLERANCE
from tiny import relative_error

import taut
from taut.kernels.choice import choose_cpu
from taut.lm.compression.compressor import LanguageModelCompressor
from taut.lm.exchange.export import export_model
from taut.lm.models.adapters import settings as adapter_settings
from taut.lm.models.source import open_source

TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}
TABLES = ["embed_tokens", "lm_head", "v_proj"]
PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"layers\.1\..*up_proj": 8},
    "alpha_pattern": {"^model.layers.0.mlp.down_proj": 20},
}
# The model's type, its settings, and the adapter's settings.
CASES = {
    "plain": ("llama", {}, {}),
    "rslora, patterns": ("llama", {}, PATTERNS | {"use_rslora": True}),
    "dora": ("llama", BIASED, {"use_dora": True, "target_modules": TABLES}),
    "biases": ("llama", BIASED, {"bias": "all"}),
    "its own biases": ("llama", BIASED, {"lora_bias": True}),
    "tied, embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied, head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "kept tied": ("llama", TIED, {"target_modules": TABLES, "ensure_weight_tying": True}),
    "saved modules": ("llama", TIED, {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "saved and kept tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("llama", TIED, {"trainable_token_indices": [5, 7]}),
    "tokens by module": ("llama", {}, {"trainable_token_indices": {"embed_tokens": [6], "lm_head": [5, 9]}}),
    "scaled embedding": ("gemma3_text", {"head_dim": 16}, {"target_modules": TABLES}),
    "transposed": ("gpt2", {}, {"use_dora": True, "target_modules": ["c_attn", "c_proj", "wpe"]}),
    "another head": ("gpt_neox", {}, {"target_modules": ".*(query_key_value|lm_head|embed_out)"}),
    "beside experts": ("mixtral", {}, {"target_modules": ["q_proj", "o_proj"]}),
}


def assert_same(model, expected):
    assert relative_error(taut.load(model, threads=1).logits(TOKENS), expected) < TOLERANCE


@pytest.mark.parametrize("name", CASES)
def test_running_compressing_and_exporting_all_have_the_adapter(name, tmp_path):
    model_type, sizes, settings = CASES[name]
    base = tiny.save(tiny.build(model_type, **sizes), tmp_path / "base")
    expected = adapters.logits(adapters.tune(base, tmp_path / "adapter", **settings))
    assert relative_error(taut.load(base).logits(TOKENS), expected) > 10 * TOLERANCE
    assert_same(tmp_path / "adapter", expected)
    assert taut.compress(tmp_path / "adapter", tmp_path / "out", recipe="lossless", threads=1).source == "adapter"
    assert_same(tmp_path / "out", expected)
    export_model(tmp_path / "out", tmp_path / "exported", lambda _: None)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert relative_error(adapters.logits(exported), expected) < 1e-4
    tables = exported.get_input_embeddings().weight, exported.get_output_embeddings().weight
    assert json.loads((tmp_path / "exported/config.json").read_text())["tie_word_embeddings"] == torch.equal(*tables)


@pytest.mark.parametrize("safe", [True, False])
def test_an_adapter_beside_the_weights_is_merged(original, copy, safe):
    tuned = adapters.adapt(transformers.AutoModelForCausalLM.from_pretrained(folder := copy(original)))
    adapters.save(tuned, folder, safe_serialization=safe)
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path="/nowhere")
    assert_same(folder, adapters.logits(tuned))


def test_trainable_tokens_alone(original, tmp_path):
    config = peft.TrainableTokensConfig(token_indices=[5, 6], target_modules=["embed_tokens"])
    assert_same(tmp_path, adapters.logits(adapters.tune(original, tmp_path, config)))


@pytest.mark.parametrize(
    "settings", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [272]}]
)
def test_an_adapter_may_add_tokens(settings, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tiny.build(**TIED), tmp_path / "base"))
    model.resize_token_embeddings(275, mean_resizing=False)
    tuned = adapters.save(adapters.adapt(model, **settings), tmp_path / "adapter")
    taut.compress(tmp_path / "adapter", tmp_path / "out", recipe="lossless")
    assert relative_error(taut.load(tmp_path / "out").logits([272, 5]), adapters.logits(tuned, [272, 5])) < TOLERANCE


def test_half_precision_is_rounded_as_peft_merges_it(tmp_path):
    base = tiny.save(tiny.build().bfloat16(), tmp_path / "base")
    merged = adapters.tune(base, tmp_path / "adapter").merge_and_unload().state_dict()
    tensors = open_source(tmp_path / "adapter").weights.checkpoint.tensors
    same = [
        np.mean(tensors[name].view(np.int16) == tensor.view(torch.int16).numpy()) for name, tensor in merged.items()
    ]
    assert min(same) > 0.999


@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["lm_head"], "use_dora": True}, {"trainable_token_indices": [5]}]
)
def test_a_state_dict_with_the_adapter_inside(original, copy, settings):
    tuned = adapters.adapt(transformers.AutoModelForCausalLM.from_pretrained(folder := copy(original)), **settings)
    state = {f"_orig_mod.{name}": tensor.clone() for name, tensor in tuned.state_dict().items()}
    safetensors.torch.save_file(state, folder / "model.safetensors")
    with pytest.raises(taut.ModelError, match=r"adapter that is not merged.*adapter_config\.json"):
        taut.load(folder)
    tuned.peft_config["default"].save_pretrained(folder)
    assert_same(folder, adapters.logits(tuned))


@pytest.fixture(scope="module")
def adapter(original, tmp_path_factory):
    adapters.tune(original, folder := tmp_path_factory.mktemp("adapter"))
    return folder


def test_the_adapters_own_tokenizer_files_come_before_the_bases(original, adapter, copy, tmp_path):
    base, own = copy(original), copy(adapter)
    tiny.edit_json(own / "adapter_config.json", base_model_name_or_path=str(base))
    tiny.edit_json(base / "generation_config.json", eos_token_id=9)
    (base / "chat_template.jinja").write_text("base")
    messages = [{"role": "user", "content": "Hi"}]
    assert taut.load(own).encode(messages) == taut.load(base).encode("base")
    tiny.save_tokenizer(own, template="own")
    taut.compress(own, tmp_path / "out", recipe="lossless")
    for folder in (own, tmp_path / "out"):
        assert taut.load(folder).encode(messages) == taut.load(base).encode("own")
        assert 9 in open_source(folder).end_tokens


def test_an_end_token_that_training_changed_is_not_undone_by_the_bases_files(original, adapter, copy, tmp_path):
    base, own = copy(original), copy(adapter)
    tiny.edit_json(own / "adapter_config.json", base_model_name_or_path=str(base))
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    transformers.AutoTokenizer.from_pretrained(base, eos_token="<end>").save_pretrained(own)
    taut.compress(own, tmp_path / "out", recipe="lossless")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token_id == tiny.END_OF_TURN


def test_a_trainers_output_folder_names_its_checkpoints(original, adapter, tmp_path):
    shutil.copytree(adapter, tmp_path / "run/checkpoint-10")
    shutil.copytree(original, tmp_path / "run/merged")
    with pytest.raises(taut.ModelError, match=r"in it do: checkpoint-10, merged\. Give one"):
        taut.load(tmp_path / "run")


def test_the_resume_key_follows_the_adapter(original, adapter, copy):
    tiny.edit_json((stronger := copy(adapter)) / "adapter_config.json", lora_alpha=7)
    folders = original, adapter, adapter, stronger
    keys = [
        LanguageModelCompressor(open_source(folder), None, choose_cpu(), lambda *_: None).key() for folder in folders
    ]
    assert keys[1] == keys[2] and len({*keys}) == 3


def test_merging_holds_one_matrix_at_a_time_and_leaves_nothing(tmp_path, monkeypatch):
    base = tiny.save(tiny.build(hidden_size=256, intermediate_size=512, num_hidden_layers=8), tmp_path / "base")
    adapters.tune(base, tmp_path / "adapter")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    # A run that is killed leaves its folder of links, and it imports no torch.
    script = "import os, sys, taut; m = taut.load(sys.argv[1]); os._exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "adapter"], check=True)
    assert any(scratch.iterdir())
    tracemalloc.start()
    source = open_source(tmp_path / "adapter")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (base / "model.safetensors").stat().st_size / 4
    del source
    gc.collect()
    assert not any(scratch.iterdir())


def test_every_setting_of_peft_is_known_or_refused(adapter, copy):
    known = adapter_settings._APPLIED | adapter_settings._IMPLIED | adapter_settings._FOR_TRAINING
    others = {field.name for field in dataclasses.fields(peft.LoraConfig)} - known | {"a_later_setting"}
    assert {"alora_invocation_tokens", "layer_replication", "target_parameters"} <= others
    folder = copy(adapter)
    for key in others:
        tiny.edit_json(folder / "adapter_config.json", **dict.fromkeys(others) | {key: [1]})
        with pytest.raises(taut.ModelError, match=rf"sets {key} to \[1\].*merge_and_unload"):
            taut.load(folder)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"r": 8}, r"does not fit.*lora_A as \(4, "),
        ({"lora_alpha": "big"}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "/nowhere/base"}, "is an adapter for /nowhere/base.*base_model_name_or_path"),
    ],
)
def test_settings_that_cannot_be_applied_are_refused_by_name(adapter, copy, change, complaint):
    tiny.edit_json((folder := copy(adapter)) / "adapter_config.json", **change)
    with pytest.raises(taut.ModelError, match=complaint):
        taut.load(folder)


def test_a_pattern_cannot_take_forever(adapter, copy):
    tiny.edit_json((folder := copy(adapter)) / "adapter_config.json", alpha_pattern={"((.*)*)*!": 1})
    assert_same(folder, taut.load(adapter).logits(TOKENS))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda tensors: tensors.clear(), "is empty"),
        (lambda tensors: tensors.pop(min(tensors)), "lacks .*lora_A"),
        (lambda tensors: tensors[min(tensors)].fill_(torch.nan), "NaN or infinity in model.layers.0.mlp.down_proj"),
        (lambda tensors: tensors.update({"base_model.model.score.weight": torch.ones(2, 72)}), "score.weight, which"),
    ],
)
def test_tensors_that_cannot_be_applied_are_refused_by_name(adapter, copy, change, complaint):
    path = (folder := copy(adapter)) / "adapter_model.safetensors"
    change(tensors := {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()})
    safetensors.torch.save_file(tensors, path)
    with pytest.raises(taut.ModelError, match=complaint):
        taut.load(folder)


def test_an_adapter_that_is_left_out_is_named(original, compressed, adapter, copy):
    for source, names in [
        (original, ["adapter_config.json"]),
        (compressed, ["adapter_config.json", "adapter_model.safetensors"]),
    ]:
        folder = copy(source)
        for name in names:
            (folder / name).symlink_to(adapter / name)
        with pytest.warns(taut.TautWarning, match=f"{names[-1]} is not applied"):
            assert_same(folder, taut.load(source).logits(TOKENS))
    tiny.edit_json((own := copy(adapter)) / "adapter_config.json", base_model_name_or_path=str(compressed))
    with pytest.raises(taut.ModelError, match="It is quantized"):
        taut.load(own)


def test_a_config_beside_an_adapter_is_named_if_it_differs(original, adapter, copy):
    ((folder := copy(adapter)) / "config.json").write_bytes((original / "config.json").read_bytes())
    tiny.edit_json(folder / "config.json", use_cache=False)
    with warnings.catch_warnings(action="error"):
        taut.load(folder)
    tiny.edit_json(folder / "config.json", max_position_embeddings=999)
    with pytest.warns(taut.TautWarning, match="differs from the base model's in max_position_embeddings"):
        assert taut.load(folder).context_length == 160
