"""Measure how much each row of a matrix, and each calibration token, matters to the model's predictions.

Both come from the squared gradients at a matrix's outputs, which estimate the diagonal of the Fisher information. A
row's importance decides its bit width. A token's weighs it in the Hessian, as in GuidedQuant (Kim et al., 2025) with
one group of rows.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from taut.fit.method import TOKEN_CAP
from taut.fit.statistics import row_factors
from taut.graph.plan import Plan
from taut.graph.steps import Project
from taut.store.tensor_file import TensorFile, write_tensors
from taut.store.workspace import finished_file

_ROW_FLOOR = 0.1  # A row that the calibration text leaves idle may matter on other text.
_DOUBTFUL_TOKENS = 50  # What this many tokens say of the rows counts as much as the guess that they are all alike.
_TOKEN_FLOOR, _TOKEN_QUANTILE = 0.3, 0.95  # One random draw is a noisy measure of a token, so both ends are cut.


@dataclass(frozen=True)
class Importances:
    rows: Mapping[str, np.ndarray] = field(default_factory=dict)  # These are relative to the matrix's other rows.
    # These multiply the inputs of a projection, which is named after its first matrix.
    token_factors: Mapping[str, np.ndarray] = field(default_factory=dict)

    def with_vocabulary(self, plan: Plan, chunks: list[list[int]]) -> Self:
        """Rank the rows of the head and the embeddings also by how often their tokens occur in the calibration text.

        That text is far longer than what the backward pass saw, but only the predictions cover the whole vocabulary.
        """
        tables = [
            w for w in plan.linears().values() if w.role in ("head", "embedding") and w.outputs == plan.vocabulary
        ]
        predicted = next((self.rows[w.name] for w in tables if w.name in self.rows), 1)
        counts = np.bincount(np.concatenate(chunks), minlength=plan.vocabulary)
        both = ((predicted + counts / counts.mean() + _ROW_FLOOR) / 2).astype(np.float32)
        return replace(self, rows={**self.rows, **{w.name: both for w in tables}})

    def save(self, path: Path) -> None:
        named = {f"{part}/{name}": array for part, arrays in vars(self).items() for name, array in arrays.items()}
        with finished_file(path) as staging:
            write_tensors(staging, named, {}, aligned=False)

    @classmethod
    def load(cls, path: Path) -> Self:
        parts: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for key, array in TensorFile(path).tensors.items():
            part, _, name = key.partition("/")
            parts[part][name] = array
        return cls(**parts)


class ImportanceMeter:
    def __init__(self, plan: Plan) -> None:
        self._row_sums, self._tokens = dict[str, np.ndarray](), Counter[str]()
        # An expert sees only some of the tokens, and weighs them by its share of their output.
        self._by_token = {step.linears[0].name: list[np.ndarray]() for step in plan.steps if isinstance(step, Project)}

    def add(self, step: Project, inputs: np.ndarray, gradients: list[np.ndarray]) -> None:
        """Count one text. Each has the same weight for each token, since a few have gradients that dwarf the rest."""
        capped = inputs * row_factors(inputs, TOKEN_CAP)[:, None]
        energy, by_token = np.einsum("ti,ti->t", capped, capped), np.zeros(len(inputs))
        for linear, gradient in zip(step.linears, gradients, strict=True):
            squares = np.square(gradient)
            by_row, by_token = energy @ squares, by_token + squares.sum(axis=1)
            if 0 < (mean := by_row.mean(dtype=np.float64)) < np.inf:
                self._row_sums[linear.name] = self._row_sums.get(linear.name, 0) + by_row / np.float32(mean) * len(
                    inputs
                )
                self._tokens[linear.name] += len(inputs)
        self._by_token.get(step.linears[0].name, []).append(by_token)

    def importances(self) -> Importances:
        rows = {
            name: (own + _DOUBTFUL_TOKENS) / self._tokens[name] + _ROW_FLOOR for name, own in self._row_sums.items()
        }
        factors = {}
        for name, texts in self._by_token.items():
            energy = np.concatenate(texts)
            energy = np.minimum(energy, np.quantile(energy, _TOKEN_QUANTILE))
            if 0 < energy.mean() < np.inf:
                factors[name] = np.sqrt(energy / energy.mean() + _TOKEN_FLOOR).astype(np.float32)
        return Importances(rows, factors)
