"""Find which experts each token goes to, in NumPy."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from taut.graph.plan import Experts
from taut.graph.weights import Weights
from taut.interrupts import interruptible


@dataclass(frozen=True)
class Routing:
    """Both arrays are [token][expert]. An expert that is not chosen has the share that its score would earn."""

    chosen: np.ndarray
    shares: np.ndarray

    def tokens_for(self, expert: int, least: int) -> np.ndarray:
        """Return the tokens routed to an expert. If it has some but fewer than `least`, add its nearest misses."""
        own = np.flatnonzero(self.chosen[:, expert])
        if not 0 < len(own) < least:
            return own
        return np.sort(np.lexsort((-self.shares[:, expert], ~self.chosen[:, expert]))[:least])


@interruptible
def route(step: Experts, weights: Weights, inputs: np.ndarray) -> Routing:
    shares = softmax(np.nan_to_num(inputs @ weights.matrix(step.router).decode().T), axis=1)
    chosen = np.zeros(shares.shape, bool)
    np.put_along_axis(chosen, np.argsort(-shares, axis=1, kind="stable")[:, : step.chosen], True, axis=1)
    return Routing(chosen, shares / (shares * chosen).sum(axis=1, keepdims=True) if step.normalized else shares)
