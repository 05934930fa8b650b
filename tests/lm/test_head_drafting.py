"""A model drafts with its own multi-token head by default, and no reply changes."""

import functools
import shutil

import numpy as np
import pytest
import tiny
import tiny_heads
from scheduling import CONTEXT, Rig, random_tokens, random_traffic
from serving import pooled, running, wait_until

import taut
from taut.formats.lossless import ArchivedMatrix
from taut.lm.generate import draft_vocabulary
from taut.lm.generate.head_engine import HeadEngine
from taut.lm.generate.pacing import CHUNK_ROWS, Pace, Pacer

CHAT = [{"role": "user", "content": "Count the ferries."}]
ROOMY = 10**9


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        headed = tiny_heads.Headed(family, max_position_embeddings=CONTEXT).make_predictable()
        return headed.save(tmp_path_factory.mktemp(family) / "model")

    return save


def reply_of(model, prompt=CHAT, **options):
    reply = model.stream(prompt, max_tokens=80, **options)
    return "".join(reply), reply.stats


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "nemotron_h"])
def test_a_head_drafts_by_default_and_changes_no_reply(saved, family):
    headed, plain = taut.load(saved(family), threads=1), taut.load(saved(family), threads=1, draft="none")
    for options in ({"temperature": 0}, {"temperature": 0.5, "seed": 1}, {"temperature": 1.0, "seed": 2}):
        (found, stats), (expected, without) = (reply_of(model, **options) for model in (headed, plain))
        assert found == expected
        assert without.draft_tokens == 0 < stats.accepted_tokens
        assert options["temperature"] or stats.accepted_tokens > stats.reply_tokens / 2
    assert stats.cached_tokens == without.cached_tokens


