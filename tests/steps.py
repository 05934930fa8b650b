"""Runs a few plan steps on the kernels and on their twin."""

import numpy as np

from taut.lm.engine import Executor, Feed
from taut.lm.plan import Plan
from taut.lm.torch_executor import run_steps


class Steps:
    """`build(plan, *inputs)` emits the steps; the last one's first output is the result."""

    def __init__(self, cpu, weights, widths, build):
        self.plan, self.weights = Plan(4096), weights
        self.inputs = [self.plan._new(width) for width in widths]
        build(self.plan, *self.inputs)
        self.output = self.plan.steps[-1].outputs[0]
        self.executor = Executor(self.plan.steps, weights, cpu, self.inputs, [self.output])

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
