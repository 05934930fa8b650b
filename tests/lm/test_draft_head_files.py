"""A multi-token prediction head is kept by `compress`, is read from quantized files, and may be damaged."""

import json
import re
import shutil
from pathlib import Path

import float_checkpoints
import gguf
import gguf_files
import gguf_models
import numpy as np
import pytest
import safetensors.torch
import tiny
import tiny_heads
import torch
from commands import output
from tiny_heads import DRAFTED, PROMPT, draft_logits, engine_of

import taut
from taut.kernels.choice import choose_device
from taut.lm.compression.compressor import LanguageModelCompressor
from taut.lm.exchange.export import export_model
from taut.lm.measure.description import describe
from taut.lm.models.draft_head import open_draft_head
from taut.lm.models.source import open_source
from taut.recipes.budget import checked_allocator
from taut.recipes.choice import read_choice
from taut.store.folder import DRAFT_HEAD

GOLDEN = Path(__file__).parents[1] / "golden"
QUICK = {"effort": "quick", "threads": 1}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """This is a model in Qwen3.5's wrapper, with a vision tower and a head."""
    folder = tmp_path_factory.mktemp("headed")
    (folder / "text.txt").write_text(tiny.PROSE)
    return tiny_heads.Headed("qwen3_5_text").save(folder / "model")


def compress(model, output, original, **options):
    return taut.compress(model, output, calibration=original.parent / "text.txt", **QUICK | options)


@pytest.fixture(scope="module")
def packed(original):
    return compress(original, original.with_name("packed"), original, recipe="q8"), original.with_name("packed")


def test_compress_packs_the_head_and_says_so(original, packed, tmp_path):
    report, folder = packed
    assert json.loads((folder / "taut.json").read_text())["version"] == 6
    weights = describe(open_source(folder))["draft_head_weights"]
    assert weights == describe(open_source(original))["draft_head_weights"] > 0
    assert report.draft_head_bytes == (folder / DRAFT_HEAD).stat().st_size < weights
    assert report.tower_bytes == (folder / "towers.safetensors").stat().st_size
    assert "Draft head" in str(report)
    assert 0.01 < tiny.relative_error(draft_logits(engine_of(folder)), draft_logits(engine_of(original))) < 0.4
    with pytest.warns(taut.TautWarning, match="multi-token head of .* is not exported"):
        export_model(folder, tmp_path / "plain", lambda _: None)
    assert open_draft_head(open_source(tmp_path / "plain")) is None


def test_the_commands_show_a_head_and_leave_it_out(original, packed, tmp_path):
    assert all("Multi-token head" in output("info", folder) for folder in (original, packed[1]))
    flags = "--recipe", "q8", "--effort", "quick", "--calibration", original.parent / "text.txt", "--threads", 1
    assert "Draft head" not in output("compress", original, "-o", tmp_path / "out", "--no-draft-head", *flags)
    assert "Multi-token head" not in output("info", tmp_path / "out")
    with pytest.warns(taut.TautWarning, match="head is not left out"):
        taut.compress(original, tmp_path / "exact", recipe="lossless", draft_head=False, threads=1)


def test_a_size_budget_counts_the_head_and_drops_it_last(original, tmp_path):
    headless = LanguageModelCompressor(
        open_source(original), original.parent / "text.txt", choose_device("cpu", 1), print, draft_head=False
    )
    least = checked_allocator(headless, read_choice(None, "1GB", None, None)).least_bytes
    with pytest.warns(taut.TautWarning, match="no room"):
        report = compress(original, tmp_path / "small", original, size=least + 1000)
    assert report.draft_head_bytes is None
    assert json.loads((tmp_path / "small" / "taut.json").read_text())["version"] == 5
    report = compress(original, tmp_path / "large", original, size=least + 70_000)
    assert report.draft_head_bytes
    assert least + 50_000 < report.folder_bytes <= least + 70_000


@pytest.mark.parametrize("family", ["qwen3_next", "glm4_moe"])
def test_a_lossless_folder_has_the_original_head(tmp_path, family):
    source = tiny_heads.Headed(family).save(tmp_path / "model")
    taut.compress(source, tmp_path / "exact", recipe="lossless", threads=1)
    assert np.array_equal(draft_logits(engine_of(tmp_path / "exact")), draft_logits(engine_of(source)))
    export_model(tmp_path / "exact", tmp_path / "plain", lambda _: None)
    before, after = (safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("model", "plain"))
    assert before.keys() == after.keys()


