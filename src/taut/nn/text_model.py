"""Open a text model that the engine does not run with transformers, uncompressed or from a module's folder."""

import contextlib
import copy
import os
import warnings
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from taut.errors import ModelError, TautWarning
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.models.adapters.locating import Located, locate_with_adapter
from taut.lm.models.config import Config
from taut.lm.models.prequantized.settings import USE_ORIGINAL
from taut.lm.models.source import Source
from taut.nn.adapters import open_original, quantization_of
from taut.nn.kernel import Kernel
from taut.nn.layers import Packed
from taut.nn.pretrained import load_pretrained, quietly, read_config, using_threads
from taut.nn.text_engine import TransformersEngine
from taut.store.checkpoint import Checkpoint
from taut.store.folder import is_taut_folder
from taut.store.hf_config import CONFIG
from taut.store.module_folder import CARRIED_PATTERNS
from taut.store.text import read_object

_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_GENERATORS = {**modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, **_CAUSAL}


def open_text_model(
    model: str | os.PathLike[str], device: Device, *, private: bool
) -> tuple[Source, TransformersEngine]:
    """Open a model by its folder or Hub name. `private` copies its weights out of their files."""
    with quietly(), using_threads(device.threads):
        located = locate_with_adapter(model, CARRIED_PATTERNS, _generator_config)
        config = _generator_config(located.base)
        module = load_pretrained(located.base) if is_taut_folder(located.base) else _open_original(located, config)
        if private:
            _copy_weights(module)
        launcher = getattr(device, "launcher", None)  # Only a GPU has one.
        engine = TransformersEngine(module.to(launcher.place) if launcher else module, device)
    folder, text = located.folder, config.get_text_config(decoder=True)
    own = Config({key: getattr(text, key, None) for key in ("bos_token_id", "eos_token_id")}, folder / CONFIG)
    files = [
        Config(read_object(folder / name, optional=True), folder / name) for name in (CONFIG, "generation_config.json")
    ]
    ends = frozenset(token for settings in (own, *files) for token in settings.integers("eos_token_id"))
    weights = Weights(Checkpoint(folder))
    return Source(os.fspath(model), folder, own, engine.plan, weights, ends, None, located=located), engine


def _generator_config(folder: Path) -> Any:
    """Return the config, which names a class that generates text. Raise if the model is of another kind."""
    if not (folder / CONFIG).exists():
        raise ModelError(
            f"{folder} holds a PyTorch module with no {CONFIG}, and so no language model. Load it with taut.nn.load."
        )
    config = read_config(folder)
    if not config.architectures and config.model_type in _GENERATORS and getattr(config, "is_decoder", True):
        config.architectures = [_GENERATORS[config.model_type]]
    name = str((config.architectures or [f"model of the type {config.model_type}"])[0])
    if not hasattr(transformers, name) and name.endswith("CausalLM") and config.model_type in _CAUSAL:
        config.architectures = [name := _CAUSAL[config.model_type]]
    advice = "Use a causal language model, or load this one in Python, with transformers and `import taut.nn`."
    if not getattr(config.get_text_config(decoder=True), "is_causal", True):
        raise ModelError(f"{folder / CONFIG} sets is_causal to false, so the model generates no text. {advice}")
    if config.is_encoder_decoder:
        raise ModelError(f"{folder} holds a {name:.80}, an encoder-decoder, which does not continue a text. {advice}")
    if name not in {*_GENERATORS.values(), *modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.values()}:
        raise ModelError(f"{folder} holds a {name:.80}, which generates no text. {advice}")
    if method := quantization_of(folder):  # transformers misreads some formats, and downloads code for others.
        raise ModelError(
            f"{folder} is quantized, with {method}, and taut reads that only for the architectures of its engine. "
            f"{USE_ORIGINAL}"
        )
    return config


def _open_original(located: Located, config: Any) -> Any:
    try:
        module, extra, _ = open_original(located, config)
    except ModelError:
        # A wrapper's other parts may need more libraries, as Gemma 3n's needs timm. Its text model may load alone.
        text = copy.deepcopy(config.get_text_config(decoder=True))
        if text.model_type != config.model_type and text.model_type in _CAUSAL:
            text.architectures = [_CAUSAL[text.model_type]]
            with contextlib.suppress(ModelError):
                return open_original(located, text)[0]
        raise
    if extra:
        problem = f"{type(module).__name__} does not use {len(extra)} of the stored tensors, such as {extra[0]}."
        warnings.warn(problem, TautWarning, stacklevel=2)
    return module


def _copy_weights(module: Any) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()
    layers = [layer for layer in module.modules() if isinstance(layer, Packed)]
    copies = {kernel: Kernel(copy.deepcopy(kernel.matrix)) for kernel in {layer.kernel for layer in layers}}
    for layer in layers:
        layer.kernel = copies[layer.kernel]
