"""Budgets and resuming for PyTorch modules."""

import json
import pickle
import re
import shutil
from collections import UserDict
from copy import deepcopy
from dataclasses import MISSING, dataclass, fields
from functools import partial

import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import taut
import taut.nn
from taut.fit import method
from taut.formats.dense import DenseMatrix
from taut.nn import calibration
from taut.nn.fitting import ModuleFitter
from taut.nn.sensitivity import measure_losses
from taut.report.reports import report_from
from taut.sizes import parse_size

compress = partial(taut.compress, threads=1)


@pytest.fixture(autouse=True)
def one_thread():
    """These models are so small that more threads would only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def build_bert(kind=transformers.BertForMaskedLM, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(
        vocab_size=tiny.VOCABULARY, max_position_embeddings=32, initializer_range=0.1, **sizes, **settings
    )
    return kind(config).eval()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tiny.save(build_bert().bfloat16(), tmp_path_factory.mktemp("bert"))
    tiny.edit_json(folder / "tokenizer_config.json", model_max_length=32)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text("{}" + " " * 9000)
    return folder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / ("\U0001f600<" * 10)
    path.write_text(tiny.PROSE)
    return path


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def smallest_size(run):
    with pytest.raises(taut.InputError, match="2 bits") as refusal:
        run(size="1kB")
    return parse_size(re.search(r"takes (\S+MB)", str(refusal.value))[1])


class Branches(nn.Module):
    """One branch hardly reaches the output, one is changed in place, and one only feeds a second output."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.faint, self.other = nn.Linear(128, 128), nn.Linear(128, 128)
        self.strong = nn.Sequential(nn.Linear(128, 128), nn.ReLU(inplace=True), nn.Linear(128, 128))

    def forward(self, x):
        return self.strong(x) + 1e-3 * self.faint(x), self.other(x)


ROWS = [*torch.randn(6, 200, 128, generator=torch.Generator().manual_seed(0))]


@pytest.mark.parametrize("as_kl", [False, True])
def test_predicted_losses_are_what_each_error_alone_costs(as_kl):
    module = (build_bert() if as_kl else Branches()).requires_grad_(False)
    samples = [*torch.tensor(tiny.TOKENS[:384]).reshape(6, 2, 32)] if as_kl else ROWS
    fitter = ModuleFitter(module)
    noisy = {t.name: t.layers[0].weight + 1e-3 * torch.randn_like(t.layers[0].weight) for t in fitter.targets}
    matrices = {name: DenseMatrix.of(weights.numpy()) for name, weights in noisy.items()}
    predicted = measure_losses(fitter, matrices, samples, lambda _: None)
    expected = module(torch.cat(samples))[0].double()
    for name in noisy.keys() - {"other"}:
        found = torch.func.functional_call(module, {f"{name}.weight": noisy[name]}, torch.cat(samples))[0].double()
        kl = expected.softmax(-1) * (expected.log_softmax(-1) - found.log_softmax(-1))
        loss = kl if as_kl else (found - expected).square() / 2
        assert predicted[name] == pytest.approx(loss.sum(-1).mean().item(), rel=0.4), name


def test_a_module_in_memory_keeps_its_size_and_spends_it_where_it_matters(tmp_path):
    least = smallest_size(lambda **budget: taut.nn.compress(Branches(), **budget, calibration=ROWS))
    module, size = Branches(), least + 18_500
    with torch.inference_mode():
        taut.nn.compress(module, size=size, calibration=[rows.clone() for rows in ROWS])
    taut.nn.save(module, tmp_path / "out")
    assert size - 2500 < size_of(tmp_path / "out") <= size
    assert module.faint.kernel.matrix.grid.bits == 2
    assert min(layer.kernel.matrix.grid.bits for layer in (*module.strong[::2], module.other)) >= 4
    assert all(parameter.grad is None for parameter in module.parameters())


@dataclass
class Result:
    label: str
    parts: UserDict


class Wrapped(Branches):
    """This module recomputes its layers in the backward pass, and returns its tensors inside a dataclass."""

    def forward(self, x):
        strong, other = checkpoint(super().forward, x, use_reentrant=False)
        return Result("", UserDict(strong=strong, other=other))


