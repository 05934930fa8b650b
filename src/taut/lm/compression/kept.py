"""Decide which matrices of a quantized source `compress` keeps bit for bit, so that none is rounded twice.

Those in FP8 or Q8_0 count as originals, since they lose far less than any recipe, and some models are published no
other way. A recipe or a budget applies to them, and to the matrices that are not quantized.
"""

import copy
import warnings
from dataclasses import fields

import numpy as np

from taut.errors import ModelError, TautWarning
from taut.formats.matrix import Matrix
from taut.lm.models.source import Source


def kept_outlines(source: Source) -> dict[str, Matrix]:
    """Read and check each quantized matrix. Return those that are kept, with their shapes but not their values."""
    outlines, weights = {}, source.weights
    for name, linear in source.plan.linears().items():
        if name in weights.packed:
            matrix = weights.matrix(linear)
            if name not in source.originals:
                outlines[name] = _outline(matrix)
            weights.release()
    return outlines


def _outline(matrix: Matrix) -> Matrix:
    outline = copy.copy(matrix)  # A constructor would check the values.
    for name, value in ((own.name, getattr(matrix, own.name)) for own in fields(matrix)):
        if isinstance(value, np.ndarray):
            object.__setattr__(outline, name, np.broadcast_to(np.zeros((), value.dtype), value.shape))
        elif name == "parts":
            object.__setattr__(outline, name, tuple(map(_outline, value)))
    return outline


def check_something_is_left(source: Source, kept: dict[str, Matrix]) -> None:
    """Refuse a recipe or a budget that would apply to no matrix, and warn if it applies to only a few."""
    linears = source.plan.linears()
    if len(kept) == len(linears):
        raise ModelError(
            f"{source.name} is already quantized, with {source.quantized_with}, and rounding it again would add to its "
            "error. Give `taut compress` no recipe or budget, to repack it as it is, or give it the original."
        )
    if kept and not source.is_release:
        left = [name for name in linears if name not in kept]
        more = f" and {len(left) - 3:,} more" if len(left) > 3 else ""
        warnings.warn(
            f"{source.name} is already quantized, with {source.quantized_with}, and rounding it again would add to its "
            f"error. So those matrices are kept, and only these are compressed: {', '.join(left[:3])}{more}.",
            TautWarning,
            stacklevel=3,
        )


def describe_quantization(source: Source, kept: dict[str, Matrix]) -> str | None:
    """Say for a report what became of the matrices that were quantized already."""
    if not source.quantized_with:
        return None
    share = sum(matrix.outputs * matrix.inputs for matrix in kept.values()) / source.plan.weight_count()
    fates = [f"{len(kept):,} matrices ({share:.0%} of the weights) kept bit for bit"] if kept else []
    fates += [f"{len(source.originals):,} matrices of 8 bits taken as the original"] if source.originals else []
    return f"{source.quantized_with}: {'; '.join(fates)}"
