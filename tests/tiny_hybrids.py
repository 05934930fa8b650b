"""Build tiny models with recurrent layers, and save them with the tensor names and config keys of the releases."""

import json
import math

import tiny
import torch
import transformers

_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_QWEN = _DELTA_NET | {"head_dim": 24}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 52}
_MAMBA = {"mamba_n_heads": 12, "mamba_n_groups": 2, "mamba_d_state": 20, "mamba_chunk_size": 32}
_LFM = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
SETTINGS = {
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN | _SHARED_EXPERT,
    "qwen3_next": _QWEN | _SHARED_EXPERT | {"mlp_only_layers": [1]},
    "olmo_hybrid": _DELTA_NET | {"rope_parameters": {"rope_type": "default", "rope_theta": None}},
    "granitemoehybrid": _MAMBA
    | {
        "layer_types": _DELTA_NET["layer_types"],
        "num_hidden_layers": 3,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 44,
        "shared_intermediate_size": 52,
        "position_embedding_type": "nope",
        "tie_word_embeddings": True,
    },
    "lfm2": _LFM | {"block_multiple_of": 20},
    "lfm2_moe": _LFM | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": _LFM
    | {"layer_types": ["conv", "full_attention", "sliding_attention"], "head_dim": 24, "sliding_window": 9},
    "mamba2": {"num_heads": 12, "head_dim": 12, "n_groups": 2, "state_size": 20, "chunk_size": 32},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"],
        "num_hidden_layers": 4,
        "head_dim": 24,
        "mamba_num_heads": 6,
        "mamba_head_dim": 20,
        "n_groups": 2,
        "ssm_state_size": 12,
        "chunk_size": 32,
        "n_routed_experts": 6,
        "moe_intermediate_size": 44,
        "moe_shared_expert_intermediate_size": 52,
        "routed_scaling_factor": 2.5,
    },
    "falcon_h1": _MAMBA
    | {
        "head_dim": 24,
        "mamba_d_ssm": 120,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "embedding_multiplier": 3.0,
        "lm_head_multiplier": 0.7,
        "key_multiplier": 0.4,
        "attention_in_multiplier": 0.9,
        "attention_out_multiplier": 0.8,
        "ssm_in_multiplier": 1.25,
        "ssm_out_multiplier": 0.6,
        "mlp_multipliers": [0.8, 0.5],
        "ssm_multipliers": [0.7, 0.5, 1.4, 0.9, 0.6],
    },
}
_WRAPPERS = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}


def build(model_type, **settings):
    """Build a model as `tiny.build` does, in which some heads forget within a token and others last for hundreds."""
    model = tiny.build(model_type, **SETTINGS[model_type] | settings)
    for name, tensor in model.state_dict().items():
        if name.endswith(".A_log"):
            tensor.copy_(torch.linspace(math.log(0.003), math.log(16), len(tensor)))
        elif name.endswith(".dt_bias"):
            tensor.normal_(-1, 0.5)
        elif name.endswith(("conv1d.weight", "conv.weight")):
            tensor.normal_(std=0.5)
        elif name.endswith(("expert_bias", "e_score_correction_bias")):
            tensor.normal_(std=0.1)
    return model


def save(model, folder):
    """Save the model as its family was published. Qwen3.5 goes inside its wrapper, with a vision tower."""
    if model.config.model_type in _WRAPPERS:
        return _save_wrapped(model, folder)
    path = tiny.save(model, folder) / "config.json"
    path.write_text(json.dumps(_published_config(json.loads(path.read_text()))))
    if model.config.model_type == "olmo_hybrid":
        tiny.edit_tensors(folder, split_convolutions)
    return folder


def split_convolutions(tensors):
    """Split OLMo's convolutions at the widths of q, k and v, as its release does. transformers saves equal thirds."""
    for layer in [name.removesuffix("A_log") for name in tensors if name.endswith("A_log")]:
        names = [f"{layer}{part}_conv1d.weight" for part in "qkv"]
        parts = torch.cat([tensors[name] for name in names]).split(
            [len(tensors[f"{layer}{p}_proj.weight"]) for p in "qkv"]
        )
        tensors.update(zip(names, map(torch.clone, parts), strict=True))


def _save_wrapped(model, folder):
    text = model.config.to_dict()
    vision = _VISION | {"out_hidden_size": text["hidden_size"], "patch_size": 2}
    parts = {"text_config": text, "vision_config": vision, "tie_word_embeddings": text["tie_word_embeddings"]}
    config = transformers.AutoConfig.for_model(_WRAPPERS[text["model_type"]], **parts)
    wrapper = transformers.AutoModelForImageTextToText.from_config(config).to(model.dtype)
    wrapper.model.language_model.load_state_dict(model.model.state_dict())
    wrapper.lm_head.load_state_dict(model.lm_head.state_dict())
    tiny.save(wrapper, folder, save_original_format=False)  # The releases stack their experts.
    return folder


def _published_config(values):
    """Return the config with the older keys that the family's releases have."""
    if "time_step_limit" in values:  # They have a bare Infinity, which is not strictly JSON.
        values["time_step_limit"] = [math.inf if isinstance(each, dict) else each for each in values["time_step_limit"]]
    if values["model_type"] in ("qwen3_next", "granitemoehybrid", "lfm2", "lfm2_moe", "falcon_h1"):
        rope = values.pop("rope_parameters")
        values |= {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else rope}
    match values["model_type"]:
        case "qwen3_next":
            values["full_attention_interval"] = values.pop("layer_types").index("full_attention") + 1
        case "granitemoehybrid":
            values["layer_types"] = ["mamba" if "linear" in kind else "attention" for kind in values["layer_types"]]
        case "lfm2":
            values["full_attn_idxs"] = [at for at, kind in enumerate(values.pop("layer_types")) if kind != "conv"]
            values["block_ff_dim"] = values.pop("intermediate_size")
            values["tie_embedding"] = values.pop("tie_word_embeddings")
        case "mamba2":  # These two are in Codestral's config, and its code reads neither.
            values |= {"norm_before_gate": True, "rms_norm": True}
        case "nemotron_h":
            letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
            values["hybrid_override_pattern"] = "".join(letters[kind] for kind in values.pop("layers_block_type"))
            values["num_hidden_layers"] = len(values["hybrid_override_pattern"])
    return values
