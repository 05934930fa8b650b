"""List a tiny model of each family that GGUF files hold, for the tests and for benchmarks/gguf_families.py."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import tiny
import tiny_families
import tiny_hybrids
import transformers
from gguf_files import SMALL
from scipy.special import log_softmax

import taut

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MINISTRAL_YARN = YARN | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
LINEAR = {"rope_type": "linear", "factor": 8.0}
MROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [12, 10, 10]}
WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = WINDOWS | {"head_dim": 64}
# llama.cpp's converter assumes this pattern of windows, and cuts the embedding to 262 rows for the tiny tokenizer.
PUBLISHED_GEMMA3 = GEMMA | {"query_pre_attn_scalar": 64, "num_hidden_layers": 6, "layer_types": None, "vocab_size": 262}
FACTORS = {"short_factor": np.linspace(1, 2, 16).tolist(), "long_factor": np.linspace(2, 30, 16).tolist()}
_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": 64, "partial_rotary_factor": 0.5}
_QWEN_EXPERTS = _DELTA_NET | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
_GRANITE4 = {"mamba_n_heads": 4, "mamba_d_state": 16, "intermediate_size": 64, "shared_intermediate_size": 96}
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 96}
_NO_MAMBA = {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"}
_NEMOTRON = {"head_dim": 64, "mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 16}
_NEMOTRON3 = _NEMOTRON | {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "moe"],
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 96,
}
_FALCON = {"head_dim": 64, "mamba_d_ssm": 192, "mamba_d_state": 16}
# These settings replace those of tiny_hybrids.py.
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _DELTA_NET | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", _QWEN_EXPERTS | {"mlp_only_layers": []}),
    "granite4": ("granitemoehybrid", _GRANITE4),
    "granite4, dense": ("granitemoehybrid", _GRANITE4 | _NO_EXPERTS),
    "granite4, attention": ("granitemoehybrid", _GRANITE4 | _NO_MAMBA),
    "granite4, dense attention": ("granitemoehybrid", _GRANITE4 | _NO_MAMBA | _NO_EXPERTS),
    "granite4, rope": ("granitemoehybrid", _GRANITE4 | {"position_embedding_type": "rope", "attention_bias": True}),
    "lfm2": ("lfm2", {"block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", {"moe_intermediate_size": 64, "routed_scaling_factor": 1.0}),
    "lfm3": ("lfm3", {"head_dim": 64}),
    "mamba2": ("mamba2", {"num_heads": 4, "head_dim": 64, "state_size": 16, "intermediate_size": 256}),
    "nemotron_h": (
        "nemotron_h",
        _NEMOTRON | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]},
    ),
    "nemotron_h, experts": ("nemotron_h", _NEMOTRON3),
    "nemotron_h, latent": ("nemotron_h", _NEMOTRON3 | {"moe_latent_size": 32, "n_group": 2}),
    "falcon_h1": ("falcon_h1", _FALCON),
    "falcon_h1, tied": (
        "falcon_h1",
        _FALCON | {"tie_word_embeddings": True, "mamba_rms_norm": False, "mlp_bias": True},
    ),
}
# The model's type, its settings, and what its config says of rotations.
MODELS = {
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 64}, {"rope_theta": 5e5}),
    "llama, linear": ("llama", {"tie_word_embeddings": True}, {"rope_scaling": {"type": "linear", "factor": 4}}),
    "llama 3": ("llama", {}, {"rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    "llama, odd yarn": ("llama", {}, {"rope_scaling": YARN | {"beta_fast": 4, "attention_factor": 1.3}}),
    "mistral": ("mistral", {"sliding_window": None}, {}),
    "qwen2, yarn": ("qwen2", {}, {"rope_scaling": YARN}),
    "qwen3": ("qwen3", {"head_dim": 64}, {}),
    "gemma3": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 24, "final_logit_softcapping": 2.0}, {}),
    "phi3": ("phi3", {}, {"partial_rotary_factor": 0.75}),
    "phi3, long": ("phi3", {"original_max_position_embeddings": 40}, {"rope_scaling": {"type": "longrope", **FACTORS}}),
    "gpt_neox": ("gpt_neox", {}, {}),
    "gpt_neox, tied": (
        "gpt_neox",
        {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True},
        {},
    ),
    "gpt2": ("gpt2", {"n_embd": 128, "n_inner": 512, "n_positions": 512}, {}),
    "granite": ("granite", {}, {}),
    "granitemoe": ("granitemoe", {}, {}),
    "mixtral": ("mixtral", {}, {}),
    "qwen3_moe": ("qwen3_moe", {"moe_intermediate_size": 64}, {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}, {}),
    "ministral3": ("ministral3", {"head_dim": 64, "rope_parameters": MINISTRAL_YARN}, {}),
    "gemma2": ("gemma2", GEMMA | {"query_pre_attn_scalar": 64, "attn_logit_softcapping": 2.0}, {}),
    "gemma3, linear": ("gemma3_text", PUBLISHED_GEMMA3, {"rope_scaling": LINEAR}),
    "olmo3": ("olmo3", WINDOWS | {"rope_scaling": YARN}, {}),
    "qwen3_vl": ("qwen3_vl", {"head_dim": 64, "rope_parameters": MROPE}, {}),
}
_GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "vocab_size": 262, "vocab_size_per_layer_input": 262}
_MIXTURE = {"moe_intermediate_size": 64}
_LATENT = _MIXTURE | {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
_LATENT |= {"q_lora_rank": 96, "attention_bias": False}
_MSCALE = YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}
# These settings replace those of tiny_families.py.
_OF_FAMILIES = {
    "gemma4": _GEMMA4 | {"hidden_size_per_layer_input": 32},
    "gemma4, experts": _GEMMA4 | _MIXTURE,
    "gpt_oss": {"head_dim": 64, "swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": True}},
    "glm4_moe": _MIXTURE | {"head_dim": 64},
    "llama4": {"head_dim": 64, "num_hidden_layers": 4, "no_rope_layer_interval": 4, "attention_chunk_size": 8192}
    | {"floor_scale": 8192, "attn_scale": 0.1, "intermediate_size": 64, "intermediate_size_mlp": 96},
    "deepseek_v3": _LATENT | {"rope_parameters": _MSCALE | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "glm4_moe_lite": _LATENT | {"rope_interleave": True},
    "mistral4": _LATENT | {"rope_parameters": _MSCALE | {"llama_4_scaling_beta": 0.0}},
}
for name, changes in _OF_FAMILIES.items():
    MODELS[name] = (tiny_families.FAMILIES[name][0], tiny_families.FAMILIES[name][1] | changes, {})
MODELS["mistral4, growth"] = ("mistral4", MODELS["mistral4"][1] | {"rope_parameters": MINISTRAL_YARN}, {})
MODELS |= {name: (*model, {}) for name, model in HYBRIDS.items()}
# llama.cpp's converter loses a setting of these, so only their export is compared with it.
NOT_CONVERTED = {"granite4, rope", "falcon_h1, tied", "gemma3", "gpt_neox, tied", "llama, odd yarn", "mistral4, growth"}
# llama.cpp's converter needs these keys, which published configs have.
PUBLISHED_KEYS = {"gpt2": {"n_ctx": 512}, "gpt_neox": {"rotary_pct": 0.25}, "deepseek_v3": {"scoring_func": "sigmoid"}}
PUBLISHED_KEYS |= {name: {"num_nextn_predict_layers": 0} for name in ("glm4_moe", "glm4_moe_lite")}
PUBLISHED_KEYS["glm4_moe_lite"] |= {"first_k_dense_replace": 1, "scoring_func": "sigmoid"}


def build(name):
    model_type, settings, _ = MODELS[name]
    settings = ({} if model_type == "gpt2" else SMALL) | settings
    if model_type not in tiny_families.WRAPPERS:
        return tiny_families.with_usual_scores(tiny.build(model_type, **settings))
    text_type, _, vision = tiny_families.WRAPPERS[model_type]
    text = tiny.config_of(text_type, **settings).to_dict()
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config={**vision})
    return tiny.randomized(transformers.AutoModelForImageTextToText, config)


def save(name, folder, **changes):
    if name in HYBRIDS:
        model_type, settings = HYBRIDS[name]
        return tiny_hybrids.save(tiny_hybrids.build(model_type, **SMALL | settings | changes), folder)
    tiny.save(build(name), folder)
    if rope := MODELS[name][2]:
        tiny.edit_json(folder / "config.json", "rope_parameters", **rope)
    return folder


def _add_draft_layer(tensors):
    """Add the layer that Qwen's releases have for multi-token prediction, as a copy of the attention layer."""
    layer = {name.partition(".layers.1.")[2]: tensor for name, tensor in tensors.items() if ".layers.1." in name}
    tensors.update({f"mtp.layers.0.{name}": tensor.clone() for name, tensor in layer.items()})
    gain = layer["input_layernorm.weight"]
    tensors.update(
        {f"mtp.{name}.weight": gain.clone() for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    )
    tensors["mtp.fc.weight"] = gain.new_ones(len(gain), 2 * len(gain))


def for_converter(name, folder, copy):
    """Copy a model, with the config that llama.cpp's converter expects."""
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    tiny.edit_json(copy / "config.json", **PUBLISHED_KEYS.get(name, {}))
    if name.startswith(("qwen3_5", "qwen3_next")):
        tiny.edit_tensors(copy, _add_draft_layer)
    if name == "nemotron_h":  # transformers would give the converter its default experts.
        tiny.edit_json(
            copy / "config.json", "num_experts_per_tok", "n_routed_experts", "model_type", "n_group", "topk_group"
        )
    if name == "mistral4":  # It is only published inside a wrapper.
        text = json.loads((copy / "config.json").read_text()) | {"architectures": None}
        wrapper = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"], "text_config": text}
        (copy / "config.json").write_text(json.dumps(wrapper))
    return copy


def run_llama_cpp(programs, file, text, size=256):
    """The first chunk's tokens, and the log-probabilities of its second half."""
    record = file.with_suffix(".kld")
    line = [Path(programs) / "llama-perplexity", "-m", file, "-f", text, "-c", size, "-b", size, "--chunks", 1, "-t", 1]
    done = subprocess.run(
        [*map(str, line), "--kl-divergence-base", record], capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr[-2000:]
    _, vocabulary, _, *tokens = np.fromfile(record, np.int32, 3 + size, offset=8).tolist()
    rows = np.fromfile(record, np.uint16, offset=20 + 4 * size).reshape(size // 2 - 1, -1)
    steps, least = rows[:, :4].copy().view(np.float32).T[..., None]
    return tokens, least + steps * rows[:, 4 : 4 + vocabulary]


def assert_llama_cpp_agrees(programs, folder, file, text):
    model = taut.load(folder)
    tokens, found = run_llama_cpp(programs, file, text)
    assert tokens == model.encode(text.read_text())[:256]
    expected = log_softmax(model.logits(tokens[:255])[128:], axis=1)
    # The median, since a near tie between two experts may go either way.
    assert np.median(np.abs(found - expected).max(axis=1)) < 0.02 * expected.std()
