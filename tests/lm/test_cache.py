"""Encodings, shared pages and eviction, on whole models."""

import json
import mmap

import numpy as np
import pytest
import tiny
from commands import command, output
from hypothesis import given
from hypothesis import strategies as st

import taut
from taut.kernels.cpu import choose_cpu
from taut.lm.compression.latents import fisher_scores, fit_latents, share_ranks
from taut.lm.generate.cache_settings import open_engine, read_settings
from taut.lm.generate.engine import Engine, Feed
from taut.lm.measure.analysis import effective_rank
from taut.lm.measure.evaluation import Subject
from taut.lm.measure.needles import hide_needles, needles_found
from taut.lm.measure.spectra import Moment
from taut.lm.models.source import open_source
from taut.lm.state import fastgen, reference_attention
from taut.lm.state.eviction import Eviction
from taut.lm.state.kv_cache import KvCache
from taut.lm.state.kv_pages import KvPages
from taut.lm.state.layout import Bases, Layout
from taut.lm.state.rocketkv import RocketKV, split_budget, survivors
from taut.lm.state.sparse_index import Selection, SparseIndex
from taut.lm.text.prompts import Prompts

LONG = np.random.default_rng(0).integers(3, 259, size=1024).tolist()
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 32},
    "gpt_neox": {},
    "gpt2": {},
    "gemma3_text": {"head_dim": 16, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
}


def engine_of(folder, kv="f16", budget=None, policy=None):
    return open_engine(open_source(folder), choose_cpu(), read_settings(kv, budget, policy, None))


def palu_engine(source, bases):
    cache = KvCache(Layout(source.plan.steps, bases=bases), choose_cpu())
    return Engine(source.plan, source.weights, choose_cpu(), cache)


def reply_logits(engine, prompt_length, cuts, tokens=LONG):
    sequence = engine.new_sequence()
    sequence.prompt_length = prompt_length
    rows = [
        engine.forward(Feed(sequence, tokens[len(sequence.tokens) : cut], cut - len(sequence.tokens))) for cut in cuts
    ]
    return sequence, np.vstack(rows)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return tiny.save(tiny.build(request.param, **FAMILIES[request.param]), tmp_path_factory.mktemp(request.param))


def test_at_full_rank_and_full_budget_nothing_changes(family):
    source, expected = open_source(family), tiny.reference_logits(family, LONG[:150])
    fitted = fit_latents(source, [LONG[:150]], choose_cpu(), lambda share: None, ratio=1)
    bases = [Bases(fitted[f"{layer}.keys"], fitted[f"{layer}.values"]) for layer in range(2)]
    latent = palu_engine(source, bases)
    # The bases are stored in fp16.
    assert tiny.relative_error(reply_logits(latent, 70, [70, 71, 150])[1], expected) < 5e-3
    plain = reply_logits(engine_of(family), 70, [150])[1]
    for policy in ("rocketkv", "fastgen"):
        assert np.array_equal(reply_logits(engine_of(family, "f16", 150, policy), 70, [70, 71, 150])[1], plain)


@pytest.mark.parametrize("policy", ["rocketkv", "fastgen"])
def test_every_family_runs_within_a_budget(family, policy):
    engine = engine_of(family, "q4", 24, policy)
    sequence, logits = reply_logits(engine, 70, [150])
    assert np.array_equal(logits, reply_logits(engine, 70, [3, 69, 71, 133, 134, 135, 150])[1])
    assert np.isfinite(logits).all()
    assert sequence[Eviction].evicted_at == 134


def test_palu_is_the_model_with_projected_weights(original, copy):
    source, changed = open_source(original), copy(original)
    fitted = fit_latents(source, [LONG[:150]], choose_cpu(), lambda share: None, ratio=0.5)
    assert min(basis.shape[2] for basis in fitted.values()) == 16

    def project(tensors):
        for name, basis in fitted.items():
            weight = tensors[f"model.layers.{name[0]}.self_attn.{name[2]}_proj.weight"].numpy()
            weight[:] = basis[0].astype(np.float32) @ (basis[0].T @ weight)

    tiny.edit_tensors(changed, project)
    bases = [Bases(fitted[f"{layer}.keys"], fitted[f"{layer}.values"]) for layer in range(2)]
    engine = palu_engine(source, bases)
    assert tiny.relative_error(reply_logits(engine, 70, [150])[1], tiny.reference_logits(changed, LONG[:150])) < 2e-3


