"""Implement `taut export`: check the model and the destination, and hand them to the format's writer."""

import os
import warnings
from collections.abc import Callable

from taut.errors import ModelError, OutputError, TautWarning
from taut.formats.stored_module import open_module
from taut.lm.exchange.compressed_tensors import export_compressed_tensors
from taut.lm.exchange.gguf_file import export_gguf
from taut.lm.exchange.hf_checkpoint import Exported, export_checkpoint
from taut.lm.exchange.modules import export_module
from taut.lm.models.source import open_source
from taut.store.folder import DRAFT_HEAD
from taut.store.gguf_names import is_gguf_name
from taut.store.hub import as_path
from taut.store.staging import check_empty_destination, check_file_destination

_WRITERS = {"hf": export_checkpoint, "gguf": export_gguf, "compressed-tensors": export_compressed_tensors}


def export_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    advance: Callable[[float], None],
    to: str = "hf",
    *,
    force: bool = False,
) -> Exported:
    destination = as_path("The output", output)
    if to == "gguf":
        check_file_destination(destination, force=force)
    else:
        check_empty_destination(destination)
    if is_gguf_name(model):
        raise ModelError(f"{model} is a GGUF file. Give a folder that `taut compress` wrote, from it or its original.")
    if module := open_module(model):
        if to != "hf":
            raise OutputError(
                f"Cannot export {model} to {to}: it is a PyTorch module that taut's engine does not run. Use --to hf."
            )
        return export_module(module, destination, advance)
    source = open_source(model)
    if not source.manifest:
        kind = f"a {source.quantized_with} checkpoint" if source.quantized_with else "an ordinary checkpoint already"
        kind = "a GGUF file" if source.gguf else kind
        raise ModelError(f"{source.name} is {kind}. Give a folder that `taut compress` wrote.")
    if (
        destination.exists()
        and destination.resolve().parent == source.folder.resolve()
        and destination.name in (*source.manifest.files, "taut.json")
    ):
        raise OutputError(f"Cannot write {output}: it is one of the model's own files. Choose another name.")
    if source.sliced_width:
        raise OutputError(
            f"Cannot export {source.name}: slicing put a matrix on each skip connection, and other formats have no "
            "place for one. Run it with taut, or compress the original with another recipe."
        )
    exported = _WRITERS[to](source, destination, advance)
    if DRAFT_HEAD in source.manifest.files:
        problem = f"The multi-token head of {source.name} is not exported. It only drafts tokens, and changes no reply."
        warnings.warn(problem, TautWarning, stacklevel=2)
    return exported