def test_a_budget_is_the_same_however_the_module_is_called_or_made():
    def widths(module, samples):
        taut.nn.compress(module, bits=5, calibration=samples)
        return [layer.kernel.matrix.grid.bits for layer in module.modules() if isinstance(layer, taut.nn.PackedLinear)]

    expected = widths(Branches(), ROWS[:2])
    assert len({*expected}) > 1
    assert widths(Wrapped(), ROWS[:2]) == expected
    with torch.inference_mode():
        assert widths(Branches(), [UserDict(x=rows.clone()) for rows in ROWS[:2]]) == expected


def test_bits_count_the_layers_that_are_packed_already(tmp_path):
    module = Branches()
    count = sum(parameter.numel() for parameter in module.parameters())
    taut.nn.compress(module.other, recipe="q4")
    taut.nn.save(taut.nn.compress(module, bits=5, calibration=ROWS[:2]), tmp_path / "out")
    assert 4.6 < 8 * size_of(tmp_path / "out") / count <= 5


def test_a_budget_does_not_shrink_a_layers_output():
    torch.manual_seed(0)
    original, gains = nn.Linear(128, 512, bias=False), []
    for options in ({"recipe": "q2"}, {"bits": 2.5}):
        packed = taut.nn.compress(deepcopy(original), **options, calibration=ROWS[1:])
        assert packed.kernel.matrix.grid.bits == 2
        found, expected = packed(ROWS[0]), original(ROWS[0]).detach()
        gains.append(float((found * expected).sum() / expected.square().sum()))
    assert gains[0] < 0.95
    assert gains[1] == pytest.approx(1, abs=0.01)


def test_bits_count_the_tokenizer_that_save_carries_and_labels_do_no_harm(bert, tmp_path):
    model = transformers.AutoModelForMaskedLM.from_pretrained(bert)
    count = model.num_parameters()
    batch = dict.fromkeys(["input_ids", "labels"], torch.tensor([tiny.TOKENS[:32]]))
    taut.nn.save(taut.nn.compress(model, bits=9, calibration=batch), tmp_path / "out")
    assert 8.6 < 8 * size_of(tmp_path / "out") / count <= 9


def test_a_budget_that_cannot_be_measured_is_refused_and_changes_nothing():
    detached, broken = Branches(), Branches()
    detached.register_forward_hook(lambda _, __, outputs: outputs[0].argmax(1))
    broken.register_forward_hook(lambda _, __, outputs: outputs[0].numpy())
    for module, options, complaint in [
        (Branches(), {}, "no calibration is given"),
        (Branches(), {"recipe": "q4", "calibration": ROWS}, "Both recipe and bits"),
        (Branches(), {"calibration": [*ROWS[:2], ROWS[2].T]}, "fails on calibration input 2"),
        (detached, {"calibration": ROWS}, "no gradient reaches"),
        (broken, {"calibration": ROWS}, "backpropagation, which fails"),
    ]:
        with pytest.raises(taut.InputError, match=complaint):
            taut.nn.compress(module, bits=5, **options)
        assert type(module.faint) is nn.Linear


def test_a_folder_fills_its_size_and_never_passes_it(bert, text, tmp_path):
    def within(size, data=text):
        return compress(bert, tmp_path / str(size), size=size, calibration=data)

    least = smallest_size(within)
    assert not [*tmp_path.iterdir()]
    sizes = [least, least + 30_001]
    narrow, wide = map(within, sizes)
    uncalibrated = within(least + 20_000, None)
    for size in [*sizes, least + 20_000]:
        assert size - 8000 < size_of(tmp_path / str(size)) <= size
    assert 1 - narrow.cosine > 4 * (1 - wide.cosine) > 0
    assert (wide.kl, uncalibrated.calibration, uncalibrated.cosine > narrow.cosine) == (None, "", True)
    assert within(10**7).cosine == pytest.approx(1, abs=1e-9), "lossless fits"


