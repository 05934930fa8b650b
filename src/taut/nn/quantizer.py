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
from taut.formats.stored_module import open_module
from taut.graph.plan import Experts
from taut.graph.weights import Weights
from taut.lm.models.source import open_source, packed_weights
from taut.nn.experts import PackedExperts
from taut.nn.kernel import Kernel
from taut.nn.layers import can_pack, check_fit, pack, untie
from taut.store.folder import MANIFEST, WEIGHTS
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
        if not (folder / MANIFEST).exists() and model.name_or_path:
            _fetch_the_rest(model.name_or_path, folder)
        weights, stored, mixtures = _open(folder)
        expected, layers = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
        rename = _renamer(model, expected)
        kernels = {name: Kernel(weights.packed[name]) for name in {*stored.values()}}
        places = {rename(f"{layer}.weight"): kernels[name] for layer, name in stored.items()}
        for target, source in model.all_tied_weights_keys.items():
            for one, other in ((target, source), (source, target)):
                if one in places:
                    places.setdefault(other, places[one])
        self._packed = {
            layers[key.removesuffix(".weight")]: kernel for key, kernel in places.items() if key in expected
        }
        for name, layer in layers.items():
            if layer in self._packed:
                if not can_pack(layer):
                    raise ModelError(
                        f"{folder} has {name} packed, and this model has a {type(layer).__name__} there. "
                        "Use the class that its config.json names."
                    )
                check_fit(name, layer, self._packed[layer])
        for step in mixtures:
            block = model.get_submodule(rename(step.router.tensor).rsplit(".", 2)[0])
            block.experts = PackedExperts(step, weights, block.experts.act_fn)
        untie(model, [*self._packed])
        for layer in self._packed:  # Nothing is allocated or initialized for a weight that is no parameter.
            layer.weight = layer._parameters.pop("weight").detach()
        found = {*map(rename, weights.checkpoint.tensors)}
        _check_whole(model, found, folder)
        # Any tensor that has no place in the model is one of ours, or belongs to another head.
        model._keys_to_ignore_on_load_unexpected = {"."}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for layer, kernel in vars(self).pop("_packed").items():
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


def _fetch_the_rest(name: str, folder: Path) -> None:
    """Download the other files of a Hub model, since transformers fetches only those that it reads itself."""
    from taut.store.hub import download, is_hub_name
    from taut.store.module_folder import CARRIED_PATTERNS

    if folder.parent.name == "snapshots" and is_hub_name(name):
        download(name, [*CARRIED_PATTERNS, "*.safetensors"], folder.name, folder.parents[2])


def _open(folder: Path) -> tuple[Weights, dict[str, str], list[Experts]]:
    """Return the weights, the name of each packed layer's matrix, and the mixtures of experts."""
    if module := open_module(folder):
        return packed_weights(module.file), module.contents.layers, []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The adapter", TautWarning)  # Here transformers attaches it.
        source = open_source(folder)
    if source.sliced_width:
        raise ModelError(
            f"{folder} is sliced, and transformers has no place for its extra matrices. Run it with taut.load."
        )
    inside = {name for step in source.plan.mixtures for expert in step.experts for name in expert.linears()}
    return source.weights, {name: name for name in source.weights.packed if name not in inside}, source.plan.mixtures


def _renamer(model: Any, expected: dict[str, Any]) -> Any:
    """Return a function that maps a name on disk to the name in memory, by transformers' own rules."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]

    def rename(name: str) -> str:
        found = (rename_source_key(name, rules, [], model.base_model_prefix, expected)[0] for rules in (renamings, []))
        return next((key for key in found if key in expected), name)

    return rename


def _check_whole(model: Any, found: set[str], folder: Path) -> None:
    """Refuse missing weights. transformers would fill them at random, which is right only for a new head."""
    ties = model.all_tied_weights_keys
    found = found | {a for a, b in ties.items() if b in found} | {b for a, b in ties.items() if a in found}
    base = {id(parameter) for parameter in model.base_model.parameters()}
    optional = re.compile("|".join(["pooler", *(model._keys_to_ignore_on_load_missing or ())]))
    for name, parameter in model.named_parameters():
        if id(parameter) in base and name not in found and not optional.search(name):
            raise ModelError(
                f"{folder} has nothing for {name} of {type(model).__name__}. "
                "Load it with the class that its config.json names."
            )
