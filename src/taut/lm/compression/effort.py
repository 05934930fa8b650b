"""Define the levels of effort, which trade the time to compress for the loss."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from taut.errors import InputError
from taut.fit.method import Method
from taut.fit.trellis import Trellis


@dataclass(frozen=True)
class Effort:
    name: str
    file_chunks: int  # At most this many chunks of a calibration file are used.
    sampled_chunks: int  # Without a file, the model writes this many.
    gradient_texts: int  # A backward pass over this many texts measures what each matrix and each row is worth.
    probe_chunks: int  # A budget's trial fit uses this many.
    writes_text: bool = True  # Otherwise a model with a tokenizer gets the built-in text.
    feedback_span: int = 0  # This is the span of trellis methods that have none of their own.
    ranks_rows: bool = True  # Otherwise only a budget takes the backward pass.
    # Every calibration token gets a weight from a backward pass, and each matrix aims at the original's activations.
    fits_model_output: bool = False

    def applied_to(self, methods: Mapping[str, Method]) -> dict[str, Method]:
        return {
            name: replace(own, span=own.span or self.feedback_span) if isinstance(own, Trellis) else own
            for name, own in methods.items()
        }


EFFORTS = {
    "quick": Effort(
        "quick",
        file_chunks=12,
        sampled_chunks=8,
        gradient_texts=4,
        probe_chunks=6,
        writes_text=False,
        feedback_span=2048,
        ranks_rows=False,
    ),
    "normal": Effort("normal", file_chunks=64, sampled_chunks=40, gradient_texts=8, probe_chunks=16),
    "high": Effort(
        "high", file_chunks=64, sampled_chunks=64, gradient_texts=24, probe_chunks=32, fits_model_output=True
    ),
}
DEFAULT_EFFORT = "normal"


def read_effort(name: object) -> Effort:
    if not isinstance(name, str) or name not in EFFORTS:
        raise InputError(f"effort is {name!r:.40}; expected one of {', '.join(EFFORTS)}. Choose one, or leave it out.")
    return EFFORTS[name]