@pytest.mark.filterwarnings("ignore:.*also says how to quantize")
@pytest.mark.parametrize(
    ("family", "form", "only"),
    [("deepseek_v3", "fp8 blocks", "proj"), ("qwen3_next", "fp8 e5m2", "model.layers.1.mlp")],
)
def test_a_quantized_checkpoint_has_its_head(original, tmp_path, family, form, only):
    tiny_heads.Headed(family).save(tmp_path / "decoded")
    float_checkpoints.quantize_saved(tmp_path, form, only)
    expected = draft_logits(engine_of(tmp_path / "decoded"))
    found = draft_logits(engine_of(tmp_path / "model", private=True))
    assert tiny.relative_error(found, expected) < 0.01
    taut.compress(tmp_path / "model", tmp_path / "exact", recipe="lossless", threads=1)
    assert tiny.relative_error(draft_logits(engine_of(tmp_path / "exact")), found) < 1e-4
    if family == "deepseek_v3":
        compress(tmp_path / "model", tmp_path / "packed", original, recipe="q8")
        sizes = [(tmp_path / name / DRAFT_HEAD).stat().st_size for name in ("packed", "exact")]
        assert sizes[0] < sizes[1]


def _as_converted(headed, scratch):
    """Return the head's tensors as llama.cpp's converter writes them, with the gguf package's names."""
    config, is_qwen = headed.model.config, headed.family.startswith("qwen")
    block, tensors = config.num_hidden_layers, {}
    renamed = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "fc": "eh_proj"}
    renamed |= dict.fromkeys(("norm", "layers.1.final_layernorm"), "shared_head.norm")
    renamed |= {"layers.0.norm": "input_layernorm", "layers.1.norm": "post_attention_layernorm"}
    for name, tensor in headed.tensors(scratch).items():
        module, _, part = name.removeprefix("mtp.").rpartition(".")
        module = re.sub(r"^(model\.)?layers\.\d\.", "", renamed.get(module, module))
        module = re.sub(r"^mixer\.(?=[qkvo]_proj)", "self_attn.", module).replace("mixer.", "mlp.")
        tensors[f"{module}.{part}"] = tensor.numpy() + (is_qwen and module.endswith("norm"))
    for name in [name for name in tensors if ".experts.0." in name]:
        count = sum(bool(re.fullmatch(name.replace(".0.", r".\d+."), other)) for other in tensors)
        tensors[name.replace(".0.", ".")] = np.stack([tensors.pop(name.replace(".0.", f".{n}.")) for n in range(count)])
    if (both := tensors.pop("self_attn.kv_b_proj.weight", None)) is not None:
        keys, values = np.split(both.reshape(4, -1, both.shape[1]), [config.qk_nope_head_dim], axis=1)
        tensors |= {"self_attn.k_b_proj.weight": keys.swapaxes(1, 2).copy(), "self_attn.v_b_proj.weight": values.copy()}
    kinds = ["DEEPSEEK2"] * (both is not None) + ["GLM4_MOE", "QWEN35MOE", "QWEN35"]
    maps = [gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind], block + 1) for kind in kinds]

    def converted(name):
        name = f"model.layers.{block}.{name.replace('correction_bias', 'correction.bias')}"
        return next(filter(None, (names.get_name(name, (".weight", ".bias")) for names in maps)))

    return {converted(name): values for name, values in tensors.items()}


def _gguf_with_head(name, folder):
    """Return a model of `gguf_models` with a head, and the keys and tensors of its GGUF file."""
    family, settings, _ = gguf_models.MODELS[name]
    headed = tiny_heads.Headed(family, **gguf_files.SMALL | settings)
    keys, tensors = gguf_files.contents(gguf_files.exported(headed.save(folder / "model"), folder / "plain.gguf"))
    own, layers = keys["general.architecture"], headed.model.config.num_hidden_layers
    keys |= {f"{own}.block_count": layers + 1, f"{own}.nextn_predict_layers": 1}
    return headed, keys, tensors | _as_converted(headed, folder / "head")


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe", "deepseek_v3", "nemotron_h, experts"])
def test_a_gguf_file_has_its_head(tmp_path, name, recwarn):
    headed, keys, tensors = _gguf_with_head(name, tmp_path)
    found = draft_logits(engine_of(gguf_files.write(tmp_path / "model.gguf", keys, tensors)))
    assert tiny.relative_error(found, headed.draft_logits(PROMPT, DRAFTED)) < 2e-3
    notes = [str(warning.message) for warning in recwarn if warning.category is taut.TautWarning]
    assert ["nextn.embed_tokens" in note for note in notes] == [True] * (name in ("glm4_moe", "deepseek_v3"))


