"""The model that a run starts from, and the one that it ends with."""

import dataclasses

import numpy as np

from taut.kernels.device import Device
from taut.potential.architecture import Architecture
from taut.potential.data.reference_energies import fit_constants
from taut.potential.formulas.initial_weights import initial_model
from taut.potential.model import Model
from taut.potential.training.dataset import Dataset, spread
from taut.potential.training.learner import new_learner

_FLOOR = 0.8  # Of the shortest distance in the data.
# In eV/atom. Smaller errors of an untrained model are real differences between structures, and all count in full.
_UNTRAINED_ERROR = 2.0


def _floor(data: Dataset) -> float:
    return round(_FLOOR * min(float(data.closest.min()), 2.5), 3)


def _with(model: Model, **weights: np.ndarray) -> Model:
    return Model(model.architecture, model.weights | weights)


def fresh_model(architecture: Architecture, data: Dataset, device: Device, seed: int) -> Model:
    """Calibrated on the data, so that each input of the network is about as large as the embedding."""
    model = initial_model(dataclasses.replace(architecture, floor=_floor(data)), seed)
    learner = new_learner(model, device)
    entries = np.concatenate([learner.entries(batch) for batch in data.batches(spread(data.evidence, 5000))])
    mean, deviation = np.zeros_like(model["mean"]), np.ones_like(model["stddev"])
    norms = slice(architecture.invariants - 2, architecture.invariants)
    mean[norms] = entries[:, norms].mean(axis=0)
    sizes = np.sqrt(np.mean((entries - mean[: architecture.invariants]) ** 2, axis=0))
    sizes[norms] = np.maximum(sizes[norms], 0.1)
    # Symmetry makes some entries vanish in a perfect crystal, and dividing by that would blow up any other structure.
    deviation[: architecture.invariants] = np.maximum(sizes, 1e-3) / np.sqrt(np.mean(model["embedding"] ** 2))
    calibration = {"mean": mean.astype(np.float32), "stddev": deviation.astype(np.float32)}
    model = _with(model, **calibration, **{"output.weight": model.weights["output.weight"] / 10})
    return refit_energies(model, data, device, _UNTRAINED_ERROR)


def adapted_model(parent: Model, elements: tuple[str, ...], data: Dataset, device: Device) -> Model:
    """Keeps only the data's elements: the others' energies would be on another scale."""
    rows, weights = parent.rows_of(elements), dict(parent.weights)
    for name in ("embedding", "fitted_energies", "reference_energies"):
        weights[name] = weights[name][rows]
    weights.pop("closest", None)
    floor = min(parent.architecture.floor or np.inf, _floor(data))
    return refit_energies(
        Model(dataclasses.replace(parent.architecture, elements=elements, floor=floor), weights), data, device
    )


def refit_energies(model: Model, data: Dataset, device: Device, least_width: float = 0.0) -> Model:
    """Adds to each element's reference energy what best removes the training frames' errors."""
    frames = spread([frame for frame in data.evidence if frame.labels.energy is not None], 300_000)
    if not frames:
        return model
    learner = new_learner(model, device)
    found = np.concatenate([learner.predict(batch)[0].energies for batch in data.batches(frames)])
    missing = (np.array([frame.labels.energy for frame in frames]) - found) / [len(frame.atoms) for frame in frames]
    weights = np.array([frame.labels.weights[0] for frame in frames])
    shifts = fit_constants(data.compositions(frames), missing, weights, least_width)
    return _with(model, reference_energies=model["reference_energies"] + shifts)


def with_energies_of(parent: Model, adapted: Model) -> Model:
    """Return the parent with the reference energies that were fitted for `adapted`, and no other change."""
    energies = parent["reference_energies"].copy()
    energies[parent.rows_of(adapted.architecture.elements)] = adapted["reference_energies"]
    return _with(parent, reference_energies=energies)


def guarded(model: Model, data: Dataset) -> Model:
    """With the distances that it was trained on, which also place its repulsive core."""
    return _with(model, closest=data.closest.astype(np.float32))
