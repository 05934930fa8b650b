"""Define layers whose weights stay packed. A layer is converted in place, so hooks and references stay valid."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from taut.errors import InputError, ModelError, OutputError, TautError
from taut.formats.stored import describe_matrices, read_matrices
from taut.nn.kernel import Kernel, embedding, linear
from taut.store.tensor_file import TensorFile, tensors_as_bytes


class PackedWeight(torch.Tensor):
    """The `weight` of a packed layer. Reading its shape or type is free, and each use of its values decodes them."""

    kernel: Kernel

    @staticmethod
    def __new__(cls: Any, kernel: Kernel, like: torch.Tensor) -> "PackedWeight":
        weight: PackedWeight = torch.Tensor._make_wrapper_subclass(
            cls, (kernel.outputs, kernel.inputs), dtype=like.dtype, device=like.device
        )
        weight.kernel = kernel
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.kernel.outputs} x {self.kernel.inputs}, {self.kernel.matrix.label})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear and len(args) > 1 and isinstance(args[1], cls):
            return linear(args[0], args[1].kernel, args[2] if len(args) > 2 else (kwargs or {}).get("bias"))
        if getattr(function, "__name__", "") in ("__setitem__", "__set__") and isinstance(args[0], cls):
            raise _read_only()
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:
            return cls(args[0].kernel, args[0])
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | (kwargs or {})
        if any(
            a.alias_info and a.alias_info.is_write and isinstance(given.get(a.name), cls) for a in op._schema.arguments
        ):
            raise _read_only()
        args, kwargs = _pytree.tree_map_only(
            cls, lambda weight: weight.kernel.decode(weight.device).to(weight.dtype), (args, kwargs)
        )
        return op(*args, **kwargs or {})


def _read_only() -> TautError:
    return TautError(
        "A packed layer's weights cannot be changed. Change the original and compress it, or keep an adapter apart."
    )


class Packed(nn.Module):
    """The base of packed layers. In a state dict, `weight` is the packed bytes, which an ordinary layer refuses."""

    kernel: Kernel
    like: torch.Tensor  # This empty tensor follows the module's type and device.
    lists_weight = True

    @property
    def weight(self) -> torch.Tensor:
        return PackedWeight(self.kernel, self.like)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.kernel.matrix.label}"

    def reset_parameters(self) -> None:
        raise _read_only()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.lists_weight:
            data = tensors_as_bytes(*describe_matrices({"weight": self.kernel.matrix}))
            destination[f"{prefix}weight"] = torch.from_numpy(data)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, unexpected: Any, errors: Any
    ) -> None:
        state, name = dict(state), f"{prefix}weight"
        if (data := state.pop(name, None)) is None:
            missing.append(name)
        else:
            try:
                self.kernel = self._read_kernel(name, data)
            except ModelError as problem:
                errors.append(str(problem))
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def _read_kernel(self, name: str, data: torch.Tensor) -> Kernel:
        if data.dtype != torch.uint8 or data.ndim != 1:
            raise ModelError(f"{name} is {data.dtype}, and this layer is packed. Load it before compressing.")
        matrix = read_matrices(TensorFile(Path(name), data.cpu().clone().numpy().data)).get("weight")
        if not matrix or (matrix.outputs, matrix.inputs) != (self.kernel.outputs, self.kernel.inputs):
            raise ModelError(f"{name} is not a packed matrix of this layer's shape. Use the module that it came from.")
        return Kernel(matrix)


class PackedLinear(Packed, nn.Linear):  # type: ignore[override]
    """A linear layer on taut's kernels, made by `compress` and `load`. Gradients reach its input and its bias."""

    _was_transposed = False  # It was transformers' Conv1D, whose checkpoint holds inputs by outputs.

    def __init__(self, *_: object, **__: object) -> None:
        raise InputError("A PackedLinear is not built directly. Give an ordinary layer to taut.nn.compress.")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.kernel, self.bias)


class PackedEmbedding(Packed, nn.Embedding):  # type: ignore[override]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return embedding(input, self.kernel).to(self.like.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        own = type(self).__bases__[0]
        return _blank_embedding, (nn.Embedding if own is Packed else own,), self.__dict__


@functools.cache
def _embedding_class(own: type) -> type:
    """Return the packed class for an embedding. A subclass keeps its `forward`, and finds ours as its `super()`."""
    return PackedEmbedding if own is nn.Embedding else type(f"Packed{own.__name__}", (own, PackedEmbedding), {})


def _blank_embedding(own: type) -> object:
    return object.__new__(_embedding_class(own))


def is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def can_pack(layer: nn.Module) -> bool:
    """Tell whether a layer can be packed.

    Subclasses of Linear cannot: their `forward` is their own, or their parent reads their weights.
    """
    weight = layer._parameters.get("weight")
    is_table = isinstance(layer, nn.Embedding) and layer.max_norm is None
    is_known = type(layer) is nn.Linear or is_transposed(layer) or is_table
    return (
        is_known
        and type(weight) is nn.Parameter
        and weight.is_floating_point()
        and weight.ndim == 2
        and weight.numel() > 0
    )


def shape_of(layer: nn.Module) -> tuple[int, int]:
    """Return the outputs and the inputs, or an embedding's rows and their width."""
    rows, columns = layer.weight.shape  # type: ignore[misc]
    return (columns, rows) if is_transposed(layer) else (rows, columns)


def check_fit(name: str, layer: nn.Module, kernel: Kernel) -> None:
    if shape_of(layer) != (kernel.outputs, kernel.inputs) or (
        isinstance(layer, nn.Embedding) and not kernel.allows_look_up
    ):
        raise ModelError(
            f"The stored {name} is {kernel.outputs} x {kernel.inputs} in {kernel.matrix.label}, which does not suit "
            f"{layer}. Build the module as it was when it was saved."
        )


def pack(layer: nn.Module, kernel: Kernel) -> None:
    if not isinstance(layer, Packed):
        weight: Any = layer.weight
        like = torch.empty(0, dtype=weight.dtype, device="cpu" if weight.is_meta else weight.device)
        transposed = is_transposed(layer)
        del layer.weight
        own: type = type(layer)
        layer.__class__ = _embedding_class(own) if isinstance(layer, nn.Embedding) else PackedLinear
        layer.register_buffer("like", like, persistent=False)
        if isinstance(layer, PackedLinear):
            layer.out_features, layer.in_features, layer._was_transposed = kernel.outputs, kernel.inputs, transposed
    layer.kernel = kernel  # type: ignore[assignment]


def untie(model: nn.Module, layers: list[nn.Module]) -> None:
    """Stop transformers from tying the weights that these layers no longer have."""
    gone = set(layers)
    for owner in model.modules():
        if ties := getattr(owner, "all_tied_weights_keys", None):
            names = {f"{name}.weight" for name, layer in owner.named_modules(remove_duplicate=False) if layer in gone}
            kept = {target: source for target, source in ties.items() if not {target, source} & names}
            if kept != ties:
                owner.all_tied_weights_keys = owner._tied_weights_keys = kept  # type: ignore[assignment]


def is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def guard_saving(model: nn.Module) -> None:
    """Disable `save_pretrained`, which would write a checkpoint that nothing can load."""
    for owner in filter(is_pretrained, model.modules()):
        if any(isinstance(layer, Packed) for layer in owner.modules()):
            vars(owner)["save_pretrained"] = _refuse_saving


def _refuse_saving(*_: object, **__: object) -> None:
    raise OutputError("This model has packed layers, which save_pretrained cannot store. Use taut.nn.save.")
