"""Recurrent state beside the KV pages: going back to snapshots, the prompt cache, and the server."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from scheduling import Rig, compress_forgetful, engine_of, random_tokens
from serving import running
from tiny import TOKENS

import taut
from taut.lm.generate.engine import Feed
from taut.lm.generate.snapshots import PROMPT_MARGIN
from taut.lm.measure.evaluation import Subject
from taut.store.tensor_file import TensorFile

GOLDEN = Path(__file__).parents[1] / "golden"
LONG = random_tokens(0, 700)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return compress_forgetful("recurrent", tmp_path_factory.mktemp("hybrid"), "kvtc")


def cached_tokens(folder, store, prompt, *cache):
    """Ask a new scheduler, which has only the prompt cache to start from."""
    rig = Rig(folder, *cache, store=store)
    reply = rig.submit(prompt)
    rig.finish()
    assert reply.outcome == "length"
    return reply.cached_tokens


@pytest.mark.parametrize("kv", ["f16", "q4"])
def test_a_rewind_goes_to_where_every_state_can_follow(hybrid, kv):
    """A snapshot serves its own chunk of 16 tokens, and holds the open page that has since been packed."""
    engine = engine_of(hybrid, kv)
    expected, sequence = engine.forward(Feed(engine.new_sequence(), TOKENS[:300])), engine.new_sequence()
    for length in (20, 100, 150, 290):
        engine.forward(Feed(sequence, TOKENS[len(sequence.tokens) : length], 0))
        sequence.snapshot()
    assert [sequence.rewind_point(length) for length in (10, 99, 143, 146, 170, 289)] == [0, 99, 100, 146, 150, 289]
    fork = sequence.fork()
    fork.rewind(170)
    assert [snapshot.length for snapshot in fork.snapshots] == [20, 100, 150]
    for own in (fork, sequence):
        assert np.array_equal(engine.forward(Feed(own, TOKENS[len(own.tokens) : 300])), expected)
    assert engine.used_bytes > sequence.nbytes + 4 * engine.recurrent.bytes_for(0)
    del fork, own
    sequence.snapshots.clear()
    assert engine.used_bytes == sequence.nbytes


@pytest.mark.parametrize("kv", ["f16", "q4"])
def test_a_conversation_goes_on_from_each_of_its_stored_states(hybrid, tmp_path, kv):
    first = Rig(hybrid, kv, store=tmp_path).ask(LONG, max_tokens=40)
    assert cached_tokens(hybrid, tmp_path, [*LONG[:-5], 1, 1], kv) == len(LONG) - PROMPT_MARGIN
    for seed in (1, 2):  # The second message is an edit of the first, whose file has replaced the earlier turn's.
        assert cached_tokens(hybrid, tmp_path, first.tokens + random_tokens(seed, 99), kv) == len(first.tokens) - 1
    found = [cached_tokens(hybrid, tmp_path, [*LONG[:300], end, *TOKENS[:100]], kv) for end in (0, 1, 2)]
    assert found == [0, 300, 300]


@pytest.mark.parametrize("name", ["recurrent and window", "only recurrent"])
def test_a_stored_state_is_exact(tmp_path, name):
    """KVTC keeps the last 128 tokens exact, so nothing of a short conversation is lost."""
    folder = compress_forgetful(name, tmp_path, "kvtc")
    first = Rig(folder, store=tmp_path / "store").ask(LONG[:120])
    assert Rig(folder, store=tmp_path / "store").ask([*first.tokens, 1]).cached_tokens == 123
    assert [cached_tokens(folder, tmp_path / "store", LONG) for _ in range(2)] == [0, len(LONG) - PROMPT_MARGIN]


def test_a_prompt_does_not_start_from_one_that_is_half_restored(hybrid, tmp_path):
    Rig(hybrid, store=tmp_path).ask(LONG)
    rig = Rig(hybrid, store=tmp_path, limit=10**9)
    rig.submit(LONG)
    rig.step()
    assert len(rig.scheduler.streams.running[0].sequence.tokens) == 260
    assert rig.ask(LONG[:300]).cached_tokens == 0


def test_a_damaged_state_is_prefilled_again(hybrid, tmp_path):
    Rig(hybrid, store=tmp_path).ask(LONG)
    (file,) = tmp_path.iterdir()
    state = TensorFile(file).tensors[f"state.{len(LONG) - PROMPT_MARGIN}.carried"].tobytes()
    file.write_bytes(file.read_bytes().replace(state, bytes([state[0] ^ 1]) + state[1:]))
    with pytest.warns(taut.TautWarning, match="damaged"):
        assert Rig(hybrid, store=tmp_path).ask(LONG).cached_tokens == 0


def test_an_evaluation_restores_the_state_from_before_the_tokens_that_eviction_observes(hybrid):
    rig = Rig(hybrid, "f16", 1000, "rocketkv", store="memory")
    restored = Subject(rig.engine, rig.prefixes.offloading.codec).read(LONG[:100], 101)
    expected = rig.engine.forward(Feed(rig.engine.new_sequence(), LONG[:101]))
    assert np.array_equal(rig.engine.forward(Feed(restored, LONG[100:101])), expected)


def test_the_golden_conversation_still_opens(tmp_path):
    expected, store = np.load(GOLDEN / "cache-v2.npz"), shutil.copytree(GOLDEN / "conversations-v2", tmp_path / "store")
    rig = Rig(GOLDEN / "folder-recurrent", store=store)
    for length, logits in zip(expected["lengths"].tolist(), expected["logits"], strict=True):
        reply = rig.submit([*expected["tokens"][:length].tolist(), 1], max_tokens=1)
        rig.prefixes.idle.clear()
        rig.finish()
        # Rounding inputs to int8 differs between instruction sets, as in the other golden folders.
        assert reply.cached_tokens == length and tiny.relative_error(reply.logits[0], logits) < 0.04


def test_the_server_reuses_a_chat_whose_reply_was_rewritten(hybrid):
    asked = [{"role": "user", "content": tiny.PROSE[:600]}]
    again = [*asked, {"role": "assistant", "content": "Rewritten."}, {"role": "user", "content": "Go on."}]
    with running(hybrid) as server:
        first, second = server.chat(asked, max_tokens=50, n=2), server.chat(again)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - PROMPT_MARGIN
        assert second.choices[0].message.content == taut.load(hybrid).chat(again, max_tokens=12)
