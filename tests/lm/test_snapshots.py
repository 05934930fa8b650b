"""Prefix reuse, draft tokens and preemption, in models whose state cannot go back to every length."""

import numpy as np
import pytest
from scheduling import FORGETFUL, Rig, engine_of, random_tokens, random_traffic, save_forgetful

from taut.graph.executor import BATCH_ROWS
from taut.lm.generate.generation import Client
from taut.lm.generate.snapshots import LEAST_GAIN, MOST_SNAPSHOTS, PROMPT_MARGIN

pytestmark = pytest.mark.filterwarnings("ignore:.*has no attention layers:taut.TautWarning")
ROOMY = 10**9
SYSTEM = random_tokens(0, 700)
both_policies = pytest.mark.parametrize("limit", [None, ROOMY], ids=["model", "server"])


@pytest.fixture(scope="module", params=FORGETFUL)
def folder(request, tmp_path_factory):
    return save_forgetful(request.param, tmp_path_factory.mktemp("forgetful"))


@both_policies
def test_a_chat_reuses_its_earlier_turns(folder, limit):
    rig = Rig(folder, limit=limit)
    first = rig.ask(SYSTEM, max_tokens=150)
    assert rig.ask(SYSTEM, max_tokens=150).cached_tokens >= len(SYSTEM) - PROMPT_MARGIN

    history = first.tokens
    second = rig.ask(history + random_tokens(1, 300), max_tokens=150)
    assert second.cached_tokens == len(history) - 1
    edited = rig.ask(history + random_tokens(2, 300), max_tokens=150)
    assert edited.cached_tokens >= len(history) - 1

    # The template drops the reasoning, along with the prompt's last tokens, which opened it.
    third = rig.ask(edited.prompt[:-5] + edited.tokens[-20:] + random_tokens(3, 50))
    assert third.cached_tokens >= len(edited.prompt) - PROMPT_MARGIN


@both_policies
def test_requests_with_one_system_prompt_start_where_they_part(folder, limit):
    rig = Rig(folder, limit=limit)
    cached = [rig.ask([*SYSTEM, 3 + n, *random_tokens(n, 400)]).cached_tokens for n in range(1, 9)]
    assert cached[0] == 0 and cached[1] > len(SYSTEM) - BATCH_ROWS and cached[2:] == [len(SYSTEM)] * 6


@both_policies
def test_requests_that_come_together_prefill_their_system_prompt_once(folder, limit):
    rig = Rig(folder, limit=limit)
    replies = [rig.submit([*SYSTEM, 3 + n, *random_tokens(n, 400)]) for n in range(6)]
    rig.finish()
    assert [reply.cached_tokens for reply in replies] == [0] + [len(SYSTEM)] * 5
    for reply in replies:
        rig.check(reply)


def test_the_choices_of_a_request_share_their_prompt(folder):
    rig, client = Rig(folder, limit=ROOMY, max_streams=3), Client()
    replies = [rig.submit(SYSTEM, 100, seed, client) for seed in range(6)]
    rig.finish()
    assert rig.rows < len(SYSTEM) + BATCH_ROWS + 6 * (100 + PROMPT_MARGIN)
    for reply in replies:
        rig.check(reply)


def test_a_long_prompt_keeps_few_snapshots_and_most_near_its_end(folder):
    rig, prompt = Rig(folder), random_tokens(0, 4000)
    rig.ask(prompt)
    (idle,) = rig.prefixes.idle
    assert len(idle.sequence.snapshots) == MOST_SNAPSHOTS
    for edit in range(0, 4000, 50):
        assert edit - idle.sequence.rewind_point(edit) <= 2 * (4000 - edit) + BATCH_ROWS


def test_a_large_batch_of_a_model_takes_no_snapshots_that_it_would_throw_away(folder):
    rig = Rig(folder)
    for seed in range(8):
        rig.submit(random_tokens(seed, 4 * LEAST_GAIN), max_tokens=40)
    for _ in range(25):
        rig.step()
    assert [stream.sequence.snapshots for stream in rig.scheduler.streams.running] == [[]] * 8


def test_spare_snapshots_go_before_a_conversation_and_the_others_before_a_reply(folder):
    rig = Rig(folder, limit=ROOMY)
    rig.ask(random_tokens(1, 1500))
    rig.submit(random_tokens(2, 1500), max_tokens=50)
    for _ in range(20):
        rig.step()
    (stream,), found = rig.scheduler.streams.running, []
    while stream.sequence.snapshots:
        rig.memory.limit = rig.memory.used - 1
        rig.memory.make_room(lambda: 0)
        found.append(([len(idle.sequence.snapshots) for idle in rig.prefixes.idle], len(stream.sequence.snapshots)))
    assert found == [([left], 5) for left in (4, 3, 2, 1)] + [([], left) for left in (5, 4, 3, 2, 1, 0)]
    assert rig.memory.used == stream.sequence.nbytes


@pytest.mark.parametrize("kv", ["f16", "q4"])
@pytest.mark.parametrize("drafts", ["lookup", "model"])
def test_rejected_draft_tokens_cost_no_prefill(folder, drafts, kv):
    rig, drafted_rows = Rig(folder, kv, lookup=drafts == "lookup", draft=folder if drafts == "model" else None), []
    if rig.draft:
        forward = rig.draft.forward

        def biased(feed):
            drafted_rows.append(len(feed.tokens))
            return forward(feed) + 12 * np.isin(np.arange(rig.draft.plan.vocabulary), [70, 71, 72])

        rig.draft.forward = biased
    rig.ask(SYSTEM[:100], max_tokens=200)
    assert 20 < rig.accepted < rig.drafted
    assert rig.rows == 100 + 199 + rig.drafted - rig.accepted
    assert sum(drafted_rows) <= 100 + 200 + rig.drafted


def test_a_preempted_reply_goes_on_with_the_same_logits(folder):
    claim = Rig(folder, limit=ROOMY).memory.claim
    rig = Rig(folder, limit=3 * claim(140), lookup=True)
    replies = [rig.submit(random_tokens(seed, 50), 250, seed) for seed in range(3)]
    rig.finish()
    assert rig.preemptions or claim(140) == claim(300)
    assert rig.most_bytes <= rig.memory.limit
    for reply in replies:
        rig.check(reply)


CACHES = [("f16",), ("q4",), ("q8", 300, "rocketkv"), ("f16", 200, "fastgen")]


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n not in (1, 2, 4))) for n in range(15)])
def test_random_traffic_changes_no_logit_and_leaks_nothing(folder, seed):
    evicts = any(layer.evicts for layer in engine_of(folder).kv.layout.layers)
    is_roomy, draft = seed % 5 == 4, folder if seed % 3 == 1 else None
    cache = CACHES[seed % (4 if evicts and not is_roomy else 2)]
    limit = ROOMY if is_roomy else int(1.7 * Rig(folder, *cache, limit=ROOMY, draft=draft).memory.claim(900))
    rig = Rig(folder, *cache, limit=limit, lookup=True, draft=draft, max_streams=5)
    for reply, reusable in random_traffic(rig, np.random.default_rng(seed)).items():
        rig.check(reply)
        assert reply.cached_tokens >= reusable or not is_roomy or reply.cancelled
    assert rig.most_bytes <= limit
    rig.memory.close()
    assert rig.used_bytes == 0 and not rig.prefixes.begun
