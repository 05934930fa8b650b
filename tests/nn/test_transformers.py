"""taut folders in transformers, and `taut compress` on models that only transformers knows."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from commands import command, output
from scipy.io import wavfile
from tiny import TOKENS

import taut
import taut.nn
from taut.lm.exchange.export import export_model

GOLDEN = Path(__file__).parents[1] / "golden"
SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}


def typical_error(found, expected):
    found, expected = (np.asarray(each, np.float32).reshape(-1, each.shape[-1]) for each in (found, expected))
    return tiny.typical_error(found, expected)


def logits(model, tokens=TOKENS[:40]):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float()


@pytest.mark.parametrize(
    ("model_type", "settings", "recipe"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}, "q6"),
        ("llama", {}, "lossless-archive"),
        ("qwen3", {"head_dim": 16}, "spqr"),
        ("gemma3_text", {"head_dim": 16}, "q6"),
        *((name, {}, "q6") for name in ["phi3", "gpt2", "gpt_neox", *tiny.MIXTURES]),
    ],
)
def test_from_pretrained_keeps_a_folder_packed_and_agrees_with_the_engine(tmp_path, model_type, settings, recipe):
    source = tiny.save(tiny.build(model_type, **settings).bfloat16(), tmp_path / "model")
    (text := tmp_path / "text").write_text(tiny.PROSE)
    taut.compress(source, tmp_path / "out", recipe=recipe, calibration=None if "lossless" in recipe else text)
    model, facts = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(facts.values())
    assert all(parameter.ndim == 1 or len(parameter) == 6 for parameter in model.parameters()), "only routers are left"
    # Each side rounds its own inputs to int8.
    assert typical_error(logits(model), taut.load(tmp_path / "out").logits(TOKENS[:40])) < 0.04
    model.tie_weights()


def test_generate_pipeline_dtypes_and_other_heads(compressed):
    model, engine = transformers.AutoModelForCausalLM.from_pretrained(compressed), taut.load(compressed)
    written = model.generate(torch.tensor([TOKENS[:9]]), max_new_tokens=6, do_sample=False)[0].tolist()
    scores = engine.logits(written[:-1])[8:]
    assert (scores.max(axis=1) - scores[np.arange(6), written[9:]]).max() < 0.1 * scores.std()
    (answer,) = transformers.pipeline("text-generation", str(compressed))("A ferry", max_new_tokens=4, do_sample=False)
    assert answer["generated_text"].startswith("A ferry")
    narrow = transformers.AutoModelForCausalLM.from_pretrained(compressed, dtype=torch.bfloat16, device_map="cpu")
    assert (model.dtype, narrow.dtype) == (torch.float32, torch.bfloat16)
    assert typical_error(logits(narrow), logits(model)) < 0.1
    base = transformers.AutoModel.from_pretrained(compressed)
    assert torch.equal(base(torch.tensor([TOKENS[:9]]))[0], model.model(torch.tensor([TOKENS[:9]]))[0])
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(compressed, num_labels=3)
    assert (type(classifier.score), logits(classifier).shape) == (torch.nn.Linear, (3,))


def test_a_folder_on_the_hub_gets_its_other_files_fetched(compressed, tmp_path, monkeypatch):
    snapshot = tmp_path / "models--someone--model" / "snapshots" / ("0" * 40)
    shutil.copytree(compressed, snapshot, ignore=lambda _, names: {*names} - {"config.json", "weights.safetensors"})

    def download(name, revision, allow_patterns, cache_dir):
        assert (name, revision, cache_dir) == ("someone/model", snapshot.name, tmp_path)
        for file in compressed.iterdir():
            if any(map(file.match, allow_patterns)) and not (snapshot / file.name).exists():
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    options = {"revision": snapshot.name, "cache_dir": tmp_path, "local_files_only": True}
    model = transformers.AutoModelForCausalLM.from_pretrained("someone/model", **options)
    assert torch.equal(logits(model), logits(taut.nn.load(compressed)))


def test_without_the_import_transformers_fails(compressed):
    script = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", script, compressed], capture_output=True, text=True)
    assert done.returncode == 1
    assert "OSError: Error no file named model.safetensors" in done.stderr


@pytest.mark.parametrize("name", ["folder-v1", "folder-v2"])
def test_folders_of_earlier_releases_load_too(name):
    engine = taut.load(GOLDEN / name)
    tokens = engine.encode("A golden file.")
    assert typical_error(logits(taut.nn.load(GOLDEN / name), tokens), engine.logits(tokens)) < 0.04


def test_nothing_is_made_up_for_a_damaged_sliced_or_mismatched_folder(compressed, copy):
    with pytest.raises(taut.ModelError, match="sliced"):
        taut.nn.load(GOLDEN / "folder-v2-sliced")
    with pytest.raises(taut.ModelError, match=r"nothing for model\.layers\.2"):
        transformers.AutoModelForCausalLM.from_pretrained(compressed, num_hidden_layers=3)
    with pytest.raises(taut.ModelError, match="does not suit"):
        transformers.AutoModelForCausalLM.from_pretrained(compressed, intermediate_size=64)
    weights = copy(compressed) / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(taut.ModelError, match="damaged"):
        transformers.AutoModelForCausalLM.from_pretrained(weights.parent)


def test_peft_trains_an_adapter_and_loads_it_again(compressed, tmp_path):
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(taut.nn.load(compressed), peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    ids, optimizer, losses = torch.tensor([TOKENS[:30]]), torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(15):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.6 * losses[0]
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(taut.nn.load(compressed), tmp_path)), logits(model.eval()))
    with pytest.raises(taut.TautError, match="cannot be changed"):
        model.merge_and_unload()


def test_a_model_compressed_in_python_is_saved_for_from_pretrained(tmp_path):
    model = taut.nn.compress(tiny.build("gpt2"))
    taut.nn.save(model, tmp_path / "out")
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(model))
    export_model(tmp_path / "out", tmp_path / "hf", lambda _: None)
    assert typical_error(tiny.reference_logits(tmp_path / "hf", TOKENS[:40]), logits(model)) < 0.05
    with pytest.raises(taut.OutputError, match=r"Use taut\.nn\.save"):
        model.save_pretrained(tmp_path / "wrong")


def test_saving_over_the_source_loses_nothing(compressed, copy, tmp_path):
    model = taut.nn.load(folder := copy(compressed))
    with pytest.raises(taut.OutputError, match="the model came from there"):
        taut.nn.save(model, folder, force=True)
    taut.nn.save(model, tmp_path / "out")
    taut.nn.save(taut.nn.load(tmp_path / "out"), tmp_path / "out", force=True)
    assert (tmp_path / "out" / "tokenizer.json").read_bytes() == (compressed / "tokenizer.json").read_bytes()
    assert torch.equal(logits(taut.nn.load(tmp_path / "out")), logits(model))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=tiny.VOCABULARY, max_position_embeddings=128, **SIZES)
    folder = tiny.save(transformers.BertForMaskedLM(config), tmp_path_factory.mktemp("bert"))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text("{}")
    (folder / "modeling.py").write_text("raise SystemExit")
    return folder


def test_the_command_packs_an_unknown_model_and_says_so(bert, tmp_path):
    (tmp_path / "text").write_text(tiny.PROSE)
    printed = output("compress", bert, "-o", tmp_path / "out", "--calibration", tmp_path / "text")
    assert "PyTorch, as BertForMaskedLM: taut's engine does not run it" in printed
    facts = json.loads(output("info", tmp_path / "out", "--json"))
    assert 0.999 < facts["report"]["cosine"] < 1
    assert facts["report"]["folder_bytes"] == sum(file.stat().st_size for file in (tmp_path / "out").rglob("*.*"))
    assert ((tmp_path / "out" / "1_Pooling" / "config.json").exists(), (tmp_path / "out" / "modeling.py").exists()) == (
        True,
        False,
    )
    model, original = (transformers.AutoModelForMaskedLM.from_pretrained(folder) for folder in (tmp_path / "out", bert))
    assert model.cls.predictions.decoder.kernel is model.bert.embeddings.word_embeddings.kernel
    assert typical_error(logits(model), logits(original)) < 0.03
    status, _, said = command("run", tmp_path / "out", "Hello")
    assert (status, "import taut.nn" in said, "Traceback" in said) == (1, True, False)
    with pytest.raises(taut.ModelError, match="already compressed"):
        taut.compress(tmp_path / "out", tmp_path / "again")


def test_a_config_that_names_another_head_than_the_weights_have(bert, tmp_path):
    config = transformers.AutoConfig.from_pretrained(bert, num_labels=1)
    for name, kind, named in [
        ("body", transformers.BertModel, "BertForMaskedLM"),
        ("both", transformers.BertForPreTraining, "BertForMaskedLM"),
        ("unknown", transformers.BertForSequenceClassification, "MyRanker"),
        ("ranker", transformers.BertForSequenceClassification, "BertForSequenceClassification"),
    ]:
        tiny.edit_json(tiny.save(kind(config), tmp_path / name) / "config.json", architectures=[named])
    assert taut.compress(tmp_path / "body", tmp_path / "out").model_class == "BertModel"
    assert type(taut.nn.load(tmp_path / "out")) is transformers.BertModel
    with pytest.warns(taut.TautWarning, match="does not use 4 of the stored tensors"):
        taut.compress(tmp_path / "both", tmp_path / "out", force=True)
    with pytest.raises(taut.ModelError, match=r"no place for classifier\.bias"):
        taut.compress(tmp_path / "unknown", tmp_path / "out", force=True)
    assert 0.9 < taut.compress(tmp_path / "ranker", tmp_path / "out", recipe="q2", force=True).cosine < 1 - 1e-7


def test_images_and_sounds_calibrate_their_models(tmp_path):
    from PIL import Image

    random, data = np.random.default_rng(0), tmp_path / "data"
    data.mkdir()
    for number in range(5):
        Image.fromarray(random.integers(256, size=(20, 30), dtype=np.uint8)).save(data / f"{number}.PNG")
        wavfile.write(data / f"{number}.wav", 8000, random.integers(-999, 999, (4000, 2), dtype=np.int16))
    vit = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, patch_size=8, num_labels=10, **SIZES)
    )
    sizes = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 64)]
    }
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    config = transformers.WhisperConfig(
        vocab_size=300, d_model=32, max_source_positions=50, begin_suppress_tokens=None, **sizes, **ids
    )
    for name, model, processor in [
        ("vit", vit, transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})),
        (
            "whisper",
            transformers.WhisperForConditionalGeneration(config),
            transformers.WhisperFeatureExtractor(chunk_length=1),
        ),
    ]:
        model.save_pretrained(tmp_path / name)
        processor.save_pretrained(tmp_path / name)
        for calibration, fitted_on, scored_on in [
            (data, "4 inputs from data", "1 others"),
            (None, "", "4 random inputs"),
        ]:
            report = taut.compress(tmp_path / name, tmp_path / "out", calibration=calibration, force=True)
            assert (report.calibration, report.held_out, report.cosine > 0.999) == (fitted_on, scored_on, True)
    (data / "0.wav").write_text("no sound")
    with pytest.raises(taut.InputError, match=r"0\.wav cannot be read"):
        taut.compress(tmp_path / "whisper", tmp_path / "other", calibration=data)


def test_what_cannot_be_packed_is_refused_and_no_code_runs(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    for options, complaint in [
        ({"size": "1kB"}, "cannot be made as small"),
        ({"kv": "palu"}, "option kv applies only"),
        ({"recipe": "slicegpt"}, "whole language"),
    ]:
        with pytest.raises(taut.InputError, match=complaint):
            taut.compress(folder, tmp_path / "out", **options)
    tiny.edit_tensors(folder, lambda tensors: tensors.pop("bert.encoder.layer.0.output.dense.weight"))
    with pytest.raises(taut.ModelError, match=r"lacks bert\.encoder\.layer\.0\.output"):
        taut.compress(folder, tmp_path / "out")
    tiny.edit_json(folder / "config.json", model_type="mine", auto_map={"AutoConfig": "modeling.Config"})
    with pytest.raises(taut.ModelError, match="Neither taut's engine nor transformers"):
        taut.compress(folder, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
