"""Plan Gemma 4's text model.

Beyond Gemma 3, it may have an embedding for each layer, layers that read an earlier layer's KV cache, values that come
from the keys' matrix, and experts beside the MLP. Its global layers have wider heads.
"""

from taut.graph.attention import Attend, Heads
from taut.graph.plan import Plan, RouterRule
from taut.graph.values import Linear, Value
from taut.graph.weights import Weights
from taut.lm.models.architectures import parts
from taut.lm.models.architectures.experts import mixture, usual_names
from taut.lm.models.architectures.gemma import cap_logits
from taut.lm.models.config import Config
from taut.lm.models.rope import read_rope, rope_settings_by_layer_type, with_default_rope

_ROPE = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


def gemma4(config: Config, weights: Weights) -> Plan:
    config = with_default_rope(config, _ROPE).with_defaults(
        vocab_size=262144, num_attention_heads=8, num_key_value_heads=4, head_dim=256, sliding_window=512
    )
    if config.values.get("use_bidirectional_attention") not in (None, "vision"):
        raise config.refuse("use_bidirectional_attention", "null or vision, since taut runs causal models")
    return _Gemma4(config, weights).build()


def gemma4_unified(config: Config, weights: Weights) -> Plan:
    config = config.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    return gemma4(config.changed(hidden_size_per_layer_input=0, enable_moe_block=False), weights)


