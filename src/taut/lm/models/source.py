"""Open a language model's folder, compressed or not, and check all of it before any work starts."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from taut.errors import ModelError, TautWarning
from taut.formats.stored import read_matrices, read_metadata
from taut.graph.plan import Plan
from taut.graph.weights import Weights, unwrapped_name
from taut.lm.models.adapters.locating import Located
from taut.lm.models.adapters.reading import adapter_weights_in, split_adapter, warn_of_unmerged
from taut.lm.models.architectures import UnsupportedModelError, architecture_refusal, build_plan, unapplied_key
from taut.lm.models.config import Config
from taut.lm.models.former_modules import was_module
from taut.lm.models.gguf.cache import Repacked, remove_entries
from taut.lm.models.gguf.locating import LocatedGguf, locate_model
from taut.lm.models.prequantized.settings import SETTINGS_FILES, quantized_with, with_settings_files
from taut.lm.models.slicing import check_sliceable, sliced_plan
from taut.lm.models.unused_tensors import unused_names, warn_of_unused
from taut.lm.models.wrappers import text_config
from taut.store.checkpoint import ENTRY_FILES, Checkpoint, open_checkpoint
from taut.store.folder import (
    MODULE,
    NAMED_TEMPLATES,
    POTENTIAL,
    TOWERS,
    WEIGHTS,
    Manifest,
    is_taut_folder,
    named_templates,
    open_tensor_files,
    read_manifest,
)
from taut.store.gguf_names import whole_name
from taut.store.hf_config import CONFIG
from taut.store.hub import download, is_local
from taut.store.model_store import name_in_store, resolve
from taut.store.module_folder import CARRIED_PATTERNS, carried_files
from taut.store.tensor_file import PADDING, TensorFile
from taut.store.text import read_object

# These files are copied into a compressed folder unchanged, but for taut's line in the config. The editable ones get no
# checksum: an owner may well change those settings, and JSON that is cut short fails to parse anyway.
CHECKSUMMED_FILES = (CONFIG, "tokenizer.json", "chat_template.jinja")
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")  # A wrapper may keep its chat template only there.
EDITABLE_FILES = (*PROCESSOR_FILES, "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
LICENCE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "NOTICE.md", "NOTICE.txt")
CACHE_FILES = {"palu": "palu.safetensors", "kvtc": "kvtc.safetensors"}  # These are optional, and checksummed too.
# These metadata keys of a weights file hold where each original tensor went, and a sliced residual stream's width.
ORIGINS_KEY = "taut.origins"
SLICED_KEY = "taut.sliced"
TRANSPOSED_KEY = "taut.transposed"  # With the origins, it names the stacks of experts that were transposed.
KEPT_PREFIX = "kept."  # A lossless folder puts this before the tensors that the model's plan does not read.
_WEIGHTS_KEY = "transformers_weights"  # Makes transformers read another file than the usual one.
_SMALL_FILES = (
    *(*CHECKSUMMED_FILES, *EDITABLE_FILES, *LICENCE_FILES, *CACHE_FILES.values()),
    *(f"{NAMED_TEMPLATES}/*.jinja", POTENTIAL, MODULE, *SETTINGS_FILES),
)


@dataclass(frozen=True)
class Source:
    """An opened and checked model: its config, its plan and its weights."""

    name: str  # It is the name as the user gave it.
    folder: Path
    config: Config
    plan: Plan
    weights: Weights
    end_tokens: frozenset[int]
    manifest: Manifest | None  # It is None for an uncompressed model.
    sliced_width: int | None = None
    quantized_with: str | None = None  # Names another tool's quantization method, such as "gptq".
    cache_files: dict[str, TensorFile] = field(default_factory=dict)  # The keys are KV cache methods.
    located: Located | None = None  # Keeps `folder` alive when that is an overlay of an adapter and its base.
    # These quantized matrices have 8 bits, so `compress` may round them. It keeps the others as they are.
    originals: frozenset[str] = frozenset()
    is_release: bool = False  # Models are published in this format, so `compress` takes its usual recipe by default.

    @property
    def local_name(self) -> str:
        """Return the name of the folder or of the GGUF file. A copy may have been made through another link to that."""
        if isinstance(self.located, LocatedGguf):
            return whole_name(self.located.parts[0].name)
        return name_in_store(self.folder) or Path(os.path.abspath(self.folder)).name  # noqa: PTH100

    @property
    def gguf(self) -> Repacked | None:
        """Return the facts about the GGUF file that `folder` is a copy of, if it is one."""
        return self.located.record if isinstance(self.located, LocatedGguf) else None

    @property
    def is_local(self) -> bool:
        return self.located.is_local(self.name) if self.located else is_local(self.name, self.folder)


def _other_kind_refusal(folder: Path) -> UnsupportedModelError | None:
    if (folder / MODULE).exists():
        return UnsupportedModelError(
            f"{folder} holds a PyTorch module, which taut's engine does not run. "
            "Load it in Python: `import taut.nn`, then transformers' `from_pretrained` or `taut.nn.load`. "
            "If it generates text, `taut run`, `chat` and `serve` take it too.",
            "a PyTorch module",
        )
    if (folder / POTENTIAL).exists():
        raise ModelError(f"{folder} holds an interatomic potential, not a language model. See `taut potential --help`.")
    return None


def _unapplied(config: Config, key: str) -> str:
    return f"{config.path} sets {key} to {text_config(config).values[key]!r:.80}, which taut's engine does not apply."


def engine_refusal(folder: Path) -> UnsupportedModelError | None:
    """Return the error that says why only PyTorch may run this model, or None if it is one for taut's engine."""
    if refusal := _other_kind_refusal(folder):
        return refusal
    config = Config(read_object(folder / CONFIG), folder / CONFIG)
    if refusal := architecture_refusal(config):
        return refusal
    if (key := unapplied_key(config)) and not is_taut_folder(folder):
        problem = f"{_unapplied(config, key)} `taut compress` packs it for use in transformers."
        return UnsupportedModelError(problem, f"a model with {key}")
    return None


