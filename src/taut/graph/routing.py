"""Find which experts each token goes to, in NumPy."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from taut.graph.plan import Experts
from taut.graph.weights import Weights
from taut.interrupts import interruptible

TINY_SUM = 1e-20  # It keeps sigmoid scores that all underflow from dividing zero by zero.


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

    def feed(self, step: Experts, expert: int, tokens: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return an expert's inputs for these tokens, and the column of factors that then multiply its outputs."""
        shares = self.shares[tokens, expert, None]
        return (x[tokens] * shares, np.ones_like(shares)) if step.rule.scales_input else (x[tokens], shares)


def router_scores(step: Experts, weights: Weights, inputs: np.ndarray) -> np.ndarray:
    logits, bias = inputs @ weights.matrix(step.router).decode().T, weights.bias(step.router)
    logits = np.nan_to_num(logits if bias is None else logits + bias)
    return np.asarray(expit(logits) if step.rule.scores == "sigmoid" else softmax(logits, axis=1))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of the largest values in each row."""
    mask = np.zeros(values.shape, bool)
    np.put_along_axis(mask, np.argsort(-values, axis=1, kind="stable")[:, :count], True, axis=1)
    return mask


@interruptible
def route(step: Experts, weights: Weights, inputs: np.ndarray) -> Routing:
    """Route the tokens by the router's `inputs`."""
    rule, vectors, scores = step.rule, step.record(weights).arrays, router_scores(step, weights, inputs)
    ranks = scores + vectors.get("selection_bias", 0)
    if rule.chosen_groups < rule.groups:
        grouped = ranks.reshape(len(ranks), rule.groups, -1)
        is_open = _largest(np.sort(grouped, axis=2)[..., -2:].sum(axis=2), rule.chosen_groups)
        ranks = np.where(is_open[..., None], grouped, -np.inf).reshape(ranks.shape)
    chosen = _largest(ranks, step.chosen)
    if rule.normalized:
        scores = scores / ((scores * chosen).sum(axis=1, keepdims=True) + TINY_SUM)
    return Routing(chosen, scores * vectors["factors"])
