import re
from functools import partial

import numpy as np
import packed
import pytest
import triton
from gpu_checks import ALIGNED_CHECKS, CHECKS, MATRICES, Comparison, check_attention
from hypothesis import given
from hypothesis import strategies as st
from steps import product
from triton.runtime import interpreter

import taut
from taut.fit.trellis_tables import GRIDS
from taut.formats.dense import DenseMatrix
from taut.formats.trellis import WIDTHS
from taut.graph.attention import Heads
from taut.kernels.triton import first_use, matrix, trellis
from taut.kernels.triton.products import table_assembly
from taut.kernels.triton.repacking import repack
from taut.kernels.triton.trellis_assembly import quad_assemblies

# Alignment changes only what the compiler makes of a kernel.
RUNNABLE = CHECKS if triton.knobs.runtime.interpret else CHECKS | ALIGNED_CHECKS


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_kernel_matches_its_twin(gpu, name):
    errors = [(comparison.error, comparison.limit(gpu)) for comparison in RUNNABLE[name](gpu)]
    assert errors
    assert all(error <= limit for error, limit in errors), errors


@pytest.fixture
def tensor_cores(gpu, monkeypatch):
    """The GPU, with the interpreter made to truncate the operands of a TF32 product as the hardware does."""
    multiply = interpreter.InterpreterBuilder.create_dot

    def truncated(operand):
        return interpreter.TensorHandle((operand.data.view(np.int32) & -0x2000).view(np.float32), operand.dtype)

    def multiply_truncated(self, a, b, total, precision, *rest):
        if a.data.dtype == np.float32 and precision.name == "TF32":
            a, b = truncated(a), truncated(b)
        return multiply(self, a, b, total, precision, *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", multiply_truncated)
    gpu.launcher.uses_tf32 = True
    return gpu


def check_dense_product(gpu, make):
    random = np.random.default_rng(0)
    matrix, x = make(random, 75, 200), random.normal(size=(16, 200)).astype(np.float32)
    yield Comparison(product(gpu, matrix).native(x), matrix.multiply(x))


TF32_CHECKS = {
    **{name: partial(check_dense_product, make=MATRICES[name]) for name in ("fp16", "fp32")},
    **{
        f"heads of {size}": partial(check_attention, heads=Heads(1, 1, size), rotary=0, window=None, encoding="f16")
        for size in (64, 256)
    },
}


@pytest.mark.parametrize("name", TF32_CHECKS)
def test_tf32_operands_are_rounded_so_that_results_do_not_shrink(tensor_cores, name):
    """Truncating one operand takes away 3.5e-4 of it on average."""
    (comparison,) = TF32_CHECKS[name](tensor_cores)
    found, expected = (np.asarray(each, np.float64).ravel() for each in comparison[:2])
    assert abs(found @ expected / (expected @ expected) - 1) < 4e-5
    assert comparison.error < 1e-3


def test_rounding_to_tf32_keeps_what_is_not_finite(tensor_cores):
    x = np.ones((3, 40), np.float32)
    x[0, 0], x[1, 0] = np.int32(0x7FFFFFFF).view(np.float32), np.inf  # The NaN that a GPU makes.
    found = product(tensor_cores, np.ones((2, 40), np.float32)).native(x)
    np.testing.assert_array_equal(found[:, 0], [np.nan, np.inf, 40])


def permute_bytes(low, high, selector):
    """PTX's prmt in its default mode: a nibble's top bit asks for the byte's sign."""
    picked = [((high << 32 | low) >> 8 * (selector >> 4 * at & 7) & 255, selector >> 4 * at & 8) for at in range(4)]
    return sum(((byte >> 7) * 255 if sign else byte) << 8 * at for at, (byte, sign) in enumerate(picked))


PTX = {
    "mov": int,
    "shl": int.__lshift__,
    "shr": int.__rshift__,
    "and": int.__and__,
    "or": int.__or__,
    "xor": int.__xor__,
    "add": int.__add__,
    "prmt": permute_bytes,
}


def run_assembly(text, *inputs):
    """The interpreter runs no assembly, so this follows it by PTX's manual. Each input is four bytes."""
    registers = {f"${number}": int.from_bytes(data, "little") for number, data in enumerate(inputs, 1)}
    for line in re.findall(r"(?<![.\w])\w+\.[bu]32 [^;]+", text):
        operation, _, target, *operands = re.split(r"[., ]+", line)
        registers[target] = PTX[operation](*(registers[x] if x in registers else int(x, 0) for x in operands)) % 2**32
    return np.frombuffer(registers["$0"].to_bytes(4, "little"), np.int8).tolist()


@given(
    st.lists(st.integers(-64, 63), min_size=16, max_size=16), st.binary(min_size=4, max_size=4), st.sampled_from([0, 4])
)
def test_the_assembly_looks_up_levels(table, data, shift):
    assert run_assembly(table_assembly(tuple(table), shift), data) == [table[byte >> shift & 15] for byte in data]


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("tables", ["fitted", "extreme"])
def test_the_assembly_decodes_trellis_codes(bits, tables):
    (band,) = packed.trellis(np.random.default_rng(bits), 16, 32, [bits]).bands
    grid, lines = GRIDS[bits] if tables == "fitted" else band.grid, band.codes[0, 0]
    following = np.roll(lines[0].reshape(4, 16), -2, axis=1).ravel()
    words = np.vstack([lines, following]).reshape(-1, 16, 4).swapaxes(0, 1)
    found = [[run_assembly(text, *map(bytes, own)) for text in quad_assemblies(grid)] for own in words]
    np.testing.assert_array_equal(np.reshape(found, (16, 32)), grid.levels_of(band.codes))


@pytest.mark.parametrize("module", [matrix, trellis])
def test_the_check_on_first_use_finds_a_wrong_or_broken_kernel(gpu, monkeypatch, module):
    check_trellis = partial(first_use.check_trellis_codes.__wrapped__, grids=(GRIDS[4],))
    check = partial(check_trellis if module is trellis else first_use.check_plain_codes, gpu.launcher)
    check()
    monkeypatch.setattr(module, "transform", lambda launcher, x, *_: x)
    with pytest.raises(taut.TautError, match=r"off by .* from its twin"):
        check()
    monkeypatch.setattr(module, "transform", None)
    with pytest.raises(taut.TautError, match=r"cannot run \(TypeError"):
        check()


def test_a_format_without_a_repacker_is_refused_even_if_its_base_class_has_one():
    class Future(DenseMatrix):
        label = "future"

    with pytest.raises(taut.ModelError, match="no GPU kernel for future weights"):
        repack(Future.of(np.ones((2, 2), np.float32)))
