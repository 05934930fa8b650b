"""How many tokens are drafted, and from which part of the vocabulary."""

import numpy as np
import pytest
import tiny

import taut
from taut.formats.dense import DenseMatrix
from taut.formats.first_rows import first_rows
from taut.graph.packed_operator import PackedOperator
from taut.kernels.cpu import choose_cpu
from taut.lm.generate import draft_vocabulary
from taut.lm.generate.draft_policy import DraftPolicy
from taut.lm.generate.draft_vocabulary import DraftOutput, DraftVocabulary, likeliest
from taut.lm.generate.drafts import Drafter, TrimmedEngine, open_draft
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.step_times import StepTimes
from taut.lm.models.source import open_source


def simulate(row_cost, draft_cost, *, length=None, honesty=1.0, tokens=1500):
    """Return the speed-up on a machine with these costs, with a fixed draft length or with the policy's."""
    random, times = np.random.default_rng(0), StepTimes()
    policy, done, total = DraftPolicy(times), 0, 0.0
    while done < tokens:
        policy.begin_step(1)
        kinds, hits = [], []
        goes_on = bool(length) or policy.starts_drafting()
        while goes_on:
            confidence = random.choice([0.15, 0.45, 0.7, 0.98], p=[0.15, 0.2, 0.2, 0.45])
            kinds.append(policy.of_confidence(confidence))
            hits.append(random.random() < confidence * honesty)
            policy.record_drafting(draft_cost)
            goes_on = len(kinds) < length if length else policy.goes_on([kind.chance for kind in kinds])
        checked = length or policy.take_rows([kind.chance for kind in kinds])
        added = 1 + [*hits[:checked], False].index(False)
        for kind, hit in zip(kinds[:added], hits, strict=False):
            kind.record(hit)
        seconds = (1 + row_cost * checked) * random.lognormal(0, 0.05)
        times.record(1 + checked, seconds)
        policy.end_step(added, seconds)
        done, total = done + added, total + seconds + draft_cost * len(kinds)
    return done / total


@pytest.mark.parametrize("row_cost", [0.03, 0.2, 0.45])
def test_the_policy_beats_every_fixed_length(timed, row_cost):
    assert simulate(row_cost, 0.08) > max(1, *(simulate(row_cost, 0.08, length=length) for length in range(1, 7)))


@pytest.mark.parametrize(("draft_cost", "honesty"), [(0.9, 1.0), (0.15, 0.05)])
def test_a_slow_or_wrong_draft_is_soon_left_alone(timed, draft_cost, honesty):
    assert simulate(0.3, draft_cost, honesty=honesty, length=3) < 0.6
    assert simulate(0.3, draft_cost, honesty=honesty) > 0.96


def test_a_resting_draft_costs_no_predictions_until_its_next_try(timed, monkeypatch):
    times, predictions, tries = StepTimes(), [], []
    policy, predict = DraftPolicy(times), times.of_rows
    monkeypatch.setattr(times, "of_rows", lambda rows: predictions.append(rows) or predict(rows))
    for step in range(400):
        if step == 200:
            del predictions[:], tries[:]
        policy.begin_step(1)
        if policy.starts_drafting():
            tries.append(step)
            policy.record_drafting(5.0)
        assert policy.take_rows([]) == 0
    assert len(predictions) == len(tries) == 3 and policy.is_resting
    policy.begin_step(2)
    assert policy.starts_drafting()


def test_times_follow_the_machine_and_old_ones_expire(timed):
    times = StepTimes()
    for rows, seconds in [(1, 1.0), (1, 9.0), (1, 1.0), (4, 5.0)]:
        times.record(rows, seconds)
    one, two, four = times.of_rows(np.array([1, 2, 4]))
    assert (one, four) == pytest.approx((1, 5)) and one < two < four
    for _ in range(300):
        times.record(1, 2.0)
    assert times.of_rows(np.array([1, 4])) == pytest.approx([2, 2.6])
    times.record(4, 1.0)
    assert (np.diff(times.of_rows(np.arange(1, 9))) > 0).all()


