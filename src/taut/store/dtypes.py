"""Define the element types of weight files, and convert between them.

NumPy has no BF16, and importing ml_dtypes can take longer than loading a model. So such values are opaque bytes, which
NumPy refuses to cast or compute with: they pass through `widen` or not at all.
"""

from typing import Any

import numpy as np

BF16: np.dtype[Any] = np.dtype("V2")
FLOATS = (BF16, np.float16, np.float32, np.float64)
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": BF16,
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BF16 else str(dtype)


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def same_bits(left: np.ndarray, right: np.ndarray) -> bool:
    return (left.dtype, left.shape) == (right.dtype, right.shape) and np.array_equal(raw_bytes(left), raw_bytes(right))


def widen(array: np.ndarray) -> np.ndarray:
    """Return a contiguous float32 copy."""
    if array.dtype != BF16:
        return array.astype(np.float32, order="C")
    return np.asarray(np.left_shift(array.view(np.uint16), 16, dtype=np.uint32, order="C").view(np.float32))


def to_bf16(array: np.ndarray) -> np.ndarray:
    """Convert to BF16, rounding finite values to nearest even."""
    bits = array.astype(np.float32).view(np.uint32)
    return np.asarray(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(BF16))


def narrow(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    return to_bf16(array) if dtype == BF16 else array.astype(dtype, copy=False)
