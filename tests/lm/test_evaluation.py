import numpy as np
import pytest
import tiny
import torch

import taut
from taut.kernels.cpu import choose_cpu
from taut.lm.calibration.chunks import cut_chunks
from taut.lm.generate.engine import Engine
from taut.lm.measure import speed
from taut.lm.measure.evaluation import compare, read_chunks
from taut.lm.models.source import open_source


@pytest.fixture
def score(tmp_path):
    (tmp_path / "text").write_text(tiny.PROSE)

    def evaluate(model, reference, chunks):
        sources = open_source(model), open_source(reference)
        texts = read_chunks(*sources, tmp_path / "text", chunks)
        return compare(*(Engine(s.plan, s.weights, choose_cpu()) for s in sources), texts, lambda share: None)

    return evaluate


def test_the_figures_follow_the_protocol(compressed, original, score):
    ours, theirs = taut.load(compressed), taut.load(original)
    chunks = torch.tensor(ours.encode(tiny.PROSE)[:480]).view(3, 160)
    q, p = (
        torch.tensor(np.stack([m.logits(c)[80:-1] for c in chunks])).double().log_softmax(-1) for m in (ours, theirs)
    )
    quality = score(compressed, original, 3)
    assert quality.scored_tokens == 3 * 79
    assert quality.kl == pytest.approx((p.exp() * (p - q) * (p > -16)).sum(-1).mean().item(), rel=1e-4)
    assert quality.top1_agreement == pytest.approx((p.argmax(-1) == q.argmax(-1)).double().mean().item())
    assert quality.perplexity == pytest.approx((-q.gather(-1, chunks[:, 81:, None])).mean().exp().item(), rel=1e-4)
    assert quality.reference_perplexity == pytest.approx(
        (-p.gather(-1, chunks[:, 81:, None])).mean().exp().item(), rel=1e-4
    )


def test_a_model_does_not_differ_from_itself(original, score):
    quality = score(original, original, 1)
    assert (quality.kl, quality.top1_agreement) == (0, 1)


def test_bos_opens_the_text_and_replaces_each_first_token():
    assert cut_chunks([1, 2, 3, 4, 5, 6, 7], [0], 3) == [[0, 1, 2], [0, 4, 5]]
    assert cut_chunks([1, 2, 3, 4, 5, 6, 7], [], 3) == [[1, 2, 3], [4, 5, 6]]


def test_what_cannot_be_compared_is_refused(original, score, tmp_path):
    with pytest.raises(taut.InputError, match="of the 99 chunks"):
        score(original, original, 99)
    with pytest.raises(taut.InputError, match="vocabulary"):
        score(original, tiny.save(tiny.build(vocab_size=300), tmp_path / "other"), 1)


def test_speed_is_defined_as_in_llama_bench(compressed, monkeypatch):
    source = open_source(compressed)
    engine, calls = Engine(source.plan, source.weights, choose_cpu()), []
    forward = engine.forward

    def recorded(feed):
        calls.append((len(feed.sequence.tokens), len(feed.tokens), feed.wanted))
        return forward(feed)

    monkeypatch.setattr(engine, "forward", recorded)
    monkeypatch.setattr(speed.time, "perf_counter", lambda: len(calls) / 10)  # Each call takes 0.1 s.
    measured = speed.measure_speed(engine, prompt=20, generate=2, depth=70, repetitions=1)
    assert calls == [(0, 70, 0), (70, 20, 1), (70, 20, 1), (70, 1, 1), (70, 1, 1), (71, 1, 1)]
    assert (measured.prefill_tokens_per_s, measured.decode_tokens_per_s) == pytest.approx((200, 10))
