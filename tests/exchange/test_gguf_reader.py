"""A GGUF file that is damaged, or holds something else than a model, gets one clear error. --fuzz N tries more."""

import math
import random
import shutil
import struct
import tracemalloc
import warnings

import numpy as np
import pytest
from gguf_files import contents, edited, tiny_file, write

import taut
import taut.lm.models.gguf.repacking  # It is imported first, so that no test counts its memory.
from taut.lm.models.gguf.reader import read_gguf

pytestmark = pytest.mark.usefixtures("own_cache")
ODD_VALUES = [0, 1, 3, -1, 1023, 2**24, 2**31 - 1, 0.5, -2.0, 1e30, math.nan, math.inf, True, "", "yarn", [1, 0], ["a"]]
ODD_COUNTS = [0, 1, 255, 2**16, 2**22 - 1, 2**24, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
ABSENT_KEYS = [
    *(f"llama.rope.scaling.{key}" for key in ("type", "factor", "attn_factor", "original_context_length")),
    *("general.alignment", "general.type", "general.sampling.temp", "split.count", "llama.attention.causal"),
    *("tokenizer.ggml.scores", "tokenizer.ggml.eos_token_ids", "tokenizer.chat_template.rag"),
]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    keys, tensors = contents(tiny_file(folder, "mixtral", num_hidden_layers=1, num_local_experts=2)[1])
    return write(folder / "quantized.gguf", keys, tensors, lambda _: "Q4_0")


def overwritten(data, place, new):
    return data[:place] + new + data[place + len(new) :]


def test_the_reader_agrees_with_the_gguf_package(file):
    (keys, tensors), found = contents(file), read_gguf([file])
    assert found.values == {
        key: pytest.approx(value, 1e-7) if type(value) is float else value for key, value in keys.items()
    }
    assert found.tensors.keys() == tensors.keys()
    assert all(np.array_equal(found.tensors[name].read_floats(), values) for name, values in tensors.items())


@pytest.mark.parametrize(
    ("after", "skipped", "new", "complaint"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "GGUF version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims .* tensors, and the limit"),
        (b"GGUF", 12, struct.pack("<Q", 2**40), "claims .* keys, and the limit"),
        (b"GGUF", 20, struct.pack("<Q", 2**33), "name of a key claims a text"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**40), "items in tokenizer.ggml.tokens, and the limit"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**21), "ends inside tokenizer.ggml.tokens"),
        (b"tokenizer.ggml.tokens", 4, struct.pack("<I", 9), "unknown type 9"),
        (b"tokenizer.ggml.tokens", 24, b"\xff", "not UTF-8"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**31), "claims .* dimensions"),
        (b"token_embd.weight", 4, struct.pack("<Q", 2**62), "has the shape"),
        (b"token_embd.weight", 4, struct.pack("<Q", 100), "Q4_0 cannot have"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "type numbered 999"),
        (b"token_embd.weight", 24, struct.pack("<Q", 2**50), "starts at byte"),
        (b"llama.expert_feed_forward_length", 4, struct.pack("<I", 2**24), "its keys describe"),
        (b"llama.embedding_length", 4, struct.pack("<I", 160), r"token_embd.weight has the shape \(270, 128\)"),
    ],
)
def test_a_false_count_is_refused_in_little_memory(file, tmp_path, own_cache, after, skipped, new, complaint):
    data = file.read_bytes()
    (path := tmp_path / "model.gguf").write_bytes(overwritten(data, data.index(after) + len(after) + skipped, new))
    tracemalloc.start()
    try:
        with pytest.raises(taut.ModelError, match=complaint):
            taut.load(path, threads=1)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    assert not own_cache.exists()


