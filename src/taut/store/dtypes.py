"""Define the element types of weight files, and convert between them.

NumPy has no BF16, and importing ml_dtypes can take longer than loading a model. So such values are opaque bytes, which
NumPy refuses to cast or compute with: they pass through `widen` or not at all.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from taut.system.memory import page_out_array

BF16: np.dtype[Any] = np.dtype("V2")
# The 8-bit floats are opaque too. Only a quantized checkpoint has them, with scales that give them their meaning.
E4M3, E5M2, E8M0 = (np.dtype([(name, "V1")]) for name in ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"))
FLOATS = (BF16, np.float16, np.float32, np.float64)
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": BF16,
    **{"F8_E4M3": E4M3, "F8_E5M2": E5M2, "F8_E8M0": E8M0},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
_RUN_BYTES = 1 << 24


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BF16 else dtype.names[0] if dtype.names else str(dtype)


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def byte_runs(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the array's bytes a run at a time. If they are mapped from a file, each run is paged out after its turn."""
    data = raw_bytes(array)
    for start in range(0, len(data), _RUN_BYTES):
        yield data[start : start + _RUN_BYTES]
        page_out_array(data[start : start + _RUN_BYTES])


def same_bits(left: np.ndarray, right: np.ndarray) -> bool:
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    return all(map(np.array_equal, byte_runs(left), byte_runs(right)))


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
