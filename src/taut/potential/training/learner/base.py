"""Hold the weights that are being trained, and define what a learner computes on any device."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from taut.potential.formulas.torch_model import TorchModel
from taut.potential.model import Model
from taut.potential.training.frames import Batch
from taut.potential.training.loss import Prediction


class Learner(ABC):
    """A model under training. Its weights are views of `values`, and their gradients are views of `gradients`."""

    def __init__(self, start: Model) -> None:
        self._start, self._architecture = start, start.architecture
        self._model = TorchModel(start, torch.float32)
        trained = {name: self._model[name] for name in start.weights if self._model[name].requires_grad}
        self.shapes = {name: tuple(weight.shape) for name, weight in trained.items()}
        self.values = torch.cat([weight.detach().ravel() for weight in trained.values()])
        self.gradients = torch.zeros_like(self.values)
        for weight, value, gradient in zip(
            trained.values(), self.views(self.values), self.views(self.gradients), strict=True
        ):
            weight.data, weight.grad = value, gradient

        self._weights, self._weight_gradients = (
            {name: view.numpy() for name, view in zip(self.shapes, self.views(flat), strict=True)}
            for flat in (self.values, self.gradients)
        )

    def views(self, flat: Tensor) -> list[Tensor]:
        parts = torch.split(flat, [int(np.prod(shape)) for shape in self.shapes.values()])
        return [part.view(shape) for part, shape in zip(parts, self.shapes.values(), strict=True)]

    def export(self) -> Model:
        weights = {name: weight.copy() for name, weight in self._weights.items()}
        return Model(self._architecture, self._start.weights | weights)

    @abstractmethod
    def entries(self, batch: Batch) -> np.ndarray:
        """Return the descriptor's invariants for each atom, before they are normalized."""

    @abstractmethod
    def predict(self, batch: Batch) -> tuple[Prediction, Callable[[Prediction], None]]:
        """Return the prediction and its backward pass.

        The backward pass takes the gradient of a loss with respect to the prediction, and adds to `gradients`.
        """