def test_a_file_that_is_cut_anywhere_is_refused(file, tmp_path):
    data, path = file.read_bytes(), tmp_path / "model.gguf"
    for size in [*range(0, 40, 3), *range(40, 8000, 211), len(data) // 2, len(data) - 40]:
        path.write_bytes(data[:size])
        with pytest.raises(taut.ModelError, match=r"incomplete or damaged|not a GGUF file"):
            taut.load(path, threads=1)


@pytest.mark.parametrize(
    ("keys", "tensors", "complaint"),
    [
        ({"general.architecture": "clip", "general.type": "mmproj"}, {}, "projector for images"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"general.type": "imatrix"}, {}, "importance matrix"),
        ({"general.architecture": "bert"}, {}, "architecture 'bert', and taut reads"),
        ({"llama.attention.causal": False}, {}, "generates no text"),
        ({"tokenizer.ggml.pre": "viking"}, {}, "pre-tokenizer 'viking'"),
        ({"tokenizer.ggml.pre": None}, {}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer.ggml.model to 't5'"),
        ({"llama.rope.dimension_count": 16}, {}, "rope.dimension_count to 16"),
        ({"llama.block_count": None}, {}, "does not set block_count"),
        ({}, {"blk.0.attn_v.weight": None}, "lacks the tensor blk.0.attn_v.weight"),
        ({}, {"blk.0.attn_v.scale": np.ones(1, np.float32)}, "does not apply.*blk.0.attn_v.scale"),
        ({}, {"output_norm.weight": np.full(128, np.nan, np.float32)}, "output_norm.weight holds NaN"),
    ],
)
def test_what_taut_cannot_run_is_named(file, tmp_path, own_cache, keys, tensors, complaint):
    with pytest.raises(taut.ModelError, match=complaint):
        taut.load(edited(file, tmp_path / "model.gguf", keys, tensors), threads=1)
    assert not [*own_cache.glob("*")]


@pytest.mark.parametrize(
    ("start", "complaint"),
    [
        (b"<!DOCTYPE html>", "starts with b'<!DOC"),
        (b"version https://git-lfs", "LFS pointer"),
        (b"tjgg", "GGML format"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, start, complaint):
    (tmp_path / "model.gguf").write_bytes(start)
    with pytest.raises(taut.ModelError, match=complaint):
        taut.load(tmp_path / "model.gguf")


def test_a_key_that_is_not_applied_is_named_at_every_start(file, tmp_path):
    keys = {"llama.attention.clamp_kqv": 8.0, "general.sampling.mirostat": 2, "general.author": "Someone"}
    path = edited(file, tmp_path / "model.gguf", keys)
    for _ in range(2):
        with pytest.warns(
            taut.TautWarning, match="sets attention.clamp_kqv = 8.0, general.sampling.mirostat = 2, which"
        ):
            taut.load(path, threads=1)


def damage_bytes(data, header_bytes, chance):
    for _ in range(chance.choice([1, 1, 2, 5])):
        place = chance.randrange(header_bytes if chance.random() < 0.9 else len(data))
        count = struct.pack("<Q", chance.choice(ODD_COUNTS))
        data = overwritten(data, place, chance.choice([chance.randbytes(1), count, count[:4]]))
    return data


def test_random_damage_gives_a_result_or_one_clear_error(file, tmp_path, own_cache, request):
    (keys, tensors), data, path = contents(file), file.read_bytes(), tmp_path / "model.gguf"
    header_bytes, outcomes = min(tensor.start for tensor in read_gguf([file]).tensors.values()), set()
    for seed in range(3 * request.config.getoption("--fuzz")):
        chance = random.Random(seed)
        if seed % 2:
            path.write_bytes(damage_bytes(data, header_bytes, chance))
        else:
            names = chance.sample([*keys, *ABSENT_KEYS][1:], chance.choice([1, 1, 2]))
            write(path, keys | {name: chance.choice([None, *ODD_VALUES]) for name in names}, tensors)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", taut.TautWarning)
            try:
                taut.load(path, threads=1).generate("Hello <end>", max_tokens=2, seed=0)
                outcomes.add("ran")
            except taut.TautError as problem:
                assert "\n" not in str(problem) and len(str(problem)) < 2000, seed
                outcomes.add("refused")
        shutil.rmtree(own_cache, ignore_errors=True)
    assert outcomes == {"ran", "refused"}
