import re

import numpy as np
import pytest
from gpu_checks import CHECKS
from hypothesis import given
from hypothesis import strategies as st

import taut
from taut.kernels.triton import gpu as gpu_module
from taut.kernels.triton import matrix
from taut.kernels.triton.products import table_assembly


@pytest.mark.parametrize("name", CHECKS)
def test_a_kernel_matches_its_twin(gpu, name):
    errors = [(comparison.error, comparison.limit(gpu)) for comparison in CHECKS[name](gpu)]
    assert errors
    assert all(error <= limit for error, limit in errors), errors


def permute_bytes(low, high, selector):
    """PTX's prmt in its default mode: a nibble's top bit asks for the byte's sign."""
    picked = [((high << 32 | low) >> 8 * (selector >> 4 * at & 7) & 255, selector >> 4 * at & 8) for at in range(4)]
    return sum(((byte >> 7) * 255 if sign else byte) << 8 * at for at, (byte, sign) in enumerate(picked))


@given(
    st.lists(st.integers(-64, 63), min_size=16, max_size=16), st.binary(min_size=4, max_size=4), st.sampled_from([0, 4])
)
def test_the_assembly_looks_up_levels(table, data, shift):
    """The interpreter runs no assembly, so this follows it by PTX's manual."""
    meanings = {"shr": int.__rshift__, "and": int.__and__, "or": int.__or__, "prmt": permute_bytes}
    registers = {"$1": int.from_bytes(data, "little")}
    for line in table_assembly(tuple(table), shift).split("; ")[1:-1]:
        operation, _, target, *operands = re.split(r"[., ]+", line)
        registers[target] = meanings[operation](*(registers[x] if x in registers else int(x, 0) for x in operands))
    found = np.frombuffer(registers["$0"].to_bytes(4, "little"), np.int8)
    assert found.tolist() == [table[byte >> shift & 15] for byte in data]


def test_the_check_on_first_use_finds_a_wrong_or_broken_kernel(gpu, monkeypatch):
    gpu_module.check_kernels(gpu.launcher)
    monkeypatch.setattr(matrix, "transform", lambda launcher, x, *_: x)
    with pytest.raises(taut.TautError, match=r"off by .* from its twin"):
        gpu_module.check_kernels(gpu.launcher)
    monkeypatch.setattr(matrix, "transform", None)
    with pytest.raises(taut.TautError, match=r"cannot run \(TypeError"):
        gpu_module.check_kernels(gpu.launcher)
