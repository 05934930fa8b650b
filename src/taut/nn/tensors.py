"""Between torch's tensors and the arrays of a weights file."""

import numpy as np
import torch

from taut.store.dtypes import BF16


def as_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return tensor.view(torch.int16).numpy().view(BF16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """A copy, since the file is mapped read-only."""
    return torch.tensor(array.view(np.int16)).view(torch.bfloat16) if array.dtype == BF16 else torch.tensor(array)
