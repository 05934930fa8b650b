"""GGUF's block types against the gguf package's dequantizer, and on the kernels."""

import subprocess
import sys
import tracemalloc
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from ggml_blocks import BLOCK_TYPES, random_rows, reference_weights
from packed import weights_of
from steps import Steps, product
from tiny import relative_error

from taut.formats.ggml.repack import mxfp4_matrix, to_matrix, to_rows, type_of
from taut.formats.ggml.types import GGML_NAMES, GGML_TYPES
from taut.formats.grouped import GroupedMatrix, round_inputs
from taut.formats.subblocks import run_peaks
from taut.formats.tiles import pack_codes
from taut.graph.values import Linear
from taut.kernels.cpu import choose_cpu
from taut.kernels.program import matrix_record
from taut.lm.exchange.gguf_blocks import encode, kind_of

SAME_SIZE = [name for name in BLOCK_TYPES if not GGML_NAMES[name].grows]


def test_the_table_of_types_agrees_with_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        ours = GGML_TYPES[kind]
        assert ours.name == kind.name
        assert (ours.block, ours.block_bytes) == sizes or kind.name == "Q8_1"  # The package has its former size.


def test_only_the_code_books_import_the_gguf_package():
    program = "import sys, taut.formats.ggml.repack; sys.exit('gguf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("extreme", [False, True])
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_every_value_is_kept(name, extreme):
    rows = random_rows(np.random.default_rng(0), name, 37, 768, extreme)
    matrix = to_matrix(GGML_NAMES[name], rows)
    assert isinstance(matrix, GroupedMatrix)
    assert np.array_equal(matrix.decode(), reference_weights(name, rows))


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_only_the_types_that_say_so_grow(name):
    rows = random_rows(np.random.default_rng(0), name, 16, 256)
    assert (to_matrix(GGML_NAMES[name], rows).nbytes > 1.04 * rows.nbytes) == GGML_NAMES[name].grows


@pytest.mark.parametrize("name", SAME_SIZE)
def test_a_repacked_matrix_exports_to_the_same_bytes(name):
    kind, rows = GGML_NAMES[name], random_rows(np.random.default_rng(1), name, 21, 512, extreme=True)
    matrix = to_matrix(kind, rows)
    assert type_of(matrix) is kind
    assert np.array_equal(to_rows(kind, matrix), rows)
    if name in gguf.GGMLQuantizationType.__members__:
        assert np.array_equal(encode(matrix, kind_of(matrix)), rows)


@pytest.mark.parametrize(("name", "step"), [("Q4_K", 64), ("Q4_K", -1), ("Q3_K", 32), ("IQ4_XS", -33), ("MXFP4", 0)])
def test_scales_that_a_type_cannot_hold_are_not_exported_as_it(name, step):
    matrix = to_matrix(GGML_NAMES[name], random_rows(np.random.default_rng(0), name, 16, 256))
    assert kind_of(replace(matrix, scales=np.full_like(matrix.scales, step))) is None


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_products_and_look_ups_on_the_kernels(cpu, name):
    random = np.random.default_rng(2)
    kind = GGML_NAMES[name]  # The longer rows have more offsets than a panel holds.
    matrix = to_matrix(kind, random_rows(random, name, 83, kind.block + (2048 if name in ("Q2_K", "Q4_1") else 256)))
    steps, x = product(cpu, matrix), random.standard_t(4, (19, matrix.inputs)).astype(np.float32)
    assert relative_error(whole := steps.native(x), matrix.multiply(x)) < 1e-5
    for rows in (1, 2, 3, 4, 5, 7, 11):
        assert np.array_equal(steps.native(x[:rows]), whole[:rows]), "a row depends on the rows beside it"
    embedding = Linear("w", "embedding", 83, matrix.inputs)
    table = Steps(cpu, weights_of(packed={"w": matrix}), [], lambda plan: plan.embed(embedding))
    assert np.array_equal(table.native(tokens=[82, 0, 25]), matrix.decode()[[82, 0, 25]])


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_no_sum_saturates_on_the_largest_weights_and_inputs(cpu, name):
    """Each row of weights repeats one code. The inputs have one sign, and some round up at every place of a run."""
    random = np.random.default_rng(3)
    matrix = to_matrix(GGML_NAMES[name], random_rows(random, name, 256, 256))
    codes = np.repeat(np.arange(256, dtype=np.uint8)[:, None] & (1 << matrix.grid.bits) - 1, 256, axis=1)
    matrix = replace(matrix, codes=pack_codes(codes, matrix.grid.bits))
    rounding_up = np.resize(np.repeat([15.51] * 7 + [18.43], 2).reshape(4, 2, 2).transpose(0, 2, 1), 256)
    x = np.float32([np.ones(256), rounding_up, np.resize([1, 1, 0, 0] + [0] * 28, 256)])
    for rows in (x, -x, np.vstack([x, -x])):
        assert relative_error(product(cpu, matrix).native(rows), matrix.multiply(rows)) < 1e-5


