"""Checkpoints that other tools quantized come in exactly, and compressed-tensors goes out as its library reads it."""

import json

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from hypothesis import given
from hypothesis import strategies as st
from tiny import TOKENS, reference_logits, relative_error

import taut
from taut.formats.int32_packing import pack_words, unpack_words
from taut.kernels.cpu import choose_cpu
from taut.lm.compression.activations import run_steps
from taut.lm.compression.rewrites import apply_rewrite
from taut.lm.exchange.export import export_model
from taut.lm.models.source import open_source
from taut.recipes.rewrites import Balance

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
DOWN = "model.layers.0.mlp.down_proj"


def in_words(numbers, bits, order=None):
    """Along each row, by Python's own integers."""
    rows = numbers if order is None else numbers.reshape(len(numbers), -1, 8)[..., order].reshape(len(numbers), -1)
    size = -(-rows.shape[1] * bits // 32) * 4
    data = (sum(int(number) << bits * at for at, number in enumerate(row)).to_bytes(size, "little") for row in rows)
    return np.frombuffer(b"".join(data), np.int32).reshape(len(rows), -1).copy()


@given(bits=st.integers(1, 8), count=st.integers(1, 70))
def test_words(bits, count):
    codes = np.random.default_rng(count).integers(1 << bits, size=(3, count), dtype=np.uint8)
    assert np.array_equal(pack_words(codes, bits), in_words(codes, bits))
    assert np.array_equal(unpack_words(in_words(codes, bits), bits, count), codes)


def quantized(
    folder, method, bits=4, group_size=64, sym=False, desc_act=False, model=None, endings="_proj.weight", **more
):
    """A checkpoint as AutoGPTQ or AutoAWQ lays it out, with any integers. Returns the weights that it stands for."""
    random, weights = np.random.default_rng(0), {}

    def change(tensors):
        for name in [name.removesuffix(".weight") for name in tensors if name.endswith(endings)]:
            outputs, inputs = tensors.pop(f"{name}.weight").shape
            groups = np.arange(inputs) // (inputs if group_size < 0 else group_size)
            groups, shape = random.permutation(groups) if desc_act else groups, (groups.max() + 1, outputs)
            codes, scales = (
                random.integers(1 << bits, size=(inputs, outputs)),
                (random.uniform(0.1, 0.3, shape) / 2**bits).astype(np.float16),
            )
            zeros = np.full(shape, 1 << bits - 1) if sym else random.integers(bits == 3, 1 << bits, shape)
            weights[name] = ((codes - zeros[groups]) * scales[groups].astype(np.float32)).astype(np.float32).T
            if method == "awq":
                stored = {
                    key: in_words(numbers, 4, [0, 2, 4, 6, 1, 3, 5, 7])
                    for key, numbers in [("qweight", codes), ("qzeros", zeros)]
                }
            else:
                less = more.get("checkpoint_format") != "gptq_v2"
                words = (
                    in_words(zeros - less, 3)
                    if bits == 3
                    else in_words(zeros, bits) - less * in_words(np.ones_like(zeros), bits)
                )
                stored = {
                    "qweight": in_words(codes.T, bits).T.copy(),
                    "qzeros": words,
                    "g_idx": groups.astype(np.int32),
                }
            tensors |= {f"{name}.{key}": torch.tensor(array) for key, array in (stored | {"scales": scales}).items()}

    tiny.edit_tensors(tiny.save(model or tiny.build(**SIZES).half(), folder), change)
    settings = {"quant_method": method, "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    tiny.edit_json(folder / "config.json", quantization_config=settings | more)
    return weights


def assert_comes_in_exactly(folder, weights, tmp_path):
    report = taut.compress(folder, tmp_path / "in")
    assert (report.kl, report.recipe.endswith("repacked")) == (0, True)
    packed = open_source(tmp_path / "in").weights.packed
    assert weights
    assert all(np.array_equal(packed[name].decode(), expected) for name, expected in weights.items())
    found = taut.load(tmp_path / "in").logits(TOKENS[:40])
    assert np.array_equal(found, taut.load(folder).logits(TOKENS[:40]))
    export_model(tmp_path / "in", tmp_path / "hf", lambda _: None)
    assert relative_error(found, reference_logits(tmp_path / "hf", TOKENS[:40])) < 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "awq", "version": "GEMM"},
        {"method": "gptq", "sym": True},
        {"method": "gptq", "desc_act": True, "group_size": 32},
        {"method": "gptq", "checkpoint_format": "gptq_v2", "group_size": -1},
        {"method": "gptq", "bits": 8},
        {"method": "gptq", "bits": 3},
        {"method": "gptq", "group_size": 16},
    ],
    ids=str,
)
def test_gptq_and_awq_come_in_without_rounding(tmp_path, settings):
    assert_comes_in_exactly(tmp_path / "model", quantized(tmp_path / "model", **settings), tmp_path)


