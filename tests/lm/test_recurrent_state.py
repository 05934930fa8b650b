"""Fork, rewind, save and interrupt the state of the recurrent steps, and check that no output changes."""

import numpy as np
import pytest
from recurrences import Layer

from taut.graph.recurrent import Convolve, DeltaRule, StateSpace
from taut.kernels.cpu import choose_cpu
from taut.kernels.device import CHUNK
from taut.lm.generate.engine import Feed
from taut.lm.state.recurrent import RecurrentState


@pytest.fixture(
    params=[(Convolve, 4, True, True), (DeltaRule, 2, 1, 8, 20), (StateSpace, 4, 2, 8, 8)],
    ids=["convolution", "delta rule", "state space"],
)
def layer(request):
    return Layer(choose_cpu(), *request.param, channels=24, rates=(0.01, 0.1))


def test_random_forks_and_rewinds_change_no_bit_and_leak_no_page(layer):
    random, runner = np.random.default_rng(0), layer.executor
    live = [(layer.new_sequence(), layer.random_rows(0))]
    for turn in range(200):
        sequence, rows = live.pop(random.integers(len(live)))
        match random.integers(4):
            case 0 if len(live) < 4:
                live.append((sequence.fork(), rows))
            case 1:
                sequence.rewind(max(0, len(rows) - random.integers(1, 12)))
                rows = rows[: len(sequence.tokens)]
            case 2:
                sequence.snapshot()
        new = layer.random_rows(random.choice([1, 2, 5, CHUNK, 23]), seed=turn)
        expected_bytes = runner.used_bytes + sequence.growth_bytes(len(new))
        found = layer.native(new, sequence=sequence)
        assert runner.used_bytes == expected_bytes
        live.append((sequence, rows := np.vstack([rows, new])))
        assert np.array_equal(found, layer.native(rows)[-len(new) :])
    del live, sequence
    assert runner.used_bytes == 0


def test_the_size_does_not_grow_and_a_fork_copies_only_what_it_writes(layer):
    runner, sequence, x = layer.executor, layer.new_sequence(), layer.random_rows(500)
    carried, opened = runner.recurrent.page_bytes
    layer.native(x[:1], sequence=sequence)
    assert sequence.nbytes == runner.used_bytes == runner.bytes_for(1) == runner.bytes_for(500) == carried + opened
    layer.native(x[1 : 20 * CHUNK + 3], sequence=sequence)
    fork = sequence.fork()
    assert runner.used_bytes == carried + opened
    layer.native(x[:1], sequence=fork)
    assert runner.used_bytes == carried + 2 * opened
    layer.native(x[: CHUNK - 4], sequence=fork)
    assert runner.used_bytes == 2 * (carried + opened)
    assert fork.fork().nbytes == carried  # Its open chunk is empty.


def test_all_the_draft_tokens_that_it_allows_can_be_rejected(layer):
    x, drafts = layer.random_rows(2 * CHUNK + 2), layer.random_rows(CHUNK, seed=2)
    whole, sequence, limits = layer.native(x), layer.new_sequence(), []
    for length, row in enumerate(x, 1):
        limits.append(sequence.draft_limit())
        found = layer.native(np.vstack([row, drafts[: limits[-1]]]), sequence=sequence)
        sequence.rewind(length)
        assert len(sequence.tokens) == length
        assert np.array_equal(found[0], whole[length - 1])
    assert {*limits} == {*range(CHUNK)}


@pytest.mark.parametrize("length", [1, CHUNK, 2 * CHUNK + 5])
def test_a_state_continues_from_its_arrays(layer, length):
    x, saved, restored = layer.random_rows(70), layer.new_sequence(), layer.new_sequence()
    layer.native(x[:length], sequence=saved)
    arrays = saved[RecurrentState].to_arrays()
    with pytest.raises(ValueError, match="not the recurrent state of this model"):
        restored[RecurrentState].restore(arrays, length + 1)
    restored[RecurrentState].restore(arrays, length)
    restored.tokens = [*saved.tokens]
    assert np.array_equal(layer.native(x[length:], sequence=restored), layer.native(x)[length:])


def test_the_arrays_hold_nothing_of_the_sequence_that_had_the_pages_before(layer):
    def arrays_after(rows):
        layer.native(rows, sequence=(sequence := layer.new_sequence()))
        return sequence[RecurrentState].to_arrays()

    x = layer.random_rows(5)
    first = arrays_after(x)
    layer.executor.kv.pool.memory[:] = 0xFF
    assert all(np.array_equal(array, first[name]) for name, array in arrays_after(x).items())


def test_a_batch_that_stops_after_closing_a_chunk_makes_the_sequence_start_over(layer, monkeypatch):
    runner, sequence, x = layer.executor, layer.new_sequence(), layer.random_rows(40)
    layer.native(x[:20], sequence=sequence)
    run = runner._executor.run

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner._executor, "run", interrupted)
        runner.run([Feed(sequence, [0] * 20, 20)], [x[20:]], [np.empty((20, layer.output.width), np.float32)])
    assert sequence.rewind_point(19) == 0
    assert len(sequence.restart_for(1)) == 20
    assert np.array_equal(layer.native(x, sequence=sequence), layer.native(x))
