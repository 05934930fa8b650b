"""What training minimises: the lengths of the errors, rounded off near zero, with missing labels left out."""

from dataclasses import dataclass

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress

from taut.potential.training.frames import Batch

ENERGY_WEIGHT, VIRIAL_WEIGHT = 3.0, 0.25  # For each atom, against 1 for a force in eV/Å.
_ROUNDING = {"energy": 2e-3, "force": 2e-2, "virial": 1e-2}


@dataclass(frozen=True)
class Prediction:
    """What a model predicts for a batch, or the gradient of a loss with respect to that."""

    energies: np.ndarray  # By frame.
    forces: np.ndarray
    virials: np.ndarray  # [frame][3][3]


def errors_of(batch: Batch, found: Prediction) -> Prediction:
    """Energies and virials for each atom. Zero where there is no label, or none that is in use."""
    errors = Prediction(np.zeros_like(found.energies), np.zeros_like(found.forces), np.zeros_like(found.virials))
    for index, (frame, start, size) in enumerate(zip(batch.frames, batch.starts, batch.sizes, strict=True)):
        labels = frame.labels
        if labels.energy is not None:
            errors.energies[index] = (found.energies[index] - labels.energy) / size
        if labels.forces is not None:
            errors.forces[start : start + size] = found.forces[start : start + size] - labels.forces
        if labels.stress is not None and frame.stress_use != "none":
            error = (found.virials[index] + frame.volume * voigt_6_to_full_3x3_stress(labels.stress)) / size
            errors.virials[index] = error - np.eye(3) * error.trace() / 3 if frame.stress_use == "shear" else error
    return errors


def loss_of(
    batch: Batch, found: Prediction, frame_weight: float, with_stress: bool, unit_weight: float = 1.0
) -> tuple[float, Prediction]:
    """Return the loss and its gradient.

    The loss is a sum over atoms, in which a frame's energy and virial count as `frame_weight` atoms. Each label's term
    is multiplied by its own weight, in units of `unit_weight`.
    """
    errors, loss, gradients = errors_of(batch, found), 0.0, []
    of_energies, of_forces, of_virials = np.array([frame.labels.weights for frame in batch.frames]).T / unit_weight
    weights = (
        ENERGY_WEIGHT * frame_weight * of_energies,
        np.repeat(of_forces, batch.sizes).astype(found.forces.dtype),
        VIRIAL_WEIGHT * frame_weight * with_stress * of_virials,
    )
    for error, weight, rounding in zip(vars(errors).values(), weights, _ROUNDING.values(), strict=True):
        rows = error.reshape(len(error), -1)
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows) + rounding**2)
        loss += float((weight * (lengths - rounding)).sum())
        gradients.append((rows * (weight / lengths)[:, None]).reshape(error.shape))
    return loss, Prediction(gradients[0] / batch.sizes, gradients[1], gradients[2] / batch.sizes[:, None, None])
