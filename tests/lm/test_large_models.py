"""A model that does not fit in memory is compressed a few layers at a time, to the same bits."""

from dataclasses import replace

import pytest
import tiny
from tiny import PROSE, TOKENS

import taut
from taut.kernels.cpu import choose_cpu
from taut.lm.compression import memory, scoring
from taut.lm.compression.effort import EFFORTS
from taut.lm.generate.engine import Engine
from taut.lm.measure import evaluation
from taut.lm.models.source import open_source
from taut.system import machine

pytestmark = pytest.mark.filterwarnings("ignore:.*read a few layers at a time:taut.TautWarning")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return tiny.save(
        tiny.build("qwen3_moe", num_local_experts=4, max_position_embeddings=48), tmp_path_factory.mktemp("mixture")
    )


def limit_memory(monkeypatch, size):
    monkeypatch.setattr(machine, "available_memory", lambda: size)


def weights_of(folder):
    return (folder / "weights.safetensors").read_bytes()


@pytest.mark.parametrize("wish", [{}, {"bits": 6.5}])
def test_memory_changes_no_bit(mixture, tmp_path, monkeypatch, wish):
    (text := tmp_path / "text").write_text(PROSE[:900])
    roomy = taut.compress(mixture, tmp_path / "roomy", calibration=text, threads=1, **wish)
    limit_memory(monkeypatch, 100_000)
    source = open_source(mixture)
    assert len(memory.stretches(source.plan.steps, range(len(source.plan.steps)), [source.weights])) > 6
    with pytest.warns(taut.TautWarning, match=r"a few layers at a time\. The run needs about \d+ MB of disk"):
        tight = taut.compress(mixture, tmp_path / "tight", calibration=text, threads=1, **wish)
    assert weights_of(tmp_path / "tight") == weights_of(tmp_path / "roomy")
    assert (tight.kl, tight.decode_tokens_per_s) == (roomy.kl, 0)
    assert "not measured: the model did not fit in memory" in str(tight)


def test_experts_that_are_fitted_at_once_get_the_same_bits(mixture, tmp_path):
    (text := tmp_path / "text").write_text(PROSE[:900])
    for threads in (1, 2):
        taut.compress(mixture, tmp_path / str(threads), calibration=text, threads=threads)
    assert weights_of(tmp_path / "1") == weights_of(tmp_path / "2")


def test_the_score_is_that_of_the_whole_engine(original, compressed, monkeypatch):
    sources, cpu, chunks = [*map(open_source, (compressed, original))], choose_cpu(), [TOKENS[:90], TOKENS[90:131]]
    expected = evaluation.compare(*(Engine(each.plan, each.weights, cpu) for each in sources), chunks, lambda _: None)
    limit_memory(monkeypatch, 1)
    assert scoring.compare(*sources, chunks, {}, cpu, lambda _: None)[0] == expected


def test_a_model_without_room_to_sample_takes_the_built_in_text_and_resumes_with_it(original, tmp_path, monkeypatch):
    monkeypatch.setitem(EFFORTS, "normal", replace(EFFORTS["normal"], file_chunks=8))
    stages = set()

    def interrupt(stage, share):
        stages.add(stage)
        if stage == "Compressing" and share > 0.5:
            raise KeyboardInterrupt

    limit_memory(monkeypatch, 100_000)
    with pytest.warns(taut.TautWarning, match="calibrated on taut's built-in text"):
        expected = taut.compress(original, tmp_path / "whole")
    with pytest.warns(taut.TautWarning, match="built-in text"), pytest.raises(KeyboardInterrupt):
        taut.compress(original, tmp_path / "out", progress=interrupt)
    assert stages == {"Checking the weights", "Measuring sensitivity", "Compressing"}
    limit_memory(monkeypatch, 10**10)
    report = taut.compress(original, tmp_path / "out")
    assert report.calibration == report.held_out == "taut's built-in text"
    assert (report.kl, report.calibration_tokens) == (expected.kl, 8 * 160)
    assert weights_of(tmp_path / "out") == weights_of(tmp_path / "whole")