def read_config(folder: Path) -> Config:
    """Return the folder's config. Raise if taut's engine cannot run the model."""
    if refusal := engine_refusal(folder):
        raise refusal
    config = Config(read_object(folder / CONFIG), folder / CONFIG)
    if key := unapplied_key(config):
        problem = f"{_unapplied(config, key)} Compress the original again, for use in transformers."
        warnings.warn(problem, TautWarning, stacklevel=2)
    if not is_taut_folder(folder):
        if config.values.get(_WEIGHTS_KEY) not in (None, *ENTRY_FILES[:2]):
            raise config.refuse(_WEIGHTS_KEY, f"none, with the weights named {ENTRY_FILES[0]}")
        config = with_settings_files(config, folder)
        quantized_with(config)
    return config


def packed_weights(file: TensorFile) -> Weights:
    matrices = {unwrapped_name(name): matrix for name, matrix in read_matrices(file).items()}
    return Weights(Checkpoint(file.path, file.tensors, [file]), matrices)


def _sliced_width(file: TensorFile, plan: Plan, name: str) -> int | None:
    if SLICED_KEY not in file.metadata:
        return None
    check_sliceable(plan, name)
    return Config(read_metadata(file, SLICED_KEY), file.path).integer("width")


def carried_names(source: Source) -> tuple[str, ...]:
    """Return the files that go with the weights into a compressed or exported folder, if the source has them."""
    return (*_engine_files(source.folder), *files_for_transformers(source))


def _engine_files(folder: Path) -> tuple[str, ...]:
    return (*LICENCE_FILES, *CHECKSUMMED_FILES, *named_templates(folder), *EDITABLE_FILES)


def files_for_transformers(source: Source) -> list[str]:
    """Return the carried files that the engine never reads, such as an image processor's. No manifest lists them."""
    if source.gguf or not was_module(source.config):
        return []
    others = {*_engine_files(source.folder), *SETTINGS_FILES}
    return [name for name in carried_files(source.folder) if name not in others]


def fetch_for_transformers(source: Source) -> None:
    """Download the towers and the other files of a taut folder on the Hub that the engine does without."""
    if source.manifest and was_module(source.config) and not source.is_local:
        download(source.name, [*CARRIED_PATTERNS, TOWERS], source.folder.name)


