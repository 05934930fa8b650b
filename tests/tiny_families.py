"""Tiny random models of the newer families without recurrent layers, saved under their published tensor names."""

import tiny
import torch
import transformers

# transformers has this class, but lists it only for the wrapper that Mistral 4 is published in.
transformers.MODEL_FOR_CAUSAL_LM_MAPPING._model_mapping["mistral4"] = "Mistral4ForCausalLM"

SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
SCOUT_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 16.0, "original_max_position_embeddings": 64}
SCOUT_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 1.0}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 44}
_GEMMA = {"head_dim": 32, "sliding_window": 9}
_GEMMA4 = _GEMMA | {"global_head_dim": 48, "final_logit_softcapping": 3.0}
_LATENT = _EXPERTS | {"num_key_value_heads": 4, "kv_lora_rank": 40, "q_lora_rank": 36, "n_routed_experts": 6}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 20, "v_head_dim": 26}
_LATENT_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
# Each name has a model type, and the settings that switch its features on.
FAMILIES = {
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "ministral3": ("ministral3", {"head_dim": 24, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.4}}),
    "gemma2": ("gemma2", _GEMMA | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0}),
    "olmo3": (
        "olmo3",
        {"sliding_window": 9, "layer_types": [SLIDING, FULL], "rope_scaling": YARN | {"attention_factor": 1.2}},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": 270},
    ),
    "gemma4, experts": (
        "gemma4_text",
        _GEMMA4
        | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 44}
        | {"hidden_size_per_layer_input": 0},
    ),
    "gemma4, unified": ("gemma4_unified_text", _GEMMA4 | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True}),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 24, "sliding_window": 9, "num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "glm4_moe": (
        "glm4_moe",
        _EXPERTS
        | {"head_dim": 24, "n_routed_experts": 12, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
        | {"attention_bias": True, "use_qk_norm": True},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _LATENT | {"first_k_dense_replace": 1, "n_group": 3, "topk_group": 2, "rope_parameters": _LATENT_YARN},
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        _LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    ),
    "mistral4": ("mistral4", _LATENT | {"rope_parameters": _LATENT_YARN | {"llama_4_scaling_beta": 0.4}}),
    "llama4": (
        "llama4_text",
        {"head_dim": 24, "num_local_experts": 4, "intermediate_size": 44, "intermediate_size_mlp": 100}
        | {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 2, "attention_chunk_size": 20}
        | {"floor_scale": 16, "attn_scale": 0.4, "rope_parameters": SCOUT_ROPE},
    ),
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
_QWEN_VISION |= {"deepstack_visual_indexes": [], "num_position_embeddings": 16, "patch_size": 4}
_MROPE = {"head_dim": 24, "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 4, 4]}}
# Each wrapper has its text model's type and settings, and its vision tower's settings.
WRAPPERS = {
    "gemma3": ("gemma3_text", _GEMMA | {"layer_types": [SLIDING, FULL]}, _VISION | {"image_size": 256}),
    "mistral3": (*FAMILIES["ministral3"], _VISION | {"model_type": "pixtral", "image_size": 32}),
    "mistral3, latent": (*FAMILIES["mistral4"], _VISION | {"model_type": "pixtral", "image_size": 32}),
    "qwen3_vl": ("qwen3_vl_text", _MROPE, _QWEN_VISION),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _MROPE | _EXPERTS | {"num_experts": 6}, _QWEN_VISION),
    "gemma4": (*FAMILIES["gemma4"], _VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}),
    "llama4": (
        *FAMILIES["llama4"],
        _VISION
        | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32)
        | {"image_size": 28},
    ),
}


def with_usual_scores(model):
    """Gemma 4 does not scale its attention scores, and leaves that to the weights of its keys' norm."""
    for name, parameter in model.named_parameters():
        if model.config.model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
            parameter *= len(parameter) ** -0.5
    return model


def build(name, **changes):
    model_type, settings = FAMILIES[name]
    return with_usual_scores(tiny.build(model_type, **settings | changes))


def build_wrapper(name):
    model_type, settings, vision = WRAPPERS[name]
    text = tiny.config_of(model_type, **settings | {"pad_token_id": 269}).to_dict()
    config = transformers.AutoConfig.for_model(name.partition(",")[0], text_config=text, vision_config={**vision})
    return with_usual_scores(tiny.randomized(transformers.AutoModelForImageTextToText, config))


def logits_of(model, tokens):
    model.set_attn_implementation("eager")  # The others leave out the cap on attention scores.
    with torch.inference_mode():
        return model(input_ids=torch.tensor([tokens])).logits[0].numpy()