def test_fisher_scores_are_the_gradients_of_the_loss(original):
    import torch
    import transformers

    model, ids = transformers.AutoModelForCausalLM.from_pretrained(original), torch.tensor([LONG[:50]])
    (49 * model(ids, labels=ids).loss).backward()
    parts = [[layer.self_attn.k_proj, layer.self_attn.v_proj] for layer in model.model.layers]
    expected = [[part.weight.grad.square().mean().sqrt().item() for part in layer] for layer in parts]
    assert fisher_scores(open_source(original), [LONG[:50]], choose_cpu()) == pytest.approx(
        np.array(expected), rel=2e-3
    )


def test_ranks_follow_the_scores():
    assert share_ranks(np.array([[1.0, 2], [3, 90]]), 256, 0.625).tolist() == [[64, 128], [192, 256]]
    assert share_ranks(np.zeros((1, 2)), 256, 0.5).tolist() == [[128, 128]]


@pytest.mark.parametrize("kv", ["f16", "q8", "q4", "qjl", "palu"])
def test_forks_and_cuts_change_no_logit_and_return_every_page(prepared, kv):
    engine, random = engine_of(prepared, kv), np.random.default_rng(0)
    texts = [LONG[:400], LONG[:150] + LONG[500:750]]
    expected = [reply_logits(engine, None, [400], text)[1] for text in texts]
    sequences = [engine.new_sequence()]
    for _ in range(80):
        sequence, which = sequences[random.integers(len(sequences))], random.integers(2)
        if random.random() < 0.4:
            sequences = [*sequences[-3:], sequence := sequence.fork()]
        if sequence.tokens != texts[which][: len(sequence.tokens)]:
            sequence.rewind(150)
        sequence.rewind(min(399, len(sequence.tokens) - int(random.choice([0, 0, 1, 70]) % (len(sequence.tokens) + 1))))
        start = len(sequence.tokens)
        tokens = texts[which][start : start + random.choice([1, 3, 64, 100])]
        most = engine.used_bytes + sequence.growth_bytes(len(tokens))
        assert np.array_equal(
            engine.forward(Feed(sequence, tokens, len(tokens))), expected[which][start : start + len(tokens)]
        )
        assert engine.used_bytes <= most
    del sequence, sequences
    assert (engine.kv.pool.in_use, engine.used_bytes) == (0, 0)


def test_fewer_bits_take_fewer_bytes_and_lose_more(prepared):
    exact, sizes, errors = reply_logits(engine_of(prepared), None, [1000])[1], [], []
    for kv in ("q8", "q4", "qjl"):
        engine = engine_of(prepared, kv)
        sequence, logits = reply_logits(engine, None, [999, 1000])
        assert engine.used_bytes == sequence.nbytes == engine.bytes_for(1000)
        sizes.append(sequence.nbytes)
        errors.append(np.linalg.norm(logits - exact))
    assert sizes == sorted(sizes, reverse=True) and errors == sorted(errors) and errors[0] > 0


def test_free_pages_go_back_to_the_system(prepared):
    engine = engine_of(prepared)
    kept, dropped = (reply_logits(engine, None, [1000])[0] for _ in range(2))
    before, half = engine.kv.pool.memory.copy(), kept.nbytes
    del dropped
    engine.kv.pool.trim()
    assert np.array_equal(engine.kv.pool.memory[:half], before[:half])
    assert (
        before[half + mmap.PAGESIZE : -mmap.PAGESIZE].any()
        and not engine.kv.pool.memory[half + mmap.PAGESIZE : -mmap.PAGESIZE].any()
    )


@pytest.mark.parametrize("kv", ["f16", "q4"])
@pytest.mark.parametrize("policy", ["rocketkv", "fastgen"])
def test_eviction_frees_pages_and_ignores_how_tokens_arrive(prepared, kv, policy):
    engine = engine_of(prepared, kv, 32, policy)
    sequence, logits = reply_logits(engine, 600, [1000])
    assert engine.used_bytes == sequence.nbytes < 0.75 * engine.bytes_for(1000)
    assert np.array_equal(logits, reply_logits(engine, 600, [100, 590, *range(598, 670), 1000])[1])
    full = reply_logits(engine_of(prepared, kv), 600, [1000])[1]
    assert np.array_equal(logits[:600], full[:600]) and not np.array_equal(logits[600], full[600])
    del sequence
    assert engine.used_bytes == 0


