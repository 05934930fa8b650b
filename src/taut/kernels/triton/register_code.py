"""Run straight-line sums of products, with an atom in each lane.

Twin: taut.potential.formulas.register_code.RegisterCode.run.
"""

import triton
import triton.language as tl

TERMS = 8  # This many terms are loaded at a time, so that their loads overlap.
ATOMS = 128


@triton.jit(do_not_specialize=["count"])
def register_code_kernel(
    values: tl.tensor,
    stride: int,
    sums: tl.tensor,
    operands: tl.tensor,
    factors: tl.tensor,
    count: int,
    TERMS: tl.constexpr,
    ATOMS: tl.constexpr,
):
    """Run the code on `values`, which is [register][atom] and padded to a multiple of ATOMS.

    `sums` lists each output register and its number of terms.
    """
    own, first = values + tl.program_id(0) * ATOMS + tl.arange(0, ATOMS), 0
    for number in range(count):
        end, total = first + tl.load(sums + 2 * number + 1), tl.zeros((TERMS, ATOMS), tl.float32)
        for start in range(first, end, TERMS):
            terms = start + tl.arange(0, TERMS)[:, None]
            left = tl.load(own[None, :] + tl.load(operands + 2 * terms, terms < end, 0) * stride)
            right = tl.load(own[None, :] + tl.load(operands + 2 * terms + 1, terms < end, 0) * stride)
            total += tl.load(factors + terms, terms < end, 0.0) * left * right
        tl.store(own + tl.load(sums + 2 * number) * stride, tl.sum(total, 0))
        tl.debug_barrier()  # Another thread may read the register next.
        first = end
