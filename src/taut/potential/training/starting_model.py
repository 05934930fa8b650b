"""Prepare the model that a run starts from, and fit its reference energies before and after training."""

import dataclasses

import numpy as np

from taut.kernels.device import Device
from taut.potential.architecture import Architecture
from taut.potential.data.reference_energies import fit_constants
from taut.potential.formulas.initial_weights import initial_model
from taut.potential.model import Model
from taut.potential.training.dataset import Dataset, subsample
from taut.potential.training.learner import new_learner

_FLOOR = 0.8  # The model's floor is this fraction of the shortest distance in the data.
# Below this many eV/atom, an untrained model's errors are real differences between structures, and count in full.
_UNTRAINED_ERROR = 2.0


def _floor(data: Dataset) -> float:
    return round(_FLOOR * min(float(data.closest.min()), 2.5), 3)


def _with(model: Model, **weights: np.ndarray) -> Model:
    return Model(model.architecture, model.weights | weights)


def fresh_model(architecture: Architecture, data: Dataset, device: Device, seed: int) -> Model:
    """Initialize a model, and normalize its descriptor on the data so that each entry is as large as the embedding."""
    model = initial_model(dataclasses.replace(architecture, floor=_floor(data)), seed)
    learner = new_learner(model, device)
    entries = np.concatenate([learner.entries(batch) for batch in data.batches(subsample(data.trusted, 5000))])
    mean, deviation = np.zeros_like(model["mean"]), np.ones_like(model["stddev"])
    norms = slice(architecture.invariants - 2, architecture.invariants)
    mean[norms] = entries[:, norms].mean(axis=0)
    sizes = np.sqrt(np.mean((entries - mean[: architecture.invariants]) ** 2, axis=0))
    sizes[norms] = np.maximum(sizes[norms], 0.1)
    # Symmetry makes some entries vanish in a perfect crystal, and dividing by that would blow up any other structure.
    deviation[: architecture.invariants] = np.maximum(sizes, 1e-3) / np.sqrt(np.mean(model["embedding"] ** 2))
    statistics = {"mean": mean.astype(np.float32), "stddev": deviation.astype(np.float32)}
    model = _with(model, **statistics, **{"output.weight": model.weights["output.weight"] / 10})
    return refit_energies(model, data, device, _UNTRAINED_ERROR)


def adapted_model(parent: Model, elements: tuple[str, ...], data: Dataset, device: Device) -> Model:
    """Prepare a parent for fine-tuning. Only the data's elements stay, since others' energies have another scale."""
    rows, weights = parent.rows_of(elements), dict(parent.weights)
    for name in ("embedding", "fitted_energies", "reference_energies"):
        weights[name] = weights[name][rows]
    weights.pop("closest", None)
    floor = min(parent.architecture.floor or np.inf, _floor(data))
    return refit_energies(
        Model(dataclasses.replace(parent.architecture, elements=elements, floor=floor), weights), data, device
    )


def refit_energies(model: Model, data: Dataset, device: Device, least_width: float = 0.0) -> Model:
    """Shift each element's reference energy to best remove the training frames' energy errors."""
    frames = subsample([frame for frame in data.trusted if frame.labels.energy is not None], 300_000)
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


def with_closest_distances(model: Model, data: Dataset) -> Model:
    """Store the closest training distance of each element pair, which sets where the ZBL repulsion starts."""
    return _with(model, closest=data.closest.astype(np.float32))
