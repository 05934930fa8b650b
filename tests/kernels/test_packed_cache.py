"""Attention over every encoding of the cache, and over a index, against their twins."""

import itertools
import math

import numpy as np
import pytest
from steps import attention
from tiny import relative_error

from taut.graph.attention import Heads
from taut.kernels.cpu import Cpu, supported_tiers
from taut.lm.state import reference_attention
from taut.lm.state.kv_pages import KvPages
from taut.lm.state.layout import Bases, angles_of
from taut.lm.state.rocketkv import RocketKV
from taut.lm.state.sparse_index import Selection, SparseIndex

SHAPES = {
    "grouped queries": (Heads(6, 2, 64), 64, None),
    "odd head size": (Heads(2, 2, 18), 18, None),
    "partial rotation": (Heads(1, 1, 80), 20, None),
    "window over pages": (Heads(2, 1, 32), 32, 100),
    "latent": (Heads(8, 1, 18, latent=72), 18, None),
}
CUTS = [0, 1, 63, 64, 127, 128, 129, 130, 134, 191, 193, 259, 260]


def scaled_queries(steps, queries, *latent):
    """[token][head][dimension], as the twins take them."""
    layer = steps.executor.kv.layout.layers[0]
    cosine, sine = np.split(angles_of(layer.rope, np.arange(len(queries)), False)[:, None], 2, axis=2)
    half = cosine.shape[2]
    a, b, rest = np.split(queries.reshape(len(queries), -1, layer.step.heads.size), [half, 2 * half], axis=2)
    latent = [part.reshape(*a.shape[:2], -1) for part in latent]
    turned = np.concatenate([a * cosine - b * sine, b * cosine + a * sine, rest, *latent], axis=2)
    return turned * np.float32(layer.step.scale * math.log2(math.e))


def cached(steps, qkv):
    """A sequence that has read them, and its keys and values."""
    sequence, layer = steps.executor.new_sequence(), steps.executor.kv.layout.layers[0]
    steps.native(*qkv, sequence=sequence)
    return sequence, *sequence[KvPages].read(layer, layer.tables, np.arange(len(qkv[0])))


def in_pieces(steps, qkv, cuts):
    sequence = steps.executor.new_sequence()
    return np.vstack([steps.native(*(x[a:b] for x in qkv), sequence=sequence) for a, b in itertools.pairwise(cuts)])


@pytest.mark.parametrize(
    ("shape", "encoding"),
    [case for case in itertools.product(SHAPES, ["q8", "q4", "qjl"]) if case != ("latent", "qjl")],
)
def test_a_packed_cache_matches_the_twin_however_the_tokens_arrive(cpu, encoding, shape):
    heads, _, window = SHAPES[shape]
    plain, qkv = attention(cpu, *SHAPES[shape], tokens=260)
    qkv[1][:, 3] += 6
    qkv[2] += 1
    _, keys, values = cached(plain, qkv)
    steps, _ = attention(cpu, *SHAPES[shape], encoding=encoding)
    found, queries = steps.native(*qkv), scaled_queries(steps, qkv[0], *qkv[3:])
    assert np.array_equal(in_pieces(steps, qkv, CUTS), found)
    assert np.array_equal(found[:128], plain.native(*qkv)[:128])
    for head, mixed in enumerate(np.hsplit(found, heads.queries)):
        table = head * heads.kv // heads.queries
        expected = reference_attention.attend_pages(
            queries[:, head], keys[:, table], values[:, table], encoding, window
        )
        errors = np.linalg.norm(mixed - expected, axis=1)[128:] / np.linalg.norm(expected, axis=1)[128:]
        # Now and then a byte of a query or a weight rounds the other way, which is 1/127 of one term.
        assert np.median(errors) < 1e-5
        assert errors.max() < 1 / 127


@pytest.mark.parametrize(("encoding", "bits"), [("q8", 8), ("q4", 4)])
def test_a_packed_page_reads_back_within_half_a_step(cpu, encoding, bits):
    plain, qkv = attention(cpu, Heads(2, 2, 40), 40, None, tokens=200)
    qkv[2][:, 0], qkv[2][:, 1], qkv[2][:, 2] = 0, 3, 1e9 * qkv[2][:, 2]
    packed, _ = attention(cpu, Heads(2, 2, 40), 40, None, encoding=encoding)
    for exact, found in zip(cached(plain, qkv)[1:], cached(packed, qkv)[1:], strict=True):
        assert np.array_equal(found[:64], exact[:64]) and np.array_equal(found[192:], exact[192:])
        for table in range(2):
            offsets, steps, codes = reference_attention.round_channels(exact[64:128, table], bits)
            assert np.array_equal(found[64:128, table], offsets + steps * codes)
            assert (np.abs(found - exact)[64:128, table] <= 0.5001 * steps).all()


@pytest.mark.parametrize("encoding", ["f16", "q4"])
@pytest.mark.parametrize(
    ("heads", "window", "options"),
    [
        (Heads(2, 1, 16), None, {}),
        (Heads(2, 1, 16), 600, {}),
        (Heads(2, 1, 16, 16), None, {"chunk": 700, "sinks": "sinks"}),
    ],
)
def test_threads_that_share_a_head_change_nothing(cpu, encoding, heads, window, options):
    steps, qkv = attention(cpu, heads, 16, window, tokens=1100, encoding=encoding, **options)
    found = in_pieces(steps, qkv, [0, 510, 511, 514, 515, 1020, 1030, 1031, 1099, 1100])
    assert np.array_equal(found, steps.native(*qkv))
    if encoding == "f16":
        assert relative_error(found, steps.twin(*qkv)) < 1e-4


