"""Read the tensors of a Hugging Face checkpoint, from one file or from shards."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from taut.errors import ModelError
from taut.store.dtypes import BF16
from taut.store.memory_copies import fit_in_memory, unchanged
from taut.store.tensor_file import TensorFile
from taut.store.text import FETCH_AGAIN, read_object, read_start

# These are in transformers' order of preference. Any other weight file in the folder is ignored.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass
class Checkpoint:
    entry: Path
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    files: list[TensorFile] = field(default_factory=list)
    is_private: bool = False  # The tensors are copies in memory, so a change to the files does not reach them.

    def release(self) -> None:
        for file in self.files:
            file.release()


def read_index(path: Path) -> dict[str, str]:
    """Return the name of the shard that holds each tensor."""
    shards = read_object(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{path} has no weight_map to say which file holds each tensor. {FETCH_AGAIN}")
    for shard in shards.values():
        if not isinstance(shard, str) or "\0" in shard or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise ModelError(f"{path} names the shard {shard!r}; expected a file inside that folder. {FETCH_AGAIN}")
    return shards


def find_entry(folder: Path) -> Path | None:
    """Return the folder's weights file or its index of shards, if it has one."""
    return next((folder / name for name in ENTRY_FILES if (folder / name).exists()), None)


def open_checkpoint(folder: Path, *, private: bool = False) -> Checkpoint:
    """Open and check every shard. With `private`, copy them into memory if they fit."""
    if not (entry := find_entry(folder)):
        raise ModelError(f"{folder} has no weights: expected one of {', '.join(ENTRY_FILES)}. {FETCH_AGAIN}")
    return read_checkpoint(entry, private=private)


def read_checkpoint(entry: Path, *, private: bool = False) -> Checkpoint:
    """Read a checkpoint from `entry`, which is one file of weights or an index of shards."""
    checkpoint, index = Checkpoint(entry), read_index(entry) if entry.suffix == ".json" else None
    paths = [entry.parent / shard for shard in sorted(set(index.values()))] if index else [entry]
    checkpoint.is_private = private = private and fit_in_memory(paths)

    def open_shard(path: Path) -> dict[str, np.ndarray]:
        if ".bin" in entry.suffixes:
            return _read_pickled(path, private)
        checkpoint.files.append(TensorFile(path, private=private))
        return checkpoint.files[-1].tensors

    with unchanged([entry, *paths]):
        shards = {path: open_shard(path) for path in paths}
    if not index:
        checkpoint.tensors = shards[entry]
        return checkpoint
    for name, shard in index.items():
        path = entry.parent / shard
        if name not in shards[path]:
            raise ModelError(f"{path} lacks {name}, which {entry.name} places there. {FETCH_AGAIN}")
        checkpoint.tensors[name] = shards[path][name]
    return checkpoint


def _read_pickled(path: Path, private: bool) -> dict[str, np.ndarray]:
    start = read_start(path, FETCH_AGAIN)
    try:
        import torch
    except ImportError:
        torch_is_safe = False
    else:
        torch_is_safe = torch.__version__ >= "2.6"  # Before that, weights_only could still run code.
    if not torch_is_safe:
        raise ModelError(
            f"{path} is a PyTorch pickle, and reading it safely needs torch 2.6 or later. "
            "Run `pip install -U 'taut[torch]'`, or use the model's safetensors files."
        )
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK") and not private)
        return {
            name: tensor.detach().view(torch.int16).numpy().view(BF16)
            if tensor.dtype == torch.bfloat16
            else tensor.detach().numpy()
            for name, tensor in state.items()
            if isinstance(tensor, torch.Tensor)
        }
    except Exception as problem:  # torch raises a dozen kinds for a damaged file.
        raise ModelError(
            f"{path} is damaged, or holds more than plain tensors ({type(problem).__name__}). {FETCH_AGAIN}"
        ) from None
