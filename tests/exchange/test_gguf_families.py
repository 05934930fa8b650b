"""Every family goes out as a GGUF file and comes back. benchmarks/gguf_families.py compares both with llama.cpp."""

from dataclasses import replace

import gguf
import gguf_models
import numpy as np
import pytest
import tiny
from gguf_files import contents, edited, exported, tiny_file, write

import taut
from taut.graph.attention import Angles
from taut.kernels.cpu import choose_cpu
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.gguf.families import FAMILIES
from taut.lm.models.source import open_source
from taut.lm.text.prompts import Prompts

pytestmark = [
    pytest.mark.usefixtures("own_cache"),
    pytest.mark.filterwarnings("ignore:.*(vision|visual|images).*:taut.TautWarning"),
]


def logits(model):
    return taut.load(model, threads=1).logits(tiny.TOKENS[:100])


def logits_with_frequencies_of(original, file):
    """Check the file's RoPE frequencies to the last bit of its fp32 divisors, and then run it with the original's.

    The KV cache's rounding would turn that last bit into an error of about 1e-4, which differs between CPUs.
    """
    source, ropes = open_source(file), [s.rope for s in open_source(original).plan.steps if isinstance(s, Angles)]
    places = [index for index, step in enumerate(source.plan.steps) if isinstance(step, Angles)]
    for index, rope in zip(places, ropes, strict=True):
        step = source.plan.steps[index]
        expected = {"frequencies": rope.frequencies, "long_frequencies": rope.long_frequencies or rope.frequencies}
        for name, frequencies in expected.items():
            np.testing.assert_allclose(getattr(step.rope, name) or step.rope.frequencies, frequencies, rtol=2**-23)
        source.plan.steps[index] = replace(step, rope=replace(step.rope, **expected))
    engine = Engine(source.plan, source.weights, choose_cpu(1))
    return engine.forward(Feed(engine.new_sequence(), tiny.TOKENS[:100], 100))


@pytest.mark.parametrize("name", gguf_models.MODELS)
def test_every_family_goes_out_and_comes_back_whole(tmp_path, request, name):
    source = gguf_models.save(name, tmp_path / "original")
    file = exported(source, tmp_path / "model.gguf")
    added = (tiny.VOCABULARY + 8) * 128 if name == "gpt_neox, tied" else 0  # A head and biases, which llama.cpp needs.
    stored = sum(tensor.n_elements for tensor in gguf.GGUFReader(file).tensors if "rope" not in tensor.name)
    assert stored == open_source(source).plan.weight_count() + added
    assert tiny.relative_error(logits_with_frequencies_of(source, file), logits(source)) < 1e-4
    if programs := request.config.getoption("--llama-cpp"):
        (tmp_path / "prose.txt").write_text(tiny.PROSE)
        gguf_models.assert_llama_cpp_agrees(programs, source, file, tmp_path / "prose.txt")


def test_every_family_has_a_model_to_test_it():
    tested = {name for model_type, _, _ in gguf_models.MODELS.values() for name in (model_type, f"{model_type}_text")}
    assert [family.architecture for family in FAMILIES if tested.isdisjoint(family.model_types)] == []


@pytest.mark.parametrize("name", ["llama, biases", "gpt2", "gpt_neox", "granitemoe", "mixtral"])
def test_quantized_matrices_keep_every_value(tmp_path, name):
    """A fused gate and up gets two types, and a router gets one that the engine takes only as floats."""
    keys, tensors = contents(exported(gguf_models.save(name, tmp_path / "original"), tmp_path / "floats.gguf"))
    file = write(tmp_path / "mixed.gguf", keys, tensors, lambda name: "Q8_0" if "gate" in name else "Q4_0")
    packed, floats = open_source(file), open_source(write(tmp_path / "decoded.gguf", *contents(file)))
    assert packed.weights.packed.keys() == packed.plan.linears().keys()
    for linear in packed.plan.linears().values():
        assert np.array_equal(packed.weights.matrix(linear).decode(), floats.weights.dense(linear))
    errors = np.linalg.norm(logits(file) - (expected := logits(tmp_path / "decoded.gguf")), axis=1)
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < 0.08  # The integer kernels round their inputs.


def test_tensors_that_a_converter_joined_are_split(tmp_path):
    source, file = tiny_file(tmp_path, "mixtral")
    keys, tensors = contents(file)
    for layer in ("blk.0", "blk.1"):
        joined = {"attn_qkv": ["attn_q", "attn_k", "attn_v"], "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"]}
        for name, parts in joined.items():
            tensors[f"{layer}.{name}.weight"] = np.concatenate([tensors.pop(f"{layer}.{p}.weight") for p in parts], -2)
    assert np.array_equal(logits(write(tmp_path / "joined.gguf", keys, tensors)), logits(source))


def test_ollamas_gemma_gets_what_its_file_leaves_out(tmp_path):
    """Its files hold the vision tower, lack the norms' epsilon, and list more tokens than the embedding has rows."""
    source, file = tiny_file(tmp_path, "gemma3_text", **gguf_models.GEMMA, query_pre_attn_scalar=64)
    own = contents(file)[0]
    keys = dict.fromkeys(["tokenizer.chat_template", "gemma3.attention.layer_norm_rms_epsilon"])
    keys |= {"gemma3.rope.freq_base": None, "gemma3.rope.freq_base_swa": None, "gemma3.rope.local.freq_base": 1e4}
    keys |= {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 1}
    keys |= {"tokenizer.ggml.tokens": [*own["tokenizer.ggml.tokens"], "<image_soft_token>"]}
    keys |= {"tokenizer.ggml.token_type": [*own["tokenizer.ggml.token_type"], 3]}
    blob = edited(file, tmp_path / f"sha256-{'0' * 64}", keys, {"v.patch_embedding.bias": np.ones(8, np.float32)})
    with pytest.warns(taut.TautWarning, match=r"1 tensors for images.*v\.patch_embedding\.bias"):
        source_of_blob = open_source(blob)
    assert np.array_equal(logits(blob), logits(source))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi "}]
    expected = "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"
    assert Prompts(source_of_blob).render(messages).text == expected


def test_ollamas_names_for_ministrals_keys_are_read(tmp_path):
    source = gguf_models.save("ministral3", tmp_path / "original")
    file = exported(source, tmp_path / "model.gguf")
    keys = {"attention.temperature_scale": None, "rope.scaling.attn_factor": None, "rope.scaling_beta": 0.4}
    keys |= {f"rope.scaling.{key}": 1.0 for key in ("mscale", "mscale_all_dim", "beta_slow")}
    blob = edited(file, tmp_path / "blob", {f"mistral3.{key}": value for key, value in keys.items()})
    tokens = tiny.TOKENS[:300]
    assert np.array_equal(*(taut.load(model, threads=1).logits(tokens) for model in (blob, source)))