@pytest.mark.filterwarnings("ignore:.*never reached")
def test_a_packed_head_drafts_from_a_part_of_the_vocabulary_and_after_the_prompt_store(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(draft_vocabulary, "_LEAST_COMMON_TOKENS", 100)
    (tmp_path / "text").write_text(tiny.PROSE * 4)
    folder, options = tmp_path / "packed", {"threads": 1, "kv_store": tmp_path / "store"}
    taut.compress(saved("glm4_moe"), folder, kv="kvtc", calibration=tmp_path / "text", effort="quick", threads=1)
    chosen, choose = [], draft_vocabulary.DraftVocabulary.choose
    monkeypatch.setattr(draft_vocabulary.DraftVocabulary, "choose", lambda *own: chosen.append(1) or choose(*own))
    text, stats = reply_of(taut.load(folder, **options), tiny.PROSE[:400], temperature=0)
    assert text == reply_of(taut.load(folder, draft="none"), tiny.PROSE[:400], temperature=0)[0]
    assert len(chosen) >= stats.draft_tokens >= stats.accepted_tokens > 20
    stats = reply_of(taut.load(folder, **options), tiny.PROSE[:450], temperature=0)[1]
    assert stats.cached_tokens > 300
    assert stats.accepted_tokens > 20


def test_an_archive_is_unpacked_only_once_for_a_head(tmp_path, monkeypatch):
    headed = tiny_heads.Headed("glm4_moe", hidden_size=256, tie_word_embeddings=False)
    headed.model.bfloat16()
    taut.compress(headed.save(tmp_path / "model"), tmp_path / "archive", recipe="lossless-archive", threads=1)
    unpacked, unpack = [], ArchivedMatrix.to_lossless
    monkeypatch.setattr(ArchivedMatrix, "to_lossless", lambda *own: unpacked.append(own[0].outputs) or unpack(*own))
    assert isinstance(taut.load(tmp_path / "archive", threads=1)._engine, HeadEngine)
    assert unpacked.count(tiny.VOCABULARY) == 2


def test_the_head_gives_way_to_a_draft_model_and_to_an_eviction_policy(saved):
    folder = saved("glm4_moe")
    assert isinstance(taut.load(folder, kv="q4")._engine, HeadEngine)
    assert not isinstance(taut.load(folder, draft=folder)._engine, HeadEngine)
    assert not isinstance(taut.load(folder, kv_budget=64)._engine, HeadEngine)


@pytest.mark.filterwarnings("ignore:The multi-token head")
@pytest.mark.parametrize(
    "damage", [lambda own: own["mtp.fc.weight"].fill_(np.nan), lambda own: own.pop("mtp.fc.weight")]
)
def test_a_damaged_head_changes_no_reply(saved, tmp_path, damage):
    tiny.edit_tensors(shutil.copytree(saved("qwen3_5_text"), tmp_path / "model"), damage)
    text, stats = reply_of(taut.load(tmp_path / "model"), temperature=0)
    assert (text, stats.accepted_tokens) == (reply_of(taut.load(saved("qwen3_5_text")), temperature=0)[0], 0)


def headed_rig(*arguments, **options):
    """Return a rig whose head has the bias that its replies are sampled with."""
    rig = Rig(*arguments, head=True, **options)
    logits_of, bias = rig.engine.logits_of, 12 * np.isin(np.arange(tiny.VOCABULARY), [70, 71, 72])
    rig.engine.logits_of = lambda hidden: logits_of(hidden) + bias
    return rig


@pytest.mark.parametrize(("family", "kv", "slices"), [("qwen3_5_text", "f16", False), ("glm4_moe", "q4", True)])
def test_random_traffic_under_a_cap_changes_no_logit_and_leaks_nothing(saved, monkeypatch, family, kv, slices):
    if slices:
        monkeypatch.setattr(Pacer, "choose", lambda *_: Pace(CHUNK_ROWS, 0.0))
    limit = int(1.7 * Rig(saved(family), kv, limit=ROOMY, head=True).memory.claim(900))
    rig = headed_rig(saved(family), kv, limit=limit, lookup=kv == "q4", max_streams=5)
    for reply in random_traffic(rig, np.random.default_rng(1)):
        rig.check(reply)
    assert 20 < rig.accepted < rig.drafted and rig.most_bytes <= limit
    rig.memory.close()
    assert rig.used_bytes == 0


def test_a_preempted_reply_goes_on_drafting(saved):
    folder = saved("qwen3_5_text")
    claim = Rig(folder, limit=ROOMY, head=True).memory.claim
    assert claim(140) > Rig(folder, limit=ROOMY).memory.claim(140)
    rig = headed_rig(folder, limit=3 * claim(140))
    replies = [rig.submit(random_tokens(seed, 50), 300, seed) for seed in range(3)]
    while not rig.preemptions:
        assert rig.step()
    while sum(bool(reply.outcome) for reply in replies) < 2:
        rig.step()
    before = rig.accepted
    rig.finish()
    assert rig.accepted > before and rig.most_bytes <= rig.memory.limit
    for reply in replies:
        rig.check(reply)


def test_the_server_drafts_with_the_head(saved):
    folder, options = saved("qwen3_5_text"), {"max_tokens": 60, "logprobs": 1, "temperature": 0}
    with running(folder, lookup=False) as fast, running(folder, lookup=False, draft="none") as plain:
        assert fast.complete("abc", **options).choices == plain.complete("abc", **options).choices
        wait_until(lambda: not fast.metric("running_replies"))
        assert fast.metric("accepted_tokens_total") > 30
        assert len(fast.gate.steps) == len(plain.gate.steps) - fast.metric("accepted_tokens_total")


@pytest.mark.parametrize("count", [1, 2])
def test_a_capped_server_of_any_number_of_models_takes_no_draft(saved, tmp_path, count):
    folders = [shutil.copytree(saved("glm4_moe"), tmp_path / str(at)) for at in range(count)]
    with pooled(*folders, draft="none", memory="8GB") as server:
        engines = [own.service.worker.scheduler.engine for own in server.pool.loaded()]
        assert engines and not any(isinstance(engine, HeadEngine) for engine in engines)
