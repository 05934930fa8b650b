"""KVTC, and the store of offloaded conversations."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

import taut
from taut.fit import transform_coding
from taut.fit.transform_coding import WIDTHS, Run, allocate, run_error
from taut.kernels.cpu import choose_cpu
from taut.lm.generate.cache_settings import open_engine, open_offloading, read_settings
from taut.lm.generate.engine import Feed
from taut.lm.generate.prefix_cache import run_through
from taut.lm.models.source import open_source
from taut.lm.state.kv_pages import KvPages
from taut.lm.state.prompt_store import PromptStore

GOLDEN = Path(__file__).parents[1] / "golden"
TEXT = tiny.PROSE[:700]


def opened(folder, store="memory"):
    source, settings = open_source(folder), read_settings("f16", None, None, store)
    engine = open_engine(source, choose_cpu(), settings)
    return engine, open_offloading(source, engine, settings)


def contents(sequence):
    """[keys, values][token][all layers]"""
    pages = sequence[KvPages]
    found = [pages.read(layer, layer.tables, np.arange(len(sequence.tokens))) for layer in pages.layout.layers]
    return np.concatenate(found, axis=2).reshape(2, len(sequence.tokens), -1)


def read(engine, tokens):
    engine.forward(Feed(sequence := engine.new_sequence(), tokens, 0))
    return sequence


def restored(engine, offloading, offloaded, length):
    run_through(offloading.codec.restore(offloaded, sequence := engine.new_sequence(), length))
    return sequence


@pytest.mark.parametrize("budget", [0, 40, 100, 150, 260])
def test_the_allocation_equals_brute_force(budget):
    values = np.random.default_rng(budget).normal(size=(50, 12)).astype(np.float32) * 0.6 ** np.arange(
        12, dtype=np.float32
    )
    errors = {
        start: {
            Run(size, bits): run_error(values[:, start : start + size], bits)
            for size in (3, 6, 12)
            for bits in WIDTHS
            if start + size <= 12
        }
        for start in range(0, 12, 3)
    }

    def covers(start):
        return [[run, *rest] for run in errors[start] for rest in covers(start + run.size)] if start < 12 else [[]]

    def error(runs):
        return sum(
            errors[start][run]
            for start, run in zip(itertools.accumulate([0, *(r.size for r in runs)]), runs, strict=False)
        )

    chosen = allocate(errors, 12, budget)
    assert sum(run.cost for run in chosen) <= budget
    assert error(chosen) == pytest.approx(
        min(error(runs) for runs in covers(0) if sum(run.cost for run in runs) <= budget)
    )


def test_decoding_has_the_error_that_the_allocation_measured():
    values, runs = (
        np.random.default_rng(0).normal(size=(33, 42)).astype(np.float32),
        [Run(1, 2), Run(16, 8), Run(7, 4), Run(18, 2)],
    )
    data = transform_coding.encode(values, runs)
    assert len(data) == sum(run.bytes_for(33) for run in runs)
    squares = np.square(transform_coding.decode(np.frombuffer(data, np.uint8), runs, 33) - values)
    for run, part, own in zip(runs, np.hsplit(values, [1, 17, 24]), np.hsplit(squares, [1, 17, 24]), strict=True):
        assert own.sum() == pytest.approx(run_error(part, run.bits), rel=1e-3, abs=1e-9)


def test_protected_tokens_are_exact_and_the_rest_has_the_coefficients_error(prepared):
    engine, offloading = opened(prepared)
    sequence = read(engine, taut.load(prepared).encode(TEXT))
    offloaded = run_through(offloading.codec.offload(sequence))
    before, after = contents(sequence), contents(restored(engine, offloading, offloaded, 700))
    assert np.array_equal(after[:, :4], before[:, :4]) and np.array_equal(after[:, -128:], before[:, -128:])
    assert sum(len(chunk.data) for chunk in offloaded.chunks) < 568 * 144 * 1.6 / 8

    values = offloading.codec.blocks[0][1][1]
    rows, coefficients = (before[1, 4:-128] - values._means) / values.spreads, values.coefficients(before[1, 4:-128])
    parts = np.hsplit(coefficients, np.cumsum([run.size for run in values.runs])[:-1])
    dropped = np.square(rows).sum() - np.square(coefficients).sum()
    expected = dropped + sum(run_error(part, run.bits) for part, run in zip(parts, values.runs, strict=True))
    assert np.square((after - before)[1] / values.spreads).sum() == pytest.approx(expected, rel=0.03)
    # Keys that were not turned back, or not forward again, would be as far off as they are long.
    assert np.linalg.norm(after[0] - before[0]) < 0.5 * np.linalg.norm(before[0])


def test_any_prefix_is_restored_and_no_token_is_coded_twice(prepared):
    engine, offloading = opened(prepared)
    offloaded = run_through(offloading.codec.offload(read(engine, tiny.TOKENS * 2)))
    whole = restored(engine, offloading, offloaded, 800)
    for length in (2, 4, 5, 260, 300, 672, 700):
        assert np.array_equal(contents(restored(engine, offloading, offloaded, length)), contents(whole)[:, :length])
    engine.forward(Feed(whole, tiny.TOKENS[:200], 0))
    again = run_through(offloading.codec.offload(whole))
    assert again.chunks[:-1] == offloaded.chunks and again.chunks[-1].stop == 872
    del whole
    assert engine.kv.pool.in_use == 0


def fed_tokens(model, prompt):
    fed, forward = [], model._engine.forward
    model._engine.forward = lambda feed: fed.append(len(feed.tokens)) or forward(feed)
    model.generate(prompt, max_tokens=1)
    return sum(fed)


@pytest.mark.parametrize("kv", ["f16", "q4"])
def test_a_conversation_goes_on_from_disk(prepared, tmp_path, kv):
    store = tmp_path / "störe dir"
    assert fed_tokens(taut.load(prepared, kv=kv, kv_store=store), TEXT) == 700
    assert fed_tokens(taut.load(prepared, kv=kv, kv_store=store), TEXT + "more") == 4
    (file,) = store.iterdir()
    assert file.stat().st_mode & 0o077 == 0
    assert fed_tokens(taut.load(prepared, kv="q8", kv_store=store), TEXT) == 700 and file.exists()


@pytest.mark.parametrize("place", [0, 100, 1000, 5000, -3, None])
def test_a_damaged_conversation_is_read_afresh(prepared, tmp_path, place):
    expected = taut.load(prepared, kv_store=tmp_path).generate(TEXT, max_tokens=9)
    (file,) = tmp_path.iterdir()
    data = bytearray(file.read_bytes())
    data[place or 0] ^= 0x55 * (place is not None)
    file.write_bytes(data[:-9] if place is None else data)
    with pytest.warns(taut.TautWarning, match="damaged"):
        assert taut.load(prepared, kv_store=tmp_path).generate(TEXT, max_tokens=9) == expected


def test_a_full_store_drops_the_oldest(prepared, tmp_path):
    engine, offloading = opened(prepared)
    offloaded = [run_through(offloading.codec.offload(read(engine, tiny.TOKENS[start:][:200]))) for start in range(3)]
    (tmp_path / "notes.kv").write_text("mine")
    store = PromptStore(tmp_path, "owner", int(2.5 * offloaded[0].nbytes))
    for conversation in offloaded:
        store.put(conversation)
    assert [entry.tokens[0] for entry in store.entries] == tiny.TOKENS[1:3] and len([*tmp_path.iterdir()]) == 3
    with pytest.raises(taut.OutputError, match="notes"):
        PromptStore(tmp_path / "notes.kv", "owner")


def test_the_golden_files_still_open(tmp_path):
    folder, expected = GOLDEN / "folder-v2-cache", np.load(GOLDEN / "cache-v1.npz")
    tokens = expected["tokens"].tolist()
    # Rounding inputs to int8 differs between instruction sets, as in the other golden folders.
    assert tiny.relative_error(taut.load(folder, kv="palu").logits(tokens)[-4:], expected["palu"]) < 0.04
    engine, offloading = opened(folder, shutil.copytree(GOLDEN / "conversations-v1", tmp_path / "store"))
    (entry,) = offloading.store.entries
    sequence = restored(engine, offloading, offloading.store.load(entry), len(tokens))
    assert sequence.tokens == tokens and tiny.relative_error(contents(sequence)[:, ::8], expected["restored"]) < 0.01
