"""Runs a few plan steps on the kernels and on their twin."""

import numpy as np
from packed import weights_of

from taut.formats.trellis import TrellisMatrix
from taut.graph.attention import Heads, QueryGrowth, Rope
from taut.graph.plan import Plan
from taut.graph.torch_executor import run_steps
from taut.graph.values import Linear
from taut.lm.generate.engine import Feed, StepRunner
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.layout import Layout


class Steps:
    """`build(plan, *inputs)` emits the steps; the last one's first output is the result."""

    def __init__(self, cpu, weights, widths, build, encoding="f16", bases=None):
        self.plan, self.weights = Plan(4096), weights
        self.inputs = [self.plan.new_value(width) for width in widths]
        build(self.plan, *self.inputs)
        self.output = self.plan.steps[-1].outputs[0]
        kv = KvCache(Layout(self.plan.steps, encoding, bases), cpu)
        self.executor = StepRunner(self.plan.steps, weights, cpu, self.inputs, [self.output], kv)

    def native(self, *arrays, tokens=None, sequence=None):
        tokens = tokens or [0] * len(arrays[0])
        guarded = np.full((len(tokens) + 2, self.output.width), 777, np.float32)
        feed = Feed(sequence or self.executor.new_sequence(), tokens, len(tokens))
        self.executor.run([feed], arrays, [guarded[1:-1]])
        assert (guarded[[0, -1]] == 777).all(), "a kernel wrote outside its output"
        return guarded[1:-1]

    def twin(self, *arrays, tokens=None):
        given = dict(zip(self.inputs, arrays, strict=True))
        return run_steps(self.plan.steps, self.weights, tokens or [0] * len(arrays[0]), given)[
            self.output.buffer
        ].numpy()


def attention(cpu, heads, rotary, window, tokens=150, encoding="f16", bases=None, **options):
    """One attention step, and random queries, keys and values for it."""
    rope = Rope(tuple(0.7 ** np.arange(rotary // 2)), factor=1.1) if rotary else None
    widths = [heads.queries * heads.size, heads.kv * heads.size, heads.kv * heads.value_size]
    widths += [heads.queries * heads.latent] * bool(heads.latent)
    weights = weights_of({"sinks": np.linspace(-2, 5, heads.queries, dtype=np.float32)})

    def build(plan, *qkv):
        plan.attend(qkv, heads, rope=rope, window=window, **options)

    steps = Steps(cpu, weights, widths, build, encoding, bases)
    random = np.random.default_rng(0)
    return steps, [random.normal(size=(tokens, width)).astype(np.float32) for width in widths]


def sharing_model(window=None):
    """Three attention layers on slices of an embedding. The last two read the first one's pages."""
    plan, heads, rope = Plan(4096), Heads(2, 1, 16), Rope(tuple(0.7 ** np.arange(8)))
    x, keys, values = plan.embed(Linear("table", "embedding", 90, 64)).split(32, 16, 16)
    x = plan.attend([x, keys, values], heads, rope=rope, window=window)
    first, growth = plan.steps[-1], QueryGrowth(0.5, 3)
    for _ in range(2):
        x = plan.attend([plan.add(x, x, 3.0)], heads, rope=rope, window=window, query_growth=growth, shared=first)
    return plan, weights_of({"table.weight": np.random.default_rng(0).normal(size=(90, 64)).astype(np.float32)})


def product(cpu, matrix, bias=None):
    dense = isinstance(matrix, np.ndarray)
    outputs, inputs = matrix.shape if dense else (matrix.outputs, matrix.inputs)
    weights = weights_of({"w.bias": bias, "w.weight": matrix if dense else None}, {} if dense else {"w": matrix})
    return Steps(
        cpu, weights, [inputs], lambda plan, x: plan.linear(x, Linear("w", "up", outputs, inputs, bias is not None))
    )


def on_the_input_grid(random, rows, inputs):
    """Inputs that rounding to int8 leaves as they are, so that the twin cannot round one the other way."""
    x = random.integers(-127, 128, (rows, inputs)).astype(np.float32)
    x[:, ::32] = 127
    return x / 64


def exact_inputs(random, rows, matrix):
    """The same for any matrix. One with trellis codes also bounds the sums of two quads, so their signs differ."""
    x = on_the_input_grid(random, rows, matrix.inputs)
    if isinstance(matrix, TrellisMatrix):
        second = np.flatnonzero(np.arange(matrix.inputs) % 8 >= 4)
        x[:, second] = np.copysign(x[:, second], -x[:, second - 4])
    return x
