"""Initialize an untrained model's weights as DPA4C's own training does."""

import numpy as np

from taut.potential.architecture import OPTIONAL, Architecture
from taut.potential.model import Model


def initial_model(architecture: Architecture, seed: int) -> Model:
    random, weights = np.random.default_rng(seed), {}
    for name, shape in architecture.shapes().items():
        if name == "frequencies" and architecture.basis == "bessel":
            values = np.arange(1, shape[0] + 1) * np.pi / architecture.cutoff
        elif name == "frequencies":
            values = np.linspace(0, architecture.cutoff, shape[0])
        elif name.startswith("probes."):
            values = np.linalg.qr(random.normal(size=shape))[0]
        elif name in ("mean", "state.output", "fitted_energies", "reference_energies"):
            values = np.zeros(shape)
        elif name == "stddev":
            values = np.ones(shape)
        else:
            values = random.normal(size=shape) / (1 if name.endswith(".bias") else np.sqrt(sum(shape)))
        if not name.endswith(OPTIONAL):
            weights[name] = values.astype(np.float64 if name.endswith("_energies") else np.float32)
    return Model(architecture, weights)
