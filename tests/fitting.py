"""A heavy-tailed matrix, inputs with uneven and correlated channels, and fitting one to the other."""

import numpy as np

from taut.fit.method import Site
from taut.kernels.cpu import choose_cpu

_RANDOM = np.random.default_rng(0)
WEIGHTS = _RANDOM.standard_t(4, (48, 200)).astype(np.float32)
_MIXING = _RANDOM.normal(size=(200, 200)) * 0.97 ** np.arange(200)[:, None] * _RANDOM.lognormal(size=200)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(count, seed):
    return (np.random.default_rng(seed).normal(size=(count, 200)) @ _MIXING).astype(np.float32)


def site_of(weights, inputs=None, moment=None):
    site = Site("w", [weights], inputs, choose_cpu())
    if moment is not None:
        site.moment = moment.astype(np.float32)
    return site


def fitted(method, weights, inputs=None, moment=None):
    return method.fit(weights, site_of(weights, inputs, moment))


def squared_error(matrix, weights):
    return float(np.square(matrix.decode() - weights, dtype=np.float64).mean())


def output_error(decoded, weights=WEIGHTS):
    unseen = correlated(500, 2).astype(np.float64)
    return np.square(unseen @ (decoded - weights).T).sum() / np.square(unseen @ weights.T).sum()
