"""Run the records of the row steps in plain PyTorch.

These functions are the twins of the native row kernels, and a GPU runs them as they are.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from taut.kernels.program import Record

_ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda x, _: functional.silu(x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "relu": lambda x, _: functional.relu(x),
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
            return lambda x: norm(x.unflatten(1, [-1, *size]), size, **held, eps=numbers["epsilon"]).flatten(1)
        case "activate":
            function, limit = _ACTIVATIONS[record.names["function"]], numbers["limit"]
            return lambda x, *gated: function(x, limit) * gated[0] if gated else function(x, limit)
        case "add":
            return lambda left, right: torch.add(left, right, alpha=numbers["factor"])
        case "gather":
            return lambda x: x.index_select(1, held["sources"])
        case "couple":
            factors = held["factors"]
            return lambda x: torch.einsum("ijk,tjk->tik", factors, x.unflatten(1, factors.shape[1:])).flatten(1)
    raise ValueError(f"PyTorch runs no record of the kind {record.kind}")
