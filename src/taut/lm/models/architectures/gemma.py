"""Plan Gemma 2 and 3: a norm on both sides of each sublayer, and sliding-window layers between global ones."""

from collections.abc import Sequence

from taut.graph.plan import Plan
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings, rope_settings_by_layer_type

_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}


def gemma2(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(
        **_DEFAULTS, max_position_embeddings=8192, attn_logit_softcapping=50.0, final_logit_softcapping=30.0
    )
    return _gemma(config, weights, 2, [rope_settings(config)] * 2, head_norms=False)


def gemma3(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(**_DEFAULTS, vocab_size=262208)
    if config.has("attn_logit_softcapping"):
        raise config.refuse("attn_logit_softcapping", "null, as in every Gemma 3 release")
    bases = config.number("rope_local_base_freq", 1e4), config.number("rope_theta", 1e6)
    period = config.integer("sliding_window_pattern", 6)
    return _gemma(config, weights, period, rope_settings_by_layer_type(config, *bases), head_norms=True)


def cap_logits(plan: Plan, config: Config) -> Plan:
    if config.has("final_logit_softcapping"):
        plan.activate("tanh", plan.result, limit=config.number("final_logit_softcapping"))
    return plan


def _gemma(config: Config, weights: Weights, period: int, ropes: Sequence[Config], *, head_norms: bool) -> Plan:
    if config.flag("use_bidirectional_attention", False):
        raise config.refuse("use_bidirectional_attention", "false, since taut runs causal models")
    plan = Plan(config.integer("max_position_embeddings", 131072))
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    function = parts.read_function(config, "hidden_activation", "gelu_pytorch_tanh")
    heads, bias = parts.read_heads(config, hidden), config.flag("attention_bias", False)
    sliding = parts.read_sliding_layers(config, [(layer + 1) % period > 0 for layer in parts.read_layers(config)])
    local_rope, global_rope = (read_rope(own, heads.size, plan.context) for own in ropes)
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens", tied=True)

    def norm(x: Value, name: str, size: int | None = None) -> Value:
        return plan.rms_norm(x, name, config.number("rms_norm_eps", 1e-6), size=size, offset=1.0)

    x = plan.embed(embedding, hidden**0.5)
    for index, slides in enumerate(sliding):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        q, k, v = parts.project_qkv(plan, norm(x, f"{layer}.input_layernorm"), attention, heads, bias)
        if head_norms:
            q, k = norm(q, f"{attention}.q_norm", heads.size), norm(k, f"{attention}.k_norm", heads.size)
        mixed = plan.attend(
            (q, k, v),
            heads,
            rope=local_rope if slides else global_rope,
            window=parts.read_window(config) if slides else None,
            scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            cap=config.number("attn_logit_softcapping") if config.has("attn_logit_softcapping") else None,
        )
        update = plan.linear(mixed, Linear(f"{attention}.o_proj", "output", hidden, mixed.width, bias))
        x = plan.add(x, norm(update, f"{layer}.post_attention_layernorm"))
        update = parts.gated_mlp(plan, norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp", inner, function)
        x = plan.add(x, norm(update, f"{layer}.post_feedforward_layernorm"))
    plan.linear(norm(x, "model.norm"), head)
    return cap_logits(plan, config)
