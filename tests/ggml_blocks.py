"""Random blocks of each of GGUF's types, and their values by a decoder that is not taut's."""

import gguf
import numpy as np

from taut.formats.ggml.types import GGML_NAMES

BLOCK_TYPES = [name for name, kind in GGML_NAMES.items() if kind.block > 1 and kind.holds_weights]
# These are the bytes at which a block's fp16 numbers start, where that is not 0 alone.
_HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)}
_HALVES |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))


def random_rows(random, name, outputs, inputs, extreme=False):
    """Any bytes with finite scales. Extreme ones run from zero and the subnormals to the largest."""
    kind = GGML_NAMES[name]
    blocks = random.integers(256, size=(outputs * inputs // kind.block, kind.block_bytes), dtype=np.uint8)

    def halves():
        sizes = [0, 1, 0x3FF, 0x400, 0x3555, 0x7BFF] if extreme else np.arange(0x1000, 0x2000)
        return (random.choice(sizes, len(blocks)) | random.choice([0, 0x8000], len(blocks))).astype(np.uint16)[:, None]

    if name == "MXFP4":
        blocks[:, 0] = random.choice([0, 1, 2, 127, 252] if extreme else range(118, 124), len(blocks))
    elif name == "NVFP4":
        blocks[:, :4] = random.choice(range(127) if extreme else range(8, 40), (len(blocks), 4))
    elif name == "IQ1_M":
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (halves() >> np.arange(0, 16, 4) & 15) << 4
    else:
        for at in _HALVES.get(name, (0,)):
            blocks[:, at : at + 2] = halves().view(np.uint8)
    return blocks.reshape(outputs, -1)


def reference_weights(name, rows):
    if name not in ("Q1_0", "Q2_0"):
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    blocks = rows.reshape(-1, 18)  # The package does not decode these two.
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (levels * blocks[:, :2].view(np.float16)).reshape(len(rows), -1)
