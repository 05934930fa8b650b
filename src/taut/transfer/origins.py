"""Find out what a name or a path holds, and which of its files a pull needs, without downloading the weights."""

import contextlib
import math
import os
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from taut.errors import ModelError
from taut.lm.models.adapters.settings import ADAPTER_CONFIG, AdapterSettings
from taut.lm.models.gguf.reader import read_gguf
from taut.lm.models.prequantized.settings import SETTINGS_FILES
from taut.lm.models.source import engine_refusal
from taut.store import gguf_names, hub
from taut.store.checkpoint import ENTRY_FILES, read_index
from taut.store.folder import MANIFEST, POTENTIAL
from taut.store.hf_config import CONFIG, QUANTIZATION_KEY
from taut.store.hub_listing import Listing, file_sizes, list_repository
from taut.store.model_store import suggestion
from taut.store.own_files import own_files
from taut.store.tensor_file import TensorFile
from taut.store.text import read_object
from taut.store.workspace import key_of
from taut.transfer.outline import Outline, Shapes, guessed_outline, outline_of

_DESCRIBING_FILES = [CONFIG, ADAPTER_CONFIG, *SETTINGS_FILES, *(name for name in ENTRY_FILES if name.endswith("json"))]
_CARRIED_FILES = ("tokenizer.json", "tokenizer_config.json", "LICENSE")  # The other small files take next to nothing.
_GGUF_BITS = re.compile(r"(?i)(?<![a-z0-9])(?:B?F|I?Q|TQ|MXFP)(\d+)(?![\d.]*B)")


@dataclass(frozen=True)
class Origin:
    """A model that may be pulled."""

    name: str  # It is a Hub name or an absolute path.
    title: str  # The stored name comes from this, and from the tag.
    tag: str
    version: str  # It changes when the files do.
    sizes: dict[str, int]  # These are the files that hold the model.
    listing: Listing | None  # A local model has none. An adapter has that of its base.


@dataclass(frozen=True)
class Contents:
    """What an origin's files hold."""

    kind: Literal["taut", "checkpoint", "gguf", "module"]  # The engine does not run a module.
    weight_files: dict[str, int]
    listing: Listing | None
    outline: Outline | None = None  # A taut folder needs none.
    carried_bytes: int = 0
    is_quantized: bool = False  # By default, its matrices are kept as they are.

    @property
    def nbytes(self) -> int:
        return sum(self.weight_files.values())

    @property
    def is_narrow(self) -> bool:
        """Return whether its matrices have fewer than 8 bits, so that no recipe rounds them again."""
        return bool(self.is_quantized and self.outline and self.nbytes < 0.95 * self.outline.weight_count)

    @property
    def is_cached(self) -> bool:
        """Return whether the weights are on this machine already."""
        return not self.listing or all(map(self.listing.cached, self.weight_files))


def find_origin(model: str) -> Origin:
    path = hub.as_path("The model", model)
    if os.path.exists(path):  # noqa: PTH110 (Path's version raises for an overlong name)
        return _local_origin(Path(os.path.abspath(path)))  # noqa: PTH100
    name, tag = hub.split_tag(model) or (model, "")
    if not hub.is_hub_name(name):
        gguf_names.find_gguf(model)  # It explains links, missing GGUF files and Ollama's names.
        raise ModelError(
            f"There is no file or folder {model:.300}. Give one, or OWNER/REPO on the Hugging Face Hub."
            f"{suggestion(model)}"
        )
    listing, revision = list_repository(name), name.partition("@")[2]
    # Without an owner, the stored name would hide the original's.
    title = listing.repository.rpartition("/")[2] + ("" if "/" in listing.repository else "-taut")
    tag = "" if tag == hub.LATEST_TAG else tag
    name = listing.repository + (tag and f":{tag}") + (revision and f"@{revision}")
    return Origin(name, re.sub(r"(?i)[-_.]gguf$", "", title), tag, listing.commit, listing.sizes, listing)


def _local_origin(path: Path) -> Origin:
    if path.is_dir():
        folder, title, sizes = path, path.name, file_sizes(path)
    elif parts := gguf_names.find_gguf(path):
        folder, title = path.parent, gguf_names.whole_name(path.name).removesuffix(".gguf")
        sizes = {part.name: part.stat().st_size for part in parts}
    else:
        raise ModelError(f"{path} is a file, but not a GGUF file. Give one, or the folder that holds {CONFIG}.")
    version = key_of(sorted((name, size, (folder / name).stat().st_mtime_ns) for name, size in sizes.items()))
    return Origin(str(path), title, "", version, sizes, None)


