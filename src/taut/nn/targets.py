"""Find the weights of a module that can be packed, and swap packed matrices in and out."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from taut.errors import InputError, ModelError
from taut.formats.matrix import Matrix
from taut.graph.values import Linear, Role
from taut.nn.kernel import Kernel
from taut.nn.layers import can_pack, is_transposed, pack, shape_of
from taut.nn.stacks import is_unstacked
from taut.nn.tensors import as_array
from taut.recipes.assignment import Inventory

_LEAST_TABLE_ROWS = 4096  # Smaller embeddings are mostly positions, which models often slice instead of calling.
_REGISTRIES = ("_parameters", "_buffers", "_non_persistent_buffers_set")  # Packing changes these parts of a layer.


@dataclass(frozen=True, eq=False)
class Target:
    """One weight to pack, and every layer that shares it."""

    linear: Linear
    layers: list[nn.Module]

    @property
    def name(self) -> str:
        return self.linear.name

    @property
    def size(self) -> int:
        return self.linear.outputs * self.linear.inputs

    @property
    def is_looked_up(self) -> bool:
        return any(isinstance(layer, nn.Embedding) for layer in self.layers)

    def weights(self) -> np.ndarray:
        """Return the original weights as [output][input]. The layers must not be packed yet."""
        weights = as_array(self.layers[0].get_parameter("weight"))
        return weights.T if is_transposed(self.layers[0]) else weights

    def pack(self, kernel: Kernel) -> None:
        for layer in self.layers:
            pack(layer, kernel)


def _routers(module: nn.Module) -> set[nn.Module]:
    """Return the layers that score the experts beside them. They are small, and rounding would change their choices."""
    return {
        layer
        for block in module.modules()
        for experts in filter(is_unstacked, block.children())
        for name, sibling in block.named_children()
        if name in ("gate", "router")
        for layer in sibling.modules()
        if type(layer) is nn.Linear and layer.out_features == len(experts.get_submodule("down_proj")._modules)
    }


def find_targets(module: nn.Module) -> list[Target]:
    if not isinstance(module, nn.Module):
        raise InputError(
            f"The module is a {type(module).__name__}; give a torch.nn.Module. taut.compress takes a folder."
        )
    holders = Counter(id(weight) for layer in module.modules() for weight in layer._parameters.values())
    sharing: dict[int, list[tuple[str, nn.Module]]] = {}
    routers = _routers(module)
    for name, layer in module.named_modules():
        if can_pack(layer) and layer not in routers:
            sharing.setdefault(id(layer.weight), []).append((name, layer))
    head, targets = getattr(module, "get_output_embeddings", lambda: None)(), []
    for key, named in sharing.items():
        (name, first), layers = named[0], [layer for _, layer in named]
        tables = sum(isinstance(layer, nn.Embedding) for layer in layers)
        if holders[key] > len(layers) or len({*map(is_transposed, layers)}) > 1:
            continue
        if tables == len(layers) and shape_of(first)[0] < _LEAST_TABLE_ROWS:
            continue
        weight = first.get_parameter("weight")
        if not (weight.is_cpu or weight.is_cuda):
            raise InputError(
                f"{name or 'The layer'} is on {weight.device}; expected its weights on the CPU or a GPU. Move it."
            )
        if not weight.isfinite().all():
            raise ModelError(
                f"{name or 'The layer'} holds NaN or infinity, and only finite weights can be rounded. Check it."
            )
        role: Role = "embedding" if tables == len(layers) else "head" if tables or head in layers else "other"
        targets.append(Target(Linear(name, role, *shape_of(first)), layers))
    if not targets:
        raise InputError(
            f"This {type(module).__name__} has no linear layer left to pack: it has none, or it is compressed already. "
            "Give a module with torch.nn.Linear layers."
        )
    return targets


def inventory_of(targets: Sequence[Target]) -> Inventory:
    return Inventory([[target.linear] for target in targets], [t.name for t in targets if t.is_looked_up])


def by_layer(targets: Sequence[Target], matrices: Mapping[str, Matrix]) -> dict[nn.Module, Matrix]:
    return {layer: matrices[target.name] for target in targets for layer in target.layers}


@contextlib.contextmanager
def restoring(targets: Sequence[Target]) -> Iterator[None]:
    """Give the layers their original weights back on leaving, whatever has been packed in between."""
    states = [
        (layer, type(layer), {key: value.copy() if key in _REGISTRIES else value for key, value in vars(layer).items()})
        for target in targets
        for layer in target.layers
    ]
    try:
        yield
    finally:
        for layer, kind, state in states:
            layer.__class__, layer.__dict__ = kind, state
