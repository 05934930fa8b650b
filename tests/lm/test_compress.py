import itertools
import json

import numpy as np
import pytest
import tiny
import torch
from tiny import PROSE, TOKENS, reference_logits, relative_error

import taut
from taut.lm.compression import compressor
from taut.lm.documents.reading import read_documents
from taut.lm.models.source import open_source


def test_each_recipe_is_larger_and_closer_than_the_last(original, tmp_path):
    reports = [taut.compress(original, tmp_path / name, recipe=name) for name in [f"q{bits}" for bits in range(2, 9)]]
    for fewer, more in itertools.pairwise(reports):
        assert fewer.folder_bytes < more.folder_bytes
        assert fewer.kl > 1.3 * more.kl


@pytest.mark.usefixtures("short_sampled_text")
def test_the_report_describes_the_files_on_disk(original, tmp_path):
    events = []
    report = taut.compress(original, tmp_path / "out", progress=lambda *event: events.append(event))
    assert report.folder_bytes == sum(path.stat().st_size for path in (tmp_path / "out").iterdir())
    assert report.bits_per_weight == 8 * report.folder_bytes / tiny.build().num_parameters()
    card = (tmp_path / "out/README.md").read_text()
    assert f"{report.kl:.4f}" in card
    assert f"{report.top1_agreement:.1%}" in card
    assert str(original.parent) not in card
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (original / "tokenizer.json").read_bytes()
    assert not any(name.endswith("proj.weight") for name in open_source(tmp_path / "out").weights.checkpoint.tensors)
    for _, stage in itertools.groupby(events, lambda event: event[0]):
        shares = [share for _, share in stage]
        assert shares == sorted(shares)
        assert (shares[0], shares[-1]) == (0, 1)


@pytest.mark.parametrize("text", [None, PROSE[:400], PROSE])
@pytest.mark.usefixtures("short_sampled_text")
def test_scored_text_is_never_calibrated_on(original, tmp_path, monkeypatch, text):
    seen = {}
    write, compare = compressor.fit_model, compressor.compare
    monkeypatch.setattr(compressor, "fit_model", lambda *a, **k: seen.update(fitted=a[2]) or write(*a, **k))
    monkeypatch.setattr(compressor, "compare", lambda *given: seen.update(scored=given[2]) or compare(*given))
    (tmp_path / "text").write_text(text or "")
    report = taut.compress(original, tmp_path / "out", calibration=text and tmp_path / "text")
    assert seen["fitted"]
    assert seen["scored"]
    assert not any(chunk in seen["fitted"] for chunk in seen["scored"])
    assert report.calibration_tokens == sum(map(len, seen["fitted"]))


def test_a_name_stays_text_on_the_card(original, tmp_path):
    file = tmp_path / "<img src=x>|[a](b)\n#.txt"
    file.write_text(PROSE)
    taut.compress(original, tmp_path / "out", calibration=file)
    assert r"&lt;img src=x&gt;\|\[a\](b) #.txt |" in (tmp_path / "out/README.md").read_text()


