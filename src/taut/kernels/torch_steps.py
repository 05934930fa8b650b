"""Run the records of the row steps and of mixtures in plain PyTorch.

These functions are the twins of the native kernels, and a GPU runs them as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from taut.formats.trellis import scale_values, stored_places
from taut.kernels.program import Record

_ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda x, _: functional.silu(x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "relu": lambda x, _: functional.relu(x),
    "relu2": lambda x, _: functional.relu(x).square(),
    "sigmoid": lambda x, _: torch.sigmoid(x),
    "identity": lambda x, _: x,
    "tanh": lambda x, limit: limit * torch.tanh(x / limit),
}


def row_function(record: Record, upload: Callable[[np.ndarray], Tensor] = torch.tensor) -> Callable[..., Tensor]:
    """Return the function from a step's inputs to its output, each as [row][column]."""
    numbers: dict[str, Any] = record.numbers
    held = {name: upload(array) for name, array in record.arrays.items()}
    match record.kind:
        case "normalize":
            norm: Any = functional.layer_norm if numbers["centered"] else functional.rms_norm
            size = [numbers["size"]]
            if len(held["weight"]) > size[0]:
                weight, bias = held["weight"], held.get("bias", 0)
                return lambda x: (
                    norm(x.unflatten(1, [-1, *size]), size, eps=numbers["epsilon"]).flatten(1) * weight + bias
                )
            return lambda x: norm(x.unflatten(1, [-1, *size]), size, **held, eps=numbers["epsilon"]).flatten(1)
        case "activate":
            function, limit = _ACTIVATIONS[record.names["function"]], numbers["limit"]
            return lambda x, *gated: function(x, limit) * gated[0] if gated else function(x, limit)
        case "clamped_swiglu":
            return partial(_clamped_swiglu, numbers["limit"], numbers["slope"])
        case "gate":
            return lambda x, score: x * torch.sigmoid(score)
        case "scale":
            return lambda x: x * held["factors"]
        case "add":
            return lambda left, right: torch.add(left, right, alpha=numbers["factor"])
        case "gather":
            return lambda x: x.index_select(1, held["sources"])
        case "unsort":
            sources, scales = (upload(read(record.arrays["scales"])) for read in (stored_places, scale_values))
            return partial(_unsort, sources, scales, held.get("bias"), bool(numbers["common"]))
        case "couple":
            factors = held["factors"]
            return lambda x: torch.einsum("ijk,tjk->tik", factors, x.unflatten(1, factors.shape[1:])).flatten(1)
    raise ValueError(f"PyTorch runs no record of the kind {record.kind}")


def _unsort(sources: Tensor, scales: Tensor, bias: Tensor | None, has_common: bool, x: Tensor) -> Tensor:
    y = x.index_select(1, sources) * scales
    y = y + x[:, len(sources), None] * (scales != 0) if has_common else y
    return y if bias is None else y + bias


def _clamped_swiglu(limit: float, slope: float, gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(slope * gate) * (up.clamp(-limit, limit) + 1)


def mixing_function(
    record: Record, run_expert: Callable[[int, Tensor], Tensor], upload: Callable[[np.ndarray], Tensor] = torch.tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the function from the experts' input and the router's logits to the output of a mixture."""
    numbers: dict[str, Any] = record.numbers
    held = {name: upload(array) for name, array in record.arrays.items()}

    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid() if numbers["sigmoid"] else logits.softmax(dim=1)
        has_groups = numbers["chosen_groups"] < numbers["groups"]
        ranks = scores + held.get("selection_bias", 0) if has_groups or "selection_bias" in held else logits
        if has_groups:
            grouped = ranks.unflatten(1, [numbers["groups"], -1])
            worth = grouped.topk(2).values.sum(dim=2)
            is_closed = torch.ones_like(worth, dtype=torch.bool).scatter(
                1, worth.topk(numbers["chosen_groups"])[1], False
            )
            ranks = grouped.masked_fill(is_closed[..., None], -torch.inf).flatten(1)
        choices = ranks.topk(numbers["chosen"]).indices
        shares = scores.gather(1, choices)
        shares = shares / (shares.sum(dim=1, keepdim=True) + 1e-20) if numbers["normalized"] else shares
        return choices, shares * held["factors"][choices]

    def mix(x: Tensor, logits: Tensor) -> Tensor:
        choices, shares = route(logits)
        order, parts = choices.ravel().argsort(stable=True), x.new_empty(shares.numel(), x.shape[1])
        for number, own in enumerate(order.split(torch.bincount(choices.ravel()).tolist())):
            if len(own):
                rows = x[own // numbers["chosen"]]
                parts[own] = run_expert(number, rows * shares.ravel()[own, None] if numbers["scales_input"] else rows)
        by_row = parts.view(*shares.shape, x.shape[1])
        return (by_row if numbers["scales_input"] else by_row * shares[..., None]).sum(dim=1)

    return mix