def test_a_quantized_gguf_file_keeps_its_head_and_survives_a_damaged_one(tmp_path):
    headed, keys, tensors = _gguf_with_head("qwen3_5", tmp_path)
    file = gguf_files.write(tmp_path / "model.gguf", keys, tensors, lambda name: "F32" if "conv" in name else "Q8_0")
    found = draft_logits(engine_of(file))
    assert tiny.relative_error(found, headed.draft_logits(PROMPT, DRAFTED)) < 0.15
    taut.compress(file, tmp_path / "exact", threads=1)
    assert np.array_equal(draft_logits(engine_of(tmp_path / "exact")), found)
    norm = "blk.3.nextn.hnorm.weight"
    for number, damaged in enumerate([tensors[norm][1:], np.full_like(tensors[norm], np.nan)]):
        file = gguf_files.write(tmp_path / f"{number}.gguf", keys, tensors | {norm: damaged})
        with pytest.warns(taut.TautWarning) as caught:
            assert open_draft_head(open_source(file)) is None
        assert re.search(f"head that is not used.*{norm}", str(caught[0].message))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda tensors: tensors.pop("mtp.fc.weight"), r"not used.*lacks mtp\.fc\.weight"),
        (lambda tensors: tensors.update({"mtp.norm.weight": torch.ones(3)}), r"not used.*mtp\.norm\.weight with shape"),
        (
            lambda tensors: tensors.update({"mtp.layers.1.x": torch.ones(3)}),
            r"without these tensors: mtp\.layers\.1\.x",
        ),
        (
            lambda tensors: tensors.update({"mtp.layers.0.x": torch.ones(3)}),
            r"without these tensors: mtp\.layers\.0\.x",
        ),
    ],
)
def test_what_is_wrong_with_a_head_is_named(original, tmp_path, change, complaint):
    tiny.edit_tensors(shutil.copytree(original, tmp_path / "model"), change)
    source = open_source(tmp_path / "model")
    with pytest.warns(taut.TautWarning, match=complaint):
        assert (open_draft_head(source) is None) == ("not used" in complaint)


def test_a_head_of_an_unknown_kind_is_named(tmp_path):
    folder = tiny.save(tiny.build(), tmp_path)
    tiny.edit_tensors(folder, lambda tensors: tensors.update({"model.mtp.norm.weight": torch.ones(72)}))
    with pytest.warns(taut.TautWarning, match="head of .* is not used.*model_type to 'llama'"):
        assert open_draft_head(open_source(folder)) is None


def test_compress_leaves_out_a_head_that_is_not_finite(original, tmp_path):
    tiny.edit_tensors(shutil.copytree(original, tmp_path / "model"), lambda own: own["mtp.fc.weight"].fill_(np.nan))
    with pytest.warns(taut.TautWarning, match="head of .* is not used.*NaN"):
        assert compress(tmp_path / "model", tmp_path / "out", original, recipe="q8").draft_head_bytes is None


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops")])
def test_a_folder_opens_though_its_head_is_damaged(packed, tmp_path, damage):
    damage(shutil.copytree(packed[1], tmp_path / "model") / DRAFT_HEAD)
    source = open_source(tmp_path / "model")
    with pytest.warns(taut.TautWarning, match=f"head of .* is not used.*{DRAFT_HEAD}"):
        assert open_draft_head(source) is None


def test_a_head_is_downloaded_only_when_it_is_opened(packed, tmp_path, monkeypatch):
    snapshot = tmp_path / ("0" * 40)
    snapshot.mkdir()

    def download(name, allow_patterns, **_):
        for file in packed[1].iterdir():
            if any(map(file.match, allow_patterns)) and not (snapshot / file.name).exists():
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    source = open_source("someone/model")
    assert not (snapshot / DRAFT_HEAD).exists()
    assert open_draft_head(source)


def test_the_golden_folder_drafts_as_it_did():
    """The stored logits are PyTorch's on the decoded weights, so the gap is the rounding of inputs to int8."""
    expected = np.load(GOLDEN / "folder-v6-draft-head.npy")
    assert tiny.relative_error(draft_logits(engine_of(GOLDEN / "folder-v6-draft-head")), expected) < 0.05