def test_replies_share_the_rows_of_a_step():
    policy = DraftPolicy(StepTimes())
    policy.begin_step(2)
    assert [policy.take_rows([0.99] * 10), policy.take_rows([0.99] * 10), policy.take_rows([0.99])] == [10, 4, 0]


@pytest.fixture
def small_vocabulary(monkeypatch):
    monkeypatch.setattr(draft_vocabulary, "_LEAST_COMMON_TOKENS", 100)
    monkeypatch.setattr(draft_vocabulary, "_MOST_RARE_TOKENS", 20)


@pytest.mark.parametrize("recipe", ["t4", "q4", "gguf-q4_k"])
def test_the_first_rows_of_a_packed_matrix_give_the_same_products(tmp_path, recipe):
    source = tiny.save(tiny.build(hidden_size=256, intermediate_size=256, num_hidden_layers=1), tmp_path / "source")
    (source / "text").write_text(tiny.PROSE)
    taut.compress(source, tmp_path / "packed", recipe=recipe, calibration=source / "text")
    packed, cpu = open_source(tmp_path / "packed"), choose_cpu(1)
    x = np.random.default_rng(0).normal(size=256).astype(np.float32)
    for linear in packed.plan.linears().values():
        matrix = packed.weights.matrix(linear)
        whole = PackedOperator(matrix, cpu).multiply(x[: matrix.inputs])
        for count in (1, 16, 21, matrix.outputs):
            cut = PackedOperator(first_rows(matrix, count), cpu)
            assert np.array_equal(cut.multiply(x[: matrix.inputs]), whole[:count])


def test_rare_tokens_are_drafted_once_they_have_been_seen_or_likely(small_vocabulary):
    rows = np.random.default_rng(0).normal(size=(400, 64)).astype(np.float32)
    vocabulary = DraftVocabulary(DraftOutput.of(DenseMatrix.of(rows), choose_cpu(1)), 390, [5, 200, 395])

    def drafted(*tokens):
        return [token for token in tokens if vocabulary.choose(rows[token]).token == token]

    assert drafted(7, 200, 201, 202, 395) == [7, 200]
    vocabulary.follow(3, 20.0 * np.isin(np.arange(390), [3, 201]))
    assert drafted(7, 200, 201, 202) == [7, 200, 201]
    for token in range(300, 319):
        vocabulary.follow(3, 20.0 * (np.arange(390) == token))
    assert drafted(200, 201, 300, 318) == [201, 300, 318]
    for token in range(120, 126):  # The reply has turned to tokens that the common ones miss.
        vocabulary.follow(token, 20.0 * (np.arange(390) == token))
    assert drafted(200, 202, 389, 395) == [200, 202, 389]


def test_a_draft_with_broken_logits_has_no_confidence():
    assert likeliest(np.array([0, np.nan, 1], np.float32)).confidence == 0
    assert likeliest(np.log(np.array([0.2, 0.7, 0.1]))) == (1, pytest.approx(0.7))


def test_a_trimmed_draft_is_accepted_and_changes_no_reply(compressed, small_vocabulary, monkeypatch):
    source, device = open_source(compressed), choose_cpu(1)
    engines = open_draft(source, source, device), Engine(source.plan, source.weights, device)
    assert isinstance(engines[0], TrimmedEngine)
    assert np.array_equal(*(engine.forward(Feed(engine.new_sequence(), [5, 6, 7], 2)) for engine in engines))
    proposed, propose = {}, Drafter.propose

    def recorded(self, tokens, most):
        proposed[len(tokens)] = tokens, propose(self, tokens, most)
        return proposed[len(tokens)][1]

    monkeypatch.setattr(Drafter, "propose", recorded)
    replies = [taut.load(compressed, draft=own).generate("Once", max_tokens=60) for own in (None, compressed)]
    accepted = [found[0] for at, (tokens, found) in proposed.items() if found and tokens[at] == found[0]]
    assert replies[0] == replies[1] and len(accepted) > 5 and max(accepted) >= 100
