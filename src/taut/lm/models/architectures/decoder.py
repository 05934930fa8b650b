"""Plan the pre-norm decoder that Llama and most later families vary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from taut.graph.attention import QueryGrowth
from taut.graph.plan import Plan
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings

Mlp = Callable[[Plan, Value, int], Value | None]  # Plans the MLP of a numbered layer, or returns None for a plain one.


@dataclass(frozen=True)
class Attention:
    """These settings may differ between the layers of a model."""

    window: int | None = None
    chunk: int | None = None
    rotates: bool = True
    query_growth: QueryGrowth | None = None


@dataclass(frozen=True)
class Factors:
    embedding: float = 1.0
    attention: float | None = None
    residual: float = 1.0
    logits: float = 1.0


def decoder(
    config: Config,
    weights: Weights,
    layers: Sequence[Attention] | None = None,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
    partial_rope: bool = False,
    sinks: bool = False,
    before_rope: Callable[[Plan, Value], Value] | None = None,
    mlp: Mlp | None = None,
    factors: Factors | None = None,
) -> Plan:
    """Plan a decoder. `before_rope` changes the queries and the keys of the layers that rotate them."""
    factors = factors or Factors()
    plan = Plan(config.integer("max_position_embeddings"))
    hidden, inner = config.integer("hidden_size"), config.integer("intermediate_size")
    epsilon, function = config.number("rms_norm_eps", 1e-6), parts.read_function(config, "hidden_act", "silu")
    heads = parts.read_heads(config, hidden)
    rope = read_rope(rope_settings(config), heads.size, plan.context, partial=partial_rope)
    embedding, head = parts.embedding_and_head(config, weights, hidden, "model.embed_tokens")

    x = plan.embed(embedding, factors.embedding)
    for index, own in enumerate(layers or [Attention() for _ in parts.read_layers(config)]):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        normed = plan.rms_norm(x, f"{layer}.input_layernorm", epsilon)
        q, k, v = parts.project_qkv(plan, normed, attention, heads, qkv_bias)
        if head_norms:
            q = plan.rms_norm(q, f"{attention}.q_norm", epsilon, size=heads.size)
            k = plan.rms_norm(k, f"{attention}.k_norm", epsilon, size=heads.size)
        if before_rope and own.rotates:
            q, k = before_rope(plan, q), before_rope(plan, k)
        mixed = plan.attend(
            (q, k, v),
            heads,
            rope=rope if own.rotates else None,
            window=own.window,
            chunk=own.chunk,
            scale=factors.attention,
            query_growth=own.query_growth,
            sinks=f"{attention}.sinks" if sinks else None,
        )
        update = plan.linear(mixed, Linear(f"{attention}.o_proj", "output", hidden, mixed.width, output_bias))
        x = plan.add(x, update, factors.residual)
        normed = plan.rms_norm(x, f"{layer}.post_attention_layernorm", epsilon)
        mixed_in = mlp(plan, normed, index) if mlp else None
        x = plan.add(
            x, mixed_in or parts.gated_mlp(plan, normed, f"{layer}.mlp", inner, function, mlp_bias), factors.residual
        )
    plan.linear(plan.rms_norm(x, "model.norm", epsilon, factor=factors.logits), head)
    return plan
