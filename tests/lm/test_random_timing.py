"""Whatever the steps seem to cost, each reply gets the logits that it gets alone, and the cache stays under its cap."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import tiny_heads
from scheduling import CONTEXT, Rig, random_tokens, save_forgetful

from taut.lm.generate import drafts, scheduler
from taut.lm.generate.generation import Client
from taut.lm.generate.pacing import Pacer

ROOMY = 10**9


class Fitful(Client):
    is_behind = False


@pytest.fixture
def random(timed, monkeypatch):
    """Give the scheduler a clock that jumps at random, and make every slice a single phase."""
    random, now, choose = np.random.default_rng(0), [0.0], Pacer.choose

    def perf_counter():
        now[0] += random.lognormal(-6, 1.5)
        return now[0]

    def thinly(pacer, depth):
        pace = choose(pacer, depth)
        return pace._replace(slice_seconds=0.0) if pace.slice_seconds or random.random() < 0.3 else pace

    for module in (scheduler, drafts):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=perf_counter))
    monkeypatch.setattr(Pacer, "choose", thinly)
    return random


def run_traffic(rig, random):
    """Send prompts that often share a prefix, from clients that pause and leave. Return the replies."""
    clients, replies = [Fitful() for _ in range(3)], []
    for seed in range(10):
        shared = replies[random.integers(seed)].prompt[: random.integers(300)] if seed else []
        prompt = shared + random_tokens(random, random.choice([1, 40, 130, 280]))
        replies.append(rig.submit(prompt, int(random.choice([2, 30, 100])), seed, clients[seed % 3]))
        for _ in range(random.choice([1, 3, 12])):
            clients[random.integers(3)].is_behind = random.random() < 0.3
            rig.step()
        if random.random() < 0.2:
            replies[random.integers(seed + 1)].cancelled = True
    for client in clients:
        client.is_behind = False
    rig.finish()
    return replies


def check_against_lone_replies(random, folder, *cache, **options):
    rig = Rig(folder, *cache, limit=int(1.6 * Rig(folder, *cache, limit=ROOMY, **options).memory.claim(700)), **options)
    alone = Rig(folder, *cache)
    for seed, reply in enumerate(run_traffic(rig, random)):
        assert reply.outcome == "length" or reply.cancelled
        if reply.generated:
            alone.prefixes.idle.clear()
            expected = alone.submit(reply.prompt, reply.generated, seed)
            alone.finish()
            assert np.array_equal(reply.logits, expected.logits)
    assert rig.most_bytes <= rig.memory.limit


@pytest.mark.parametrize(
    "cache", [("f16", 100, "rocketkv"), pytest.param(("q4", None, "fastgen"), marks=pytest.mark.slow)]
)
def test_eviction(random, prepared, cache):
    check_against_lone_replies(random, prepared, *cache, lookup=True)


def test_long_rope(random, tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 9, "long_factor": [3.0] * 9}
    settings = {"max_position_embeddings": 1024, "original_max_position_embeddings": 200, "rope_scaling": rope}
    folder = tiny.save(tiny.build("phi3", **settings), tmp_path)
    check_against_lone_replies(random, folder, lookup=True, draft=folder)


@pytest.mark.parametrize("vocabulary", [250, pytest.param(600, marks=pytest.mark.slow)])
def test_a_recurrent_model_with_a_draft_of_another_size(random, tmp_path, vocabulary):
    draft = tiny.save(tiny.build(vocab_size=vocabulary, max_position_embeddings=300), tmp_path / "draft")
    check_against_lone_replies(random, save_forgetful("recurrent", tmp_path / "model"), draft=draft)


@pytest.mark.slow
def test_a_head(random, tmp_path):
    folder = tiny_heads.Headed("qwen3_5_text", max_position_embeddings=CONTEXT).make_predictable().save(tmp_path / "m")
    check_against_lone_replies(random, folder, "q4", lookup=True, head=True)


def test_prompts_are_restored_beside_replies(random, prepared):
    """Restoring is lossy, so only the cap and the outcomes are checked."""
    rig = Rig(prepared, limit=int(1.6 * Rig(prepared, limit=ROOMY).memory.claim(700)), store="memory", lookup=True)
    restored, restore = [], rig.prefixes.offloading.codec.restore
    rig.prefixes.offloading.codec.restore = lambda *own: restored.append(1) or restore(*own)
    assert all(reply.outcome == "length" or reply.cancelled for reply in run_traffic(rig, random))
    assert restored and rig.most_bytes <= rig.memory.limit
