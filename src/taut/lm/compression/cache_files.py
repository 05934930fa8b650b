"""Calibrate the KV cache methods that need it, each into a file of the compressed folder."""

from pathlib import Path

from taut.errors import InputError
from taut.kernels.device import Device
from taut.lm.compression.components import fit_components
from taut.lm.compression.latents import fit_latents
from taut.lm.models.source import CACHE_FILES, Source
from taut.lm.state.prepared import write_prepared
from taut.report.progress import Advance
from taut.store.workspace import finished_file

_FITTERS = {"palu": fit_latents, "kvtc": fit_components}


def read_cache_methods(kv: object) -> list[str]:
    listed = [] if kv is None else kv if isinstance(kv, list | tuple) else [kv]
    names = [name.strip().lower() for item in listed for name in str(item).split(",")]
    if unknown := [name for name in names if name not in CACHE_FILES]:
        raise InputError(
            f"kv is {unknown[0]!r:.40}; give {' or '.join(CACHE_FILES)}. "
            "The cache's other options need no preparing: give them when you run the model."
        )
    return [name for name in CACHE_FILES if name in names]


def write_cache_file(
    method: str, source: Source, chunks: list[list[int]], path: Path, device: Device, advance: Advance
) -> None:
    """Calibrate one method on the original model, and save the result in a workspace."""
    tensors = _FITTERS[method](source, chunks, device.host, advance)
    with finished_file(path) as staging:
        write_prepared(staging, tensors)
    source.weights.checkpoint.release()
