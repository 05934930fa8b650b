"""Implement SOAP (Vyas et al., 2024), which runs Adam in the eigenbasis of each matrix's gradient covariances.

It departs from the paper in finding the bases by a full eigendecomposition, and in carrying the second moment over to
a new basis. Vectors get plain Adam.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_BETA1, _BETA2 = 0.95, 0.99
_REFRESH = 50  # After the first few steps, the eigenbases are recomputed at this interval.


class Soap:
    def __init__(self, values: Tensor, gradients: Tensor, views: Callable[[Tensor], list[Tensor]]) -> None:
        self._values, self._gradients = values, gradients
        torch.ones(1).sqrt()  # MKL's first call is inexact if two threads make it, and a run would then not repeat.
        flats = [torch.zeros_like(values) for _ in range(4)]
        self._rotated, self._first, self._second, self._decay = flats
        self.state = {"first": self._first, "second": self._second}  # These are updated in place.
        self._matrices = []
        for index, (gradient, rotated, first, second, decays) in enumerate(
            zip(*map(views, [gradients, *flats]), strict=True)
        ):
            if gradient.ndim == 2:
                decays.fill_(1)
                covariances, bases = ([make(size) for size in gradient.shape] for make in (_zeros, torch.eye))
                names = (f"{index}.{part}.{side}" for part in ("covariance", "basis") for side in range(2))
                self.state |= dict(zip(names, covariances + bases, strict=True))
                self._matrices.append((gradient, rotated, first, second, covariances, bases))

    def step(self, number: int, rate: float, weight_decay: float) -> None:
        """Update the weights. `number` counts from 1, and every matrix shrinks by the fraction `weight_decay`."""
        rotated = self._rotated.copy_(self._gradients)
        refresh = number % _REFRESH == 0 or number in (2, 5, 10, 20)
        for gradient, part, first, second, covariances, (left, right) in self._matrices:
            if refresh:
                _change_bases(first, second, covariances, left, right)
            covariances[0].addmm_(gradient, gradient.T, beta=_BETA2)
            covariances[1].addmm_(gradient.T, gradient, beta=_BETA2)
            torch.mm(left.T @ gradient, right, out=part)
        self._first.lerp_(rotated, 1 - _BETA1)
        self._second.lerp_(rotated.square_(), 1 - _BETA2)
        torch.div(self._first, self._second.sqrt().add_(1e-10), out=rotated)
        for _, part, _, _, _, (left, right) in self._matrices:
            torch.mm(left @ part, right.T, out=part)
        self._values.addcmul_(self._values, self._decay, value=-weight_decay)
        self._values.add_(rotated, alpha=-rate * (1 - _BETA2**number) ** 0.5 / (1 - _BETA1**number))


def _zeros(size: int) -> Tensor:
    return torch.zeros(size, size)


def _change_bases(first: Tensor, second: Tensor, covariances: list[Tensor], *bases: Tensor) -> None:
    changes = []
    for covariance, basis in zip(covariances, bases, strict=True):
        fresh = torch.linalg.eigh(covariance.double()).eigenvectors.float()
        changes.append(fresh.T @ basis)
        basis.copy_(fresh)
    first.copy_(changes[0] @ first @ changes[1].T)
    second.copy_(changes[0].square() @ second @ changes[1].square().T)