def open_source(model: str | os.PathLike[str], *, private: bool = False) -> Source:
    """Open a model by its folder, its GGUF file, its stored name or its Hub name.

    `private` copies the weights into memory, so that overwriting their files cannot change a running model.
    """
    return open_located(model, locate_source(model, read_config), private=private)


def locate_source(
    model: str | os.PathLike[str], vet: Callable[[Path], object], more_files: Sequence[str] = ()
) -> Located:
    """Find or download a model's files. `vet` may refuse a Hub model before its weights are downloaded."""
    return locate_model(resolve(model), (*_SMALL_FILES, *more_files), vet)


def open_located(model: str | os.PathLike[str], located: Located, *, private: bool = False) -> Source:
    if refusal := _other_kind_refusal(located.base):
        raise refusal
    opener = _open_compressed if is_taut_folder(located.base) else _open_original
    source = (_open_gguf if isinstance(located, LocatedGguf) else opener)(os.fspath(model), located, private)
    settings = {name: read_object(source.folder / name, optional=True) for name in EDITABLE_FILES}
    generation = Config(settings["generation_config.json"], source.folder / "generation_config.json")
    ends = [
        end for own in (source.config, text_config(source.config), generation) for end in own.integers("eos_token_id")
    ]
    return replace(source, end_tokens=frozenset(ends))


def _open_compressed(name: str, located: Located, private: bool) -> Source:
    folder = located.base
    manifest = read_manifest(folder)
    prepared = {method: file for method, file in CACHE_FILES.items() if file in manifest.files}
    files = open_tensor_files(folder, manifest, [WEIGHTS, *prepared.values()], private=private)
    weights, config = packed_weights(files[WEIGHTS]), read_config(folder)
    plan = build_plan(config, weights)
    width = _sliced_width(files[WEIGHTS], plan, name)
    plan = sliced_plan(plan, width) if width else plan
    plan.check(weights)
    if adapter := adapter_weights_in(folder):
        warn_of_unmerged(adapter, "taut merges an adapter only into uncompressed weights")
    cache_files = {method: files[file] for method, file in prepared.items()}
    return Source(name, folder, config, plan, weights, frozenset(), manifest, width, cache_files=cache_files)


def _open_gguf(name: str, located: Located, private: bool) -> Source:
    """Open a GGUF file's copy as the checkpoint that the file stands for. A damaged copy is made again."""
    assert isinstance(located, LocatedGguf)
    try:
        source = _open_compressed(name, located, private)
    except ModelError:
        warnings.warn(f"taut's copy of {name} is damaged, so it is made again.", TautWarning, stacklevel=2)
        remove_entries([located.record.entry])
        located = LocatedGguf.of(located.parts)
        source = _open_compressed(name, located, private)
    record, checkpoint = located.record, source.weights.checkpoint
    for note in record.notes:
        warnings.warn(f"{name} {note}", TautWarning, stacklevel=2)
    checkpoint.tensors = {key: held for key, held in checkpoint.tensors.items() if not key.startswith(PADDING)}
    method = f"GGUF {record.file_type}" if source.weights.packed else None
    return replace(source, manifest=None, quantized_with=method, located=located, originals=frozenset(record.originals))


def _open_original(name: str, located: Located, private: bool) -> Source:
    config = read_config(located.base)
    method = quantized_with(config)
    checkpoint = open_checkpoint(located.base, private=private and not method)
    checkpoint.tensors, adapter = split_adapter(checkpoint, located.adapter)
    if adapter and method:
        raise ModelError(
            f"{name} has an adapter beside weights that are quantized with {method}, and taut merges an adapter only "
            "into BF16, fp16 or fp32 weights. Put it beside those instead."
        )
    source = partial(Source, name, located.folder, end_tokens=frozenset(), manifest=None, located=located)
    if method:
        from taut.lm.models.prequantized.loading import open_quantized

        plan, weights, originals, in_floats, *_ = open_quantized(checkpoint, config, method, private=private)
        return source(config, plan, weights, quantized_with=method, originals=originals, is_release=in_floats)
    weights = Weights(checkpoint)
    if adapter:
        from taut.lm.models.adapters.checkpoints import merge_into

        weights, config = merge_into(weights, config, adapter)
    plan = build_plan(config, weights)
    plan.check(weights)
    warn_of_unused(checkpoint.entry, unused_names(weights, plan))
    return source(config, plan, weights)
