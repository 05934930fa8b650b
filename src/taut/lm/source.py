"""Opening a language model's folder, compressed or not, and checking all of it before any work starts."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from taut.errors import ModelError
from taut.formats.stored import read_matrices, read_metadata
from taut.lm.architectures import ForeignModelError, find_architecture
from taut.lm.config import Config
from taut.lm.exchange.quantized import quantized_with, read_quantized
from taut.lm.plan import Plan
from taut.lm.slicing import check_sliceable, sliced_plan
from taut.lm.weights import Weights
from taut.store.checkpoint import Checkpoint, open_checkpoint
from taut.store.folder import MODULE, POTENTIAL, WEIGHTS, Manifest, is_taut_folder, open_tensor_files, read_manifest
from taut.store.hub import as_path, locate
from taut.store.marking import CONFIG, QUANTIZATION_KEY
from taut.store.tensor_file import TensorFile
from taut.store.text import read_object

# Carried into a compressed folder as they are, but for a mark in the config. The sealed ones get a checksum. The others
# are settings that an owner may well edit, and being JSON they show a cut without one.
SEALED_FILES = (CONFIG, "tokenizer.json", "chat_template.jinja")
EDITABLE_FILES = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
LICENCE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "NOTICE.md", "NOTICE.txt")
CACHE_FILES = {"palu": "palu.safetensors", "kvtc": "kvtc.safetensors"}  # Optional, and sealed too.
# Metadata of a weights file: where each tensor of the source went, and the width of a sliced residual stream.
ORIGINS_KEY = "taut.origins"
SLICED_KEY = "taut.sliced"
_GPTQ_SETTINGS = "quantize_config.json"  # Early releases of AutoGPTQ left config.json as it was.


@dataclass(frozen=True)
class Source:
    name: str  # As the user gave it.
    folder: Path
    config: Config
    plan: Plan
    weights: Weights
    end_tokens: frozenset[int]
    manifest: Manifest | None  # None for an uncompressed model.
    sliced_width: int | None = None
    quantized_with: str | None = None  # Another tool's method.
    cache_files: dict[str, TensorFile] = field(default_factory=dict)  # By the method that each one prepares.

    @property
    def is_local(self) -> bool:
        return as_path("The model", self.name) == self.folder


def _refuse_other_kinds(folder: Path) -> None:
    if (folder / MODULE).exists():
        raise ForeignModelError(
            f"{folder} holds a PyTorch module, which taut's engine does not run. "
            "Load it in Python: `import taut.nn`, then transformers' `from_pretrained` or `taut.nn.load`.",
            "a PyTorch module",
        )
    if (folder / POTENTIAL).exists():
        raise ModelError(f"{folder} holds an interatomic potential, not a language model. See `taut potential --help`.")


def read_config(folder: Path) -> Config:
    """Refuses what taut cannot run."""
    _refuse_other_kinds(folder)
    config = Config(read_object(folder / CONFIG), folder / CONFIG)
    find_architecture(config)
    if not is_taut_folder(folder):
        if not config.has(QUANTIZATION_KEY) and (settings := read_object(folder / _GPTQ_SETTINGS, optional=True)):
            config = Config(config.values | {QUANTIZATION_KEY: {"quant_method": "gptq"} | settings}, config.path)
        quantized_with(config)
    return config


def packed_weights(file: TensorFile) -> Weights:
    return Weights(Checkpoint(file.path, file.tensors, [file]), read_matrices(file))


def _sliced_width(file: TensorFile, plan: Plan, name: str) -> int | None:
    if SLICED_KEY not in file.metadata:
        return None
    check_sliceable(plan, name)
    return Config(read_metadata(file, SLICED_KEY), file.path).integer("width")


def open_source(model: str | os.PathLike[str], *, private: bool = False) -> Source:
    """`private` copies the weights into memory, so that overwriting their files cannot change a running model."""
    folder = locate(
        model,
        (*SEALED_FILES, *EDITABLE_FILES, *LICENCE_FILES, *CACHE_FILES.values(), POTENTIAL, MODULE, _GPTQ_SETTINGS),
        vet=read_config,
    )
    _refuse_other_kinds(folder)
    manifest = read_manifest(folder) if is_taut_folder(folder) else None
    prepared = {method: name for method, name in CACHE_FILES.items() if manifest and name in manifest.files}
    files = open_tensor_files(folder, manifest, [WEIGHTS, *prepared.values()], private=private) if manifest else {}
    packed = packed_weights(files[WEIGHTS]) if manifest else None
    config = read_config(folder)
    method = None if packed else quantized_with(config)
    weights = packed or Weights(open_checkpoint(folder, private=private))
    if method:
        weights.packed = read_quantized(weights.checkpoint, config, method)
    plan = find_architecture(config)(config, weights)
    for router in (step.router for step in plan.mixtures if method and step.router.name in weights.packed):
        weights.checkpoint.tensors[router.tensor] = weights.packed.pop(router.name).decode()
    width = _sliced_width(packed.checkpoint.files[0], plan, os.fspath(model)) if packed else None
    plan = sliced_plan(plan, width) if width else plan
    weights.check(plan)
    settings = {name: Config(read_object(folder / name, optional=True), folder / name) for name in EDITABLE_FILES}
    generation = settings["generation_config.json"]
    end_tokens = frozenset(config.integers("eos_token_id") + generation.integers("eos_token_id"))
    cache_files = {method: files[name] for method, name in prepared.items()}
    return Source(os.fspath(model), folder, config, plan, weights, end_tokens, manifest, width, method, cache_files)
