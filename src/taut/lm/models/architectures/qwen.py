"""Plan Qwen2, Qwen3 and Qwen3-VL's text model, whose M-RoPE is plain RoPE for text."""

from dataclasses import replace

from taut.graph.plan import Plan, RouterRule
from taut.graph.values import Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.decoder import Attention, decoder
from taut.lm.models.architectures.experts import mixture, read_expert_count, usual_names
from taut.lm.models.config import Config

# Qwen3-VL was published with transposed stacks, and transformers reads them either way round.
_VL_NAMES = [replace(usual_names()[1], transposed=True), *usual_names()]
_VL_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}


def qwen2(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(max_position_embeddings=32768)
    return decoder(config, weights, _layers(config), qkv_bias=True)


def qwen3(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(max_position_embeddings=32768, head_dim=128)
    bias = config.flag("attention_bias", False)
    return decoder(config, weights, _layers(config), qkv_bias=bias, output_bias=bias, head_norms=True)


def qwen3_vl(config: Config, weights: Weights) -> Plan:
    return qwen3(config.with_defaults(**_VL_DEFAULTS).changed(use_sliding_window=False), weights)


def qwen3_moe(config: Config, weights: Weights, *, transposed: bool = False) -> Plan:
    config = config.with_defaults(max_position_embeddings=32768, num_key_value_heads=4, sliding_window=4096)
    bias, rule = config.flag("attention_bias", False), RouterRule(normalized=config.flag("norm_topk_prob", False))
    window = parts.read_window(config) if config.flag("use_sliding_window", False) else None
    plain, period = config.integers("mlp_only_layers"), config.integer("decoder_sparse_step", 1)

    def experts(plan: Plan, x: Value, layer: int) -> Value | None:
        if layer in plain or (layer + 1) % period or not read_expert_count(config, least=0):
            return None
        names, inner = _VL_NAMES if transposed else usual_names(), config.integer("moe_intermediate_size")
        return mixture(plan, x, config, weights, f"model.layers.{layer}", names, inner, rule)

    layers = [Attention(window) for _ in parts.read_layers(config)]
    return decoder(config, weights, layers, qkv_bias=bias, output_bias=bias, head_norms=True, mlp=experts)


def qwen3_vl_moe(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(**_VL_DEFAULTS, num_key_value_heads=16, tie_word_embeddings=True)
    return qwen3_moe(config.changed(use_sliding_window=False, norm_topk_prob=True), weights, transposed=True)


def _layers(config: Config) -> list[Attention]:
    enabled = config.flag("use_sliding_window", False)
    window = parts.read_window(config.with_defaults(sliding_window=4096)) if enabled else None
    first = config.integer("max_window_layers", 28, least=0)
    sliding = parts.read_sliding_layers(config, [layer >= first for layer in parts.read_layers(config)])
    return [Attention(window if slides else None) for slides in sliding]
