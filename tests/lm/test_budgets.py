import json
import re

import numpy as np
import pytest
import tiny
import torch
from tiny import PROSE, TOKENS

import taut
from taut.formats.dense import DenseMatrix
from taut.graph import torch_executor
from taut.graph.gradients.walk import walk_back
from taut.graph.steps import Embed
from taut.graph.weights import Weights
from taut.kernels.cpu import choose_cpu
from taut.lm.compression import compressor, sensitivity
from taut.lm.compression.rewrites import slicing
from taut.lm.compression.sensitivity import measure_sensitivity, run_steps
from taut.lm.models.source import open_source
from taut.recipes.allocator import SCALAR_OPTIONS, Allocator, Widths
from taut.sizes import parse_size
from taut.store.workspace import workspace


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(PROSE * 2)
    return path


def widths(folder):
    packed = open_source(folder).weights.packed
    return {name: sum(leaf.grid.bits * leaf.outputs for leaf in m.leaves()) / m.outputs for name, m in packed.items()}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"hidden_act": "relu"}),
        ("qwen3", {"head_dim": 16}),
        ("phi3", {"sliding_window": 9}),
        ("gpt2", {}),
        ("granitemoe", {}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gpt_neox", {}),
        ("gemma3_text", {"head_dim": 16, "final_logit_softcapping": 2.0}),
    ],
)
def test_the_backward_pass_is_autograd(tmp_path, model_type, settings):
    model = tiny.build(model_type, **settings)
    source, embedded = open_source(tiny.save(model, tmp_path)), []
    model.get_input_embeddings().register_forward_hook(lambda _, __, rows: embedded.append(rows.requires_grad_()))
    draw = torch.randn(30, tiny.VOCABULARY)
    (model(torch.tensor([TOKENS[:30]])).logits[0] * draw).sum().backward()
    buffers = run_steps(source.plan.steps, source.weights, TOKENS[:30], {}, choose_cpu())
    *_, (step, (gradient,), _) = walk_back(source.plan, source.weights, buffers, draw.numpy(), choose_cpu())
    assert isinstance(step, Embed)
    gradient *= getattr(model.config, "embedding_multiplier", 1)  # Which comes after the hook.
    assert np.linalg.norm(gradient - embedded[0].grad[0].numpy()) < 0.01 * np.linalg.norm(gradient)


def test_predicted_losses_are_what_each_error_alone_costs(original):
    source, random = open_source(original), np.random.default_rng(0)
    texts, linears = [TOKENS[start : start + 50] for start in range(0, 400, 50)], source.plan.linears()

    def noisy(linear):
        weights = source.weights.dense(linear)
        return DenseMatrix.of(weights + 0.003 * random.standard_normal(weights.shape, np.float32))

    def log_chances(weights, text):
        found = torch_executor.run_steps(source.plan.steps, weights, text)[source.plan.steps[-1].outputs[0].buffer]
        return found.double().log_softmax(1)

    rounded = Weights(source.weights.checkpoint, {name: noisy(linear) for name, linear in linears.items()})
    predicted = measure_sensitivity(source, rounded, texts, choose_cpu(), lambda _: None).losses
    expected = [log_chances(source.weights, text) for text in texts]
    for name, matrix in rounded.packed.items():
        alone = Weights(source.weights.checkpoint, {name: matrix})
        kl = np.mean(
            [(p.exp() * (p - log_chances(alone, t))).sum(1).mean() for p, t in zip(expected, texts, strict=True)]
        )
        assert predicted[name] == pytest.approx(kl, rel=0.4), name


def test_a_folder_fills_its_size_and_never_passes_it(original, text, tmp_path):
    with pytest.raises(taut.InputError, match="2 bits") as refusal:
        taut.compress(original, tmp_path / "out", size="1kB", calibration=text, progress=pytest.fail)
    assert not list(tmp_path.iterdir())
    smallest = parse_size(re.search(r"takes (\S+MB)", str(refusal.value))[1])
    sizes = [smallest, smallest + 20_001, smallest + 60_003]
    reports = [taut.compress(original, tmp_path / str(size), size=size, calibration=text) for size in sizes]
    for size in sizes:
        assert size - 6000 < sum(path.stat().st_size for path in (tmp_path / str(size)).iterdir()) <= size
    assert reports[0].kl > 2 * reports[1].kl > 4 * reports[2].kl


