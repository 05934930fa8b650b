"""Describe number formats as tables that give the value of each code."""

from statistics import NormalDist

import numpy as np

IQ4_NL_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def small_float_levels(exponent_bits: int, mantissa_bits: int) -> np.ndarray:
    """Return the values of a float with its sign in the top bit, the usual bias, subnormals and only finite codes."""
    exponent, mantissa = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    sizes = np.ldexp((exponent > 0) + mantissa / (1 << mantissa_bits), np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def ocp_float_levels(exponent_bits: int, mantissa_bits: int) -> np.ndarray:
    """Return a small float's values, with zero for the codes that E4M3 and E5M2 reserve for NaN and infinity."""
    levels = small_float_levels(exponent_bits, mantissa_bits)
    largest = {(4, 3): 448, (5, 2): 57344}.get((exponent_bits, mantissa_bits), np.inf)
    return np.where(np.abs(levels) <= largest, levels, np.float32(0))


def posit_levels(bits: int, exponent_bits: int) -> np.ndarray:
    """Return the values of a posit. The code for "not a real" reads as zero."""

    def size(code: int) -> float:
        digits = f"{code:0{bits - 1}b}"
        run = len(digits) - len(digits.lstrip(digits[0]))
        regime, rest = run - 1 if digits[0] == "1" else -run, digits[run + 1 :].ljust(exponent_bits, "0")
        exponent, fraction = int("0" + rest[:exponent_bits], 2), rest[exponent_bits:]
        return float(2.0 ** ((regime << exponent_bits) + exponent) * int("1" + fraction, 2) / 2 ** len(fraction))

    sizes = [size(code) for code in range(1, 1 << bits - 1)]
    return np.array([0, *sizes, 0, *(-size for size in reversed(sizes))], np.float32)


def nf4_levels() -> np.ndarray:
    """Return NF4's quantiles of a normal distribution: 7 below zero and 8 above."""
    above, below = ([*map(NormalDist().inv_cdf, np.linspace(0.9677083, 0.5, count))] for count in (9, 8))
    return np.array([-level for level in below[:-1]] + above[::-1], np.float32) / np.float32(above[0])


def bipolar_levels(bits: int) -> np.ndarray:
    """Return the odd integers that result when every bit stands for plus or minus its power of two."""
    return (2 * np.arange(1 << bits) - ((1 << bits) - 1)).astype(np.float32)


def signed_levels(bits: int) -> np.ndarray:
    """Return two's complement values, made symmetric: the most negative code reads as zero."""
    half = 1 << bits - 1
    return np.array([*range(half), 0, *range(1 - half, 0)], np.float32)
