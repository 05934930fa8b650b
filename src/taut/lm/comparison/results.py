"""Hold the results of a comparison."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Point:
    recipe: str
    command: str  # This command makes the model.
    folder_bytes: int
    bits_per_weight: float
    kl: float
    kl_standard_error: float
    top1_agreement: float
    # Holds each matrix's relative output error, by layer. It is empty if the recipe rewrites the model.
    layer_errors: list[dict[str, float]]
    prefill_tokens_per_s: float = 0.0  # Both rates are zero if the models were not timed.
    decode_tokens_per_s: float = 0.0
    answers: list[str] = field(default_factory=list)  # Has one for each of the comparison's prompts.
    folder: str | None = None  # The model was kept there.


@dataclass(frozen=True)
class Comparison:
    source: str
    calibration: str
    scored_on: str
    scored_tokens: int
    threads: int
    kernels: str
    points: list[Point]  # The original comes first.
    prompts: list[str] = field(default_factory=list)

    @property
    def is_timed(self) -> bool:
        return any(point.decode_tokens_per_s for point in self.points)

    def frontier(self) -> list[Point]:
        """Return the Pareto frontier of size against KL, smallest first."""
        found: list[Point] = []
        for point in sorted(self.points, key=lambda point: (point.folder_bytes, point.kl)):
            if not found or point.kl < found[-1].kl:
                found.append(point)
        return found

    def as_data(self) -> dict[str, Any]:
        return asdict(self) | {"frontier": [point.recipe for point in self.frontier()]}