def test_the_smallest_size_is_met_where_both_codes_have_arrays_of_one_size(text, tmp_path):
    source = tiny.save(tiny.build(hidden_size=128, intermediate_size=256, num_hidden_layers=1), tmp_path / "model")
    model = compressor.LanguageModelCompressor(open_source(source), text, choose_cpu(), lambda *_: None)
    plain = Widths(dict.fromkeys(SCALAR_OPTIONS, 1.0), SCALAR_OPTIONS[2])
    size = Allocator(model.inventory(), plain, model.folder_bytes).least_bytes
    assert taut.compress(source, tmp_path / "out", size=size, calibration=text).folder_bytes <= size


def test_a_size_is_spent_on_weights_and_not_on_the_tokenizers_indentation(original, copy, text, tmp_path):
    described = json.loads((original / "tokenizer.json").read_bytes())
    folder = copy(original)
    for name, indent in (("plain", None), ("padded", 40)):
        (folder / "tokenizer.json").write_text(json.dumps(described, indent=indent), "utf-8-sig")
        taut.compress(folder, tmp_path / name, bits=7, calibration=text)
    assert widths(tmp_path / "plain") == widths(tmp_path / "padded")
    assert json.loads((tmp_path / "padded/tokenizer.json").read_bytes()) == described


def test_lossless_says_that_it_uses_no_calibration(original, text, tmp_path):
    with pytest.warns(taut.TautWarning, match=r"prose\.txt is not used"):
        taut.compress(original, tmp_path / "out", recipe="lossless", calibration=text)


def test_bits_count_the_whole_folder_and_long_names_do_not_spill_over(original, tmp_path):
    file = tmp_path / ("\U0001f600<" * 48)
    file.write_text(PROSE * 2)
    report = taut.compress(original, tmp_path / "out", bits=7.5, calibration=file)
    assert 7 < report.bits_per_weight <= 7.5
    assert report.recipe == "bits 7.5"


@pytest.mark.usefixtures("short_sampled_text")
def test_a_size_that_holds_every_bit_loses_none(tmp_path):
    folder = tiny.save(tiny.build(hidden_size=128, intermediate_size=256).to(torch.bfloat16), tmp_path / "model")
    exact = taut.compress(folder, tmp_path / "exact", recipe="lossless").folder_bytes
    assert taut.compress(folder, tmp_path / "roomy", size=exact + 5000).scored_tokens == 0
    assert taut.compress(folder, tmp_path / "tight", size=exact - 1).kl > 0


def test_bits_go_to_the_matrices_that_matter(text, tmp_path):
    model = tiny.build()
    model.model.layers[0].mlp.down_proj.weight *= 1e-3
    taut.compress(tiny.save(model, tmp_path / "model"), tmp_path / "out", bits=8, calibration=text)
    found = widths(tmp_path / "out")
    assert {found[f"model.layers.0.mlp.{name}_proj"] for name in ("gate", "up", "down")} == {2}
    assert min(found[f"model.layers.1.mlp.{name}_proj"] for name in ("gate", "up", "down")) >= 4


def test_a_kl_limit_holds_and_a_looser_one_gives_a_smaller_model(original, text, tmp_path):
    limits = [1e-9, 0.002, 0.03, 50]
    reports = [taut.compress(original, tmp_path / str(kl), max_kl=kl, calibration=text) for kl in limits]
    assert all(report.kl <= limit for report, limit in zip(reports, limits, strict=True))
    assert reports[2].kl > 0.6 * limits[2]
    sizes = [report.folder_bytes for report in reports]
    assert sizes == sorted(set(sizes), reverse=True)
    assert reports[0].scored_tokens == 0, "only a lossless model meets it"
    assert set(widths(tmp_path / "50").values()) == {2}


