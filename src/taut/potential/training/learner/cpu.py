"""Compute predictions and weight gradients on the CPU.

Torch differentiates the radial and pair networks. The work on edges and the invariants run in native code. As in the
compressed model, the radial network is evaluated on a grid and interpolated.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from taut.kernels.device import Device
from taut.potential.formulas.invariants import LINE, matrix_shapes, whole_lines
from taut.potential.model import Model
from taut.potential.table import fit_knots, grid
from taut.potential.training.frames import Batch
from taut.potential.training.learner.base import Learner
from taut.potential.training.learner.descriptor import EdgePasses, InvariantPasses
from taut.potential.training.learner.network import NetworkPass
from taut.potential.training.loss import Prediction

_SPACING = 0.04  # Angstrom.
_SYMMETRIC = np.array([[0, 3, 4], [3, 1, 5], [4, 5, 2]])


class CpuLearner(Learner):
    def __init__(self, start: Model, device: Device) -> None:
        super().__init__(start)
        self._device = device
        self._matrices = [self._model[name] for name in matrix_shapes(self._architecture)]
        self._invariants = InvariantPasses(device, self._architecture)
        distances = grid(self._architecture.cutoff, _SPACING)
        self._grid = torch.tensor(start.floored(distances)[0][:, None], dtype=torch.float32)
        self._fit = torch.tensor(fit_knots(np.eye(len(distances))), dtype=torch.float32)
        self._fit[self._fit.abs() < 1e-9] = 0
        self._energies = start["fitted_energies"] + start["reference_energies"]
        count = self._architecture.invariants
        self._mean, self._scale = (values[:count].astype(np.float32) for values in (start["mean"], 1 / start["stddev"]))
        self._value_lanes = torch.ones(2 + self._architecture.modes, 2 * self._architecture.channels)
        self._value_lanes[-1, 1::2] = 0  # A shift has no slope.

    def entries(self, batch: Batch) -> np.ndarray:
        return self._invariants.entries(self._describe(batch)[2])

    def _describe(self, batch: Batch) -> tuple[list[Tensor], EdgePasses, np.ndarray]:
        model = self._model
        knots = (self._fit @ model.radial(self._grid)).repeat_interleave(2, dim=1)
        if knots.shape[1] % LINE:
            knots = functional.pad(knots, (0, whole_lines(knots.shape[1]) - knots.shape[1]))
        table = knots.reshape(len(knots), -1, LINE).transpose(0, 1).contiguous()
        embedded = model["embedding"][torch.from_numpy(batch.kind_rows)]
        states = None if batch.kind_states is None else torch.from_numpy(batch.kind_states)
        centre_shift, pair_shift = model.state_shifts(states, len(embedded))
        grid_of_pairs = embedded.expand(len(embedded), -1, -1)
        modulation = model.modulation(grid_of_pairs.transpose(0, 1), grid_of_pairs, pair_shift[:, None])
        pairs = modulation.repeat_interleave(2, dim=-1) * self._value_lanes
        tail = slice(self._architecture.invariants, None)
        features = (embedded + centre_shift - model["mean"][tail]) / model["stddev"][tail]
        matrices = torch.cat([matrix.ravel() for matrix in self._matrices])

        arrays = (table.detach().numpy(), pairs.detach().contiguous().numpy())
        edges = EdgePasses(self._device, self._architecture, batch, *arrays, self._invariants.width)
        moments = edges.moments()
        inputs = np.hstack([moments, np.broadcast_to(matrices.detach().numpy(), (len(moments), len(matrices)))])
        return [table, pairs, matrices, features], edges, inputs

    def predict(self, batch: Batch) -> tuple[Prediction, Callable[[Prediction], None]]:
        invariants, count, width = self._invariants, self._architecture.invariants, self._invariants.width
        shared, edges, inputs = self._describe(batch)
        entries = (invariants.entries(inputs) - self._mean) * self._scale
        network = NetworkPass(
            self._architecture, self._weights, np.hstack([entries, shared[-1].detach().numpy()[batch.kinds]])
        )
        entry_grads = network.slopes[:, :count] * self._scale
        grads = invariants.backward(inputs, entry_grads)[:, :width]
        forces, virials = edges.forces(grads)
        energies = batch.by_frame(network.energies + self._energies[batch.rows])

        def backward(loss: Prediction) -> None:
            force_grads = np.zeros((len(forces), 4), np.float32)
            force_grads[:, :3] = loss.forces
            output_grads = {"force_grads": force_grads, "virial_grads": np.repeat(loss.virials, batch.sizes, axis=0)}
            input_grads, entry_rates = invariants.double_backward(inputs, entry_grads, edges.rates(output_grads))
            slope_grads = np.zeros_like(network.slopes)
            slope_grads[:, :count] = entry_rates * self._scale
            energy_grads = np.repeat(loss.energies, batch.sizes).astype(np.float32)
            x_grads = network.backward(energy_grads, slope_grads, self._weight_gradients)
            input_grads = input_grads + invariants.backward(inputs, x_grads[:, :count] * self._scale)
            gradients = [
                *edges.table_gradients(output_grads, grads, input_grads[:, :width]),
                input_grads[:, width:].sum(axis=0),
            ]
            by_kind = (np.arange(len(batch.kind_rows))[:, None] == batch.kinds).astype(np.float32) @ x_grads[:, count:]
            torch.autograd.backward(shared, [*map(torch.from_numpy, [*gradients, by_kind])])

        return Prediction(energies, forces, batch.by_frame(virials)[:, _SYMMETRIC]), backward
