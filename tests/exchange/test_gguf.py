"""GGUF files hold the folder's weights exactly, by the gguf package's decoder and, given --llama-cpp, in llama.cpp."""

import json

import gguf
import numpy as np
import pytest
import tiny
import tokenizers
import torch
from commands import command
from fitting import fitted
from gguf_files import SMALL
from gguf_models import assert_llama_cpp_agrees

import taut
from taut.fit.export_grids import CurvedBlocks, PlainBlocks, PlainGroups, SteppedBlocks
from taut.lm.exchange.export import export_model
from taut.lm.exchange.gguf_blocks import encode, kind_of
from taut.lm.models.prequantized.repacking import Integers, repack
from taut.lm.models.source import open_source

WIDE = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "prose.txt").write_text(tiny.PROSE)
    return path


def export(folder, file):
    export_model(folder, file, lambda _: None, "gguf")
    return gguf.GGUFReader(file)


def decoded(reader):
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}


METHODS = {"Q4_0": PlainBlocks(4), "Q5_0": PlainBlocks(5), "Q8_0": PlainBlocks(8), "IQ4_NL": CurvedBlocks()}
METHODS |= {f"Q{bits}_K": SteppedBlocks(bits) for bits in (4, 5, 6)}


@pytest.mark.parametrize(("kind", "method"), [*METHODS.items(), ("Q4_0", PlainGroups(4))])
def test_blocks_decode_to_the_same_weights_and_lose_less_than_plain_rounding(kind, method):
    random = np.random.default_rng(0)
    weights = random.normal(0, 0.05, (21, 512)).astype(np.float32)
    inputs = (random.normal(size=(3000, 40)) @ random.normal(size=(40, 512)) + random.normal(size=(3000, 512))).astype(
        np.float32
    )
    matrix, plain = fitted(method, weights, inputs[:2000]), fitted(method, weights, None)
    assert kind_of(matrix).name == kind
    assert np.array_equal(gguf.dequantize(encode(matrix, kind_of(matrix)), kind_of(matrix)), matrix.decode())
    errors = [np.linalg.norm(inputs[2000:] @ (each.decode() - weights).T) for each in (matrix, plain)]
    assert errors[0] < 0.7 * errors[1]
    assert np.linalg.norm(plain.decode() - weights) < 1.8 * 2.0 ** -getattr(method, "bits", 4) * np.linalg.norm(weights)


