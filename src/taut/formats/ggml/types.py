"""List ggml's tensor types. The gguf package is slow to import, and lacks the newest of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GgmlType:
    number: int
    name: str
    block: int  # This many consecutive weights of a row are stored together.
    block_bytes: int
    holds_weights: bool = True  # The others hold integers, or ggml's own activations.
    grows: bool = False  # No layout has this type's size, so its values are kept in a larger one.

    def row_bytes(self, inputs: int) -> int:
        return inputs // self.block * self.block_bytes

    @property
    def bits(self) -> float:
        """Return the bits that a file spends on each weight."""
        return 8 * self.block_bytes / self.block


_ALL = (
    GgmlType(0, "F32", 1, 4),
    GgmlType(1, "F16", 1, 2),
    GgmlType(2, "Q4_0", 32, 18),
    GgmlType(3, "Q4_1", 32, 20),
    GgmlType(6, "Q5_0", 32, 22),
    GgmlType(7, "Q5_1", 32, 24),
    GgmlType(8, "Q8_0", 32, 34),
    GgmlType(9, "Q8_1", 32, 36, holds_weights=False),
    GgmlType(10, "Q2_K", 256, 84),
    GgmlType(11, "Q3_K", 256, 110),
    GgmlType(12, "Q4_K", 256, 144),
    GgmlType(13, "Q5_K", 256, 176),
    GgmlType(14, "Q6_K", 256, 210),
    GgmlType(15, "Q8_K", 256, 292, holds_weights=False),
    GgmlType(16, "IQ2_XXS", 256, 66, grows=True),
    GgmlType(17, "IQ2_XS", 256, 74, grows=True),
    GgmlType(18, "IQ3_XXS", 256, 98, grows=True),
    GgmlType(19, "IQ1_S", 256, 50, grows=True),
    GgmlType(20, "IQ4_NL", 32, 18),
    GgmlType(21, "IQ3_S", 256, 110, grows=True),
    GgmlType(22, "IQ2_S", 256, 82, grows=True),
    GgmlType(23, "IQ4_XS", 256, 136),
    GgmlType(24, "I8", 1, 1, holds_weights=False),
    GgmlType(25, "I16", 1, 2, holds_weights=False),
    GgmlType(26, "I32", 1, 4, holds_weights=False),
    GgmlType(27, "I64", 1, 8, holds_weights=False),
    GgmlType(28, "F64", 1, 8),
    GgmlType(29, "IQ1_M", 256, 56, grows=True),
    GgmlType(30, "BF16", 1, 2),
    GgmlType(34, "TQ1_0", 256, 54, grows=True),
    GgmlType(35, "TQ2_0", 256, 66),
    GgmlType(39, "MXFP4", 32, 17),
    GgmlType(40, "NVFP4", 64, 36, grows=True),
    GgmlType(41, "Q1_0", 128, 18),
    GgmlType(42, "Q2_0", 64, 18),
    GgmlType(43, "F8_E4M3", 1, 1),
)
GGML_TYPES = {kind.number: kind for kind in _ALL}
GGML_NAMES = {kind.name: kind for kind in _ALL}
