"""Let transformers' `from_pretrained` open a taut folder. It loads the plain tensors, and we supply the packed ones.

Without this import it finds no weights file that it knows, and fails.
"""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from taut.errors import InputError, ModelError, TautWarning
from taut.nn.kernel import Kernel
from taut.nn.layers import can_pack, check_fit, pack, untie
from taut.nn.stacks import stack_names, stacked_experts, unstack
from taut.nn.stored_layers import StoredLayers, read_layers
from taut.store.folder import MANIFEST, WEIGHTS, read_manifest
from taut.store.hf_config import METHOD

_OLDEST = (5, 27)


@register_quantization_config(METHOD)
class TautConfig(QuantizationConfigMixin):
    def __init__(self, **_: Any) -> None:
        self.quant_method: Any = METHOD


@register_quantizer(METHOD)
class TautQuantizer(HfQuantizer):
    requires_calibration = True  # This keeps transformers from asking it to quantize while loading.

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        import transformers

        if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
            raise ModelError(
                f"transformers is {transformers.__version__}, and taut needs 5.27. "
                "Run `pip install -U 'taut[transformers]'`."
            )
        if isinstance(device_map, dict) and any(str(device) != "cpu" for device in device_map.values()):
            raise InputError(
                f"device_map is {device_map}, and a taut folder is loaded on the CPU. "
                "Leave it out, and then call model.to('cuda')."
            )

    def update_device_map(self, device_map: Any) -> None:
        return None

    def update_attn_implementation(self, config: Any) -> Any:
        """Name the weights file. This is the only hook that sees the config before that file is looked for."""
        config.transformers_weights = WEIGHTS
        config.dtype = torch.float32  # "auto" takes this. The kernels work in fp32, so 16 bits would be slower.
        return config

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        folder = Path(checkpoint_files[0]).parent
        if model.name_or_path and not _is_complete(folder):
            _fetch_the_rest(model.name_or_path, folder)
        stored = read_layers(folder)
        if stored.towers_file:
            checkpoint_files.append(str(stored.towers_file))  # transformers reads this list next.
        expected, layers = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
        rename = _renamer(model, expected)
        kernels = {id(matrix): Kernel(matrix) for matrix in stored.layers.values()}
        places = {rename(f"{layer}.weight"): kernels[id(matrix)] for layer, matrix in stored.layers.items()}
        self._stacks = _set_stacks_aside(model, stored, rename, folder)
        for target, source in model.all_tied_weights_keys.items():
            for one, other in ((target, source), (source, target)):
                if one in places:
                    places.setdefault(other, places[one])
        self._packed = {
            layers[key.removesuffix(".weight")]: kernel for key, kernel in places.items() if key in expected
        }
        # The towers were packed by their shapes, so a few of their matrices may belong to other kinds of layer.
        in_towers = {rename(f"{layer}.weight").removesuffix(".weight") for layer in stored.towers}
        for name, layer in layers.items():
            if layer in self._packed:
                if not can_pack(layer) and name not in in_towers:
                    raise ModelError(
                        f"{folder} has {name} packed, and this model has a {type(layer).__name__} there. "
                        "Use the class that its config.json names."
                    )
                check_fit(name, layer, self._packed[layer])
        self._decoded = {layer for layer in self._packed if not can_pack(layer)}
        untie(model, [*self._packed])
        for layer in self._packed:  # Nothing is allocated or initialized for a weight that is no parameter.
            layer.weight = layer._parameters.pop("weight").detach()
        _check_whole(
            model, {rename(name, converting=True) for name in stored.tensors}, folder, is_text_only=stored.is_text_only
        )
        # Any tensor that has no place in the model is one of ours, or belongs to another head.
        model._keys_to_ignore_on_load_unexpected = {"."}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        decoded = vars(self).pop("_decoded")
        for layer, kernel in vars(self).pop("_packed").items():
            if layer in decoded:
                layer.weight = torch.nn.Parameter(torch.tensor(kernel.matrix.decode(), dtype=layer.weight.dtype))
            else:
                pack(layer, kernel)
        for experts, stacks in vars(self).pop("_stacks").items():
            unstack(experts)
            for name, matrices in zip(stack_names(experts), stacks, strict=True):
                for layer, kernel in zip(getattr(experts, name), map(Kernel, matrices), strict=True):
                    check_fit(f"expert in {name}", layer, kernel)
                    pack(layer, kernel)
        vars(model.config).pop("transformers_weights", None)
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _set_stacks_aside(model: Any, stored: StoredLayers, rename: Any, folder: Path) -> dict[Any, Any]:
    """Keep transformers from loading the stacks of experts that are packed. Return their matrices, by module."""
    modules, found = stacked_experts(model), {}
    stacks = {rename(name): matrices for name, matrices in stored.stacks.items()}
    for router, matrices in stored.mixtures.items():
        beside = (f"{rename(router).rsplit('.', levels)[0]}.experts" for levels in (2, 3))
        if not (place := next((name for name in beside if name in modules), None)):
            raise ModelError(
                f"{folder} has packed experts, and those of {type(model).__name__} do not follow transformers' experts "
                "interface. Run it with taut.load, or decode it with `taut export --to hf`."
            )
        stacks |= {f"{place}.{name}": own for name, own in zip(stack_names(modules[place]), matrices, strict=True)}
    for place, experts in modules.items():
        names = stack_names(experts)
        own = [stacks.get(f"{place}.{name}", []) for name in names]
        if [*map(len, own)] == [len(getattr(experts, name)) for name in names]:
            found[experts] = own
            for name in names:
                setattr(experts, name, experts._parameters.pop(name).detach())  # type: ignore[union-attr]
    return found