def has_gguf(origin: Origin) -> bool:
    return any(name.lower().endswith(".gguf") for name in origin.sizes)


def without_tag(origin: Origin) -> Origin:
    return replace(origin, name=origin.name.replace(f":{origin.tag}", "", 1), tag="")


def examine(origin: Origin) -> Contents:
    sizes, listing = origin.sizes, origin.listing
    if POTENTIAL in sizes:
        raise ModelError(f"{origin.name} is an interatomic potential, and the store holds language models.")
    if MANIFEST in sizes and not origin.tag:
        names = sizes if listing else own_files(Path(origin.name))
        return Contents("taut", {name: sizes[name] for name in names if not name.startswith(".")}, listing)
    if origin.tag or not sizes.keys() & {*ENTRY_FILES, ADAPTER_CONFIG}:
        return _examine_gguf(origin)
    with contextlib.ExitStack() as stack:
        folder = Path(origin.name)
        if listing:
            # A pull that is refused should leave nothing in the user's cache.
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory())) if listing.is_online else None
            wanted = [name for name in _DESCRIBING_FILES if name in sizes]
            folder = hub.download(listing.repository, wanted, listing.commit, cache)
        if sizes.keys() & ENTRY_FILES:
            return _examine_checkpoint(origin, folder)
        name, revision = AdapterSettings(folder).base()
    base = find_origin(os.fspath(hub.with_revision(name, None if os.path.exists(name) else revision)))  # noqa: PTH110
    if not base.sizes.keys() & ENTRY_FILES:
        raise ModelError(f"{origin.name} is an adapter for {name:.200}, which has no uncompressed weights.")
    return examine(base)


def _examine_gguf(origin: Origin) -> Contents:
    if origin.listing:
        names = gguf_names.choose_parts(origin.listing.repository, origin.sizes, origin.tag or None)
        files = {name: origin.sizes.get(name, 0) for name in names or ()}
        named = _GGUF_BITS.findall(next(iter(files), ""))
        bits = int(named[-1]) if named else 4
        count = int(8 * sum(files.values()) / (bits + (0.75 if bits < 16 else 0)))  # Scales and wider tables add that.
    else:
        parts = gguf_names.find_gguf(origin.name) or gguf_names.in_folder(Path(origin.name)) or []
        files = {part.name: part.stat().st_size for part in parts}
        count = sum(math.prod(tensor.shape) for tensor in read_gguf(parts).tensors.values()) if parts else 0
    if not files:
        raise ModelError(f"{origin.name} has no weights: expected a GGUF file, or one of {', '.join(ENTRY_FILES)}.")
    is_quantized = sum(files.values()) < 1.9 * count
    return Contents("gguf", files, origin.listing, guessed_outline(count), is_quantized=is_quantized)


def _examine_checkpoint(origin: Origin, folder: Path) -> Contents:
    entry = next(name for name in ENTRY_FILES if name in origin.sizes)
    names = sorted(set(read_index(folder / entry).values())) if entry.endswith(".json") else [entry]
    if missing := next((name for name in names if name not in origin.sizes), None):
        raise ModelError(f"{origin.name} lacks {missing:.200}, which {entry} lists. Use a complete copy of the model.")
    files, config = {name: origin.sizes[name] for name in names}, read_object(folder / CONFIG)
    shapes = {key: shape for name in names if ".bin" not in entry for key, shape in _shapes(origin, name).items()}
    settings = config.get(QUANTIZATION_KEY) or any(name in origin.sizes for name in SETTINGS_FILES)
    is_fp8 = bool(re.search(r"(?i)'(mx)?fp8|'float-quantized", str(settings)))  # That is rounded like an original.
    is_module = engine_refusal(folder) is not None
    outline = None if is_module else outline_of(folder, shapes, is_quantized=bool(settings))
    is_fp32 = "float32" in (config.get("dtype"), config.get("torch_dtype"))
    bytes_per_weight = 1 if is_fp8 else 0.55 if settings else 4 if is_fp32 else 2
    return Contents(
        "module" if is_module else "checkpoint",
        files,
        origin.listing,
        outline or guessed_outline(int(sum(files.values()) / bytes_per_weight)),
        sum(origin.sizes.get(name, 0) for name in _CARRIED_FILES),
        is_quantized=bool(settings) and not is_fp8,
    )


def _shapes(origin: Origin, file: str) -> Shapes:
    if origin.listing and not origin.listing.cached(file):
        return origin.listing.shapes(file)
    path = (origin.listing and origin.listing.cached(file)) or Path(origin.name) / file
    return {name: tensor.shape for name, tensor in TensorFile(path).tensors.items()}