LINES = '{"text": "caf\\u00e9 one", "id": 1}\n\n{"text": "two\u2028halves"}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_calibration_files_as_people_save_them(tmp_path, encoding, newline):
    documents = ["café one", "two\u2028halves"]
    for name, text, expected in [
        ("a.txt", "é\nb", ["é\nb"]),
        ("a.JSONL", LINES, documents),
        ("b.txt", LINES, documents),
    ]:
        (tmp_path / name).write_text(text, encoding, newline=newline)
        assert read_documents(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.txt", None, "Cannot read"),
        ("a.txt", b" \n", "empty"),
        ("a.txt", b"caf\xe9", "UTF-8"),
        ("a.txt", b"P\0Q\0", "zero bytes"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2"),
        ("a.jsonl", b'{"content": "a"}', "line 1.*text"),
        ("a.jsonl", b'{"text": ""}', "no text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "Unicode"),
    ],
)
def test_a_bad_calibration_file(original, tmp_path, name, content, complaint):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(taut.InputError, match=complaint):
        taut.compress(original, tmp_path / "out", calibration=tmp_path / name)
    assert not (tmp_path / "out").exists()


def test_too_little_or_too_dull_a_text_still_gives_a_finite_model(original, tmp_path):
    (tmp_path / "short").write_text("Hi")
    (tmp_path / "dull").write_text("a" * 1000)
    with pytest.warns(taut.TautWarning, match=r"2 tokens.*down_proj"):
        taut.compress(original, tmp_path / "from short", calibration=tmp_path / "short", recipe="q8")
    taut.compress(original, tmp_path / "from dull", calibration=tmp_path / "dull", recipe="q8")
    for name in ("from short", "from dull"):
        assert (
            relative_error(taut.load(tmp_path / name).logits(TOKENS[:50]), reference_logits(original, TOKENS[:50]))
            < 0.2
        )


def test_activations_beyond_fp16(tmp_path):
    model = tiny.build().to(torch.bfloat16)
    layer = model.model.layers[0]
    layer.input_layernorm.weight *= 2.0**20
    for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
        projection.weight /= 2.0**20
    folder = tiny.save(model, tmp_path / "model")
    expected = reference_logits(folder, TOKENS[:50])
    assert relative_error(taut.load(folder).logits(TOKENS[:50]), expected) < 3e-3
    taut.compress(folder, tmp_path / "out", recipe="q8")
    assert relative_error(taut.load(tmp_path / "out").logits(TOKENS[:50]), expected) < 0.1


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_non_finite_weight_is_refused_by_name(original, copy, tmp_path, name, value):
    folder = copy(original)
    tiny.edit_tensors(folder, lambda tensors: tensors[name].view(-1)[70].fill_(value))
    with pytest.raises(taut.ModelError, match=name):
        taut.compress(folder, tmp_path / "out")


def test_a_compressed_model_is_not_compressed_again(compressed, tmp_path):
    with pytest.raises(taut.ModelError, match="already compressed, in taut's format"):
        taut.compress(compressed, tmp_path / "out")


def test_weights_without_a_tokenizer(tmp_path):
    tiny.build().save_pretrained(tmp_path / "model")
    with pytest.warns(taut.TautWarning, match="no tokenizer"):
        taut.compress(tmp_path / "model", tmp_path / "out")
    model = taut.load(tmp_path / "out")
    assert model.logits([1, 2]).shape == (2, tiny.VOCABULARY)
    with pytest.raises(taut.ModelError, match=r"tokenizer\.json"):
        model.generate("a")


def test_the_licence_comes_along_and_settings_may_be_edited(original, copy, tmp_path):
    folder = copy(original)
    (folder / "LICENSE").write_text("terms")
    taut.compress(folder, tmp_path / "out")
    assert (tmp_path / "out/LICENSE").read_text() == "terms"
    (tmp_path / "out/generation_config.json").write_text(json.dumps({"eos_token_id": [9]}))
    assert 9 in open_source(tmp_path / "out").end_tokens


@pytest.mark.parametrize("pattern", ["*/*/1.safetensors", "*/text-*.json", "*/losses.json", "*/palu.safetensors"])
def test_damaged_work_of_a_killed_run_is_done_again(original, tmp_path, pattern):
    def interrupt(stage, share):
        if stage == "Measuring":
            raise KeyboardInterrupt

    (tmp_path / "text").write_text(PROSE[:800])
    options = {"calibration": tmp_path / "text", "bits": 8, "kv": "palu", "threads": 1}
    with pytest.raises(KeyboardInterrupt):
        taut.compress(original, tmp_path / "out", progress=interrupt, **options)
    (path,) = tmp_path.glob(f".taut-resume-*/{pattern}")
    whole = path.read_bytes()
    # The file stays well-formed: a digit or a weight changes.
    place = max(whole.rfind(digit) for digit in b"2345") if path.suffix == ".json" else len(whole) - 1
    path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    with pytest.raises(KeyboardInterrupt):
        taut.compress(original, tmp_path / "out", progress=interrupt, **options)
    assert path.read_bytes() == whole