def test_zero_points_go_out_as_one_more_bit():
    random = np.random.default_rng(0)
    codes, zeros = (random.integers(16, size=(5, width), dtype=np.uint8) for width in (128, 2))
    matrix = repack(Integers(4, codes, random.random((5, 2)).astype(np.float16), zeros, np.arange(128) // 64))
    assert kind_of(matrix).name == "Q5_0"
    assert np.array_equal(gguf.dequantize(encode(matrix, kind_of(matrix)), kind_of(matrix)), matrix.decode())


@pytest.mark.parametrize("recipe", ["gguf-q4_k", "gguf-q4_0", "gguf-iq4_nl", "gguf-q8_0", "lossless"])
@pytest.mark.filterwarnings("ignore:The rows of some matrices:taut.TautWarning")
def test_a_file_holds_the_folders_weights_tokenizer_and_template(tmp_path, text, recipe):
    source = tiny.save(tiny.build(**WIDE).to(torch.bfloat16), tmp_path / "model")
    tiny.edit_json(source / "generation_config.json", eos_token_id=[tiny.EOS, tiny.END_OF_TURN])
    taut.compress(source, tmp_path / "out", recipe=recipe, calibration=None if recipe == "lossless" else text)
    reader, packed = export(tmp_path / "out", tmp_path / "model.gguf"), open_source(tmp_path / "out").weights.packed
    tensors, fields = decoded(reader), {name: field.contents() for name, field in reader.fields.items()}
    pairs = {"token_embd": "model.embed_tokens", "output": "lm_head", "blk.0.ffn_down": "model.layers.0.mlp.down_proj"}
    assert all(np.array_equal(tensors[f"{name}.weight"], packed[own].decode()) for name, own in pairs.items())
    keys = packed["model.layers.0.self_attn.k_proj"].decode().reshape(2, 2, 32, 256)
    assert np.array_equal(tensors["blk.0.attn_k.weight"].reshape(2, 32, 2, 256), keys.swapaxes(1, 2))
    assert fields["tokenizer.chat_template"] == tiny.TEMPLATE
    assert len(fields["tokenizer.ggml.tokens"]) == tiny.VOCABULARY
    assert [fields[f"tokenizer.ggml.{end}_token_id"] for end in ("eos", "eot")] == [tiny.EOS, tiny.END_OF_TURN]


def test_the_commands_say_what_fell_back_and_keep_an_existing_file(tmp_path, text):
    source, file = tiny.save(tiny.build(**WIDE), tmp_path / "model"), tmp_path / "model.gguf"
    status, _, said = command(
        "compress", source, "-o", tmp_path / "out", "--recipe", "gguf-q4_k", "--calibration", text
    )
    assert (status, "1 get Q5_0 in place of Q4_K" in said) == (0, True)
    file.write_text("mine")
    line = "export", tmp_path / "out", "--to", "gguf", "-o", file
    assert "already exists" in command(*line)[2]
    assert file.read_text() == "mine"
    assert "1 Q5_0" in command(*line, "--force")[2]
    assert "own files" in command(*line[:-1], tmp_path / "out" / "config.json", "--force")[2]


def test_other_formats_are_not_rounded_again(compressed, tmp_path):
    with pytest.raises(taut.OutputError, match=r"rounding it again.*--recipe gguf-q4_k"):
        export(compressed, tmp_path / "model.gguf")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("model_type", "settings", "complaint"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale for attention"),
        ("llama", {"hidden_act": "relu"}, "activation relu"),
        ("qwen3_moe", {"norm_topk_prob": False}, "do not sum to one"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "layers without experts"),
        ("qwen3", {"attention_bias": True}, "bias after attention"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, model_type, settings, complaint):
    taut.compress(
        tiny.save(tiny.build(model_type, **settings), tmp_path / "model"), tmp_path / "out", recipe="lossless"
    )
    with pytest.raises(taut.OutputError, match=complaint):
        export(tmp_path / "out", tmp_path / "model.gguf")


def test_a_tokenizer_that_llama_cpp_lacks_is_refused(original, copy, tmp_path):
    tiny.edit_json((source := copy(original)) / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    taut.compress(source, tmp_path / "out", recipe="lossless")
    with pytest.raises(taut.OutputError, match="pre-tokenizer Whitespace"):
        export(tmp_path / "out", tmp_path / "model.gguf")


def test_a_sentencepiece_tokenizer_goes_out_with_scores_for_its_merges(tmp_path, text, request):
    source = tiny.save(tiny.build(**SMALL, vocab_size=400), tmp_path / "model")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    first = ["<s>", "</s>", "<end>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=325, special_tokens=first, show_progress=False)
    tokenizer.train_from_iterator(tiny.PROSE.splitlines(), trainer)
    described = json.loads(tokenizer.to_str())
    (source / "tokenizer.json").write_text(json.dumps(described | {"added_tokens": described["added_tokens"][:3]}))
    taut.compress(source, tmp_path / "out", recipe="lossless")
    fields = {
        name: field.contents() for name, field in export(tmp_path / "out", tmp_path / "model.gguf").fields.items()
    }
    scores = dict(zip(fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.scores"], strict=True))
    assert (fields["tokenizer.ggml.model"], max(scores, key=scores.get)) == (
        "llama",
        "".join(described["model"]["merges"][0]),
    )
    assert fields["tokenizer.ggml.token_type"].count(gguf.TokenType.BYTE) == 256
    if programs := request.config.getoption("--llama-cpp"):
        assert_llama_cpp_agrees(programs, tmp_path / "out", tmp_path / "model.gguf", text)