@pytest.mark.parametrize(
    ("dtype", "scheme", "layout"),
    [
        (torch.bfloat16, {"num_bits": 4, "strategy": "group", "group_size": 64}, "pack-quantized"),
        (torch.float16, {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}, "pack-quantized"),
        (torch.float32, {"num_bits": 4, "strategy": "channel", "symmetric": False}, "pack-quantized"),
        (torch.bfloat16, {"num_bits": 8, "strategy": "channel"}, "int-quantized"),
    ],
)
def test_what_the_compressed_tensors_library_writes_comes_in_without_rounding(tmp_path, dtype, scheme, layout):
    model, weights = tiny.build(**SIZES).to(dtype), {}
    groups = {"all": {"targets": ["Linear"], "weights": scheme, "format": layout}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.uniform_(0.5 / 2 ** scheme["num_bits"], 1 / 2 ** scheme["num_bits"])
            if (zeros := getattr(layer, "weight_zero_point", None)) is not None:
                zeros.copy_(torch.randint(-3, 4, zeros.shape) * (not scheme.get("symmetric", True)))
            weights[name] = fake_quantize(
                layer.weight.float(), layer.weight_scale.float(), zeros, layer.quantization_scheme.weights
            )
            layer.weight.copy_(weights[name] if scheme["num_bits"] == 4 else layer.weight)
            steps = torch.round(layer.weight / layer.weight_scale[:, :1]).clamp(-128, 127).float()
            weights[name] = (weights[name] if scheme["num_bits"] == 4 else steps * layer.weight_scale.float()).numpy()
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    compressor.update_config(str(tiny.save(model, tmp_path / "model")))
    assert_comes_in_exactly(tmp_path / "model", weights, tmp_path)


def library_model(folder):
    model, facts = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(facts.values())
    model(torch.tensor([[0]]))  # The library decodes the weights on first use, into the model's type.
    return model


@pytest.mark.filterwarnings("ignore:The rows of some matrices:taut.TautWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("w4a16", {"tie_word_embeddings": True}),
        ("w8a16", {"intermediate_size": 96}),
        ("w4a16", {"intermediate_size": 172}),
        ("awq", {}),
        ("awq", {"group_size": -1}),
    ],
)
def test_the_library_reads_an_export_and_it_comes_back_the_same(tmp_path, recipe, settings):
    (tmp_path / "text").write_text(tiny.PROSE)
    if recipe == "awq":
        quantized(tmp_path / "model", "awq", **settings)
        taut.compress(tmp_path / "model", tmp_path / "out")
    else:
        tiny.save(tiny.build(**SIZES | settings).to(torch.bfloat16), tmp_path / "model")
        taut.compress(tmp_path / "model", tmp_path / "out", recipe=recipe, calibration=tmp_path / "text")
    export_model(tmp_path / "out", tmp_path / "ct", lambda _: None, "compressed-tensors")
    model, packed = library_model(tmp_path / "ct"), open_source(tmp_path / "out").weights.packed
    for name, matrix in packed.items():
        assert torch.equal(model.get_submodule(name).weight, torch.tensor(matrix.decode()).to(model.dtype)), name
    tensors = safetensors.torch.load_file(tmp_path / "ct" / "model.safetensors")
    assert all((tensor > 0).all() for name, tensor in tensors.items() if name.endswith("weight_scale"))
    found = taut.load(tmp_path / "ct").logits(TOKENS[:40])
    assert relative_error(found, model(torch.tensor([TOKENS[:40]])).logits[0].detach().float()) < 0.1


def test_an_early_gptq_checkpoint_with_activation_order(tmp_path):
    quantized(folder := tmp_path / "model", "gptq", desc_act=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64, "desc_act": True}))
    expected = taut.load(folder).logits(TOKENS[:9])
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "quantization_config"}))
    (tmp_path / "text").write_text(tiny.PROSE)
    taut.compress(folder, tmp_path / "in", kv="palu", calibration=tmp_path / "text")
    assert np.array_equal(taut.load(tmp_path / "in").logits(TOKENS[:9]), expected)
    for to in ("gguf", "compressed-tensors"):
        with pytest.raises(taut.OutputError, match="Export it with --to hf"):
            export_model(tmp_path / "in", tmp_path / "out", lambda _: None, to)
    with pytest.raises(taut.ModelError, match="is a gptq checkpoint"):
        export_model(folder, tmp_path / "out", lambda _: None)


