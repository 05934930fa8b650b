"""The first release packed these models as PyTorch modules. Programs that used those folders work with the engine's."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import float_checkpoints
import numpy as np
import pytest
import safetensors.torch
import tiny
import tiny_families
import tiny_hybrids
import torch
import transformers
from commands import command, output

import taut
import taut.nn
from taut.kernels.cpu import choose_cpu
from taut.lm.exchange.export import export_model
from taut.lm.models.source import open_source
from taut.lm.models.towers import open_towers
from taut.nn.layers import Packed
from taut.nn.pretrained_compressor import open_compressor
from taut.recipes.catalogue import RECIPES
from taut.recipes.pipeline import run_pipeline
from taut.store.folder import TOWERS

pytestmark = pytest.mark.usefixtures("short_sampled_text")

GOLDEN = Path(__file__).parents[1] / "golden"
IDS = tiny.TOKENS[:40]
IMAGE_TOKEN = 260
_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
_GEMMA4, _UNIFIED = (tiny_families.FAMILIES[name] for name in ("gemma4", "gemma4, unified"))
# These add to the wrappers of tiny_families. Each has its text model, and the rest of its config.
WRAPPERS = {
    "gemma3, small images": (
        tiny_families.WRAPPERS["gemma3"][:2],
        {"vision_config": _VISION | {"image_size": 16, "patch_size": 4}}
        | {"mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN},
    ),
    "gemma4, audio": (_GEMMA4, {"audio_config": _AUDIO | {"subsampling_conv_channels": [128, 4]}}),
    "gemma4_unified": (
        _UNIFIED,
        {"vision_config": {"patch_size": 2, "mm_embed_dim": 40, "mm_posemb_size": 8, "output_proj_dims": 40}}
        | {"audio_config": {"audio_embed_dim": 40}},
    ),
    "lfm2_vl": (
        ("lfm2", tiny_hybrids.SETTINGS["lfm2"]),
        {"vision_config": _VISION | {"patch_size": 4, "num_patches": 16}, "projector_hidden_size": 40},
    ),
}
SMALL = "wrapped gemma3, small images"
MODELS = [
    *tiny_families.FAMILIES,
    *tiny_hybrids.SETTINGS,
    *(f"wrapped {name}" for name in (*tiny_families.WRAPPERS, *WRAPPERS)),
]
CHOICES = {"q4": {"recipe": "q4"}, "budget": {"bits": 11}, "lossless": {"recipe": "lossless"}}
QUICK = {("gpt_oss", "lossless"), ("deepseek_v3", "q4"), ("wrapped llama4", "lossless"), ("nemotron_h", "lossless")}


def save(name, folder):
    if name in tiny_hybrids.SETTINGS:
        return tiny_hybrids.save(tiny_hybrids.build(name).bfloat16(), folder)
    if name in tiny_families.FAMILIES:
        return tiny.save(tiny_families.build(name).bfloat16(), folder)
    if (name := name.removeprefix("wrapped ")) in tiny_families.WRAPPERS:
        return tiny.save(tiny_families.build_wrapper(name).bfloat16(), folder)
    (model_type, settings), others = WRAPPERS[name]
    text = tiny.config_of(model_type, **settings | {"pad_token_id": 269}).to_dict()
    config = transformers.AutoConfig.for_model(name.partition(",")[0], text_config=text, **others)
    model = tiny_families.with_usual_scores(tiny.randomized(transformers.AutoModelForImageTextToText, config))
    return tiny.save(model.bfloat16(), folder)


def compress(source, folder, **options):
    (text := folder.with_suffix(".txt")).write_text(tiny.PROSE)
    calibration = None if options.get("recipe") == "lossless" else text
    return taut.compress(source, folder, calibration=calibration, threads=1, **options)


def from_pretrained(folder, **options):
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    return kind.from_pretrained(folder, **options)


def on_an_image(model):
    pixels = torch.arange(3 * 16 * 16.0).cos().view(1, 3, 16, 16)
    with torch.no_grad():
        return model(torch.tensor([[5, *[IMAGE_TOKEN] * 4, 7]]), pixel_values=pixels).logits[0, 1:].numpy()


def tower_bits(folder):
    return {name: matrix.grid.bits for name, matrix in open_towers(open_source(folder)).matrices.items()}


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory):
    source = save(SMALL, tmp_path_factory.mktemp("wrapper"))
    (source / "preprocessor_config.json").write_text('{"image_processor_type": "Gemma3ImageProcessor"}')
    return source


@pytest.mark.parametrize(
    ("name", "choice"),
    [
        pytest.param(name, choice, marks=() if (name, choice) in QUICK else pytest.mark.slow)
        for name in MODELS
        for choice in CHOICES
    ],
)
@pytest.mark.filterwarnings("ignore:The calibration text never reached:taut.TautWarning")
def test_a_folder_loads_packed_and_whole_and_agrees_with_the_engine(tmp_path, name, choice):
    source, folder = save(name, tmp_path / "model"), tmp_path / "out"
    report = compress(source, folder, **CHOICES[choice])
    assert isinstance(report, taut.Report)
    model, facts = from_pretrained(folder, output_loading_info=True)
    assert not any(facts.values())
    kernels = {layer.kernel for layer in model.modules() if isinstance(layer, Packed)}
    assert sum(kernel.outputs * kernel.inputs for kernel in kernels) >= 0.99 * report.packed_weights
    found = tiny_families.logits_of(model, IDS)
    # Each side rounds its own inputs to int8, unless the weights are floats.
    assert tiny.typical_error(found, taut.load(folder).logits(IDS)) < (2e-3 if choice == "lossless" else 0.08)
    written = model.generate(torch.tensor([IDS]), min_new_tokens=2, max_new_tokens=2, do_sample=False)
    assert written.shape == (1, len(IDS) + 2)

    original = from_pretrained(source, dtype=torch.float32)
    for place, expected in original.named_parameters() if report.tower_bytes else ():
        if "language_model" not in place and "lm_head" not in place:
            layer, _, part = place.rpartition(".")
            error = (getattr(model.get_submodule(layer), part) - expected).norm()
            assert error <= (0 if choice == "lossless" else 0.04) * expected.norm(), place
    assert bool(report.tower_bytes) == hasattr(original.config, "text_config")
    taut.nn.save(model, tmp_path / "again")
    original.config._is_quantized = True  # from_pretrained sets this, and some layers then take another path.
    for again in (taut.nn.load(tmp_path / "again"), taut.nn.load(folder, original)):
        assert tiny.typical_error(tiny_families.logits_of(again, IDS), found) < 1e-5


@pytest.mark.filterwarnings("ignore:.*(is already quantized|also says how):taut.TautWarning")
def test_a_quantized_source_gives_a_folder_that_loads(tmp_path):
    float_checkpoints.quantized(tmp_path, next(iter(float_checkpoints.FORMS)), "smollm3")
    compress(tmp_path / "model", tmp_path / "out", recipe="lossless")
    found = tiny_families.logits_of(taut.nn.load(tmp_path / "out"), IDS)
    assert tiny.typical_error(found, tiny.reference_logits(tmp_path / "decoded", IDS)) < 1e-3


@pytest.mark.parametrize("layer", ["language_model.model.layers.0.mlp.up_proj", "encoder.layers.0.mlp.fc1"])
def test_a_quantized_wrapper_keeps_its_towers_unless_they_are_quantized_too(wrapper, tmp_path, layer):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith((f"{layer}.weight", "layers.1.mlp.up_proj.weight"))]:
            tensors |= {
                name: (256 * tensors[name]).to(float_checkpoints.E4M3),
                f"{name}_scale_inv": torch.tensor(2**-8),
            }

    tiny.edit_tensors(source := shutil.copytree(wrapper, tmp_path / "model"), quantize)
    tiny.edit_json(source / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": None})
    if "language_model" in layer:
        compress(source, tmp_path / "out", recipe="lossless")
        expected = on_an_image(from_pretrained(wrapper, dtype=torch.float32))
        assert tiny.relative_error(on_an_image(taut.nn.load(tmp_path / "out")), expected) < 0.06
    else:
        with pytest.warns(taut.TautWarning, match="towers .* are quantized"):
            assert compress(source, tmp_path / "out", recipe="lossless").tower_bytes is None


def test_a_wrapper_keeps_its_towers_and_takes_images(wrapper, tmp_path):
    folder, original = tmp_path / "out", from_pretrained(wrapper, dtype=torch.float32)
    report = compress(wrapper, folder, recipe="q8")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    assert tiny.relative_error(on_an_image(model), on_an_image(original)) < 0.06
    assert (report.weights, report.source_bytes) == (original.num_parameters(), 2 * original.num_parameters())
    assert report.tower_weights == report.weights - open_source(folder).plan.weight_count()
    assert report.tower_bytes == (folder / TOWERS).stat().st_size
    assert report.folder_bytes == sum(path.stat().st_size for path in folder.iterdir())
    assert all(getattr(report, field.name) is not None for field in fields(taut.ModuleReport))
    assert report.model_class == "Gemma3ForConditionalGeneration" and 0.999 < report.cosine < 1 and report.speedup > 0
    facts = json.loads(output("info", folder, "--json"))
    assert (facts["weights"], facts["report"]["model_class"]) == (report.weights, report.model_class)
    assert facts["bits_per_weight"] == report.bits_per_weight and "Towers" in output("info", folder)

    export_model(folder, tmp_path / "plain", lambda _: None)
    exported, found = from_pretrained(tmp_path / "plain", dtype=torch.float32, output_loading_info=True)
    assert not any(found.values()) and tiny.relative_error(on_an_image(exported), on_an_image(model)) < 0.06
    assert all((each / "preprocessor_config.json").exists() for each in (folder, tmp_path / "plain"))

    data = (folder / TOWERS).read_bytes()
    (folder / TOWERS).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(taut.ModelError, match=f"{TOWERS} is damaged"):
        taut.nn.load(folder)
    assert command("info", folder)[0] == 1
    (folder / TOWERS).unlink()
    assert taut.load(folder).logits(IDS).shape == (len(IDS), tiny.VOCABULARY)


def test_lossless_towers_are_exported_bit_for_bit(wrapper, tmp_path):
    compress(wrapper, tmp_path / "out", recipe="lossless")
    assert not any("vision" in name for name in open_source(tmp_path / "out").weights.checkpoint.tensors)
    assert "bit for bit" in export_model(tmp_path / "out", tmp_path / "plain", lambda _: None).fidelity
    found, expected = (safetensors.torch.load_file(f / "model.safetensors") for f in (tmp_path / "plain", wrapper))
    assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)


def test_text_only_leaves_the_towers_out(wrapper, tmp_path):
    folder = tmp_path / "out"
    report = json.loads(output("compress", wrapper, "-o", folder, "--recipe", "lossless", "--text-only", "--json"))
    assert not (folder / TOWERS).exists() and "tower_bytes" not in report
    assert report["weights"] == open_source(folder).plan.weight_count()
    with pytest.warns(taut.TautWarning, match="only a text model"):
        taut.nn.load(folder)
    with pytest.warns(taut.TautWarning, match="only a text model"):
        export_model(folder, tmp_path / "plain", lambda _: None)


def test_the_least_size_that_is_advised_is_met_with_the_towers(wrapper, tmp_path):
    with pytest.raises(taut.InputError, match="cannot be made as small") as refusal:
        compress(wrapper, tmp_path / "out", size=1000)
    size = round(1e6 * float(str(refusal.value).split("it takes ")[1].partition("MB")[0]))
    assert 0.9 * size < compress(wrapper, tmp_path / "out", size=size).folder_bytes <= size


def write_recipe(path, *patterns):
    rules = "".join(f'[[rules]]\nlayers = "{pattern}"\nbits = 3\n' for pattern in patterns)
    path.write_text(f'recipe = "q5"\n{rules}')
    return path


def test_rules_may_name_layers_as_transformers_does(wrapper, tmp_path):
    recipe = write_recipe(
        tmp_path / "r.toml", "model.language_model.layers.1.mlp.*", "model.vision_tower.encoder.*.fc1"
    )
    compress(wrapper, tmp_path / "out", recipe=recipe)
    packed = open_source(tmp_path / "out").weights.packed
    assert {name for name, matrix in packed.items() if matrix.grid.bits == 3} == {
        f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")
    }
    bits = tower_bits(tmp_path / "out")
    assert bits == {name: 3 if name.endswith("layers.0.mlp.fc1") else 7 for name in bits} and 3 in bits.values()
    with pytest.raises(taut.InputError, match="matches no matrix"):
        compress(wrapper, tmp_path / "other", recipe=write_recipe(recipe, "model.tower.*"))


@pytest.mark.parametrize("cause", ["config", "rule", pytest.param("head", marks=pytest.mark.slow)])
def test_what_the_engine_cannot_take_is_still_packed_as_a_module(tmp_path, cause):
    source, recipe, folder = tmp_path / "model", "q8", tmp_path / "out"
    if cause == "head":
        config = tiny.config_of("smollm3", num_labels=3)
        tiny.save(tiny.randomized(transformers.AutoModelForSequenceClassification, config), source)
        assert taut.compress(source, folder, threads=1).model_class == "SmolLM3ForSequenceClassification"
        assert taut.nn.load(folder)(torch.tensor([IDS])).logits.shape == (1, 3)
        return
    tiny.save(tiny_hybrids.build("qwen3_5_text"), source)
    if cause == "config":
        tiny.edit_json(source / "config.json", attn_output_gate=False)
    else:
        recipe = write_recipe(tmp_path / "r.toml", "*.in_proj_a")
    with pytest.warns(taut.TautWarning, match="(attn_output_gate|in_proj_a).* packed for PyTorch"):
        assert isinstance(taut.compress(source, folder, recipe=recipe, threads=1), taut.ModuleReport)
    with pytest.warns(taut.TautWarning, match="runs in transformers"):
        assert taut.load(folder).logits(IDS).shape == (len(IDS), tiny.VOCABULARY)


def test_a_damaged_model_gets_the_engines_error(tmp_path):
    source = save("smollm3", tmp_path / "model")
    tiny.edit_tensors(source, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(taut.ModelError, match=r"lacks model\.norm\.weight, which config\.json calls for"):
        taut.compress(source, tmp_path / "out")


def test_a_module_folder_of_a_wrapper_still_opens_everywhere(wrapper, tmp_path):
    folder, cpu = tmp_path / "out", choose_cpu(1)
    with open_compressor(wrapper, None, cpu, lambda *_: None) as compressor:
        run_pipeline(compressor, RECIPES["q8"], folder, force=False)
    model = taut.nn.load(folder)
    export_model(folder, tmp_path / "plain", lambda _: None)
    exported = from_pretrained(tmp_path / "plain", dtype=torch.float32)
    assert tiny.relative_error(on_an_image(exported), on_an_image(model)) < 0.06
    assert "PyTorch module" in output("info", folder)
    with pytest.warns(taut.TautWarning, match="runs in transformers"):
        assert tiny.typical_error(taut.load(folder).logits(IDS), tiny_families.logits_of(model, IDS)) < 0.03


def test_a_module_folder_of_nemotron_gives_the_logits_of_every_token(tmp_path):
    model = taut.nn.compress(tiny_hybrids.build("nemotron_h"), recipe="lossless")
    taut.nn.save(model, tmp_path / "out")
    tiny.save_tokenizer(tmp_path / "out")
    with pytest.warns(taut.TautWarning, match="runs in transformers"):
        assert tiny.typical_error(taut.load(tmp_path / "out").logits(IDS), tiny_families.logits_of(model, IDS)) < 1e-4


def test_from_the_hub_only_transformers_downloads_the_towers(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--someone--model" / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)

    def download(name, revision, allow_patterns, cache_dir):
        for file in (GOLDEN / "folder-v5-towers").iterdir():
            if any(map(file.match, allow_patterns)) and not (snapshot / file.name).exists():
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    options = {"revision": snapshot.name, "cache_dir": tmp_path, "local_files_only": True}
    for use in (
        lambda: transformers.AutoModelForImageTextToText.from_pretrained("someone/model", **options),
        lambda: taut.nn.load("someone/model"),
        lambda: export_model("someone/model", tmp_path / "plain", lambda _: None),
    ):
        taut.load("someone/model")
        assert not (snapshot / TOWERS).exists()
        use()
        (snapshot / TOWERS).unlink()


def test_the_golden_folder_with_towers_opens_whole():
    """The stored logits are transformers' on the decoded weights, so the gap is the rounding of inputs to int8."""
    folder = GOLDEN / "folder-v5-towers"
    assert json.loads((folder / "taut.json").read_text())["version"] == 5
    assert tiny.relative_error(on_an_image(taut.nn.load(folder)), np.load(GOLDEN / "folder-v5-towers.npy")) < 0.05
