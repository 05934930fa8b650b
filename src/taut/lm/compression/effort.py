"""Define the levels of effort, which trade the time to compress for the loss."""

from dataclasses import dataclass

from taut.errors import InputError


@dataclass(frozen=True)
class Effort:
    file_chunks: int  # At most this many chunks of a calibration file are used.
    sampled_chunks: int  # Without a file, the model writes this many.
    gradient_texts: int  # A backward pass over this many texts measures what each matrix and each row is worth.
    probe_chunks: int  # A budget's trial fit uses this many.
    ranks_rows: bool = True  # Otherwise only a budget takes the backward pass.
    # Every calibration token gets a weight from a backward pass, and each matrix aims at the original's activations.
    fits_model_output: bool = False


EFFORTS = {
    "quick": Effort(file_chunks=16, sampled_chunks=8, gradient_texts=4, probe_chunks=8, ranks_rows=False),
    "normal": Effort(file_chunks=64, sampled_chunks=40, gradient_texts=8, probe_chunks=16),
    "high": Effort(file_chunks=64, sampled_chunks=64, gradient_texts=24, probe_chunks=32, fits_model_output=True),
}
DEFAULT_EFFORT = "normal"


def read_effort(name: object) -> Effort:
    if not isinstance(name, str) or name not in EFFORTS:
        raise InputError(f"effort is {name!r:.40}; expected one of {', '.join(EFFORTS)}. Choose one, or leave it out.")
    return EFFORTS[name]