def test_rounding_for_a_wide_table_bounds_each_run_and_beats_one_scale_for_a_super_block():
    random = np.random.default_rng(0)
    matrix = to_matrix(GGML_NAMES["IQ4_XS"], random_rows(random, "IQ4_XS", 1, 256))
    x = random.standard_t(2, (64, 256)).astype(np.float32)
    rounded = matrix.rounded_inputs(x)
    steps = run_peaks(x.reshape(-1, 32)) / 127
    assert (run_peaks(np.rint(rounded.reshape(-1, 32) / steps[:, None])) <= 131).all()
    assert np.linalg.norm(rounded - x) < np.linalg.norm(round_inputs(x, 256) - x)


@pytest.mark.parametrize("name", ["IQ4_XS", "Q6_K"])
def test_an_input_that_is_nan_reaches_the_output(cpu, name):
    matrix = to_matrix(GGML_NAMES[name], random_rows(np.random.default_rng(0), name, 16, 256))
    x = np.ones((6, 256), np.float32)
    x[2, 77] = np.nan
    assert np.isnan(product(cpu, matrix).native(x)).all(axis=1).tolist() == [row == 2 for row in range(6)]


@pytest.mark.parametrize(
    ("name", "numbers", "names"),
    [
        ("Q6_K", {"bits": 5}, {}),
        ("Q6_K", {"group": 32}, {}),
        ("Q6_K", {}, {"scaling": "nibbles"}),
        ("NVFP4", {"inputs": 240}, {}),
        ("IQ4_NL", {"group": 16}, {}),
        ("IQ4_NL", {"bits": 3}, {}),
        ("Q4_0", {"group": 16}, {}),
    ],
)
def test_native_code_refuses_a_record_that_disagrees_with_its_arrays(name, numbers, names):
    cpu = choose_cpu()  # An emulator reads a program only when it runs.
    record = matrix_record(to_matrix(GGML_NAMES[name], random_rows(np.random.default_rng(0), name, 16, 256)))
    cpu.compile([record])
    with pytest.raises(ValueError, match=r"bits|codes|group|coarse_offsets"):
        cpu.compile([replace(record, numbers=record.numbers | numbers, names=record.names | names)])


@pytest.mark.parametrize("name", [*BLOCK_TYPES, "F8_E4M3"])
def test_a_scale_that_is_not_a_number_is_refused(name):
    kind = GGML_NAMES[name]
    with pytest.raises(ValueError, match="NaN"):
        to_matrix(kind, np.full((3, kind.row_bytes(256)), 255, np.uint8))


@pytest.mark.parametrize(("name", "at"), [("Q4_0", 0), ("Q4_1", 2), ("Q4_K", 2), ("Q2_K", 82)])
def test_one_infinite_scale_or_offset_is_refused(name, at):
    rows = random_rows(np.random.default_rng(0), name, 40, 256)
    rows[-1, at : at + 2] = np.float16([-np.inf]).view(np.uint8)
    with pytest.raises(ValueError, match="infinite"):
        to_matrix(GGML_NAMES[name], rows)


@pytest.mark.parametrize(("name", "shape"), [("I32", (2, 8)), ("Q8_K", (2, 292)), ("Q4_0", (2, 20)), ("Q4_0", (0, 18))])
def test_what_is_no_matrix_is_refused(name, shape):
    with pytest.raises(ValueError, match=r"holds no weights|in blocks of 18"):
        to_matrix(GGML_NAMES[name], np.zeros(shape, np.uint8))


def test_eight_bit_floats_are_kept():
    codes = np.resize(np.uint8([code for code in range(256) if code & 127 != 127]), (7, 45))
    expected = torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy()
    assert np.array_equal(to_matrix(GGML_NAMES["F8_E4M3"], codes).decode(), expected)


def test_mxfp4_from_codes_and_exponents():
    random = np.random.default_rng(0)
    codes, exponents = random.integers(16, size=(5, 64), dtype=np.uint8), np.resize(np.uint8([0, 1, 127, 252]), (5, 2))
    levels = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    expected = levels[codes] * np.repeat(2.0 ** (exponents - 127.0), 32, axis=1)
    assert np.array_equal(mxfp4_matrix(codes, exponents).decode(), expected)


def test_a_large_tensor_is_repacked_in_slabs():
    rows = np.tile(random_rows(np.random.default_rng(0), "Q4_K", 27, 2048), (300, 1))
    tracemalloc.start()
    matrix = to_matrix(GGML_NAMES["Q4_K"], rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix.nbytes + 4e6
    assert np.array_equal(to_rows(GGML_NAMES["Q4_K"], matrix), rows)
