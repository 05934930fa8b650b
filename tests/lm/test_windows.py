"""Freeing the pages behind a sliding window or a chunk."""

import dataclasses
import json

import numpy as np
import pytest
from commands import output
from scheduling import CONTEXT, WINDOW, Rig, compress_forgetful, engine_of, keeping_every_page, random_tokens

from taut.graph.attention import Attend
from taut.graph.executor import BATCH_ROWS
from taut.kernels.cpu import choose_cpu
from taut.lm.generate.cache_settings import open_offloading, read_settings
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.prefix_cache import run_through
from taut.lm.models.source import open_source
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.layout import Layout
from taut.lm.state.windows import SPARE_TOKENS

TOKENS = random_tokens(0, 1500)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return compress_forgetful("window", tmp_path_factory.mktemp("window"), ["palu", "kvtc"])


def chunked_engine(folder, kv):
    """Give the model chunks of 100 positions in place of its window."""
    source = open_source(folder)
    for place, step in enumerate(source.plan.steps):
        if isinstance(step, Attend) and step.window:
            source.plan.steps[place] = dataclasses.replace(step, window=None, chunk=100)
    return Engine(source.plan, source.weights, choose_cpu(1), KvCache(Layout(source.plan.steps, kv), choose_cpu(1)))


@pytest.mark.parametrize(
    ("open_engine", "kv"),
    [*((engine_of, kv) for kv in ("f16", "q8", "q4", "qjl", "palu")), (chunked_engine, "f16"), (chunked_engine, "q4")],
)
def test_freed_pages_change_no_logit_and_the_estimates_hold(folder, open_engine, kv):
    engine, whole = open_engine(folder, kv), keeping_every_page(open_engine(folder, kv))
    expected = whole.forward(Feed(kept := whole.new_sequence(), TOKENS, len(TOKENS)))
    sequence, counts = engine.new_sequence(), [BATCH_ROWS, 1, 62, BATCH_ROWS, 200, 7, BATCH_ROWS, *[1] * 140, 182]
    for count in (*counts, *[1] * 140):
        start, end = len(sequence.tokens), len(sequence.tokens) + count
        most = engine.used_bytes + sequence.growth_bytes(count)
        assert np.array_equal(engine.forward(Feed(sequence, TOKENS[start:end], count)), expected[start:end])
        assert engine.used_bytes == sequence.nbytes <= min(most, engine.peak_bytes(end))
        assert count > 1 or end % 64 == 0 or sequence.nbytes <= engine.bytes_for(end)
    kept.reserve(1)
    assert sequence.nbytes <= engine.bytes_for(1500) < 0.7 * kept.nbytes


@pytest.mark.parametrize("kv", ["f16", "q4"])
def test_a_rewind_goes_only_to_a_length_whose_window_is_held(folder, kv):
    engine = engine_of(folder, kv)
    expected, sequence = engine.forward(Feed(engine.new_sequence(), TOKENS[:900], 900)), engine.new_sequence()
    engine.forward(Feed(sequence, TOKENS[:420], 0))
    sequence.snapshot()
    engine.forward(Feed(sequence, TOKENS[420:800], 0))
    for token in TOKENS[800:860]:
        engine.forward(Feed(sequence, [token], 0))
    assert [sequence.rewind_point(length) for length in (200, 410, 600, 850)] == [0, 410, 420, 850]
    assert sequence.rewind_point(860 - SPARE_TOKENS) == 860 - SPARE_TOKENS
    for length in range(0, 860, 13):
        fork = sequence.fork()
        fork.rewind(length)
        start = len(fork.tokens)
        assert np.array_equal(engine.forward(Feed(fork, TOKENS[start : start + 40], 40)), expected[start : start + 40])
    del sequence, fork
    assert engine.used_bytes == 0


def test_a_cap_holds_a_longer_conversation_and_info_says_so(folder):
    rig = Rig(folder, limit=engine_of(folder).kv.layout.bytes_for(2400))
    assert rig.memory.longest == CONTEXT
    rig.ask(random_tokens(0, CONTEXT - 10))
    assert rig.most_bytes <= rig.memory.limit
    facts = json.loads(output("info", folder, "--json"))
    assert facts["cache_bytes_at_full_context"] == facts["cache_bytes_per_token"] // 2 * (CONTEXT + 3 * 64)


@pytest.mark.parametrize("kv", ["f16", "q4"])
def test_the_prompt_cache_holds_what_it_would_if_no_page_were_freed(folder, kv):
    """Conversations were stored that way before pages were freed, so this also shows that those still load."""
    found = []
    for frees in (True, False):
        engine = engine_of(folder, kv)
        codec = open_offloading(open_source(folder), engine, read_settings(kv, None, None, "memory")).codec
        engine = engine if frees else keeping_every_page(engine)
        engine.forward(Feed(sequence := engine.new_sequence(), TOKENS[:1400], 0))
        stored = run_through(codec.offload(sequence))
        outcome = [stored.first, stored.chunks, stored.last]
        for length in (3, 300, 1000, 1400):
            run_through(codec.restore(stored, restored := engine.new_sequence(), length))
            outcome.append(engine.forward(Feed(restored, TOKENS[:450])).tobytes())
            again = run_through(codec.offload(restored))
            outcome += [again.first, again.chunks, again.last]
        found.append((outcome, restored.nbytes))
    assert found[0][0] == found[1][0] and found[0][1] < 0.8 * found[1][1]


def test_a_stored_conversation_serves_any_prefix(folder, tmp_path):
    Rig(folder, store=tmp_path).ask(TOKENS)
    rig = Rig(folder, store=tmp_path)
    reply = rig.submit([*TOKENS[: 10 * WINDOW], 1, 1])
    rig.finish()
    assert (reply.cached_tokens, reply.outcome) == (10 * WINDOW, "length")
