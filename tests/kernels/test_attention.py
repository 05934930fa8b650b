import numpy as np
import pytest
from steps import attention
from tiny import relative_error

from taut.graph.steps import Heads

CASES = {
    "grouped queries": (Heads(6, 2, 64), 64, None),
    "odd head size": (Heads(2, 2, 18), 18, None),
    "partial rotation": (Heads(1, 1, 80), 20, None),
    "no rotation": (Heads(7, 1, 16), 0, None),
    "window inside a page": (Heads(2, 1, 32), 32, 5),
    "window over pages": (Heads(2, 1, 32), 32, 70),
    "wide head": (Heads(1, 1, 256), 256, None),
}


@pytest.mark.parametrize("case", CASES)
def test_attention_matches_the_twin_however_the_tokens_arrive(cpu, case):
    steps, qkv = attention(cpu, *CASES[case])
    whole = steps.native(*qkv)
    # A rotated key may round the other way, which is an error of 2^-15 of its largest value.
    assert relative_error(whole, steps.twin(*qkv)) < (1e-4 if CASES[case][1] else 4e-6)
    sequence = steps.executor.new_sequence()
    cuts = [0, 1, 2, 15, 17, 63, 64, 65, 66, 131, 149, 150]
    for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        assert np.array_equal(steps.native(*(x[start:stop] for x in qkv), sequence=sequence), whole[start:stop])


def test_keys_and_values_beyond_fp16_keep_their_precision(cpu):
    steps, (q, k, v) = attention(cpu, Heads(2, 1, 32), 0, None, tokens=40)
    assert np.array_equal(steps.native(q / 2**30, k * 2**30, v * 2**40), steps.native(q, k, v) * 2**40)


def test_what_an_earlier_sequence_left_in_a_page_is_never_seen(cpu):
    steps, qkv = attention(cpu, Heads(2, 1, 18), 18, None, tokens=64)
    clean = steps.native(*(x[:21] for x in qkv))
    assert np.isnan(steps.native(*(x * np.nan for x in qkv))).all()
    assert steps.executor.kv.pool.size == 1
    assert np.array_equal(steps.native(*(x[:21] for x in qkv)), clean)
