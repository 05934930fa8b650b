"""Implement DPA4C in PyTorch, straight from its formulas. It is the differentiable, slow twin of the fused operator."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from taut.potential.architecture import CHARGES, Architecture
from taut.potential.formulas.harmonics import QUADRUPOLES, coupling, exponents, harmonic_coefficients
from taut.potential.model import UNTRAINED, Model


def _gate(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return functional.silu(gate) * value


class TorchModel(nn.Module):
    """A DPA4C model without ZBL repulsion. It takes flat lists of atoms and edges, so a batch is a concatenation."""

    def __init__(self, model: Model, dtype: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.architecture: Architecture = model.architecture
        self.weights = nn.ParameterDict()
        for name in model.weights:
            values = torch.tensor(model[name], dtype=torch.float64 if name.endswith("_energies") else dtype)
            self.weights[name.replace(".", "/")] = nn.Parameter(values, requires_grad=name not in UNTRAINED)

    def __getitem__(self, name: str) -> Tensor:
        weight: Tensor = self.weights[name.replace(".", "/")]
        return weight

    def __contains__(self, name: str) -> bool:
        return name.replace(".", "/") in self.weights

    def _constant(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values).to(self["embedding"])

    def forward(
        self, elements: Tensor, centres: Tensor, neighbours: Tensor, offsets: Tensor, states: Tensor | None = None
    ) -> Tensor:
        """Return each atom's energy.

        `elements` indexes the model's elements, and `states` has each atom's charge and multiplicity.
        """
        learned = self.network(self.descriptor(elements, centres, neighbours, offsets, states))
        return learned + (self["fitted_energies"] + self["reference_energies"])[elements]

    def network(self, x: Tensor) -> Tensor:
        activation = torch.tanh if self.architecture.activation == "tanh" else functional.silu
        for index, outputs in enumerate(self.architecture.hidden):
            at = f"layers.{index}."
            y = activation(torch.addmm(self[at + "bias"], x, self[at + "weight"]))
            y = y * self[at + "gain"] if at + "gain" in self else y
            x = y + x if outputs == x.shape[1] else y + x.repeat(1, 2) if outputs == 2 * x.shape[1] else y
        return torch.addmv(self["output.bias"], x, self["output.weight"])

    def energies_forces_virials(
        self, elements: Tensor, centres: Tensor, neighbours: Tensor, offsets: Tensor, states: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return per-atom values. In training mode, all three are differentiable with respect to the weights."""
        offsets = offsets.detach().requires_grad_()
        energies = self(elements, centres, neighbours, offsets, states)
        (gradients,) = torch.autograd.grad(energies.sum(), offsets, create_graph=self.training)
        forces = gradients.new_zeros(len(elements), 3).index_add(0, centres, gradients)
        virials = gradients.new_zeros(len(elements), 3, 3)
        virials = virials.index_add(0, neighbours, -offsets.detach()[:, :, None] * gradients[:, None])
        return energies, forces.index_add(0, neighbours, -gradients), virials

    def descriptor(
        self, elements: Tensor, centres: Tensor, neighbours: Tensor, offsets: Tensor, states: Tensor | None = None
    ) -> Tensor:
        architecture, embedded = self.architecture, self["embedding"][elements]
        centre_shift, pair_shift = self.state_shifts(states, len(elements))
        distances = (offsets.square().sum(dim=1, keepdim=True) + 1e-14).sqrt()
        t = (distances / architecture.cutoff).clamp(max=1)
        envelope = (1 - t) ** 4 * (1 + 4 * t + 10 * t**2 + 20 * t**3 + 35 * t**4)
        channels = self._channels(distances, embedded[centres], embedded[neighbours], pair_shift[centres])

        def by_atom(values: Tensor) -> Tensor:
            return values.new_zeros(len(elements), *values.shape[1:]).index_add(0, centres, values)

        norms = (by_atom(torch.cat([envelope**2, envelope**4], dim=1)) + 0.25).sqrt()
        entries, probes = [by_atom(envelope * channels) / norms[:, :1]], {}
        for degree in architecture.degrees:
            count = architecture.channels_of(degree)
            shape = envelope**2 * self._harmonics(offsets / distances, degree)
            vectors = by_atom(shape[:, :, None] * channels[:, None, :count]) / norms[:, 1:, None]
            if degree <= 2:
                vectors = vectors + vectors @ self[f"mixing.{degree}"]
            rows, columns = torch.triu_indices(count, count, device=offsets.device)
            gram = (vectors.mT @ vectors)[:, rows, columns]
            entries.append(torch.where(rows == columns, gram, gram * math.sqrt(2)))
            probes[degree] = vectors @ self[f"probes.{degree}"] if f"probes.{degree}" in self else vectors
        for degrees, group in itertools.groupby(architecture.bispectrum(), key=lambda entry: entry[0]):
            _, chosen, weights = zip(*group, strict=True)
            cube = torch.einsum("ijk,nia,njb,nkc->nabc", self._constant(coupling(degrees)), *map(probes.get, degrees))
            entries.append(cube[:, *torch.tensor(chosen).T] * self._constant(np.array(weights)))
        projected = torch.einsum("mij,nmb,nja->nbai", self._constant(QUADRUPOLES), probes[2], probes[1])
        entries += [projected.square().sum(dim=-1).flatten(1), norms, embedded + centre_shift]
        return (torch.cat(entries, dim=1) - self["mean"]) / self["stddev"]

    def state_shifts(self, states: Tensor | None, atoms: int) -> tuple[Tensor, Tensor]:
        if states is None:
            return self["embedding"].new_zeros(atoms, 1), self["embedding"].new_zeros(atoms, 1)
        embedded = [self["state.charges"][states[:, 0] - CHARGES.start], self["state.multiplicities"][states[:, 1]]]
        shifts = _gate(torch.cat(embedded, dim=1) @ self["state.hidden"]) @ self["state.output"]
        return shifts[:, : self.architecture.channels], shifts[:, self.architecture.channels :]

    def radial(self, distances: Tensor) -> Tensor:
        """Return [distance][channels, then modes] for a column of distances that are already clamped to the floor."""
        frequencies = self["frequencies"]
        if self.architecture.basis == "bessel":
            distances = torch.where(distances == 0, 1e-7, distances)
            basis = torch.sin(frequencies * distances) / distances
        else:
            spread = self.architecture.cutoff / max(len(frequencies) - 1, 1)
            basis = torch.exp(-((distances - frequencies) ** 2) / (2 * spread**2))
        heads = self["radial.channels"]
        if self.architecture.modes:
            heads = torch.cat([heads, self["radial.modes"]], dim=1)
        return _gate(basis @ self["radial.hidden"]) @ heads

    def modulation(self, centre: Tensor, neighbour: Tensor, pair_shift: Tensor) -> Tensor:
        """Return [...][gain, a row for each mode, shift][channel] for the embeddings of a centre and a neighbour."""
        width, modes = self.architecture.channels, self.architecture.modes
        pair = _gate(torch.cat([centre, neighbour], dim=-1) @ self["pair.hidden"] + pair_shift) @ self["pair.output"]
        gain, shift, mixing = torch.split(torch.tanh(0.1 * pair), [width, width, width * modes], dim=-1)
        rows = [torch.unflatten(mixing, -1, (width, modes)).mT] if modes else []
        return torch.cat([1 + gain.unsqueeze(-2), *rows, (centre + neighbour + shift).unsqueeze(-2)], dim=-2)

    def _channels(self, distances: Tensor, centre: Tensor, neighbour: Tensor, pair_shift: Tensor) -> Tensor:
        floor, width = self.architecture.floor, self.architecture.channels
        if floor:
            distances = floor + functional.softplus(distances - floor, 1 / self.architecture.floor_width, 50)
        radial, modulation = self.radial(distances), self.modulation(centre, neighbour, pair_shift)
        mixed = (radial[:, width:, None] * modulation[:, 1:-1]).sum(dim=1)
        return radial[:, :width] * modulation[:, 0] + mixed + modulation[:, -1]

    def _harmonics(self, units: Tensor, degree: int) -> Tensor:
        powers = [torch.ones_like(units)]
        for _ in range(degree):
            powers.append(powers[-1] * units)
        monomials = [powers[x][:, 0] * powers[y][:, 1] * powers[z][:, 2] for x, y, z in exponents(degree)]
        return torch.stack(monomials, dim=1) @ self._constant(harmonic_coefficients(degree))
