"""What a model's folder declares is used, and what is not used is named."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny
import torch
from tiny import TOKENS, reference_logits, relative_error

import taut
from taut.lm.exchange.export import export_model
from taut.lm.models.source import open_source
from taut.lm.text.prompts import Prompts
from taut.lm.text.templates import read_template_texts

GOLDEN = Path(__file__).parents[1] / "golden"
YARN = {"rope_type": "yarn", "factor": 4.0}
TEMPLATES = {"tool_use": tiny.TOOLS_TEMPLATE, "rag": "{{ documents }}" + "x" * 5000}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(tiny.PROSE)
    return tmp_path / "text"


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        lambda name: name.replace("self_attn.", "_orig_mod.self_attn."),
        lambda name: f"base_model.model.{name}".replace("_proj.", "_proj.base_layer."),
    ],
)
def test_the_names_that_wrappers_leave_are_read(original, copy, rename, tmp_path):
    tiny.edit_tensors(folder := copy(original), lambda found: found.update({rename(n): found.pop(n) for n in [*found]}))
    taut.compress(folder, tmp_path / "out", recipe="lossless")
    export_model(tmp_path / "out", tmp_path / "exported", lambda _: None)
    assert np.array_equal(reference_logits(tmp_path / "exported", TOKENS[:9]), reference_logits(original, TOKENS[:9]))


def test_two_tensors_for_one_name_are_refused(original, copy):
    tiny.edit_tensors(
        folder := copy(original), lambda found: found.update({"_orig_mod.model.norm.weight": torch.ones(72)})
    )
    with pytest.raises(taut.ModelError, match=r"two different tensors for model\.norm\.weight"):
        taut.load(folder)


def test_unused_tensors_are_named_but_buffers_and_tied_copies_are_not(tmp_path):
    folder, attention = tiny.save(tiny.build(tie_word_embeddings=True), tmp_path), "model.layers.0.self_attn"
    harmless = {f"{attention}.rotary_emb.inv_freq": torch.ones(9), f"{attention}.k_proj.bias": torch.zeros(36)}
    tiny.edit_tensors(
        folder, lambda found: found.update(harmless, **{"lm_head.weight": found["model.embed_tokens.weight"].clone()})
    )
    taut.load(folder)  # Any warning is an error here.
    tiny.edit_tensors(folder, lambda found: found.update({f"{attention}.q_proj.bias": torch.ones(72)}))
    with pytest.warns(taut.TautWarning, match=rf"not used: {attention}\.q_proj\.bias\. "):
        taut.load(folder)
    tiny.edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.warns(taut.TautWarning, match=r"model\.layers\.1\..* and 5 more"):
        taut.load(folder)


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        (YARN | {"original_max_position_embeddings": 64}, 256),
        (YARN | {"original_max_position_embeddings": 20}, 160),
        (YARN, 640),
        ({"rope_type": "linear", "factor": 2.0, "original_max_position_embeddings": 160}, 320),
        ({"rope_type": "dynamic", "factor": 2.0}, 160),
    ],
)
def test_scaling_lengthens_the_context(original, copy, scaling, context):
    tiny.edit_json((folder := copy(original)) / "config.json", "rope_parameters", rope_scaling=scaling)
    model, tokens = taut.load(folder), TOKENS[:context]
    assert model.context_length == context
    assert relative_error(model.logits(tokens), reference_logits(folder, tokens)) < 3e-3
    assert ("dynamic RoPE scaling" in open_source(folder).plan.context_note) == (scaling["rope_type"] == "dynamic")


def test_another_weights_file_is_refused(original, copy):
    tiny.edit_json((folder := copy(original)) / "config.json", transformers_weights="other.safetensors")
    with pytest.raises(taut.ModelError, match="transformers_weights"):
        taut.load(folder)


def test_a_stored_folder_with_a_key_that_is_now_refused_still_opens(copy):
    folder = copy(GOLDEN / "folder-v1")
    tiny.edit_json(folder / "config.json", is_causal=False)
    tiny.edit_json(
        folder / "taut.json", files=json.loads((folder / "taut.json").read_text())["files"] | {"config.json": {}}
    )
    with pytest.warns(taut.TautWarning, match="is_causal"):
        taut.load(folder)


def add_templates(folder):
    (folder / "additional_chat_templates").mkdir()
    for name, template in TEMPLATES.items():
        (folder / f"additional_chat_templates/{name}.jinja").write_text(template)


def test_named_templates_are_carried_counted_and_sealed(original, copy, text, tmp_path):
    add_templates(folder := copy(original))
    report = taut.compress(folder, out := tmp_path / "out", size=150_000, calibration=text)
    assert sum(path.stat().st_size for path in out.rglob("*") if path.is_file()) == report.folder_bytes <= 150_000
    export_model(out, tmp_path / "exported", lambda _: None)
    assert {path.stem: path.read_text() for path in tmp_path.glob("exported/*/*.jinja")} == TEMPLATES
    (out / "additional_chat_templates/rag.jinja").write_text("cut")
    with pytest.raises(taut.ModelError, match=r"rag\.jinja is damaged or was changed"):
        taut.load(out)
    manifest = json.loads((out / "taut.json").read_text())
    files = manifest["files"]
    assert manifest["version"] == 4
    tiny.edit_json(out / "taut.json", files=files | {"additional_chat_templates/../../text": {}})
    with pytest.raises(taut.ModelError, match=r"taut\.json is damaged"):
        taut.load(out)


def test_a_stored_folder_of_version_4_opens_with_its_templates():
    model = taut.load(GOLDEN / "folder-v4")
    assert relative_error(model.logits(TOKENS[:4]), np.load(GOLDEN / "folder-v4.logits.npy")) < 1e-2
    assert read_template_texts(Prompts(open_source(GOLDEN / "folder-v4")).tokenizer)["tool_use"][1] == "{{ tools }}"


def test_gguf_gets_the_context_the_templates_and_the_sampling(text, tmp_path):
    folder = tiny.save(tiny.build("qwen2", hidden_size=64, intermediate_size=64), tmp_path / "model")
    add_templates(folder)
    tiny.edit_json(folder / "config.json", "rope_parameters", rope_scaling=YARN)
    declared = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25}
    tiny.edit_json(folder / "generation_config.json", do_sample=True, **declared)
    taut.compress(folder, tmp_path / "out", recipe="gguf-q8_0", calibration=text)
    export_model(tmp_path / "out", tmp_path / "model.gguf", lambda _: None, "gguf")
    fields = gguf.GGUFReader(tmp_path / "model.gguf").fields
    sampling = [fields[f"general.sampling.{key}"] for key in ("temp", "top_k", "top_p", "min_p", "penalty_repeat")]
    assert [field.contents() for field in sampling] == [*declared.values()]
    assert [field.types[0].name for field in sampling] == ["FLOAT32", "INT32", *["FLOAT32"] * 3]
    assert fields["qwen2.context_length"].contents() == 640
    assert fields["qwen2.rope.scaling.original_context_length"].contents() == 160
    assert fields["tokenizer.chat_template"].contents() == tiny.TEMPLATE
    assert {name: fields[f"tokenizer.chat_template.{name}"].contents() for name in TEMPLATES} == TEMPLATES


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    model = tiny.build(hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            weight.view(-1, 4).scatter_(1, weight.view(-1, 4).abs().argsort(1)[:, :2], 0)
    return tiny.save(model.bfloat16(), tmp_path_factory.mktemp("pruned"))


@pytest.mark.parametrize("recipe", ["lossless", "nf4", "nvfp4", "wanda-2of4"])
def test_some_recipes_keep_every_zero_of_a_pruned_model(pruned, text, tmp_path, recipe):
    taut.compress(pruned, tmp_path / "out", recipe=recipe, calibration=None if recipe == "lossless" else text)
    original = open_source(pruned)
    for name, matrix in open_source(tmp_path / "out").weights.packed.items():
        zeros = original.weights.matrix(original.plan.linears()[name]).decode() == 0
        assert not matrix.decode()[zeros].any()


@pytest.mark.parametrize("recipe", ["q4", "w4a16", "slicegpt"])
def test_the_others_say_that_they_do_not(pruned, text, tmp_path, recipe):
    with pytest.warns(taut.TautWarning, match=rf"is pruned, and {recipe} gives about \d+% of its zeros.*nf4"):
        taut.compress(pruned, tmp_path / "out", recipe=recipe, calibration=text)
