"""The state interface, with a second kind of state beside the KV pages."""

import numpy as np
import pytest
from snapshots import Counter, CounterCache
from tiny import PROSE, TOKENS

from taut.kernels.cpu import choose_cpu
from taut.lm.generate.drafts import Speculation
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.prefix_cache import PrefixCache
from taut.lm.model import Model
from taut.lm.models.source import open_source
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.layout import Layout


def hybrid(folder, encoding="f16"):
    source = open_source(folder)
    kv = KvCache(Layout(source.plan.steps, encoding), choose_cpu())
    return Engine(source.plan, source.weights, choose_cpu(), kv, [CounterCache()])


def with_snapshots(engine, *lengths):
    sequence = engine.new_sequence()
    for length in lengths:
        engine.forward(Feed(sequence, TOKENS[len(sequence.tokens) : length], 0))
        sequence.snapshot()
    return sequence


@pytest.mark.parametrize(("encoding", "kept"), [("f16", 150), ("q4", 20)])
def test_a_rewind_goes_to_where_every_state_can_follow(prepared, encoding, kept):
    """Packed pages move 150 back to 128, then the snapshots to 100, the pages to 64, and the snapshots to 20."""
    engine = hybrid(prepared, encoding)
    expected = engine.forward(Feed(engine.new_sequence(), TOKENS[:300]))
    sequence = with_snapshots(engine, 20, 100, 150, 280, 290)
    fork = sequence.fork()
    fork.rewind(170)
    assert (len(fork.tokens), fork[Counter].count, sequence[Counter].count) == (kept, kept, 290)
    for own in (fork, sequence):
        assert np.array_equal(engine.forward(Feed(own, TOKENS[len(own.tokens) : 300])), expected)


def test_every_state_counts_toward_the_bytes(prepared):
    engine = hybrid(prepared)
    assert with_snapshots(engine, 100).nbytes == engine.bytes_for(100) == engine.kv.bytes_for(100) + Counter.nbytes


def test_a_prefix_is_reused_up_to_its_last_snapshot(prepared):
    engine = hybrid(prepared)
    prefixes = PrefixCache(engine, None)
    prefixes.keep(with_snapshots(engine, 30, 90))
    assert len(prefixes.begin([*TOKENS[:60], 1, 1])[0].tokens) == 30
    assert len(prefixes.begin(TOKENS[:120])[0].tokens) == 90


def test_rejected_draft_tokens_go_back_to_a_snapshot_and_change_no_reply(prepared, monkeypatch):
    rewound, rewind = [], Counter.rewind
    monkeypatch.setattr(Counter, "rewind", lambda self, length: (rewound.append(length), rewind(self, length)))
    source = open_source(prepared)
    plain, speculating = (
        Model(source, hybrid(prepared), None, speculation).generate(PROSE[:100], max_tokens=40, temperature=1, seed=0)
        for speculation in (Speculation(), Speculation(draft=hybrid(prepared)))
    )
    assert plain == speculating and max(rewound) > 100