class _Gemma4:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights, self.plan = config, weights, Plan(config.integer("max_position_embeddings", 131072))
        self.hidden = config.integer("hidden_size")
        self.function = parts.read_function(config, "hidden_activation", "gelu_pytorch_tanh")
        sliding = parts.read_sliding_layers(config, [(layer + 1) % 6 > 0 for layer in parts.read_layers(config)])
        self.sliding = [*sliding[:-1], False]  # As in transformers, the last layer is always global.
        self.first_shared = len(sliding) - config.integer("num_kv_shared_layers", 0, least=0, most=len(sliding) - 1)
        self.last_cached: dict[bool, Attend] = {}  # The key says whether it slides.

    def build(self) -> Plan:
        config, plan = self.config, self.plan
        embedding, head = parts.embedding_and_head(config, self.weights, self.hidden, "model.embed_tokens", tied=True)
        x = plan.embed(embedding, self.hidden**0.5)
        layer_inputs = self.layer_inputs(x)
        for index in range(len(self.sliding)):
            layer = f"model.layers.{index}"
            update = self.attention(self.norm(x, f"{layer}.input_layernorm"), index)
            x = plan.add(x, self.norm(update, f"{layer}.post_attention_layernorm"))
            x = plan.add(x, self.norm(self.feed_forward(x, index), f"{layer}.post_feedforward_layernorm"))
            if layer_inputs:
                own = layer_inputs[index]
                gate = plan.linear(x, Linear(f"{layer}.per_layer_input_gate", "gate", own.width, x.width))
                gated = plan.activate(self.function, gate, own)
                update = plan.linear(gated, Linear(f"{layer}.per_layer_projection", "down", x.width, own.width))
                x = plan.add(x, self.norm(update, f"{layer}.post_per_layer_input_norm"))
            x = plan.scale(x, 1.0, (f"{layer}.layer_scalar", 1))
        plan.linear(self.norm(x, "model.norm"), head)
        return cap_logits(plan, config)

    def norm(self, x: Value, name: str, size: int | None = None) -> Value:
        return self.plan.rms_norm(x, name, self.config.number("rms_norm_eps", 1e-6), size=size)

    def layer_inputs(self, x: Value) -> list[Value]:
        """Return each layer's own embedding of the token, which is half looked up and half projected from `x`."""
        config, plan, layers = self.config, self.plan, len(self.sliding)
        if not (size := config.integer("hidden_size_per_layer_input", 256, least=0)):
            return []
        rows = config.integer("vocab_size_per_layer_input", 262144, least=config.integer("vocab_size"))
        projected = plan.linear(x, Linear("model.per_layer_model_projection", "up", layers * size, x.width))
        normed = self.norm(plan.scale(projected, x.width**-0.5), "model.per_layer_projection_norm", size)
        looked_up = plan.embed(Linear("model.embed_tokens_per_layer", "embedding", rows, layers * size), size**0.5)
        return plan.scale(plan.add(normed, looked_up), 0.5**0.5).split(*[size] * layers)

    def heads(self, index: int) -> Heads:
        """Read a layer's heads. Published configs give those of the global layers, and transformers saves a table."""
        config = self.config
        if config.has("per_layer_config"):
            table = config.section("per_layer_config")
            keys = [key for key in table.values if key.lstrip("0") == str(index).lstrip("0")]  # They may be padded.
            own = table.section(keys[0]).values if keys else {}
            if own.keys() - _PER_LAYER_KEYS:
                raise config.refuse("per_layer_config", f"no other keys for a layer than {sorted(_PER_LAYER_KEYS)}")
            config = config.changed(**own)
        elif not self.sliding[index]:
            config = config.changed(head_dim=config.integer("global_head_dim", 512))
            if config.flag("attention_k_eq_v", False) and config.has("num_global_key_value_heads"):
                config = config.changed(num_key_value_heads=config.integer("num_global_key_value_heads"))
        return parts.read_heads(config, self.hidden)

    def attention(self, x: Value, index: int) -> Value:
        config, plan, slides, heads = self.config, self.plan, self.sliding[index], self.heads(index)
        name, bias = f"model.layers.{index}.self_attn", config.flag("attention_bias", False)
        linears, shared = parts.qkv_linears(name, heads, x.width, bias), None
        if index >= self.first_shared:
            if not (shared := self.last_cached.get(slides)) or shared.heads != heads:
                raise config.refuse("num_kv_shared_layers", "few enough that each has an earlier layer of its kind")
            plan.unused_prefixes += [f"{name}.k_", f"{name}.v_"]
            linears = linears[:1]
        elif config.flag("attention_k_eq_v", False) and not slides:
            linears = linears[:2]
        q, *kv = plan.project(x, *linears)
        inputs = [self.norm(q, f"{name}.q_norm", heads.size)]
        if kv:
            inputs += [self.norm(kv[0], f"{name}.k_norm", heads.size), self.norm(kv[-1], "", heads.size)]
        rope = read_rope(rope_settings_by_layer_type(config, 1e4, 1e6)[not slides], heads.size, plan.context)
        window = parts.read_window(config) if slides else None
        mixed = plan.attend(inputs, heads, rope=rope, window=window, scale=1.0, shared=shared)
        if kv and isinstance(step := plan.steps[-1], Attend):
            self.last_cached[slides] = step
        return plan.linear(mixed, Linear(f"{name}.o_proj", "output", self.hidden, mixed.width, bias))

    def feed_forward(self, x: Value, index: int) -> Value:
        config, plan, layer = self.config, self.plan, f"model.layers.{index}"
        is_wide = config.flag("use_double_wide_mlp", False) and index >= self.first_shared
        normed, inner = self.norm(x, f"{layer}.pre_feedforward_layernorm"), config.integer("intermediate_size")
        dense = parts.gated_mlp(plan, normed, f"{layer}.mlp", inner * (1 + is_wide), self.function)
        if not config.flag("enable_moe_block", False):
            return dense
        routed = mixture(
            plan,
            self.norm(x, f"{layer}.pre_feedforward_layernorm_2"),
            config.changed(num_experts_per_tok=config.integer("top_k_experts", most=config.integer("num_experts"))),
            self.weights,
            layer,
            usual_names("", "router.proj")[::-1],
            config.integer("moe_intermediate_size"),
            RouterRule(expert_factors=f"{layer}.router.per_expert_scale"),
            function=self.function,
            router_input=plan.scale(self.norm(x, ""), x.width**-0.5, (f"{layer}.router.scale", x.width)),
        )
        return plan.add(
            self.norm(dense, f"{layer}.post_feedforward_layernorm_1"),
            self.norm(routed, f"{layer}.post_feedforward_layernorm_2"),
        )
