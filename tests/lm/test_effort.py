"""The default calibration text, and what each level of effort adds to a fit."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from commands import command
from tiny import PROSE, TOKENS

import taut
from taut.fit.rotated import Rotated
from taut.kernels.cpu import choose_cpu
from taut.lm.calibration.built_in_text import passages_by_kind
from taut.lm.calibration.sampled_text import openings, sample_chunks
from taut.lm.compression.effort import EFFORTS
from taut.lm.compression.fitting import fit_model
from taut.lm.compression.importance import Importances
from taut.lm.compression.scoring import compare
from taut.lm.compression.sensitivity import measure_sensitivity
from taut.lm.generate.engine import Engine
from taut.lm.models.source import open_source
from taut.lm.text.prompts import Prompts
from taut.report.meaning import worse_kinds_in_words
from taut.store.dtypes import BF16

TEXTS = np.random.default_rng(0).integers(3, 259, (40, 100)).tolist()


def ignore(_):
    pass


def test_the_openings_have_every_kind_and_none_is_scored(original):
    prompts = Prompts(open_source(original))
    starts = openings(68, tiny.VOCABULARY, prompts.tokenizer, prompts.template, 4)
    firsts = [prompts.tokenizer.decode(own[0]) for own in starts]
    assert starts[:8] == openings(4, tiny.VOCABULARY, prompts.tokenizer, prompts.template, 4)
    assert not any(opening in own for held in starts[:8] for opening in held if len(opening) > 1 for own in starts[8:])
    assert [first[:6] for first in firsts[1:8:2]] == ["The Ba", "[user]", "import", "Die St"], "these are scored"
    assert len({*firsts}) > 48
    for sign in ("The Battle", "[user]", "import ", "Problem", "Die Stadt", "长江"):
        assert any(first.startswith(sign) for first in firsts), sign
    passages = passages_by_kind(prompts.tokenizer, prompts.template, 512)
    assert {*passages} == {"prose", "code", "mathematics", "other languages", "chat"}
    assert not any(prompts.tokenizer.decode(tokens)[:30] in first for tokens in passages.values() for first in firsts)


def test_a_text_that_ends_goes_on_with_another_opening_whatever_the_batch(original):
    source = open_source(original)
    engine, starts = Engine(source.plan, source.weights, choose_cpu()), [[[5, 6], [7, 8, 9]], [[10], [11]]] * 2
    chunks = sample_chunks(engine, starts, range(tiny.VOCABULARY), 41, ignore)
    assert [len(chunk) for chunk in chunks] == [41, 41]
    assert chunks[0][:2] + chunks[0][3:6] + chunks[0][21:24:2] == [5, 6, 7, 8, 9, 10, 11]
    assert chunks[0] != chunks[1]
    assert sample_chunks(engine, starts, range(tiny.VOCABULARY), 41, ignore, room=1) == chunks


def test_a_long_system_prompt_leaves_room_for_the_conversation(original, copy):
    tiny.save_tokenizer(folder := copy(original), template="[system]" + "Be kind. " * 60 + tiny.TEMPLATE)
    source = open_source(folder)
    prompts, engine = Prompts(source), Engine(source.plan, source.weights, choose_cpu())
    starts = openings(1, tiny.VOCABULARY, prompts.tokenizer, prompts.template)
    assert "[assistant]" in prompts.tokenizer.decode(sample_chunks(engine, starts, (), 160, ignore)[0])
    assert "[assistant]" in prompts.tokenizer.decode(passages_by_kind(prompts.tokenizer, prompts.template, 512)["chat"])


def test_a_row_that_nothing_reads_is_unimportant(tmp_path):
    model = tiny.build()
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight[:, :50] = 0
        model.model.layers[1].mlp.down_proj.weight[:, 50] *= 8
    source = open_source(tiny.save(model, tmp_path))
    found = measure_sensitivity(source, None, TEXTS[:8], choose_cpu(), ignore).importances
    rows = found.rows["model.layers.1.mlp.up_proj"]
    assert rows[:50].max() < rows[50:].min() and rows.argmax() == 50
    assert rows[:50].min() > 0.1
    assert found.token_factors["model.layers.1.mlp.down_proj"].shape == (800,)
    ranked = found.with_vocabulary(source.plan, [[200] * 50 + TOKENS])
    assert ranked.rows["model.embed_tokens"].argmax() == 200
    ranked.save(tmp_path / "saved")
    assert np.array_equal(Importances.load(tmp_path / "saved").rows["lm_head"], ranked.rows["lm_head"])


def test_aiming_at_the_originals_activations_lowers_the_loss_on_other_text(original, tmp_path):
    source, cpu = open_source(original), choose_cpu()
    methods = {name: Rotated(8 if w.role == "head" else 3) for name, w in source.plan.linears().items()}

    def kl(follows):
        weights = fit_model(source, methods, TEXTS[:32], tmp_path / str(follows), cpu, ignore, follows_original=follows)
        return compare(replace(source, weights=weights), source, TEXTS[32:], {}, cpu, ignore).quality.kl

    assert kl(True) < 0.95 * kl(False)


def test_tokens_with_a_large_factor_are_fitted_better(original, tmp_path):
    source, cpu, name = open_source(original), choose_cpu(), "model.layers.0.self_attn.q_proj"
    methods = {own: Rotated(3 if own == name else 8) for own in source.plan.linears()}
    favoured = np.array(TEXTS).ravel() < 20
    inputs = source.weights.dense(source.plan.linears()["model.embed_tokens"])[3:20]
    inputs = inputs * source.weights.vector("model.layers.0.input_layernorm.weight", 72)

    def error(factors):
        folder, given = tmp_path / str(len(factors)), Importances(token_factors=factors)
        found = fit_model(source, methods, TEXTS, folder, cpu, ignore, given).packed[name].decode()
        return np.square(inputs @ (found - source.weights.dense(source.plan.linears()[name])).T).sum()

    assert error({name: np.where(favoured, 3, 1).astype(np.float32)}) < 0.7 * error({})


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_moe"])
def test_each_effort_runs_its_stages_and_high_resumes_to_the_same_bytes(model_type, tmp_path):
    source, text, stages = tiny.save(tiny.build(model_type), tmp_path / "source"), tmp_path / "text", {}
    text.write_text(PROSE * 2)

    def run(name, effort, stop=2):
        def progress(stage, share):
            stages.setdefault(name, set()).add(stage)
            if stage == "Compressing" and share > stop:
                raise KeyboardInterrupt

        return taut.compress(source, tmp_path / name, effort=effort, calibration=text, progress=progress)

    reports = {effort: run(effort, effort) for effort in EFFORTS}
    assert [report.effort for report in reports.values()] == [*EFFORTS]
    assert "Effort high" in " ".join(command("info", tmp_path / "high")[1].split())
    assert reports["quick"].calibration_tokens < reports["normal"].calibration_tokens
    assert ["Measuring sensitivity" in stages[effort] for effort in EFFORTS] == [False, True, True]
    with pytest.raises(KeyboardInterrupt):
        run("resumed", "high", stop=0.5)
    stages.clear()
    run("resumed", "high")
    assert "Measuring sensitivity" not in stages["resumed"]
    files = [(tmp_path / name / "weights.safetensors").read_bytes() for name in ("resumed", "high", "normal")]
    assert files[0] == files[1] != files[2]


@pytest.mark.filterwarnings("ignore:The rows of some matrices")
def test_high_effort_leaves_a_matrix_that_is_not_rounded_as_it_is(tmp_path):
    source, text = tiny.save(tiny.build(intermediate_size=64).bfloat16(), tmp_path / "source"), tmp_path / "text"
    text.write_text(PROSE)
    taut.compress(source, tmp_path / "out", recipe="gguf-q4_0", effort="high", calibration=text)
    assert open_source(tmp_path / "out").weights.packed["model.layers.1.self_attn.q_proj"].exact_dtype == BF16


def test_the_kinds_of_text_that_fare_worse_are_named():
    by_kind = {"prose": 0.035, "code": 0.05, "chat": 0.06, "other languages": 0.16, "mathematics": 0.001}
    assert worse_kinds_in_words(0.03, by_kind) == "other languages (clearly damaged); chat, code (a noticeable loss)"
    assert not worse_kinds_in_words(0.13, by_kind)


def test_quick_effort_writes_no_text(original, tmp_path):
    stages = set()
    report = taut.compress(original, tmp_path / "out", effort="quick", progress=lambda stage, _: stages.add(stage))
    assert stages == {"Compressing", "Measuring"} and report.calibration == "taut's built-in text"


def test_an_effort_that_cannot_be_used_is_named(original, tmp_path):
    with pytest.raises(taut.InputError, match="effort is 'max'; expected one of quick, normal, high"):
        taut.compress(original, tmp_path / "out", effort="max")
    for recipe in ("lossless", "nf4"):
        with pytest.warns(taut.TautWarning, match=f"For {recipe}, the effort changes nothing"):
            taut.compress(original, tmp_path / recipe, recipe=recipe, effort="high")
    other = shutil.copytree(original, tmp_path / "other")
    tiny.edit_json(other / "config.json", model_type="bert", architectures=["BertModel"])
    status, _, errors = command("compress", other, "-o", tmp_path / "bert", "--effort", "quick")
    assert status and "option effort applies only" in errors


def test_the_report_gives_the_loss_in_words_and_by_kind_of_text(compressed):
    status, printed, _ = command("info", compressed)
    assert not status and "In words" in printed
    by_kind = open_source(compressed).manifest.about["kl_by_kind"]
    assert len(by_kind) == 5 and len({*by_kind.values()}) == 5 and min(by_kind.values()) > 0
    assert f"code {by_kind['code']:.2g}" in printed and "By kind of text" in (compressed / "README.md").read_text()
