"""Check a model's tensors before and after it is compressed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import xxhash

from taut.errors import ModelError
from taut.formats.stored import describe_matrices
from taut.graph.weights import Weights
from taut.lm.exchange.hf_checkpoint import original_tensors
from taut.lm.models.source import Source
from taut.lm.models.towers import tower_tensors
from taut.report.progress import Advance
from taut.store.dtypes import BF16, FLOATS, byte_runs, same_bits
from taut.store.tensor_file import Deferred


@dataclass(frozen=True)
class Scan:
    """This is what one pass over a checkpoint's tensors finds."""

    checksum: str
    not_finite: list[str]  # These are the stored names of the tensors that hold NaN or infinity.


def scan(source: Source, advance: Advance = lambda _: None) -> Scan:
    found = scan_tensors(source.weights.checkpoint.tensors, advance)
    source.weights.release()
    return found


def scan_tensors(tensors: Mapping[str, np.ndarray], advance: Advance = lambda _: None) -> Scan:
    checksum, not_finite = xxhash.xxh3_64(), {}
    total, done = sum(tensor.nbytes for tensor in tensors.values()) or 1, 0
    for name, tensor in tensors.items():
        advance(done / total)
        checksum.update(ascii((name, tensor.dtype, tensor.shape)).encode())
        for run in byte_runs(tensor):
            checksum.update(run.data)
            if tensor.dtype in FLOATS and not _is_finite(run.view(tensor.dtype)):
                not_finite[name] = True
        done += tensor.nbytes
    advance(1.0)
    return Scan(checksum.hexdigest(), [*not_finite])


def _is_finite(values: np.ndarray) -> bool:
    if values.itemsize > 2:
        return bool(np.isfinite(values).all())
    infinity = 0x7F80 if values.dtype == BF16 else 0x7C00  # Every larger code of the same sign is a NaN.
    return bool(values.view(np.int16).max() < infinity and values.view(np.uint16).max() < 0x8000 + infinity)


def check_finite(source: Source, found: Scan) -> None:
    names, weights = source.plan.tensor_names(), source.weights
    if name := next((name for name in names if weights.stored_name(name) in found.not_finite), None):
        raise ModelError(
            f"The tensor {name} of {source.name} holds NaN or infinity, and only finite weights can be rounded or "
            "scored. Use an undamaged checkpoint."
        )


def check_compressible(source: Source) -> None:
    if source.manifest:
        raise ModelError(
            f"{source.name} is already compressed, in taut's format, and rounding it again would add to its error. "
            f"Compress the original, {source.manifest.about.get('source')}."
        )
    if source.plan.context < 4:
        raise ModelError(f"{source.name} has a context of {source.plan.context} tokens; calibration needs at least 4.")


def check_same_codes(original: Source, weights: Weights, names: Iterable[str]) -> None:
    """Check that these matrices, which were already quantized, read back unchanged."""
    for name in names:
        before, facts = describe_matrices({name: original.weights.packed[name]})
        after, found = describe_matrices({name: weights.packed[name]})
        if facts != found or not all(same_bits(before[key], after[key]) for key in before):
            raise misread(name)
        original.weights.release()


def misread(name: str) -> ModelError:
    return ModelError(f"{name} did not read back as it was written. Check the disk and the memory, and try again.")


def check_same_bits(original: Source, weights: Weights) -> None:
    """Compare every tensor of the written file with the original. A lossless recipe is not scored on text."""
    found, towers = original_tensors(original.plan, weights), tower_tensors(original, original.weights.checkpoint)
    for name, tensor in original.weights.checkpoint.tensors.items():
        if name in towers:
            continue
        kept = found[name]
        if not same_bits(kept.make() if isinstance(kept, Deferred) else kept, tensor):
            raise misread(name)
        original.weights.checkpoint.release()
        weights.checkpoint.release()
