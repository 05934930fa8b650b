"""FP8, MXFP4 and NVFP4 checkpoints come in with every value, under the names and configs that are published."""

import json

import numpy as np
import pytest
import tiny
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from float_checkpoints import DOWN, FORMS, quantized
from tiny import TOKENS, reference_logits, relative_error

import taut
from taut.formats.dense import DenseMatrix
from taut.lm.models.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore:.*how to quantize its activations:taut.TautWarning")


def assert_runs_as(folder, weights, reference, tolerance):
    source = open_source(folder)
    assert set(source.weights.packed) == set(weights)
    for name, expected in weights.items():
        assert not isinstance(source.weights.packed[name], DenseMatrix)
        assert np.array_equal(source.weights.packed[name].decode(), expected), name
    assert relative_error(taut.load(folder).logits(TOKENS[:20]), reference_logits(reference, TOKENS[:20])) < tolerance


@pytest.mark.parametrize("form", FORMS)
def test_every_value_is_kept(tmp_path, form):
    weights = quantized(tmp_path, form)
    # Only MXFP4 runs on the kernels that round their inputs.
    assert_runs_as(tmp_path / "model", weights, tmp_path / "decoded", 0.1 if "mxfp4" in form else 1e-3)


@pytest.mark.parametrize("form", ["fp8 blocks", "fp8 tensor", "fbgemm", "modelopt nvfp4"])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe"])
def test_single_and_stacked_experts(tmp_path, form, model_type):
    weights = quantized(tmp_path, form, model_type)
    assert_runs_as(tmp_path / "model", weights, tmp_path / "decoded", 1e-3)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16", "NVFP4A16", "MXFP4A16"])
def test_what_the_compressed_tensors_library_writes(tmp_path, preset):
    model = tiny.build(hidden_size=128, intermediate_size=256, num_hidden_layers=1, head_dim=64).to(torch.bfloat16)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():  # With powers of two, the library's own BF16 result is exact.
        layer.weight_scale.copy_(2.0 ** torch.randint(-5, -3, layer.weight_scale.shape))
        getattr(layer, "weight_global_scale", torch.ones(1)).fill_(2)
        getattr(layer, "input_scale", torch.ones(1)).fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(str(tiny.save(model, tmp_path)))
    compressor.decompress_model(model)
    packed = open_source(tmp_path).weights.packed
    assert set(packed) == set(layers)
    for name, layer in layers.items():
        assert np.array_equal(packed[name].decode(), layer.weight.detach().float().numpy())


@pytest.mark.parametrize(
    ("form", "named"), [("fp8 tensor", "activation_scheme, activation_scale"), ("modelopt nvfp4", "algo, .*k_scale")]
)
def test_the_scales_of_activations_are_named(tmp_path, form, named):
    quantized(tmp_path, form)
    with pytest.warns(taut.TautWarning, match=f"does not apply that: .*{named}") as caught:
        open_source(tmp_path / "model")
    assert len(caught) == 1


def test_a_private_model_outlives_its_files(tmp_path):
    weights = quantized(tmp_path, "fp8 blocks")
    source, file = open_source(tmp_path / "model", private=True), tmp_path / "model" / "model.safetensors"
    norm = source.weights.vector("model.norm.weight", 160)
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert np.array_equal(source.weights.matrix(source.plan.linears()[DOWN]).decode(), weights[DOWN])
    assert np.array_equal(source.weights.vector("model.norm.weight", 160), norm)


def filled(byte):
    return lambda tensor: torch.full_like(tensor.view(torch.uint8), byte).view(tensor.dtype)


@pytest.mark.parametrize(
    ("form", "part", "edit", "complaint"),
    [
        ("fp8 blocks", "weight_scale_inv", None, "down_proj has no scales"),
        ("fp8 blocks", "weight_scale_inv", lambda s: s.repeat(2, 1), "for each block of 128 x 128"),
        ("fp8 blocks", "weight_scale_inv", lambda s: s / 0, "a scale that is not finite"),
        ("fp8 blocks", "weight", filled(0xFF), "a weight that is not finite"),
        ("fp8 blocks", "weight", filled(0x7F), "a weight that is not finite"),
        ("fp8 blocks", "weight", lambda w: w[:-1].clone(), r"where config.json implies \(160, 288\)"),
        ("fp8 exponents", "weight_scale_inv", filled(255), "a scale that is not finite"),
        ("modelopt nvfp4", "weight_scale_2", None, "no scale for the whole tensor"),
        ("modelopt nvfp4", "weight_scale", filled(0x7F), "negative or not finite"),
        ("modelopt nvfp4", "weight_scale", lambda s: s[:, 1:].clone(), "in groups of 16"),
        ("mxfp4", "weight_scales", filled(255), "NaN"),
        ("mxfp4", "weight_scales", None, "no scales"),
    ],
)
def test_a_damaged_matrix_is_refused_by_name(tmp_path, form, part, edit, complaint):
    quantized(tmp_path, form)

    def change(tensors):
        tensor = tensors.pop(f"{DOWN}.{part}")
        tensors |= {f"{DOWN}.{part}": edit(tensor)} if edit else {}

    tiny.edit_tensors(tmp_path / "model", change)
    with pytest.raises(taut.ModelError, match=complaint):
        taut.load(tmp_path / "model")


def test_settings_that_change_the_meaning_are_refused(tmp_path):
    quantized(tmp_path, "modelopt nvfp4")
    path = tmp_path / "model" / "hf_quant_config.json"
    path.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    with pytest.raises(taut.ModelError, match=r"hf_quant_config\.json sets quant_algo to 'NVFP4_AWQ'"):
        taut.load(tmp_path / "model")
    path.unlink()
    with pytest.raises(taut.ModelError, match="already quantized"):
        taut.load(tmp_path / "model")


@pytest.mark.parametrize(("form", "label"), [("fp8 blocks", "E4M3"), ("fbgemm", "float32"), ("mxfp4", "float32")])
def test_latent_attention_is_cut_into_heads(tmp_path, form, label):
    sizes = {"kv_lora_rank": 160, "q_lora_rank": 32, "qk_nope_head_dim": 96, "qk_rope_head_dim": 8, "v_head_dim": 16}
    weights = quantized(tmp_path, form, "deepseek_v3", "kv_b_proj", num_key_value_heads=2, **sizes)
    ((name, whole),), packed = weights.items(), open_source(tmp_path / "model").weights.packed
    keys, values = packed[f"{name}.keys.1"], packed[f"{name}.values.1"]  # The border of two blocks cuts these keys.
    assert np.array_equal(np.vstack([keys.decode().T, values.decode()]), whole[112:])
    assert keys.label == label
