"""Plan Gemma 3's text model: a norm on both sides of each sublayer, and sliding-window layers between global ones."""

from taut.graph.plan import Plan
from taut.graph.steps import Rope
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope


def gemma3(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(
        vocab_size=262208, num_attention_heads=8, num_key_value_heads=4, head_dim=256, sliding_window=4096
    )
    if config.flag("use_bidirectional_attention", False):
        raise config.refuse("use_bidirectional_attention", "false, since taut runs causal models")
    if config.has("attn_logit_softcapping"):
        raise config.refuse("attn_logit_softcapping", "null, as in every Gemma 3 release")
    plan = Plan(config.integer("max_position_embeddings", 131072))
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    function = parts.read_function(config, "hidden_activation", "gelu_pytorch_tanh")
    heads, bias = parts.read_heads(config, hidden), config.flag("attention_bias", False)
    period = config.integer("sliding_window_pattern", 6)
    sliding = parts.read_sliding_layers(config, [(layer + 1) % period > 0 for layer in parts.read_layers(config)])
    local_rope, global_rope = _ropes(config, heads.size, plan.context)
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens", tied=True)

    def norm(x: Value, name: str, size: int | None = None) -> Value:
        return plan.rms_norm(x, name, config.number("rms_norm_eps", 1e-6), size=size, offset=1.0)

    x = plan.embed(embedding, hidden**0.5)
    for index, slides in enumerate(sliding):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        q, k, v = parts.project_qkv(plan, norm(x, f"{layer}.input_layernorm"), attention, heads, bias)
        mixed = plan.attend(
            (norm(q, f"{attention}.q_norm", heads.size), norm(k, f"{attention}.k_norm", heads.size), v),
            heads,
            rope=local_rope if slides else global_rope,
            window=parts.read_window(config) if slides else None,
            scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        )
        update = plan.linear(mixed, Linear(f"{attention}.o_proj", "output", hidden, mixed.width, bias))
        x = plan.add(x, norm(update, f"{layer}.post_attention_layernorm"))
        update = parts.gated_mlp(plan, norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp", inner, function)
        x = plan.add(x, norm(update, f"{layer}.post_feedforward_layernorm"))
    logits = plan.linear(norm(x, "model.norm"), head)
    if config.has("final_logit_softcapping"):
        plan.activate("tanh", logits, limit=config.number("final_logit_softcapping"))
    return plan


def _ropes(config: Config, head_size: int, context: int) -> tuple[Rope, Rope]:
    sections = config.section("rope_parameters")
    if sections.values.keys() - {"sliding_attention", "full_attention"}:
        raise config.refuse("rope_parameters", "a section each for sliding_attention and full_attention")
    local = sections.section("sliding_attention").with_defaults(rope_theta=config.number("rope_local_base_freq", 1e4))
    full = sections.section("full_attention").with_defaults(rope_theta=config.number("rope_theta", 1e6))
    full = config.section("rope_scaling").with_defaults(**full.values)
    return read_rope(local, head_size, context), read_rope(full, head_size, context)
