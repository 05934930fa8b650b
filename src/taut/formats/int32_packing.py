"""Pack small integers into int32 words, from the low bits up, as GPTQ, AWQ and compressed-tensors do."""

import numpy as np


def word_count(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack_words(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Unpack the first `count` integers of each row. A number may lie across two words."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        parts = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(parts, axis=-1).reshape(len(data), -1)[:, :count]
    stream = np.unpackbits(data, axis=1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(len(data), count, bits), axis=2, bitorder="little")[..., 0]


def pack_words(codes: np.ndarray, bits: int) -> np.ndarray:
    stream = np.unpackbits(codes[..., None], axis=2, count=bits, bitorder="little").reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32)