@pytest.mark.parametrize("kv", ["f16", "q8", "q4"])
@pytest.mark.parametrize("budget", [200, 500, 900])
def test_a_sparse_index_is_never_larger_than_the_pages_it_replaces(prepared, kv, budget):
    engine = engine_of(prepared, kv, budget)
    sequence, _ = reply_logits(engine, 1000, [1000])
    assert sequence[RocketKV].index.tokens >= budget // 2 and sequence.nbytes < engine.bytes_for(1000)


def test_rocketkv_splits_its_budget_as_the_paper_does():
    assert split_budget(32768, 256, 128) == (1618, Selection(3, 60, 42))


def test_the_first_stage_keeps_the_surroundings_of_what_was_attended_to():
    shares = np.full((2, 32, 1000), 1e-4)
    shares[1, 5, 400] = 0.5
    assert survivors(shares, 95).tolist() == [*range(369, 432), *range(968, 1000)]


@given(st.integers(0, 1000), st.integers(1, 5))
def test_with_all_channels_an_estimate_bounds_its_group(seed, group):
    keys = np.random.default_rng(seed).normal(3, 2, (1, 60, 24)).astype(np.float32)
    index, query = SparseIndex(1, 24, 60, 16, Selection(group, 24, 1)), keys[0, :1] - 3
    index.write(slice(0, 1), 0, keys[:, :37], keys[:, :37])
    index.write(slice(0, 1), 37, keys[:, 37:], keys[:, 37:])
    index.tokens = 60
    assert (
        reference_attention.estimate_scores(index, slice(0, 1), query)[0]
        >= (keys[0] @ query[0]).reshape(-1, group).max(axis=1)
    ).all()


def planted_strategy(columns, recovery=0.95):
    """Of a head whose 64 last queries each spread their attention over `columns(position)`."""
    kinds, shares = np.full(1000, fastgen.EVERYTHING), np.zeros((64, 1000))
    kinds[:4], kinds[50::50] = fastgen.SPECIAL, fastgen.PUNCTUATION
    for row, position in zip(shares, range(936, 1000), strict=True):
        np.add.at(row, columns(position), 1 / len(columns(position)))
    return fastgen.choose_strategy(shares, fastgen.first_strategies(kinds, shares.sum(axis=0), 300), 300, recovery)


def test_fastgen_finds_planted_patterns():
    patterns = [
        lambda at: [0, 1],
        lambda at: [0, 50, 900],
        lambda at: [0, 77, 401],
        lambda at: [*range(100, 390), *range(100, 390), *range(at - 250, at)],
        lambda at: range(at + 1),
    ]
    assert [planted_strategy(pattern) for pattern in patterns] == [0, 1, 2, 3, 4]
    strategies = [planted_strategy(patterns[-1], recovery) for recovery in np.linspace(0, 1, 101)]
    assert strategies == sorted(strategies) and set(strategies) == {0, 1, 2, 3, 4}
    assert [fastgen.kind_of(text) for text in ("", " ,", ".\n", " ", "a.")] == [0, 1, 1, 4, 4]


def test_fastgen_gives_heads_their_own_lengths(prepared):
    engine = engine_of(prepared, policy="fastgen")
    sequence = engine.new_sequence()
    sequence.prompt_length, policy = 900, sequence[fastgen.FastGen]
    policy._recovery = 0.5
    engine.forward(Feed(sequence, LONG[:900]))
    slots = sequence[KvPages].slots.tolist()
    assert len(set(slots)) > 1
    assert [len(profile.positions) for profile in policy.profiles.values()] == slots


def test_a_streamed_spectrum_is_that_of_all_rows():
    rows, moment = np.random.default_rng(0).normal(size=(90, 12)), Moment(12)
    for part in np.array_split(rows, 7):
        moment.add(part)
    values = np.linalg.svd(rows, compute_uv=False)
    assert moment.singular_values() == pytest.approx(values)
    assert effective_rank(9 * values) == pytest.approx(effective_rank(values))
    assert effective_rank(np.array([2.0, 2, 2, 0, 0, 0, 0, 0])) == pytest.approx(3 / 8)


