"""Provide the pieces that several architectures share."""

from taut.graph.attention import Heads
from taut.graph.plan import Plan
from taut.graph.steps import Function
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.kernels.device import MAX_HEAD_SIZE
from taut.lm.models.config import Config

MAX_LAYERS = 1024
MAX_HEADS = 4096
_FUNCTIONS: dict[str, Function] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_function(config: Config, key: str, default: str) -> Function:
    return _FUNCTIONS[config.choice(key, list(_FUNCTIONS), default)]


def read_layers(config: Config, key: str = "num_hidden_layers") -> range:
    return range(config.integer(key, most=MAX_LAYERS))


def read_heads(config: Config, hidden: int, key: str = "num_attention_heads") -> Heads:
    queries = config.integer(key, most=MAX_HEADS)
    kv = config.integer("num_key_value_heads", queries)
    if queries % kv:
        raise config.refuse("num_key_value_heads", f"a divisor of the {queries} query heads")
    return Heads(queries, kv, config.integer("head_dim", hidden // queries, most=MAX_HEAD_SIZE))


def read_plain_heads(config: Config, hidden: int, key: str = "num_attention_heads") -> Heads:
    """Read the heads of an architecture without grouped-query attention, whose heads divide the hidden size."""
    return read_heads(config.changed(num_key_value_heads=None, head_dim=None), hidden, key)


def read_window(config: Config) -> int | None:
    return config.integer("sliding_window") if config.has("sliding_window") else None


def read_sliding_layers(config: Config, default: list[bool], kind: str = "sliding_attention") -> list[bool]:
    """Return whether each layer uses sliding-window attention, or another `kind` in place of full attention."""
    if not config.has("layer_types"):
        return default
    kinds, known = config.values["layer_types"], ("full_attention", kind)
    if not isinstance(kinds, list) or len(kinds) != len(default) or any(each not in known for each in kinds):
        raise config.refuse("layer_types", f"{' or '.join(known)} for each of the {len(default)} layers")
    return [each == kind for each in kinds]


def read_rotating_layers(config: Config) -> list[bool]:
    """Return whether each layer uses RoPE. Despite its name, no_rope_layers has a 1 for each layer that does."""
    layers, listed = read_layers(config), config.integers("no_rope_layers")
    if not listed:
        return [(layer + 1) % config.integer("no_rope_layer_interval", 4) > 0 for layer in layers]
    if len(listed) < len(layers):
        raise config.refuse("no_rope_layers", f"0 or 1 for each of the {len(layers)} layers")
    return [bool(listed[layer]) for layer in layers]


def prediction_layers(config: Config) -> list[str]:
    """Return the prefixes of the layers for multi-token prediction, which a checkpoint stores after the model's own."""
    key = "num_mtp_layers" if config.has("num_mtp_layers") else "num_nextn_predict_layers"
    first = len(read_layers(config))
    return [f"model.layers.{first + extra}." for extra in range(config.integer(key, 1, least=0, most=MAX_LAYERS))]


def evens_then_odds(width: int, run: int) -> tuple[int, ...]:
    """Return the columns in an order that separates the even ones of each run from its odd ones."""
    return tuple(start + at for start in range(0, width, run) for odd in (0, 1) for at in range(odd, run, 2))


def embedding_and_head(
    config: Config, weights: Weights, hidden: int, embedding: str, head: str = "lm_head", *, tied: bool = False
) -> tuple[Linear, Linear]:
    """Return the embedding and the output head.

    Tied weights may be stored under either name, or both. As in transformers, two that differ are not tied.
    """
    if config.flag("tie_word_embeddings", tied):
        if not weights.has_matrix(head) or weights.same_matrix(embedding, head):
            head = embedding
        elif not weights.has_matrix(embedding):
            embedding = head
    vocabulary = config.integer("vocab_size")
    return Linear(embedding, "embedding", vocabulary, hidden), Linear(head, "head", vocabulary, hidden)


def qkv_linears(attention: str, heads: Heads, inputs: int, bias: bool) -> list[Linear]:
    return [
        Linear(f"{attention}.q_proj", "query", heads.queries * heads.size, inputs, bias),
        Linear(f"{attention}.k_proj", "key", heads.kv * heads.size, inputs, bias),
        Linear(f"{attention}.v_proj", "value", heads.kv * heads.size, inputs, bias),
    ]


def project_qkv(plan: Plan, x: Value, attention: str, heads: Heads, bias: bool) -> tuple[Value, ...]:
    return plan.project(x, *qkv_linears(attention, heads, x.width, bias))


def gated_mlp(plan: Plan, x: Value, mlp: str, inner: int, function: Function, bias: bool = False) -> Value:
    gate, up = plan.project(
        x,
        Linear(f"{mlp}.gate_proj", "gate", inner, x.width, bias),
        Linear(f"{mlp}.up_proj", "up", inner, x.width, bias),
    )
    return plan.linear(plan.activate(function, gate, up), Linear(f"{mlp}.down_proj", "down", x.width, inner, bias))
