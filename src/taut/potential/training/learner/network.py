"""Run the fitting network with hand-written first and second derivatives, which is three times as fast as autograd."""

import numpy as np

from taut.potential.architecture import Architecture

Arrays = dict[str, np.ndarray]


def _skip_backward(grad: np.ndarray, inputs: int) -> np.ndarray | float:
    """Return the gradient that flows back through a layer's skip connection."""
    if grad.shape[1] == inputs:
        return grad
    return grad[:, :inputs] + grad[:, inputs:] if grad.shape[1] == 2 * inputs else 0.0


def _skip(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if y.shape[1] in (x.shape[1], 2 * x.shape[1]):
        y.reshape(len(x), -1, x.shape[1])[...] += x[:, None]
    return y


class NetworkPass:
    """One pass through the network.

    It finds the per-atom `energies` and their input gradients, `slopes`, and keeps what `backward` needs.
    """

    def __init__(self, architecture: Architecture, weights: Arrays, x: np.ndarray) -> None:
        self._weights, self._tanh = weights, architecture.activation == "tanh"
        self._names = [f"layers.{index}." for index in range(len(architecture.hidden))]
        self._inputs: list[np.ndarray] = []
        # Holds the value, the slope and the tanh of each activation.
        self._curves: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        for at in self._names:
            z = x @ weights[at + "weight"]
            z += weights[at + "bias"]
            self._inputs.append(x)
            self._curves.append(self._activate(z))
            x = _skip(x, self._curves[-1][0] * weights.get(at + "gain", 1))
        self._last = x
        self.energies = x @ weights["output.weight"] + weights["output.bias"]

        grad, self._grads = np.broadcast_to(weights["output.weight"], x.shape), list[tuple[np.ndarray, np.ndarray]]()
        for at, inputs, (_, slope, _) in zip(self._names[::-1], self._inputs[::-1], self._curves[::-1], strict=True):
            inner = self._gained(at, grad) * slope
            self._grads.insert(0, (grad, inner))
            below = inner @ weights[at + "weight"].T
            below += _skip_backward(grad, inputs.shape[1])
            grad = below
        self.slopes = grad

    def _gained(self, at: str, values: np.ndarray) -> np.ndarray:
        return values * self._weights[at + "gain"] if at + "gain" in self._weights else values

    def _activate(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self._tanh:
            value = np.tanh(z)
            return value, 1 - value * value, value
        z *= 0.5  # silu(2h) = h (1 + tanh h)
        tanh = np.tanh(z)
        twice_gate = 1 + tanh
        value = z * twice_gate
        return value, 0.5 * (twice_gate + value * (1 - tanh)), tanh

    def _curvature(self, value: np.ndarray, slope: np.ndarray, tanh: np.ndarray) -> np.ndarray:
        if self._tanh:
            return np.asarray(-2 * value * slope)
        return np.asarray(0.5 + tanh * (0.5 - slope))

    def backward(self, energy_grads: np.ndarray, slope_grads: np.ndarray, gradients: Arrays) -> np.ndarray:
        """Add the loss's weight gradients to `gradients`, and return its gradient with respect to the inputs.

        The first two arguments are the loss's gradients with respect to the energies and the slopes. The second is
        pushed forward through the network as a tangent of the inputs, and the energy's tangent is then differentiated.
        """
        weights, tangent, rates = self._weights, slope_grads, []
        for at, (_, slope, _), (_, inner) in zip(self._names, self._curves, self._grads, strict=True):
            rates.append(tangent @ weights[at + "weight"])
            gradients[at + "weight"] += tangent.T @ inner
            tangent = _skip(tangent, self._gained(at, rates[-1] * slope))
        gradients["output.weight"] += tangent.sum(axis=0) + energy_grads @ self._last
        gradients["output.bias"] += energy_grads.sum()

        grad = np.outer(energy_grads, weights["output.weight"])
        for at, inputs, curve, (first_grad, _), rate in reversed(
            list(zip(self._names, self._inputs, self._curves, self._grads, rates, strict=True))
        ):
            rate *= first_grad
            if at + "gain" in weights:
                gradients[at + "gain"] += (grad * curve[0] + rate * curve[1]).sum(axis=0)
            inner = self._gained(at, grad * curve[1] + rate * self._curvature(*curve))
            gradients[at + "weight"] += inputs.T @ inner
            gradients[at + "bias"] += inner.sum(axis=0)
            below = inner @ weights[at + "weight"].T
            below += _skip_backward(grad, inputs.shape[1])
            grad = below
        return grad
