"""Read what a config says about the quantization of its checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taut.errors import ModelError
from taut.lm.models.config import Config
from taut.lm.models.prequantized.integers import Reader, awq_reader, compressed_tensors_reader, gptq_reader
from taut.store.hf_config import QUANTIZATION_KEY
from taut.store.text import read_object

Block = tuple[int, int]  # This many outputs and inputs share a scale.
USE_ORIGINAL = "Use the original BF16, fp16 or fp32 weights."
# Early releases of AutoGPTQ and of ModelOpt left config.json as it was, and wrote these files.
_GPTQ_SETTINGS, _MODELOPT_SETTINGS = SETTINGS_FILES = ("quantize_config.json", "hf_quant_config.json")
_COMPRESSED_FORMATS = [
    *("pack-quantized", "int-quantized", "naive-quantized", "mixed-precision"),
    *("float-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
]
# The others, such as NVFP4_AWQ, also scale the inputs of a matrix or add to its outputs.
_MODELOPT_ALGORITHMS = [
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "MIXED_PRECISION"),
    *("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A8_MXFP4_FP8"),
]
_USUAL_BLOCK, _MX_BLOCK = (128, 128), (1, 32)


@dataclass(frozen=True)
class Scheme:
    """The ways in which a checkpoint's matrices may be stored."""

    read_integers: Reader | None = None
    integer_key: str = ""  # A layer of integers has a tensor of this name.
    blocks: Sequence[Block] = ()  # An FP8 matrix may have a scale for each block of one of these sizes.
    unapplied: Sequence[str] = ()  # These keys ask for quantized activations, or for a quantized KV cache.


def _block(settings: Config, key: str) -> Block:
    match settings.values.get(key):
        case None:
            return _USUAL_BLOCK
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise settings.refuse(key, "two positive whole numbers")


def _keys_set(settings: Config, *keys: str) -> list[str]:
    return [key for key in keys if settings.values.get(key)]


def _fp8(settings: Config) -> Scheme:
    unapplied = _keys_set(settings, "activation_scheme", "activation_scale_ub", "kv_cache_scheme")
    return Scheme(blocks=[_block(settings, "weight_block_size"), _MX_BLOCK], unapplied=unapplied)


def _unapplied_in_groups(settings: Config) -> list[str]:
    groups = settings.section("config_groups")
    keys = (_keys_set(groups.section(name), "input_activations", "output_activations") for name in groups.values)
    return [*dict.fromkeys(key for own in keys for key in own), *_keys_set(settings, "kv_cache_scheme")]


def _compressed_tensors(settings: Config) -> Scheme:
    settings.choice("format", _COMPRESSED_FORMATS)
    if settings.values.get("transform_config"):
        raise settings.refuse("transform_config", "none, since taut does not apply its transforms")
    if settings.section("sparsity_config").values.get("format", "dense") != "dense":
        raise settings.refuse("sparsity_config", "none, or the format dense")
    groups, blocks = settings.section("config_groups"), []
    for weights in (groups.section(name).section("weights") for name in groups.values):
        if weights.values.get("type") == "float":
            if weights.integer("num_bits") not in (4, 8):
                raise weights.refuse("num_bits", "4 or 8, for floats")
            blocks += [_block(weights, "block_structure")] if weights.has("block_structure") else []
            blocks += [(1, weights.integer("group_size"))] if weights.values.get("group_size") not in (None, -1) else []
    return Scheme(compressed_tensors_reader(settings), "weight_scale", blocks, _unapplied_in_groups(settings))


def _modelopt(settings: Config) -> Scheme:
    if settings.has("quantization"):
        settings = settings.section("quantization")
    layers = settings.section("quantized_layers")
    for own in (settings, *map(layers.section, layers.values)):
        own.choice("quant_algo", _MODELOPT_ALGORITHMS, "FP8")
    unapplied = [*_unapplied_in_groups(settings), *_keys_set(settings, "kv_cache_quant_algo")]
    return Scheme(blocks=[_USUAL_BLOCK, _MX_BLOCK], unapplied=unapplied)


_METHODS: dict[str, Callable[[Config], Scheme]] = {
    "gptq": lambda settings: Scheme(gptq_reader(settings), "qweight"),
    "awq": lambda settings: Scheme(awq_reader(settings), "qweight"),
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp8": _fp8,
    "mxfp4": lambda _: Scheme(),
    "modelopt": _modelopt,
}


def with_settings_files(config: Config, folder: Path) -> Config:
    """Return the config with the quantization settings that a tool kept in a file of its own."""
    own = config.section(QUANTIZATION_KEY).values
    settings: dict[str, Any] = {}
    if not own and (gptq := read_object(folder / _GPTQ_SETTINGS, optional=True)):
        settings = {"quant_method": "gptq"} | gptq
    elif "quant_method" not in own:
        path = folder / _MODELOPT_SETTINGS
        modelopt = Config(read_object(path, optional=True), path).section("quantization").values | own
        if modelopt.get("quant_algo"):
            settings = {"quant_method": "modelopt"} | modelopt
            _modelopt(Config(settings, config.path if own else path))
    return config.changed(**{QUANTIZATION_KEY: settings}) if settings else config


def quantized_with(config: Config) -> str | None:
    """Return the method with which the model is already quantized, if any. Raise if taut cannot read it."""
    if not (settings := config.section(QUANTIZATION_KEY)).values:
        return None
    method = settings.values.get("quant_method", "an unnamed method")
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise ModelError(
            f"{config.path} says that the model is already quantized, with {method!s:.60}, and taut reads only "
            f"{', '.join(_METHODS)}. {USE_ORIGINAL}"
        )
    read_scheme(config, method.lower())
    return method.lower()


def read_scheme(config: Config, method: str) -> Scheme:
    return _METHODS[method](config.section(QUANTIZATION_KEY))
