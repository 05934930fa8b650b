"""A step's declared properties decide how it is lowered, and no code passes over a step that it does not know."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from taut.graph.executor import Executor
from taut.graph.gradients.walk import walk_back
from taut.graph.lowering import Select, lower, with_selection
from taut.graph.plan import Plan
from taut.graph.steps import Properties, Step, UnknownStepError
from taut.graph.torch_executor import run_steps
from taut.graph.values import Linear
from taut.kernels.cpu import choose_cpu
from taut.kernels.program import Record
from taut.lm.exchange.gguf_file import export_gguf
from taut.lm.generate.engine import Engine
from taut.lm.models.slicing import check_sliceable
from taut.lm.models.source import open_source


@dataclass(frozen=True)
class Novel(Step):
    properties = Properties("row")

    def record(self, weights):
        return Record("novel")


@dataclass(frozen=True)
class Recurrent(Novel):
    properties = Properties("own", has_state=True)


def with_last(folder, kind):
    source = open_source(folder)
    source.plan.apply(kind, [source.plan.result], source.plan.vocabulary)
    return source


def test_a_step_must_declare_its_properties():
    with pytest.raises(TypeError, match="Silent must declare"):
        type("Silent", (Novel,), {})


def test_rows_are_dropped_only_after_the_last_step_that_needs_them_all(original):
    assert isinstance(with_selection(with_last(original, Recurrent).plan.steps)[-1], Select)
    assert not isinstance(with_selection(with_last(original, Novel).plan.steps)[-1], Select)


def test_only_a_row_step_takes_its_input_one_row_at_a_time(original):
    def is_per_worker(kind):
        source = open_source(original)
        plan = Plan.mapping(8, lambda plan, x: plan.apply(kind, [plan.activate("relu", x)], 8))
        states = {plan.steps[-1]: ({}, {}, {})}
        return lower(plan.steps, source.weights, [plan.buffers[0], plan.result], 1, states)[2].numbers["per_worker"]

    assert (is_per_worker(Novel), is_per_worker(Recurrent)) == (1, 0)


@dataclass(frozen=True)
class Multiplying(Novel):
    linear: Linear

    properties = Properties("own")

    @property
    def matrices(self):
        return (self.linear,)


def test_each_use_of_a_matrix_keeps_its_own_bias(original):
    weights, plain = open_source(original).weights, Linear("tied", "other", 8, 8)
    bias = np.arange(8, dtype=np.float32)
    weights.checkpoint.tensors |= {"tied.weight": np.eye(8, dtype=np.float32), "tied.bias": bias}
    plan = Plan.mapping(
        8, lambda plan, x: plan.apply(Multiplying, [plan.linear(x, plain)], 8, replace(plain, bias=True))
    )
    records = lower(plan.steps, weights, [plan.buffers[0], plan.result])
    first, second = (record.arrays for record in records if "values" in record.arrays)
    assert "bias" not in first
    np.testing.assert_array_equal(second["bias"][:8], bias)


def test_a_step_with_state_needs_a_cache(original):
    source = with_last(original, Recurrent)
    with pytest.raises(TypeError, match="Recurrent has state"):
        Engine(source.plan, source.weights, choose_cpu())


def test_every_dispatcher_fails_on_an_unknown_step(original, tmp_path):
    source = with_last(original, Novel)
    plan, weights, last = source.plan, source.weights, source.plan.steps[-1]
    with pytest.raises(ValueError, match="novel"):
        Executor(lower([last], weights, [*last.inputs, *last.outputs]), choose_cpu())
    with pytest.raises(ValueError, match="novel"):
        run_steps(plan.steps, weights, [1])
    rows = np.ones((1, plan.vocabulary), np.float32)
    for dispatch in (
        lambda: run_steps([Recurrent(last.inputs, last.outputs)], weights, [1], {last.inputs[0]: rows}),
        lambda: [*walk_back(plan, weights, {last.inputs[0].buffer: rows}, rows, choose_cpu())],
        lambda: check_sliceable(plan, source.name),
        lambda: export_gguf(source, tmp_path / "model.gguf", print),
    ):
        with pytest.raises(UnknownStepError, match=r"Novel|Recurrent"):
            dispatch()
