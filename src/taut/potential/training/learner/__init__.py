"""Compute a model's predictions for a batch, and the gradient of a loss with respect to its weights."""

from taut.kernels.device import Device
from taut.potential.model import Model
from taut.potential.training.learner.base import Learner
from taut.potential.training.learner.cpu import CpuLearner


def new_learner(start: Model, device: Device) -> Learner:
    if device.is_gpu:
        from taut.potential.training.learner.gpu import GpuLearner

        return GpuLearner(start, device)
    return CpuLearner(start, device)
