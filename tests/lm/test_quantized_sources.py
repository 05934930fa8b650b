"""`compress` takes FP8 as an original, and keeps every matrix of fewer bits as it is."""

import json

import numpy as np
import pytest
import tiny
import torch
from float_checkpoints import DOWN, mxfp4, quantized
from tiny import PROSE, TOKENS

import taut
import taut.nn
from taut.formats import decoding
from taut.formats.stored import describe_matrices
from taut.lm.models.source import open_source
from taut.store import slabs
from taut.store.dtypes import same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*how to quantize its activations:taut.TautWarning")
SMALL = {"hidden_size": 64, "intermediate_size": 160, "max_position_embeddings": 64}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(PROSE[:1200])
    return tmp_path / "text"


def stored(matrices):
    tensors, facts = describe_matrices(dict(matrices))
    return facts, {name: tensor.tobytes() for name, tensor in tensors.items()}


@pytest.mark.filterwarnings("ignore:The rows of some matrices:taut.TautWarning")
@pytest.mark.parametrize("wish", [{}, {"recipe": "gguf-q4_0"}, {"recipe": "slicegpt"}, {"recipe": "hybrid-sparse"}])
def test_fp8_gives_what_its_decoded_twin_gives(tmp_path, text, wish):
    quantized(tmp_path, "fp8 exponents", **SMALL)
    report, twin = (
        taut.compress(tmp_path / name, tmp_path / f"{name}-out", calibration=text, **wish)
        for name in ("model", "decoded")
    )
    assert report.source_format == "fp8: 7 matrices of 8 bits taken as the original"
    assert f"Source format    {report.source_format}" in str(report)
    assert (report.recipe, twin.source_format) == (twin.recipe, None)
    assert report.kl == pytest.approx(twin.kl, rel=0.05)
    assert report.source_bytes < 0.7 * twin.source_bytes
    found, expected = (open_source(tmp_path / f"{name}-out").weights.packed for name in ("model", "decoded"))
    assert {name: matrix.label for name, matrix in found.items()} == {n: m.label for n, m in expected.items()}


def test_fp8_takes_a_budget_and_can_be_repacked(tmp_path, text):
    weights = quantized(tmp_path, "fp8 blocks", **SMALL)
    assert taut.compress(tmp_path / "model", tmp_path / "small", size=75_000, calibration=text).folder_bytes <= 75_000
    assert taut.compress(tmp_path / "model", tmp_path / "same", recipe="lossless").recipe == "fp8, repacked"
    matrix = open_source(tmp_path / "same").weights.packed[DOWN]
    assert (matrix.label, np.array_equal(matrix.decode(), weights[DOWN])) == ("E4M3", True)


@pytest.mark.parametrize("wish", [{}, {"size": 150_000}, {"max_kl": 0.01}])
def test_four_bit_experts_are_kept_and_the_rest_is_compressed(tmp_path, text, wish):
    weights = quantized(tmp_path, "modelopt nvfp4", "qwen3_moe", "experts", **SMALL)
    report = taut.compress(tmp_path / "model", tmp_path / "out", calibration=text, **wish)
    before, after = open_source(tmp_path / "model"), open_source(tmp_path / "out")
    assert stored({name: after.weights.packed[name] for name in weights}) == stored(
        {name: before.weights.packed[name] for name in weights}
    )
    assert all(
        m.label.endswith(("-bit codes", "trellis codes"))
        for name, m in after.weights.packed.items()
        if name not in weights
    )
    assert report.source_format.startswith("modelopt: 18 matrices (") and report.source_format.endswith("bit for bit")
    assert report.folder_bytes <= wish.get("size", np.inf)
    assert 0 < report.kl <= wish.get("max_kl", 0.2)


def test_gpt_oss_keeps_its_experts(tmp_path, text):

    model = tiny.build("gpt_oss", **SMALL, head_dim=16, num_local_experts=4, num_experts_per_tok=2, sliding_window=16)
    parts, weights = {}, {}
    for name, stack in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors, values = zip(*(mxfp4(matrix.T.shape) for matrix in stack), strict=True)
            stack.copy_(torch.stack(values).mT)
            parts[name] = {name + key: torch.stack([own[key] for own in tensors]) for key in tensors[0]}
            weights |= {f"{name}.{number}": value.numpy() for number, value in enumerate(values)}

    def encode(tensors):
        for name, own in parts.items():
            del tensors[name]
            tensors |= own

    tiny.edit_tensors(folder := tiny.save(model, tmp_path / "model"), encode)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    found, expected = taut.load(folder).logits(TOKENS[:30]), model(torch.tensor([TOKENS[:30]])).logits[0]
    assert np.median(np.linalg.norm(found - expected.numpy(), axis=1) / expected.norm(dim=1).numpy()) < 0.05
    report = taut.compress(folder, tmp_path / "out", calibration=text)
    packed = open_source(tmp_path / "out").weights.packed
    assert report.recipe == "t4"
    assert all(np.array_equal(packed[name].decode(), values) for name, values in weights.items())
    assert packed["lm_head"].label == "trellis codes"
    experts = taut.nn.load(tmp_path / "out").model.layers[0].mlp.experts
    assert np.array_equal(
        experts.down_proj[3].kernel.matrix.decode(), weights["model.layers.0.mlp.experts.down_proj.3"]
    )
    with pytest.raises(taut.ModelError, match="would have to change those matrices"):
        taut.compress(folder, tmp_path / "sliced", recipe="slicegpt")


def test_a_quantized_text_model_inside_a_wrapper(tmp_path, text):
    weights = quantized(tmp_path, "fp8 tensor", "mistral", tie_word_embeddings=False, **SMALL)
    folder, expected = tmp_path / "model", taut.load(tmp_path / "model").logits(TOKENS[:9])

    def wrap(tensors):
        tensors |= {f"language_model.{name}": tensors.pop(name) for name in [*tensors]}

    tiny.edit_tensors(folder, wrap)
    config = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "mistral3", "quantization_config": config.pop("quantization_config"), "text_config": config}
    (folder / "config.json").write_text(json.dumps(outer))
    assert np.array_equal(taut.load(folder).logits(TOKENS[:9]), expected)
    taut.compress(folder, tmp_path / "out", recipe="lossless")
    assert np.array_equal(open_source(tmp_path / "out").weights.packed[DOWN].decode(), weights[DOWN])


def test_a_large_table_is_decoded_into_a_file(tmp_path, monkeypatch):
    weights = quantized(tmp_path, "fp8 blocks", hidden_size=64, intermediate_size=1100)
    source, name = open_source(tmp_path / "model"), "model.layers.0.mlp.up_proj"
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 1)
    monkeypatch.setattr(decoding, "_MOST_HELD_BYTES", 1)
    found = source.weights.dense(source.plan.linears()[name])
    assert not found.flags.writeable
    assert same_bits(found, weights[name])
