"""Plan GPT-2, which has learned positions and stores its matrices transposed."""

from taut.graph.plan import Plan
from taut.graph.values import Linear, Role, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.config import Config

# transformers prefers the usual name of a key to GPT-2's own.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def gpt2(config: Config, weights: Weights) -> Plan:
    config = config.changed(**{own: config.values[usual] for usual, own in _ALIASES.items() if config.has(usual)})
    plan = Plan(config.integer("n_positions", 1024))
    hidden = config.integer("n_embd")
    inner, epsilon = config.integer("n_inner", 4 * hidden), config.number("layer_norm_epsilon", 1e-5)
    function = parts.read_function(config, "activation_function", "gelu_new")
    heads = parts.read_plain_heads(config, hidden, "n_head")
    scale = heads.size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    embedding, head = parts.embedding_and_head(config, weights, hidden, "transformer.wte", tied=True)

    def conv(x: Value, name: str, role: Role, outputs: int) -> Value:
        return plan.linear(x, Linear(name, role, outputs, x.width, bias=True, transposed=True))

    x = plan.add(plan.embed(embedding), plan.embed(Linear("transformer.wpe", "position", plan.context, hidden)))
    for index in parts.read_layers(config, "n_layer"):
        layer = f"transformer.h.{index}"
        width = heads.queries * heads.size
        qkv = conv(plan.layer_norm(x, f"{layer}.ln_1", epsilon), f"{layer}.attn.c_attn", "qkv", 3 * width)
        divisor = index + 1 if config.flag("scale_attn_by_inverse_layer_idx", False) else 1
        mixed = plan.attend(qkv.split(width, width, width), heads, scale=scale / divisor)
        x = plan.add(x, conv(mixed, f"{layer}.attn.c_proj", "output", hidden))
        wide = conv(plan.layer_norm(x, f"{layer}.ln_2", epsilon), f"{layer}.mlp.c_fc", "up", inner)
        x = plan.add(x, conv(plan.activate(function, wide), f"{layer}.mlp.c_proj", "down", hidden))
    plan.linear(plan.layer_norm(x, "transformer.ln_f", epsilon), head)
    return plan
