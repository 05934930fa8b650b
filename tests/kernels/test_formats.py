"""Every layout's kernel against its NumPy decoder."""

import ctypes
import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from packed import KINDS, TABLES, bf16, masked_codes, random_grouped, stepped, weights_of
from steps import Steps, exact_inputs, on_the_input_grid, product
from tiny import relative_error

from taut.fit.conversion import float_grid
from taut.formats.composite import Composite
from taut.formats.dense import DenseMatrix
from taut.formats.grouped import Grid, GroupedMatrix, pack_scales
from taut.formats.levels import LevelMatrix, pack_parameters
from taut.formats.lossless import LosslessMatrix
from taut.formats.numbers import bipolar_levels
from taut.formats.tiles import RUN_PADDING, pack_codes
from taut.formats.transform import pad_columns
from taut.formats.trellis import stored_order
from taut.graph.values import Linear
from taut.kernels.cpu import Cpu, supported_tiers
from taut.store.dtypes import BF16, widen


def magnitudes(matrix):
    if isinstance(matrix, Composite):
        return replace(matrix, parts=tuple(map(magnitudes, matrix.parts)))
    return DenseMatrix.of(np.abs(matrix.decode()))


def assert_product(found, x, matrix, bias=0):
    """A weight may be the small difference of larger terms, so each counts as its row's largest, or a typical one."""
    x, weights = x.astype(np.float64), matrix.decode().astype(np.float64)
    sizes = np.maximum(np.abs(weights).max(axis=1), weights.std())
    bound = 1e-6 * (np.abs(x).sum(axis=1, keepdims=True) * sizes + np.abs(bias) + 1)
    if isinstance(matrix, Composite):  # Its stages round to fp32 terms that cancel only later.
        bound += 2**-24 * np.abs(x) @ magnitudes(matrix).decode().T
    assert (np.abs(found - (x @ weights.T + bias)) <= bound).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_product_equals_the_decoded_matrix_for_any_number_of_rows(cpu, kind):
    random = np.random.default_rng(0)
    matrix, bias = KINDS[kind](random, 299, 301), random.normal(size=299).astype(np.float32)
    steps, x = product(cpu, matrix, bias), exact_inputs(random, 19, matrix)
    whole = steps.native(x)
    assert_product(whole, x, matrix, bias)
    assert_product(matrix.multiply(x), x, matrix)
    for rows in (1, 2, 4, 5, 7, 16):
        assert np.array_equal(steps.native(x[:rows]), whole[:rows]), "a row depends on the rows beside it"


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_stepped_scales_in_a_product_and_a_look_up(cpu, bits):
    random = np.random.default_rng(0)
    matrix, x = stepped(random, 75, 768, bits), on_the_input_grid(random, 19, 768)
    steps = product(cpu, matrix)
    assert_product(whole := steps.native(x), x, matrix)
    assert_product(matrix.multiply(x), x, matrix)
    assert all(np.array_equal(steps.native(x[:rows]), whole[:rows]) for rows in (1, 3, 5))
    table = Steps(cpu, weights_of(packed={"w": matrix}), [], lambda plan: plan.embed(Linear("w", "embedding", 75, 768)))
    assert relative_error(table.native(tokens=[74, 0, 17]), matrix.decode()[[74, 0, 17]]) < 1e-6


@example(kind="composite", outputs=7, inputs=1, rows=1)
@given(
    kind=st.sampled_from(list(KINDS)), outputs=st.integers(1, 90), inputs=st.integers(1, 300), rows=st.integers(1, 18)
)
def test_any_layout_in_any_shape(cpu, kind, outputs, inputs, rows):
    random = np.random.default_rng(0)
    matrix = KINDS[kind](random, outputs, inputs)
    x = exact_inputs(random, rows, matrix)
    assert_product(product(cpu, matrix).native(x), x, matrix)