@pytest.mark.parametrize(
    ("text", "size"), {"92MB": 92e6, " 1.5 gb ": 1.5e9, "800MiB": 800 * 2**20, "4G": 4e9, ".5kB": 500, "7B": 7}.items()
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "wish",
    [{"size": size} for size in ("92", "MB", "-5MB", "1,5GB", "1e9B", "9" * 5000 + "MB", 0, 1e8, True)]
    + [{"bits": np.nan}, {"bits": "4"}, {"max_kl": -1}, {"size": "9MB", "bits": 4}, {"recipe": "q4", "max_kl": 1}],
    ids=lambda wish: str(wish)[:30],
)
def test_a_bad_budget_is_refused_before_the_model_is_opened(tmp_path, wish):
    with pytest.raises(taut.InputError, match=next(iter(wish))):
        taut.compress(tmp_path / "no model", tmp_path / "out", **wish)


def interrupt_at(wanted):
    def progress(stage, share):
        if stage == wanted and share > 0.5:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("stage", ["Probing", "Compressing", "Measuring"])
@pytest.mark.usefixtures("short_sampled_text")
def test_an_interrupted_run_resumes_and_ends_the_same(original, tmp_path, stage):
    with pytest.raises(KeyboardInterrupt):
        taut.compress(original, tmp_path / "out", bits=6, progress=interrupt_at(stage))
    first = {}
    taut.compress(original, tmp_path / "out", bits=6, progress=first.setdefault)
    assert "Writing calibration text" not in first
    assert first["Probing" if stage == "Probing" else "Compressing"] > 0.5
    assert ("Measuring sensitivity" in first) == (stage == "Probing")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    taut.compress(original, tmp_path / "straight", bits=6)
    assert len({(tmp_path / name / "weights.safetensors").read_bytes() for name in ("out", "straight")}) == 1


@pytest.mark.parametrize("change", ["weights", "text", "recipe", "damage"])
def test_saved_work_is_not_used_for_another_job(original, copy, tmp_path, change):
    folder, file = copy(original), tmp_path / "text"
    file.write_text(PROSE * 2)
    with pytest.raises(KeyboardInterrupt):
        taut.compress(folder, tmp_path / "out", calibration=file, progress=interrupt_at("Compressing"))
    if change == "weights":
        tiny.edit_tensors(folder, lambda tensors: tensors["model.norm.weight"][5].add_(1e-3))
    elif change == "text":
        file.write_text(PROSE.upper() * 2)
    elif change == "damage":
        next(tmp_path.glob(".taut-resume-*/*/*/0.safetensors")).write_bytes(b"cut")
    first = {}
    taut.compress(
        folder,
        tmp_path / "out",
        recipe="q5" if change == "recipe" else None,
        calibration=file,
        progress=first.setdefault,
    )
    assert first["Compressing"] == 0


def test_a_rewrite_that_comes_out_otherwise_does_not_resume(original, text, tmp_path, monkeypatch):
    options = {"recipe": "slicegpt", "calibration": text}
    with pytest.raises(KeyboardInterrupt):
        taut.compress(original, tmp_path / "out", **options, progress=interrupt_at("Compressing"))
    bases, first = slicing._bases, {}
    monkeypatch.setattr(slicing, "_bases", lambda *given: {at: basis[:, ::-1] for at, basis in bases(*given).items()})
    taut.compress(original, tmp_path / "out", **options, progress=first.setdefault)
    assert first["Compressing"] == 0


def test_two_runs_never_share_one_output(original, tmp_path):
    with workspace(tmp_path / "out", "key") as work:
        with pytest.raises(taut.OutputError, match="Another run"):
            taut.compress(original, tmp_path / "out")
        assert work.exists()


def test_sensitivity_is_not_measured_on_the_scored_text(original, text, tmp_path, monkeypatch):
    fits, measured, scored = [], [], []

    def watch(module, name, seen):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, **named: seen.extend(given[2]) or real(*given, **named))

    watch(compressor, "fit_model", fits)
    watch(sensitivity, "measure_sensitivity", measured)
    watch(compressor, "compare", scored)
    taut.compress(original, tmp_path / "out", bits=6, calibration=text)
    assert measured
    assert all(chunk in fits for chunk in measured)
    assert not any(chunk in fits for chunk in scored)
