"""Convert between torch's tensors and the arrays of a weights file."""

from collections.abc import Mapping

import numpy as np
import torch
import xxhash

from taut.store.dtypes import BF16


def as_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return tensor.view(torch.int16).numpy().view(BF16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Copy the array, since its file is mapped read-only."""
    return torch.tensor(array.view(np.int16)).view(torch.bfloat16) if array.dtype == BF16 else torch.tensor(array)


def checksum_of(tensors: Mapping[str, torch.Tensor]) -> str:
    """Hash the names, types, shapes and values."""
    checksum = xxhash.xxh3_64()
    for name, tensor in tensors.items():
        checksum.update(ascii((name, tensor.dtype, tensor.shape)).encode())
        checksum.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
