"""Hold the settings of the rewrites, which change a whole model before its matrices are fitted.

A recipe only names its rewrite. The compressor of a kind of model applies it, or refuses it.
"""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Balance:
    """A rewrite that scales outlier input channels down and their weights up, as SmoothQuant and AWQ do."""

    is_optional: ClassVar[bool] = True  # The recipe's methods also work without it.
    balance: float = 0.25

    def __post_init__(self) -> None:
        if not 0 <= self.balance <= 0.5:
            raise ValueError(f"balance is {self.balance!r}; expected a number from 0 to 0.5")


@dataclass(frozen=True)
class Slice:
    """A rewrite that drops the weakest principal components of the residual stream, as SliceGPT does."""

    is_optional: ClassVar[bool] = False
    sparsity: float = 0.2

    def __post_init__(self) -> None:
        if not 0 <= self.sparsity < 1:
            raise ValueError(f"sparsity is {self.sparsity!r}; expected a number from 0 to below 1")


@dataclass(frozen=True)
class SortChannels:
    """A rewrite that orders each MLP's channels from least to most important, which changes no output."""

    is_optional: ClassVar[bool] = False


Rewrite = Balance | Slice | SortChannels
