"""Build the recurrent steps on random weights, and run their recurrences token by token in float64."""

import numpy as np
from packed import weights_of
from scipy.special import expit
from steps import Steps

from taut.graph.recurrent import Convolve, DeltaRule, StateSpace
from taut.lm.generate.engine import Feed


class Layer(Steps):
    """This is one recurrent step. Its inputs are column ranges of one wider buffer."""

    def __init__(self, cpu, kind, *fields, channels=0, rates=(0.01, 16)):
        random = np.random.default_rng(0)
        if kind is Convolve:
            widths = [channels]
            tensors = {"weight": random.normal(size=(channels, 1, fields[0])), "bias": random.normal(size=channels)}
        else:
            heads, groups, key_size, value_size = fields[:4]
            keys, channels = groups * key_size, heads * value_size
            widths = [keys, keys, channels, heads, heads] if kind is DeltaRule else [channels, keys, keys, heads]
            tensors = {"A_log": np.log(np.geomspace(*rates, heads)), "D": random.normal(size=heads)}
            tensors["dt_bias"] = random.normal(-2, 1, heads)
        self.tensors = {name: array.astype(np.float32) for name, array in tensors.items()}
        self.width = sum(widths) + 5

        def build(plan, x):
            plan.apply(kind, x.split(3, *widths)[1:], channels, "w", *fields)

        super().__init__(cpu, weights_of({f"w.{name}": a for name, a in self.tensors.items()}), [self.width], build)
        self.step, self.new_sequence = self.plan.steps[-1], self.executor.new_sequence

    def random_rows(self, count, seed=1):
        return np.random.default_rng(seed).normal(size=(count, self.width)).astype(np.float32)

    def in_one_batch(self, sequences, inputs):
        """Feed each sequence its rows, and return the outputs of each."""
        output = np.empty((sum(map(len, inputs)), self.output.width), np.float32)
        feeds = [Feed(sequence, [0] * len(x), len(x)) for sequence, x in zip(sequences, inputs, strict=True)]
        self.executor.run(feeds, [np.vstack(inputs)], [output])
        return np.split(output, np.cumsum([len(x) for x in inputs])[:-1])

    def expected(self, x):
        inputs = [x[:, value.offset : value.offset + value.width].astype(np.float64) for value in self.step.inputs]
        recurrence = {Convolve: _convolve, DeltaRule: _delta_rule, StateSpace: _state_space}[type(self.step)]
        return np.array([*recurrence(self.step, self.tensors, *inputs)]).reshape(len(x), -1)


def _convolve(step, tensors, x):
    window = np.zeros((step.taps, step.channels))
    for row in x:
        window = np.vstack([window[1:], row])
        y = (window * tensors["weight"][:, 0].T).sum(axis=0) + step.bias * tensors["bias"]
        yield y * expit(y) if step.silu else y


def _by_head(step, rows):
    return rows.reshape(len(rows), step.groups, -1).repeat(step.heads // step.groups, axis=1)


def _delta_rule(step, tensors, queries, keys, values, a, b):
    queries, keys = (_by_head(step, x) for x in (queries, keys))
    queries, keys = (x / np.sqrt(np.square(x).sum(axis=2, keepdims=True) + 1e-6) for x in (queries, keys))
    decays = np.exp(-np.exp(tensors["A_log"]) * np.logaddexp(0, a + tensors["dt_bias"]))
    state = np.zeros((step.heads, step.key_size, step.value_size))
    for q, k, v, decay, beta in zip(queries, keys, values, decays, step.strength * expit(b), strict=True):
        state *= decay[:, None, None]
        state += k[:, :, None] * (beta[:, None, None] * (v.reshape(step.heads, 1, -1) - k[:, None] @ state))
        yield q[:, None] @ state / np.sqrt(step.key_size)


def _state_space(step, tensors, values, keys, queries, dt):
    steps = np.clip(np.logaddexp(0, dt + tensors["dt_bias"]), *step.limits)[:, :, None, None]
    state = np.zeros((step.heads, step.key_size, step.value_size))
    values = values.reshape(len(values), step.heads, 1, -1)
    for c, b, x, size in zip(_by_head(step, queries), _by_head(step, keys), values, steps, strict=True):
        state = state * np.exp(-np.exp(tensors["A_log"])[:, None, None] * size) + b[:, :, None] * size * x
        yield c[:, None] @ state + tensors["D"][:, None, None] * x
