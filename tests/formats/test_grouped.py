import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from taut.formats.grouped import Grid
from taut.formats.tiles import pack_codes, unpack_codes
from taut.formats.transform import Transform, hadamard


@given(bits=st.integers(2, 8), outputs=st.integers(1, 40), units=st.integers(1, 5))
def test_codes_survive_packing_and_take_exactly_their_bits(bits, outputs, units):
    codes = np.random.default_rng(0).integers(1 << bits, size=(outputs, 32 * units), dtype=np.uint8)
    packed = pack_codes(codes, bits)
    assert packed.nbytes * 8 == -(-outputs // 16) * 16 * 32 * units * bits
    assert np.array_equal(unpack_codes(packed)[:outputs], codes)


@pytest.mark.parametrize("bits", range(2, 9))
def test_bits_lie_where_the_format_page_says(bits):
    codes = np.random.default_rng(bits).integers(1 << bits, size=(32, 64), dtype=np.uint8)
    packed = pack_codes(codes, bits)
    for (output, column), code in np.ndenumerate(codes):
        quad, byte, found, below = column % 32 // 4, 4 * (output % 16) + column % 4, 0, 0
        for width in (width for width in (8, 4, 2, 1) if bits & width):
            line, shift = divmod(quad * width, 8)
            found |= (int(packed[output // 16, column // 32, below + line, byte]) >> shift) % 2**width << below
            below += width
        assert found == code


def test_hadamard_blocks_fall_in_powers_of_two():
    blocks = [scipy.linalg.hadamard(size) / np.sqrt(size) for size in (128, 128, 64, 32)]
    np.testing.assert_allclose(
        hadamard(np.eye(352, dtype=np.float32), 128), scipy.linalg.block_diag(*blocks), atol=1e-7
    )


@given(inputs=st.integers(1, 300), block=st.sampled_from([32, 128, 1024]))
def test_a_transform_leaves_the_product_unchanged(inputs, block):
    random = np.random.default_rng(inputs)
    transform = Transform(random.choice([-3, 0.5, 1], inputs).astype(np.float32), block)
    weights, x = random.normal(size=(2, 5, inputs)).astype(np.float32)
    folded = Transform(1 / transform.channel_scales, block).apply(weights)
    np.testing.assert_allclose(transform.apply(x) @ folded.T, x @ weights.T, atol=2e-4)
    np.testing.assert_allclose(transform.unfold(folded), weights, atol=2e-5)


@pytest.mark.parametrize("grid", [(0, 32, (0,)), (9, 32), (8, 48), (8, 512), (2, 32, (0, 1)), (2, 32, (0, 1, 2, 64))])
def test_impossible_grids(grid):
    with pytest.raises(ValueError, match=r"groups|table"):
        Grid(*grid)