def test_qjl_is_unbiased_with_the_stated_variance():
    random, size, bits = np.random.default_rng(0), 32, 64
    key, query = random.normal(size=(2, 1, size)).astype(np.float32)
    key[:, :8], query[:, :8], query[:, 8:] = 50, 0, query[:, 8:] + key[:, 8:]  # The outliers add nothing.
    draws = [
        reference_attention.sketched_scores(query, key, random.normal(size=(size, bits))).item() for _ in range(4000)
    ]
    product = (query @ key.T).item()
    variance = (math.pi / 2 * np.square(query).sum() * np.square(key[:, 8:]).sum() - product**2) / bits
    assert np.mean(draws) == pytest.approx(product, abs=4 * math.sqrt(variance / len(draws)))
    assert np.var(draws) == pytest.approx(variance, rel=4 * math.sqrt(2 / len(draws)))


@pytest.mark.parametrize(
    ("heads", "groups", "rotary"), [(Heads(8, 4, 16), 1, 16), (Heads(4, 4, 40), 2, 20), (Heads(2, 2, 32), 1, 0)]
)
def test_latents_equal_attention_over_the_projected_heads(cpu, heads, groups, rotary):
    random, width = np.random.default_rng(1), heads.kv * heads.size // groups
    keys, values = (np.linalg.qr(random.normal(size=(groups, width, rank)))[0].astype(np.float32) for rank in (48, 32))
    steps, (q, k, v) = attention(cpu, heads, rotary, None, tokens=260, bases=[Bases(keys, values)])

    def projected(x, basis):
        return np.einsum("tgi,gir,gor->tgo", x.reshape(len(x), groups, width), basis, basis, optimize=True).reshape(
            x.shape
        )

    found = steps.native(q, k, v)
    # Each side rounds its own values to fp16, by up to 2^-11.
    assert relative_error(found, steps.twin(q, projected(k, keys), projected(v, values))) < 2**-10
    assert np.array_equal(in_pieces(steps, (q, k, v), CUTS), found)
    assert steps.executor.kv.layout.bytes_for(64) == 64 * groups * (2 * (48 + 32) + 8)


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize(
    ("heads", "selection"),
    [
        (Heads(2, 2, 64), Selection(2, 35, 20)),
        (Heads(6, 2, 18), Selection(3, 7, 11)),
        (Heads(1, 1, 80), Selection(1, 80, 999)),
    ],
)
def test_a_sparse_index_matches_the_twin(cpu, bits, heads, selection):
    steps, qkv = attention(cpu, heads, 16, None, tokens=205)
    qkv[1] += 2
    _, keys, values = cached(steps, qkv)
    index, everything = SparseIndex(heads.kv, heads.size, 256, bits, selection), slice(0, heads.kv)
    for start, stop in [(0, 151), (151, 200)]:
        index.write(everything, start, *(side[start:stop].transpose(1, 0, 2) for side in (keys, values)))
    index.tokens = 200
    # A code is off by half a step at most, and the largest of a row's normal numbers is under 5 deviations.
    assert relative_error(index.read(everything)[1], values[:200].transpose(1, 0, 2)) < 5 / (2**bits - 2)

    sequence, *_ = cached(steps, [x[:200] for x in qkv])
    sequence[KvPages].evict(everything, 0)
    sequence.attach(RocketKV(None)).set_index(index, steps.executor.kv.pool)
    assert steps.executor.kv.pool.in_use == 0
    found = steps.native(*(x[200:] for x in qkv), sequence=sequence).reshape(5, heads.kv, -1, heads.size)
    queries = scaled_queries(steps, qkv[0])[200:].reshape(found.shape)
    for token, table in np.ndindex(found.shape[:2]):
        later = (side[200 : 201 + token, table] for side in (keys, values))
        expected = reference_attention.attend_sparse(index, slice(table, table + 1), queries[token, table], *later)
        assert relative_error(found[token, table], expected) < 1e-4


def test_a_sparse_index_of_equal_keys_chooses_its_first_groups(cpu):
    steps, (q, k, v) = attention(cpu, Heads(1, 1, 16), 0, None, tokens=101)
    k[:], v[:] = 1, np.arange(101)[:, None]
    sequence, keys, values = cached(steps, [q[:100], k[:100], v[:100]])
    index = SparseIndex(1, 16, 100, 16, Selection(2, 5, 3))
    index.write(slice(0, 1), 0, keys.transpose(1, 0, 2), values.transpose(1, 0, 2))
    index.tokens = 100
    sequence[KvPages].evict(slice(0, 1), 0)
    sequence.attach(RocketKV(None)).set_index(index, steps.executor.kv.pool)
    assert steps.native(q[100:], k[100:], v[100:], sequence=sequence) == pytest.approx((15 + 100) / 7, rel=1e-4)


def test_a_page_job_outside_the_pool_is_refused():
    steps, qkv = attention(Cpu(supported_tiers()[0], 1), Heads(1, 1, 16), 0, None, tokens=70, encoding="q4")
    (sequence, *_), layer = cached(steps, qkv), steps.executor.kv.layout.layers[0]
    for slot in (-1, 128):
        with pytest.raises(ValueError, match="too short"):
            sequence[KvPages].read(layer, layer.tables, np.array([slot]))
    steps.executor.kv.pool.lines[2] += 1
    with pytest.raises(ValueError, match="outside the pool"):
        sequence[KvPages].read(layer, layer.tables, np.array([65]))
