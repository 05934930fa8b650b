"""Read and show sizes as people write them, such as 92MB."""

import math
import re
from fractions import Fraction

from taut.errors import InputError, check_integer

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_size(size: object) -> int:
    if not isinstance(size, str):
        check_integer("size", size, 1, 2**60)
        return int(size)  # type: ignore[call-overload,no-any-return]
    found = re.fullmatch(r"\s*(\d{1,18}\.?\d{0,18}|\.\d{1,18})\s*(|[kmgt]i?)(b?)\s*", size.lower(), re.ASCII)
    if not found or not (found[2] or found[3]):
        raise InputError(f"The size is {size!r:.60}; expected a number and a unit, like 92MB, 1.5GB or 800MiB.")
    return math.floor(Fraction(found[1]) * _UNITS[found[2]])


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.{0 if size >= 1e7 else 1}f} MB"