def test_analyze_sees_a_planted_rank(original, copy, tmp_path):
    def flatten(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"][3:] = 0

    tiny.edit_tensors(folder := copy(original).rename(tmp_path / "<i>"), flatten)
    found = json.loads(output("analyze", folder, "--chunks", 2, "--json", "-o", tmp_path / "page.html"))
    assert found["layers"][1]["values"]["rank_99"] == 3 < found["layers"][1]["keys"]["rank_99"]
    page = (tmp_path / "page.html").read_text()
    assert page.count("data:image/png") == 2 and "<i>" not in page
    assert "already exists" in command("analyze", folder, "-o", tmp_path / "page.html")[2]


def test_a_needle_counts_only_if_its_whole_code_is_predicted(prepared, monkeypatch):
    prompts, engine = Prompts(open_source(prepared)), engine_of(prepared)
    haystack = hide_needles(prompts, prompts.encode(tiny.PROSE)[:700], 3)
    text = prompts.tokenizer.decode(haystack.tokens)
    places = [text.index(prompts.tokenizer.decode(answer)) for _, answer in haystack.questions]
    assert places == sorted(places) and max(len(haystack.tokens + a + b) for a, b in haystack.questions) == 700
    answers, forward = [answer for _, answer in haystack.questions], engine.forward
    scripted = iter([answers[0], [*answers[1][:-1], 5], answers[2]])
    monkeypatch.setattr(engine, "forward", lambda feed: np.eye(270)[next(scripted)] if feed.wanted else forward(feed))
    assert needles_found(Subject(engine), haystack, lambda share: None) == 2


def test_the_commands_take_the_options(prepared, tmp_path):
    (tmp_path / "text").write_text(tiny.PROSE)
    scoring = ["eval", prepared, "--text", tmp_path / "text", "--context", 700, "--chunks", 1, "--json"]
    light, heavy = (
        json.loads(output(*scoring, *more))
        for more in (["--kv", "q8"], ["--kv-budget", 16, "--needles", 2, "--kv-store", "memory"])
    )
    assert 0 < light["kl"] < heavy["kl"] and (heavy["needles"], heavy["scored_tokens"]) == (2, 255)
    timed = json.loads(
        output("bench", prepared, "--depth", 800, "--prompt", 8, "--kv", "Q4", "--kv-store", "memory", "--json")
    )
    assert timed["cache_bytes"] == engine_of(prepared, "q4").bytes_for(800) > timed["rest"]["parked_bytes"]
    expected = taut.load(prepared, kv="q4", kv_budget=16).generate(tiny.PROSE[:300], max_tokens=20)
    assert (
        output("run", prepared, tiny.PROSE[:300], "--raw", "--max-tokens", 20, "--kv", "q4", "--kv-budget", 16)
        == expected + "\n"
    )
    assert expected != taut.load(prepared).generate(tiny.PROSE[:300], max_tokens=20)
    assert "prepared for palu and kvtc" in output("info", prepared)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"kv": "q3"}, "f16, q8, q4, qjl, palu"),
        ({"kv": None}, "kv is None"),
        ({"kv_budget": 0}, "at least 8"),
        ({"kv_budget": 9.5}, "whole number"),
        ({"kv_policy": "rocketkv"}, "needs a budget"),
        ({"kv_policy": "h2o", "kv_budget": 64}, "rocketkv, fastgen"),
        ({"kv": "qjl", "kv_budget": 64}, "whole keys"),
        ({"kv": "palu"}, "--kv palu"),
        ({"kv_store": "memory"}, "--kv kvtc"),
    ],
)
def test_bad_options(compressed, options, complaint):
    with pytest.raises(taut.InputError, match=complaint):
        taut.load(compressed, **options)


@pytest.mark.usefixtures("short_sampled_text")
def test_a_budget_counts_the_prepared_files(original, tmp_path):
    with pytest.raises(taut.InputError, match="palu or kvtc"):
        taut.compress(original, tmp_path / "model", kv="q4")
    report = taut.compress(original, tmp_path / "model", kv="palu,kvtc", size=150_000)
    assert 140_000 < report.folder_bytes <= 150_000
    taut.compress(original, tmp_path / "model", force=True, recipe="lossless")
    assert not list((tmp_path / "model").glob("[pk]*.safetensors"))