def test_a_kl_limit_holds_and_needs_a_distribution(bert, text, tmp_path):
    report = compress(bert, tmp_path / "out", max_kl=0.004, calibration=text)
    assert 0.001 < report.kl <= 0.004
    assert f"{report.kl:.4f} nats" in str(report)
    assert report_from(json.loads((tmp_path / "out" / "taut.json").read_text())["about"]).kl == round(report.kl, 6)
    with pytest.raises(taut.InputError, match="at least 5 calibration inputs"):
        compress(bert, tmp_path / "other", max_kl=0.1)
    for model in (
        build_bert(transformers.BertModel),
        build_bert(transformers.BertForSequenceClassification, num_labels=1),
    ):
        with pytest.raises(taut.InputError, match="not such a distribution"):
            compress(tiny.save(model, tmp_path / "model"), tmp_path / "other", max_kl=0.1)


def test_a_failing_backward_pass_is_found_before_anything_is_fitted(bert, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("no derivative")

    monkeypatch.setattr(torch.autograd, "grad", refuse)
    with pytest.raises(taut.InputError, match="no derivative"):
        compress(bert, tmp_path / "out", bits=9)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("recipe", ["slicegpt", "hybrid-sparse"])
def test_a_recipe_for_language_models_is_refused_before_any_weights_are_fetched(bert, tmp_path, monkeypatch, recipe):
    folder, wanted = tmp_path / "snapshot", []
    folder.mkdir()
    shutil.copy(bert / "config.json", folder)

    def download(_, allow_patterns, **__):
        wanted.extend(allow_patterns)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for model in (folder, "someone/bert"):
        with pytest.raises(taut.InputError, match="whole language model"):
            compress(model, tmp_path / "out", recipe=recipe)
    assert ("config.json" in wanted, "model.safetensors" in wanted) == (True, False)


@pytest.mark.parametrize("kind", [taut.Report, taut.ModuleReport])
def test_a_report_that_the_first_release_pickled_still_loads(kind):
    values = {field.name: field.type(1) for field in fields(kind) if field.default is MISSING}
    old = kind(**values)
    object.__setattr__(old, "__dict__", values)
    stored = pickle.dumps(old, protocol=0).replace(kind.__module__.encode(), b"taut.lm.compression.report")
    assert pickle.loads(stored) == kind(**values)


def interrupt_at(wanted):
    def progress(stage, share):
        if stage == wanted and share > 0.5:
            raise KeyboardInterrupt

    return progress


def test_an_interrupted_run_resumes_and_ends_the_same(bert, text, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_HELD_BYTES", 200_000)  # The run then stops inside one of several batches.
    options, first = {"bits": 9, "calibration": text}, {}
    for stage in ("Probing", "Packing for PyTorch"):
        with pytest.raises(KeyboardInterrupt):
            compress(bert, tmp_path / "out", **options, progress=interrupt_at(stage))
    compress(bert, tmp_path / "out", **options, progress=first.setdefault)
    assert ([*first], 0.5 < first["Packing for PyTorch"] < 1) == (["Packing for PyTorch", "Measuring"], True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    compress(bert, tmp_path / "straight", **options)
    assert len({(tmp_path / name / "weights.safetensors").read_bytes() for name in ("out", "straight")}) == 1


@pytest.mark.parametrize("change", ["weights", "text", "recipe"])
def test_saved_work_is_not_used_for_another_job(bert, copy, tmp_path, change):
    folder, file, first = copy(bert), tmp_path / "text", {}
    file.write_text(tiny.PROSE)
    with pytest.raises(KeyboardInterrupt):
        compress(folder, tmp_path / "out", calibration=file, progress=interrupt_at("Packing for PyTorch"))
    if change == "weights":
        tiny.edit_tensors(folder, lambda tensors: tensors["bert.embeddings.LayerNorm.weight"][5].add_(0.1))
    elif change == "text":
        file.write_text(tiny.PROSE.upper())
    recipe = "q5" if change == "recipe" else None
    compress(folder, tmp_path / "out", recipe=recipe, calibration=file, progress=first.setdefault)
    assert first["Packing for PyTorch"] == 0


def test_layers_with_the_same_input_share_a_hessian(monkeypatch):
    made, real = [], method.second_moment
    monkeypatch.setattr(method, "second_moment", lambda *given: made.append(given) or real(*given))
    taut.nn.compress(build_bert(transformers.BertModel), calibration=torch.tensor([tiny.TOKENS[:32]]))
    assert len(made) == 2 * 4 + 1, "four inputs in each layer, and the pooler's"