def test_a_quantized_router_is_decoded(tmp_path):
    model = tiny.build("mixtral", num_local_experts=8, **SIZES).half()
    weights = quantized(tmp_path / "model", "gptq", model=model, endings=("_proj.weight", ".gate.weight"))
    taut.compress(tmp_path / "model", tmp_path / "in")
    source = open_source(tmp_path / "in")
    router = source.plan.mixtures[0].router
    assert np.array_equal(source.weights.dense(router), weights[router.name])


def test_nothing_is_rounded_twice(compressed, tmp_path):
    with pytest.raises(taut.OutputError, match=r"rounding it again.*--recipe w4a16"):
        export_model(compressed, tmp_path / "ct", lambda _: None, "compressed-tensors")
    model = tiny.build(**SIZES, vocab_size=272, tie_word_embeddings=True).half()
    quantized(tmp_path / "model", "gptq", model=model, endings=("_proj.weight", "tokens.weight"))
    for wish in ({"recipe": "q3"}, {"bits": 4}):
        with pytest.raises(taut.ModelError, match="already quantized, with gptq, and rounding it again"):
            taut.compress(tmp_path / "model", tmp_path / "out", **wish)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.usefixtures("short_sampled_text")
def test_a_recipe_applies_to_what_is_not_quantized_yet(tmp_path):
    weights = quantized(tmp_path / "model", "gptq", desc_act=True)
    with pytest.warns(taut.TautWarning, match="only these are compressed: model.embed_tokens, lm_head"):
        report = taut.compress(tmp_path / "model", tmp_path / "out", recipe="q3")
    packed = open_source(tmp_path / "out").weights.packed
    assert all(np.array_equal(packed[name].decode(), expected) for name, expected in weights.items())
    assert (report.recipe, packed["lm_head"].label) == ("q3", "4-bit codes")


@pytest.mark.parametrize(
    ("settings", "change", "complaint"),
    [
        ({"quant_method": "bitsandbytes"}, {}, "with bitsandbytes, and taut reads only"),
        ({"checkpoint_format": "marlin"}, {}, "checkpoint_format"),
        ({"quant_method": "awq", "version": "gemv"}, {}, "version"),
        ({"quant_method": "awq"}, {}, "cannot be read as awq"),
        ({"bits": 8}, {}, "qweight"),
        ({}, {"g_idx": lambda groups: groups + 1}, "groups numbered 1 to 4"),
        ({}, {"g_idx": lambda groups: torch.arange(len(groups), dtype=torch.int32) * 4 // 257}, "not a multiple of 16"),
        ({}, {"scales": lambda scales: scales / 0}, "not finite"),
        ({}, {"qzeros": lambda zeros: zeros[:1].clone()}, "qzeros"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused_by_name(tmp_path, settings, change, complaint):
    quantized(tmp_path, "gptq")
    before = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    tiny.edit_json(tmp_path / "config.json", quantization_config=before | settings)
    tiny.edit_tensors(
        tmp_path, lambda t: t.update({f"{DOWN}.{key}": edit(t[f"{DOWN}.{key}"]) for key, edit in change.items()})
    )
    with pytest.raises(taut.ModelError, match=complaint):
        taut.load(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "phi3", "gpt2", "gpt_neox", "gemma3_text", "granitemoe"])
def test_balancing_evens_out_outlier_channels_and_changes_no_output(tmp_path, model_type):
    model = tiny.build(model_type, **{"attention_bias": True, "mlp_bias": True} if model_type == "llama" else {})
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith(("v_proj.weight", "up_proj.weight", "c_attn.weight")):
            parameter[::7] *= 8
    source = open_source(tiny.save(model.to(torch.bfloat16), tmp_path))
    balanced = apply_rewrite(Balance(), source, [TOKENS[:150]], choose_cpu(), lambda _: None)
    before, after = (run_steps(source.plan.steps, s.weights, TOKENS[:60], {}, choose_cpu()) for s in (source, balanced))
    assert relative_error(after[source.plan.result.buffer], before[source.plan.result.buffer]) < 1e-3

    def spread(buffers):
        return sum(
            np.log(buffers[step.inputs[0].buffer].std(axis=0)).std()
            for step in source.plan.steps
            if hasattr(step, "linears")
        )

    assert spread(after) < 0.9 * spread(before)