def _is_complete(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and all((folder / name).exists() for name in read_manifest(folder).files)


def _fetch_the_rest(name: str, folder: Path) -> None:
    """Download the other files of a Hub model, since transformers fetches only those that it reads itself."""
    from taut.store.hub import download, is_hub_name
    from taut.store.module_folder import CARRIED_PATTERNS

    if folder.parent.name == "snapshots" and is_hub_name(name):
        download(name, [*CARRIED_PATTERNS, "*.safetensors"], folder.name, folder.parents[2])


def _renamer(model: Any, expected: dict[str, Any]) -> Any:
    """Return a function that maps a name on disk to the name in memory, by transformers' own rules."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mapping = get_model_conversion_mapping(model)
    renamings, converters = ([r for r in mapping if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter))

    def rename(name: str, *, converting: bool = False) -> str:
        """With `converting`, a tensor may also go into one that transformers makes of several."""
        trials: list[tuple[Any, Any]] = [(renamings, []), ([], []), *[(renamings, converters)] * converting]
        found = (rename_source_key(name, *rules, model.base_model_prefix, expected)[0] for rules in trials)
        return next((key for key in found if key in expected), name)

    return rename


def _check_whole(model: Any, found: set[str], folder: Path, *, is_text_only: bool) -> None:
    """Refuse missing weights. transformers would fill them at random, which is right only for a new head."""
    ties = model.all_tied_weights_keys
    found = found | {a for a, b in ties.items() if b in found} | {b for a, b in ties.items() if a in found}
    base = {*map(id, model.base_model.state_dict(keep_vars=True).values())}
    if is_text_only and base - (text := {*map(id, model.get_decoder().state_dict(keep_vars=True).values())}):
        problem = f"{folder} holds only a text model, so the other parts of {type(model).__name__} have random weights."
        warnings.warn(f"{problem} Give it only text.", TautWarning, stacklevel=2)
        others = [name for name, part in model.state_dict(keep_vars=True).items() if id(part) in base - text]
        model._keys_to_ignore_on_load_missing = {
            *(model._keys_to_ignore_on_load_missing or ()),
            *map(re.escape, others),
        }
    optional = re.compile("|".join(["pooler", *(model._keys_to_ignore_on_load_missing or ())]))
    for name, parameter in model.named_parameters():
        if id(parameter) in base and name not in found and not optional.search(name):
            raise ModelError(
                f"{folder} has nothing for {name} of {type(model).__name__}. "
                "Load it with the class that its config.json names."
            )