@pytest.mark.parametrize("kind", TABLES)
def test_rows_are_looked_up_as_they_decode(cpu, kind):
    matrix = TABLES[kind](np.random.default_rng(1), 37, 172)
    steps = Steps(cpu, weights_of(packed={"e": matrix}), [], lambda p: p.embed(Linear("e", "embedding", 37, 172), 1.5))
    expected = 1.5 * matrix.decode()
    assert np.abs(steps.native(tokens=list(range(37))) - expected).max() <= 1e-6 * np.abs(expected).max()


@pytest.mark.parametrize("bits", range(2, 9))
def test_every_code_at_every_place_of_a_unit(cpu, bits):
    table = np.arange(1 << bits, dtype=np.float32) - 3
    codes = (np.arange(16 << bits)[:, None] // 16 + np.arange(32)).astype(np.uint8) & (1 << bits) - 1
    scales = pack_parameters(np.ones((len(codes), 1), np.float16))
    matrix = LevelMatrix(len(codes), 32, float_grid("test", table, 32, "f16"), 1.0, pack_codes(codes, bits), scales)
    assert np.array_equal(product(cpu, matrix).native(np.eye(32, dtype=np.float32)), table[codes].T)


def test_the_lossless_kernel_reads_every_bf16_pattern(cpu):
    values = np.random.default_rng(0).permutation(1 << 16).astype(np.uint16).view(BF16).reshape(64, 1024)
    weights = weights_of(packed={"e": LosslessMatrix.of(values)})
    found = Steps(cpu, weights, [], lambda p: p.embed(Linear("e", "embedding", 64, 1024))).native(tokens=[*range(64)])
    numbers = ~np.isnan(widen(values))
    assert np.array_equal(found.view(np.uint32)[numbers], widen(values).view(np.uint32)[numbers])
    assert np.isnan(found[~numbers]).all()


@pytest.mark.parametrize("rows", [1, 3, 9])
def test_a_lossless_product_is_the_dense_one_to_the_last_bit(cpu, rows):
    random = np.random.default_rng(2)
    values, x = bf16(random, 83, 173), random.normal(size=(rows, 173)).astype(np.float32)
    assert np.array_equal(product(cpu, LosslessMatrix.of(values)).native(x), product(cpu, values).native(x))


@pytest.mark.parametrize(("bits", "wide_groups"), [(2, 0), (4, 0), (4, 1), (6, 0), (6, 3)])
def test_narrow_inputs_give_exact_integer_sums(cpu, bits, wide_groups):
    random = np.random.default_rng(bits)
    matrix = replace(random_grouped(random, 20, 96, 6, 32), input_bits=bits, wide_groups=wide_groups)
    matrix = replace(matrix, scale=1.0, scales=pack_scales(np.ones((20, 3))))
    tops = np.repeat(np.where(np.arange(3) < wide_groups, 127, (1 << bits - 1) - 1), 32)
    integers = random.integers(-tops, tops + 1, (6, 96))
    x = (integers + random.uniform(-0.4, 0.4, integers.shape)).clip(-tops, tops).astype(np.float32)
    x[:, ::32] = integers[:, ::32] = tops[::32]
    expected = integers @ matrix.decode().astype(np.int64).T
    assert np.array_equal(product(cpu, matrix).native(x), expected)
    assert np.array_equal(matrix.multiply(x), expected)


@pytest.mark.parametrize("bits", range(1, 9))
def test_bipolar_products_equal_the_sum_over_bit_planes(cpu, bits):
    """The paper's formula, with 70 inputs so that padding would show."""
    random = np.random.default_rng(bits)
    codes, odd = random.integers(1 << bits, size=(9, 70), dtype=np.uint8), bipolar_levels(bits)
    packed, ones = pack_codes(pad_columns(codes), bits), np.ones((9, 1), np.float16)
    if bits <= 4:
        matrix = GroupedMatrix(9, 70, Grid(bits, 96, tuple(map(int, odd))), 1.0, packed, pack_scales(ones), None)
    else:
        matrix = LevelMatrix(9, 70, float_grid("bipolar", odd, 96, "f16"), 1.0, packed, pack_parameters(ones))
    for input_bits in range(1, 9 if bits > 4 else 8):
        inputs = random.integers(1 << input_bits, size=70)
        inputs[0] = (1 << input_bits) - 1
        planes = [(i, j) for i in range(bits) for j in range(input_bits)]
        expected = sum(2 ** (i + j) * (70 - 2 * ((codes >> i ^ inputs >> j) & 1).sum(axis=1)) for i, j in planes)
        narrow = replace(matrix, input_bits=input_bits + 1) if bits <= 4 else matrix
        assert np.array_equal(product(cpu, narrow).native(bipolar_levels(input_bits)[inputs][None])[0], expected)


def test_matrices_of_one_step_may_differ_in_format(cpu):
    random = np.random.default_rng(3)
    matrices = {kind: KINDS[kind](random, 21, 100) for kind in ("lossless", "masked 4", "composite", "1 bit", "e8m0")}
    linears = [Linear(kind, "up", 21, 100) for kind in matrices]

    def build(plan, x):
        total, *others = plan.project(x, *linears)
        for other in others:
            total = plan.add(total, other)

    steps, x = Steps(cpu, weights_of(packed=matrices), [100], build), on_the_input_grid(random, 5, 100)
    assert relative_error(steps.native(x), x @ sum(matrix.decode() for matrix in matrices.values()).T) < 1e-5


def before_a_forbidden_page(array):
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    last_page = ctypes.c_void_p(memory.ctypes.data + pages), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access = 1
        assert ctypes.windll.kernel32.VirtualProtect(*last_page, no_access, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(*last_page, 0) == 0
    placed = memory[pages - array.nbytes : pages].view(array.dtype).reshape(array.shape)
    placed[:] = array
    return placed


@pytest.mark.parametrize("tier", supported_tiers())
def test_masks_that_ask_for_too_much_read_nothing_beyond_their_values(tier):
    random, starts = np.random.default_rng(4), np.zeros(3, np.uint64)
    few = before_a_forbidden_page(np.ones(RUN_PADDING, np.uint8))
    codes = [masked_codes(random, 40, 3000, bits) for bits in (4, 8)]
    lying = [replace(m, codes=few, starts=starts, masks=np.full_like(m.masks, 2**64 - 1)) for m in codes]
    lossless = LosslessMatrix.of(bf16(random, 40, 3000))
    lying.append(replace(lossless, lines=np.zeros_like(lossless.lines), escapes=few, starts=starts))
    for matrix in lying:
        for rows in (1, 6):
            assert np.isfinite(product(Cpu(tier, 1), matrix).native(np.ones((rows, 3000), np.float32))).all()
        with pytest.raises(ValueError, match="fewer values"):
            matrix.decode()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("archived", "composite")])
def test_damaged_arrays_are_refused_or_read_within_their_bounds(cpu, kind):
    """The sanitizers see a stray read. Only the damaged weights may change a result."""
    random = np.random.default_rng(0)
    matrix, x = KINDS[kind](random, 40, 70), np.ones((6, 70), np.float32)
    whole = product(cpu, matrix).native(x)
    first_stored = stored_order(matrix.widths)[:3] if kind == "trellis" else slice(8)
    for name, array in vars(matrix).items():
        for byte in (0, 255, random.integers(256)) if isinstance(array, np.ndarray) else ():
            damaged = array.copy()
            damaged.reshape(-1).view(np.uint8)[-damaged.nbytes // 8 :] = byte
            try:
                steps = product(cpu, replace(matrix, **{name: damaged}))
            except ValueError:
                continue
            for rows in (1, 6):
                assert np.array_equal(steps.native(x[:rows])[:, first_stored], whole[:rows, first_stored]), name
