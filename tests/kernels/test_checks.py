"""Native code refuses a record whose sizes are wrong before any kernel sees it."""

from dataclasses import replace

import numpy as np
import pytest
from packed import KINDS, random_grouped

from taut.errors import InputError
from taut.fit.gptq import no_feedback
from taut.fit.rounding import round_columns
from taut.formats.grouped import Grid
from taut.graph.lowering import lower, with_selection
from taut.kernels.cpu import choose_cpu, supported_tiers
from taut.kernels.program import matrix_record
from taut.lm.models.source import open_source
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.layout import Layout


def ints(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize("name", ["codes", "scales", "levels", "channel_scales", "bias"])
def test_a_short_array_is_refused(name):
    record = matrix_record(random_grouped(np.random.default_rng(0), 20, 40, 4, block=32), np.zeros(20))
    choose_cpu().compile([record])
    record.arrays[name] = record.arrays[name][:-4]
    with pytest.raises(ValueError, match=f"{name} has the wrong size"):
        choose_cpu().compile([record])


@pytest.mark.parametrize("kind", [k for k in KINDS if k not in ("archived", "composite") and "trellis" not in k])
def test_every_array_of_every_layout_is_checked(kind):
    record = matrix_record(KINDS[kind](np.random.default_rng(0), 20, 40))
    choose_cpu().compile([record])
    for name, array in record.arrays.items():
        for bad in [array[:-16], *([np.full_like(array, 255)] if name in ("starts", "ends", "columns") else [])]:
            with pytest.raises(ValueError, match=r"wrong size|beyond its values|outside its matrix"):
                choose_cpu().compile(
                    [replace(record, arrays=record.arrays | {name: bad[:500] if name == "runs" else bad})]
                )


@pytest.fixture
def program(compressed):
    source = open_source(compressed)
    steps = source.plan.steps
    return lower(
        with_selection(steps), source.weights, steps[-1].outputs, 1, KvCache(Layout(steps), choose_cpu()).fields
    )


def test_every_view_is_checked(program):
    widths = [int(record.numbers["width"]) for record in program if record.kind == "buffer"]
    for index, record in enumerate(program):
        for at, (buffer, offset, width) in enumerate(record.views):
            for bad in [(999, offset, width), (buffer, -1, width), (buffer, widths[buffer] - width + 1, width)]:
                changed = replace(record, views=[*record.views[:at], bad, *record.views[at + 1 :]])
                with pytest.raises(ValueError, match="view"):
                    choose_cpu().compile([*program[:index], changed, *program[index + 1 :]])


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("tokens", ints(5, 270), "token"),
        ("tokens", ints(-1, 5), "token"),
        ("tokens", np.array([5, 6], np.int64), "wrong size"),
        ("tokens", ints(5, 0, 6, 0)[::2], "contiguous"),
        ("wanted", ints(2), "wanted"),
        ("wanted", ints(1, 0), "wanted"),
        ("wanted", ints(0, 1), "wrong size"),
        ("sequences", ints(3, 0), "sequence"),
        ("sequences", ints(1, 0), "sequence"),
        ("slots 0", ints(0, 0, 0, 63), "too short"),
        ("slots 0", ints(0, -1, 0, 0), "out of range"),
        ("slots 0", ints(0, 0, 0), "wrong size"),
        ("tables 0", ints(0, -1, 108, -1, 216, -1, 325, -1), "page"),
        ("tables 0", ints(0, -1, -1, -1, 216, -1, 324, -1), "page"),
        ("tables 0", ints(0, 108, 216), "wrong size"),
        ("selection 0", ints(9, 8, 16, 2, 4, 2), "selection"),
        ("selection 0", ints(8, 8, 16, 0, 4, 2), "selection"),
        ("selection 0", ints(8, 8, 16, 2, 4, 2), "sparse_index"),
        ("observed", np.zeros(143, np.float32), "wrong size"),
    ],
)
def test_a_bad_batch_is_refused(program, name, value, complaint):
    arrays = {"tokens": ints(5, 6), "positions": ints(0, 1), "wanted": ints(1), "sequences": ints(2, 0)}
    arrays |= {"tables 0": ints(0, -1, 108, -1, 216, -1, 324, -1), "slots 0": ints(0, 0, 0, 0)}
    numbers, results = {"rows": 2}, {"buffer 0": np.zeros(270, np.float32), "pages": np.zeros((432, 16), np.float32)}
    batch = type(program[0])("batch", numbers, arrays, results)
    run = choose_cpu().compile(program)
    run(batch)
    assert results["buffer 0"].all()
    with pytest.raises(ValueError, match=complaint):
        run(replace(batch, arrays=arrays | {name: value}))


@pytest.mark.parametrize("order", [[0] * 64, range(1, 65), [*range(0, 64, 2), *range(1, 64, 2)]])
def test_a_bad_column_order_is_refused(order):
    feedback = replace(no_feedback(64), order=ints(*order))
    with pytest.raises(ValueError, match="order"):
        round_columns(np.ones((2, 64)), Grid(8, 32), feedback, np.ones(1), choose_cpu())


def test_an_impossible_tier_is_refused(monkeypatch):
    monkeypatch.setenv("TAUT_KERNELS", "sse9")
    with pytest.raises(InputError, match=f"sse9.*{supported_tiers()[-1]}"):
        choose_cpu()
