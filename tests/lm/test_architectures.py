"""Each architecture equals transformers, under each spelling of its config."""

import numpy as np
import pytest
import tiny
import torch
from tiny import TOKENS, reference_logits, relative_error

import taut
from taut.graph.torch_executor import run_steps
from taut.lm.models.source import open_source

GEMMA = {"head_dim": 32, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": ("llama", {}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama, explicit head size": ("llama", {"hidden_size": 64, "head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "ministral": ("ministral", {"sliding_window": 20, "head_dim": 18, "layer_types": GEMMA["layer_types"]}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "granite": ("granite", {"tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 48}),
    "gemma3, capped": ("gemma3_text", GEMMA | {"final_logit_softcapping": 2.0}),
    "phi3": ("phi3", {"sliding_window": 70, "hidden_size": 96, "partial_rotary_factor": 0.75}),
    "gpt_neox": ("gpt_neox", {}),
    "gpt_neox, in series": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
    "gpt2": ("gpt2", {}),
    "gpt2, scaled by depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
}
CACHE_ROUNDING = 3e-3  # Keys and values are cached in fp16; everything else is fp32 on both sides.


def assert_equals_transformers(folder, count=150):
    found = taut.load(folder).logits(TOKENS[:count])
    assert found.dtype == np.float32
    assert relative_error(found, reference_logits(folder, TOKENS[:count])) < CACHE_ROUNDING


@pytest.mark.parametrize("name", MODELS)
def test_engine_twin_and_compressed_model_equal_transformers(name, tmp_path):
    folder = tiny.save(tiny.build(MODELS[name][0], **MODELS[name][1]), tmp_path / "model")
    assert_equals_transformers(folder)
    source, expected = open_source(folder), reference_logits(folder, TOKENS[:150])
    twin = run_steps(source.plan.steps, source.weights, TOKENS[:150])[source.plan.steps[-1].outputs[0].buffer]
    assert relative_error(twin, expected) < CACHE_ROUNDING
    assert source.plan.weight_count() == tiny.build(MODELS[name][0], **MODELS[name][1]).num_parameters()
    assert taut.compress(folder, tmp_path / "q8", recipe="q8").kl < 2e-3
    assert relative_error(taut.load(tmp_path / "q8").logits(TOKENS[:150]), expected) < 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_checkpoints(dtype, tmp_path):
    assert_equals_transformers(tiny.save(tiny.build().to(dtype), tmp_path))


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
ROPES = [
    ("llama", {"rope_theta": 500000}),
    ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}}),
    ("llama", {"rope_theta": 500000, "rope_scaling": None}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 4}}),
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_theta": 5e5}),
    ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 5e5}),
    ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    ("qwen2", {"rope_scaling": YARN}),
    ("llama", {"rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.2}}),
    ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 300}),
    ("phi3", {"partial_rotary_factor": 0.6}),
    (
        "gemma3_text",
        {"rope_theta": 5e4, "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
]


@pytest.mark.parametrize(("model_type", "spelling"), ROPES)
def test_rope_spellings(model_type, spelling, tmp_path):
    gemma = model_type == "gemma3_text"
    folder = tiny.save(tiny.build(model_type, **GEMMA if gemma else {}), tmp_path)
    period = {"sliding_window_pattern": 2} if gemma else {}
    tiny.edit_json(folder / "config.json", "rope_parameters", "layer_types", **spelling, **period)
    assert_equals_transformers(folder)


def test_longrope_changes_every_angle_when_the_sequence_grows(tmp_path):
    factors = {"short_factor": np.linspace(1, 2, 9).tolist(), "long_factor": np.linspace(2, 30, 9).tolist()}
    folder = tiny.save(tiny.build("phi3", original_max_position_embeddings=40), tmp_path)
    tiny.edit_json(folder / "config.json", "rope_parameters", rope_scaling={"type": "longrope", **factors})
    for count in (40, 41, 150):
        assert_equals_transformers(folder, count)
    model = taut.load(folder)
    prompt = "x" * 35
    tokens = model.encode(prompt)
    for _ in range(12):
        tokens.append(int(model.logits(tokens)[-1].argmax()))
    assert model.generate(prompt, max_tokens=12) == model._prompts.tokenizer.decode(tokens[35:])


@pytest.mark.parametrize("stored", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_tied_embeddings_are_kept_once(stored, tmp_path):
    folder = tiny.save(tiny.build(tie_word_embeddings=True), tmp_path / "model")
    expected = reference_logits(folder, TOKENS[:50])

    def store(tensors):
        table = tensors.pop("model.embed_tokens.weight")
        tensors.update({f"{name}.weight": table.clone() for name in stored})

    tiny.edit_tensors(folder, store)
    assert relative_error(taut.load(folder).logits(TOKENS[:50]), expected) < CACHE_ROUNDING
    taut.compress(folder, tmp_path / "out", recipe="q8")
    assert relative_error(taut.load(tmp_path / "out").logits(TOKENS[:50]), expected) < 0.1
    assert (
        sum(matrix.outputs == tiny.VOCABULARY for matrix in open_source(tmp_path / "out").weights.packed.values()) == 1
    )


def test_a_head_that_differs_from_its_embedding_is_not_tied(original, copy):
    folder = copy(original)
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_equals_transformers(folder)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "spiral"}, "Neither.*spiral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "spiral"}}, "spiral"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_type"),
        ({"hidden_act": "mish"}, "mish"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "already quantized, with gptq"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(original, copy, change, complaint):
    folder = copy(original)
    tiny.edit_json(folder / "config.json", **change)
    with pytest.raises(taut.ModelError, match=complaint):
        taut.load(folder)
