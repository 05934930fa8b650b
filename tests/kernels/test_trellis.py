"""The trellis search, extreme inputs and bad records. test_formats.py checks the products."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from packed import trellis
from steps import product
from tiny import relative_error

from taut.fit import reference
from taut.fit.gptq import feedback_in_order, no_feedback
from taut.fit.trellis import ring_order, search_trellis
from taut.fit.trellis_tables import ERRORS, GRIDS, SPREADS
from taut.formats.trellis import WIDTHS, TrellisGrid, marked_scales
from taut.graph.lowering import link, lower_product
from taut.graph.operations import look_up
from taut.graph.steps import embed_record
from taut.graph.values import Value
from taut.kernels.cpu import choose_cpu


def searched(cpu, weights, bits, feedback):
    codes = search_trellis(weights, np.full(-(-len(weights) // 64), bits), feedback, cpu)
    return GRIDS[bits].levels_of(GRIDS[bits].pack(codes))[: len(weights)]


def plain_order(inputs):
    return no_feedback(inputs, ring_order(np.ones(inputs)))


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("calibrated", [False, True])
def test_the_search_matches_the_twin(cpu, bits, calibrated):
    random = np.random.default_rng(bits)
    weights = random.normal(0, SPREADS[bits], (12, 160)).astype(np.float32)
    inputs = random.normal(size=(400, 160)) @ (np.eye(160) + 0.2 * random.normal(size=(160, 160)))
    moment = (inputs.T @ inputs).astype(np.float32) if calibrated else np.eye(160, dtype=np.float32)
    feedback = feedback_in_order(moment, ring_order(moment.diagonal()), 0.01, "w") if calibrated else plain_order(160)
    found, twin = searched(cpu, weights, bits, feedback), reference.search_trellis(weights, GRIDS[bits], feedback)
    # A near tie, decided otherwise with integer costs, changes the rest of its rows. The loss stays the same.
    ours, theirs = (np.einsum("oi,ij,oj->", each - weights, moment, each - weights) for each in (found, twin))
    assert ours == pytest.approx(theirs, rel=0.1 if calibrated else 0.01)
    assert (found == twin)[:, feedback.order[: 16 if calibrated else None]].mean() > 0.85
    if calibrated:
        blind = searched(cpu, weights, bits, plain_order(160)) - weights
        assert ours < 0.7 * np.einsum("oi,ij,oj->", blind, moment, blind)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_error_on_normal_weights_is_the_one_that_budgets_assume(bits):
    weights = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
    found = searched(choose_cpu(), weights * np.float32(SPREADS[bits]), bits, plain_order(512)) / SPREADS[bits]
    assert np.square(found - weights).mean() == pytest.approx(ERRORS[bits], rel=0.06)


def test_the_search_survives_weights_far_outside_the_levels(cpu):
    weights = np.resize(np.array([1e30, -1e30, np.inf, np.nan, 0], np.float32), (4, 32))
    for bits in WIDTHS:
        assert searched(cpu, weights, bits, plain_order(32)).shape == weights.shape


@pytest.mark.parametrize("bits", WIDTHS[:-1])
def test_a_level_is_the_sum_that_the_format_describes(bits):
    """This follows docs/formats.md bit by bit."""
    (band,) = trellis(np.random.default_rng(bits), 16, 32, [bits]).bands
    lines, table, step = band.codes[0, 0].tolist(), band.grid.table, min(bits, 4)
    for output, column in np.ndindex(16, 32):
        place, quad = 4 * output + column % 4, column // 4
        following = place // 16 * 16 + (place + 2) % 16
        stream = int.from_bytes(bytes([*(line[place] for line in lines[:step]), lines[0][following]]), "little")
        plain = int.from_bytes(bytes(line[place] for line in lines[step:]), "little") >> (bits - step) * quad
        near, far = stream >> step * quad & 15, stream >> step * quad + (6 if bits < 4 else 4) & 15
        extra = table[32 + plain % (1 << bits - step)] if bits > 4 else 0
        assert band.levels()[output, column] == table[near] + table[16 + far] + extra


@pytest.mark.parametrize("bits", WIDTHS[:-1])
@pytest.mark.parametrize("rows", [2, 7, 17])
def test_the_largest_levels_and_inputs_of_one_sign_do_not_overflow(cpu, bits, rows):
    random = np.random.default_rng(0)
    matrix = trellis(random, 16, 256, [bits])
    table = (127 if bits == 6 else 63,) * 16 + (0,) * (len(GRIDS[bits].table) - 16)
    matrix = replace(matrix, grids=(TrellisGrid(bits, 256, table),))
    x = (np.resize([1, -1], (rows, 1)) * random.uniform(0.97, 1, (rows, 256))).astype(np.float32)
    found = product(cpu, matrix).native(x)
    assert relative_error(found, matrix.multiply(x)) < 1e-4
    assert relative_error(found, x @ matrix.decode().T) < 0.01


def test_a_row_whose_scale_holds_only_its_width_is_zero(cpu):
    matrix = trellis(np.random.default_rng(0), 20, 40, [5])
    matrix = replace(matrix, row_scales=marked_scales(np.arange(20) % 2, matrix.widths))
    found = product(cpu, matrix).native(np.ones((1, 40), np.float32))[0]
    assert not found[::2].any() and not matrix.decode()[::2].any()
    assert found[1::2].all()


def test_a_pickle_holds_the_codes_once():
    matrix = trellis(np.random.default_rng(0), 200, 400)
    expected, pickled = matrix.decode(), pickle.dumps(matrix)
    assert len(pickled) < 1.2 * matrix.nbytes and np.array_equal(pickle.loads(pickled).decode(), expected)


def test_damaged_fields_are_refused():
    matrix = trellis(np.random.default_rng(0), 40, 40)
    seven_bits = marked_scales(np.ones(40), np.full(40, 7))
    for change in ({"codes": matrix.codes[:-1]}, {"row_scales": seven_bits}, {"grids": matrix.grids[1:]}):
        with pytest.raises(ValueError, match=r"fewer codes|not their level table"):
            replace(matrix, **change)
    with pytest.raises(ValueError, match="the level table"):
        TrellisGrid(4, 256, (32,) * 32)


def test_records_that_would_read_out_of_bounds_are_refused():
    matrix, cpu, rows = trellis(np.random.default_rng(0), 40, 40, mean=True), choose_cpu(), Value(0, 40)
    programs = (lambda: lower_product(matrix), lambda: link([look_up(matrix, embed_record(), rows)], [rows]))
    for make in programs:
        cpu.compile(make())
        for number, name in [(number, name) for number, record in enumerate(make()) for name in record.arrays]:
            records = make()
            records[number].arrays[name] = records[number].arrays[name].ravel()[:-1]
            with pytest.raises(ValueError, match=name):
                cpu.compile(records)
    records = programs[1]()
    records[-1].arrays["sources"] = np.full(40, 40, np.int32)
    with pytest.raises(ValueError, match="outside the embedding"):
        cpu.compile(records)
