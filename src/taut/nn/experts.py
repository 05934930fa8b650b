"""Run a taut folder's packed experts in place of transformers' module, which holds them as 3-D tensors."""

from collections.abc import Callable

import torch
from torch import nn

from taut.graph.plan import Experts
from taut.graph.weights import Weights
from taut.nn.kernel import Kernel, linear


class PackedExperts(nn.Module):
    has_its_own_folder = True

    def __init__(self, step: Experts, weights: Weights, activation: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.kernels = [[Kernel(weights.matrix(w)) for w in expert.linears().values()] for expert in step.experts]
        self.activation = activation

    def extra_repr(self) -> str:
        return f"{len(self.kernels)} experts, {self.kernels[0][0].matrix.label}"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        mixed = torch.zeros_like(hidden_states)
        for number in top_k_index.unique().tolist():
            rows, ranks = torch.where(top_k_index == number)
            x, (*first, down) = hidden_states[rows], self.kernels[number]
            halves = [linear(x, kernel, None) for kernel in first]
            gate, up = halves if len(halves) == 2 else halves[0].chunk(2, dim=-1)
            output = linear(self.activation(gate) * up, down, None) * top_k_weights[rows, ranks, None]
            mixed.index_add_(0, rows, output.to(mixed.dtype))
        return mixed
