"""Read the types whose blocks hold indices into a code book, or base-3 digits, and give each weight a code of its own.

The code books come from the gguf package. Every level is an integer once its type's own factor is taken out.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from taut.formats.ggml.fields import Fields, Piece

_IQ1_LEVELS = (-7, 1, 9, 0, -9, -1, 7, 0)  # These are eighths. Each 8 weights are -1, 0 or 1, moved up or down by one.


@functools.cache
def _book_class(name: str) -> Any:
    from gguf import quants

    return getattr(quants, name)


def book_levels(name: str) -> tuple[int, ...]:
    """Return the table of a type's codes. Their top bit is the sign, or for IQ1 the direction of the move."""
    if name.startswith("IQ1"):
        return _IQ1_LEVELS
    sizes = _book_class(name).grid_map
    sizes = (*sizes, *[0] * (-len(sizes) % 4))
    return (*sizes, *(-size for size in sizes))


@functools.cache
def _book(name: str) -> np.ndarray:
    """Return an integer for each entry, whose bytes are the codes of its 4 or 8 weights."""
    source = _book_class(name)
    source.init_grid()
    codes = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape)).astype(np.uint8)
    return np.asarray(codes.view(f"u{codes.shape[1]}").ravel())


def _codes(name: str, indices: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Look up the entries, and set the top bit of each code from a byte of signs for each 8 weights."""
    codes = _book(name).take(indices).reshape(len(indices), -1).view(np.uint8)
    return np.asarray(codes | np.unpackbits(signs, axis=1, bitorder="little") * np.uint8(len(book_levels(name)) // 2))


def _with_parity(seven: np.ndarray) -> np.ndarray:
    """Add the eighth sign, which makes the number of negative weights even."""
    signs = seven.astype(np.uint8) & 127
    return np.asarray(signs | np.bitwise_count(signs) << 7)


def _split(words: np.ndarray, width: int) -> np.ndarray:
    """Cut four numbers from the low end of each word."""
    parts = words[..., None] >> width * np.arange(4, dtype=words.dtype) & (1 << width) - 1
    return np.asarray(parts.reshape(len(words), -1))


def _bits(blocks: np.ndarray, start: int, size: int, width: int = 8) -> np.ndarray:
    return Piece("", start, size, width, run=1).read(blocks)


def _indices(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.asarray(low | high.astype(np.uint16) << 8)


def _fields(codes: np.ndarray, steps: np.ndarray, scales: np.ndarray) -> Fields:
    """Gather the fields of a type whose steps are odd."""
    return {"codes": codes, "steps": (2 * steps + 1).astype(np.uint8), "scales": scales}


def _iq2_xxs(blocks: np.ndarray) -> Fields:
    words = _bits(blocks, 2, 64).view(np.uint32)
    indices, rest = words[:, ::2].copy().view(np.uint8), words[:, 1::2]
    return _fields(_codes("IQ2_XXS", indices, _with_parity(_split(rest, 7))), rest >> 28, _bits(blocks, 0, 2))


def _iq2_xs(blocks: np.ndarray) -> Fields:
    words = _bits(blocks, 2, 64).view(np.uint16)
    codes = _codes("IQ2_XS", words & 511, _with_parity(words >> 9))
    return _fields(codes, _bits(blocks, 66, 8, 4), _bits(blocks, 0, 2))


def _iq2_s(blocks: np.ndarray) -> Fields:
    codes = _codes("IQ2_S", _indices(blocks[:, 2:34], _bits(blocks, 66, 8, 2)), blocks[:, 34:66])
    return _fields(codes, _bits(blocks, 74, 8, 4), _bits(blocks, 0, 2))


def _iq3_xxs(blocks: np.ndarray) -> Fields:
    rest = _bits(blocks, 66, 32).view(np.uint32)
    return _fields(_codes("IQ3_XXS", blocks[:, 2:66], _with_parity(_split(rest, 7))), rest >> 28, _bits(blocks, 0, 2))


def _iq3_s(blocks: np.ndarray) -> Fields:
    codes = _codes("IQ3_S", _indices(blocks[:, 2:66], _bits(blocks, 66, 8, 1)), blocks[:, 74:106])
    return _fields(codes, _bits(blocks, 106, 4, 4), _bits(blocks, 0, 2))


def _iq1_s(blocks: np.ndarray) -> Fields:
    rest = _bits(blocks, 34, 16).view(np.uint16)
    moves = np.repeat((rest >> 15).astype(np.uint8) * np.uint8(255), 4, axis=1)
    codes = _codes("IQ1_S", _indices(blocks[:, 2:34], _split(rest, 3)), moves)
    return _fields(codes, rest >> 12 & 7, _bits(blocks, 0, 2))


def _iq1_m(blocks: np.ndarray) -> Fields:
    high, rest = _bits(blocks, 32, 16, 4), _bits(blocks, 48, 8).view(np.uint16)
    codes = _codes("IQ1_S", _indices(blocks[:, :32], high & 7), (high >> 3) * np.uint8(255))
    nibbles = (rest >> 12).astype(np.uint8)  # The scale lies in the bits that the steps leave over.
    return _fields(codes, _split(rest, 3), nibbles[:, ::2] | nibbles[:, 1::2] << 4)


def _tq1_0(blocks: np.ndarray) -> Fields:
    """Read bytes that are fractions of 256, whose leading digits in base 3 are codes."""
    runs = (blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)
    fractions = np.hstack([stored * np.uint8(3**digit) for stored, digits in runs for digit in range(digits)])
    return {"codes": (fractions > 85).view(np.uint8) + (fractions > 170), "scales": _bits(blocks, 52, 2)}


BOOK_READERS: dict[str, Callable[[np.ndarray], Fields]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "TQ1_0": _tq1_0,
}
