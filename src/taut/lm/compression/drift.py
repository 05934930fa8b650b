"""Aim a matrix at the original model's outputs, so that it undoes some of the error of the layers before it.

With X the original's inputs and Y those of the compressed model, least squares moves W by
(W (X - Y)^T + R^T) Y (Y^T Y)^-1, where R is the drift of the residual stream that the matrix adds to. This is the idea
of Qronos (Zhang et al., 2025) and of WaterSIC. Only half of that step is taken, since it also fits the text's noise.
"""

from collections.abc import Sequence

import numpy as np

from taut.fit import lapack
from taut.fit.method import TOKEN_CAP, Site
from taut.fit.rotated import DAMPING
from taut.fit.statistics import row_factors
from taut.graph.plan import Plan
from taut.graph.steps import Add
from taut.interrupts import interruptible
from taut.lm.compression.activations import Activations
from taut.store.dtypes import widen

_SHARE = 0.5
_TOKENS_AT_ONCE = 4096


class Drift:
    """The difference between the original's activations and the compressed model's, before one projection."""

    def __init__(self, plan: Plan, index: int, original: Activations, compressed: Activations) -> None:
        step, following = plan.steps[index], plan.steps[index + 1 :][:1]
        self._inputs = original[step.inputs[0]], compressed[step.inputs[0]]
        self._residuals: tuple[np.ndarray, np.ndarray, float] | None = None
        match following:
            case [Add(inputs=(stream, added), factor=factor)] if (
                step.outputs == (added,) and stream != added and factor
            ):
                self._residuals = original[stream], compressed[stream], factor

    @interruptible
    def corrected(self, site: Site, token_factors: np.ndarray | None) -> Sequence[np.ndarray]:
        """Return the weights to fit in place of the site's, whose inputs include the tokens' factors."""
        assert site.inputs is not None
        weights, factors = [widen(own) for own in site.readers], row_factors(site.inputs, TOKEN_CAP)[:, None]
        squared = factors**2 * (1 if token_factors is None else token_factors[:, None] ** 2)
        stacked = np.vstack(weights)
        pull = np.zeros_like(stacked)
        for start in range(0, len(squared), _TOKENS_AT_ONCE):
            rows = slice(start, start + _TOKENS_AT_ONCE)
            wanted, found = (inputs[rows] for inputs in self._inputs)
            weighted = found * squared[rows]
            if self._residuals:
                original, compressed, factor = self._residuals
                pull += ((wanted - found) @ stacked.T + (original[rows] - compressed[rows]) / factor).T @ weighted
            else:
                pull += np.linalg.multi_dot([stacked, (wanted - found).T, weighted])
        energy = site.moment.diagonal()
        if not (np.isfinite(pull).all() and (typical := np.median(energy)) > 0):
            return site.readers
        # GPTQ damps the Hessian after the channels are balanced, which comes to this.
        damping = site.damping(DAMPING, len(energy)) * np.sqrt(energy + 0.01 * typical) * np.sqrt(typical)
        try:
            stacked += _SHARE * lapack.solve_positive(site.moment + np.diag(damping), pull.T).T
        except np.linalg.LinAlgError:
            return site.readers  # GPTQ then warns of the singular inputs.
        return np.split(stacked, np.cumsum([len(own) for own in weights[:-1]]))
