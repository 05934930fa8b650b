"""The fitting network with its first and second derivatives written out, which is three times as fast as autograd."""

import numpy as np

from taut.potential.architecture import Architecture

Arrays = dict[str, np.ndarray]


def _fold(pull: np.ndarray, inputs: int) -> np.ndarray | float:
    """What a layer's skip connection sends back."""
    if pull.shape[1] == inputs:
        return pull
    return pull[:, :inputs] + pull[:, inputs:] if pull.shape[1] == 2 * inputs else 0.0


def _skip(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if y.shape[1] in (x.shape[1], 2 * x.shape[1]):
        y.reshape(len(x), -1, x.shape[1])[...] += x[:, None]
    return y


class NetworkPass:
    """Finds each atom's `energies` and their `slopes` in the inputs, and keeps what `learn` needs."""

    def __init__(self, architecture: Architecture, weights: Arrays, x: np.ndarray) -> None:
        self._weights, self._tanh = weights, architecture.activation == "tanh"
        self._names = [f"layers.{index}." for index in range(len(architecture.hidden))]
        self._inputs: list[np.ndarray] = []
        self._curves: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # Value, slope and tanh of each activation.
        for at in self._names:
            z = x @ weights[at + "weight"]
            z += weights[at + "bias"]
            self._inputs.append(x)
            self._curves.append(self._activate(z))
            x = _skip(x, self._curves[-1][0] * weights.get(at + "gain", 1))
        self._last = x
        self.energies = x @ weights["output.weight"] + weights["output.bias"]

        pull, self._pulls = np.broadcast_to(weights["output.weight"], x.shape), list[tuple[np.ndarray, np.ndarray]]()
        for at, inputs, (_, slope, _) in zip(self._names[::-1], self._inputs[::-1], self._curves[::-1], strict=True):
            inner = self._gained(at, pull) * slope
            self._pulls.insert(0, (pull, inner))
            below = inner @ weights[at + "weight"].T
            below += _fold(pull, inputs.shape[1])
            pull = below
        self.slopes = pull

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

    def learn(self, energy_pulls: np.ndarray, slope_pulls: np.ndarray, gradients: Arrays) -> np.ndarray:
        """From a loss's gradients in the energies and slopes: adds those in the weights, and returns that in x.

        The loss's pull on the slopes acts as a motion of the inputs, and the loss as the energy's rate of change.
        """
        weights, motion, rates = self._weights, slope_pulls, []
        for at, (_, slope, _), (_, inner) in zip(self._names, self._curves, self._pulls, strict=True):
            rates.append(motion @ weights[at + "weight"])
            gradients[at + "weight"] += motion.T @ inner
            motion = _skip(motion, self._gained(at, rates[-1] * slope))
        gradients["output.weight"] += motion.sum(axis=0) + energy_pulls @ self._last
        gradients["output.bias"] += energy_pulls.sum()

        pull = np.outer(energy_pulls, weights["output.weight"])
        for at, inputs, curve, (first_pull, _), rate in reversed(
            list(zip(self._names, self._inputs, self._curves, self._pulls, rates, strict=True))
        ):
            rate *= first_pull
            if at + "gain" in weights:
                gradients[at + "gain"] += (pull * curve[0] + rate * curve[1]).sum(axis=0)
            inner = self._gained(at, pull * curve[1] + rate * self._curvature(*curve))
            gradients[at + "weight"] += inputs.T @ inner
            gradients[at + "bias"] += inner.sum(axis=0)
            below = inner @ weights[at + "weight"].T
            below += _fold(pull, inputs.shape[1])
            pull = below
        return pull
