"""Check a model's tensors before and after it is compressed."""

import numpy as np
import xxhash

from taut.errors import ModelError
from taut.formats.stored import describe_matrices
from taut.graph.weights import Weights
from taut.lm.exchange.hf_checkpoint import original_tensors
from taut.lm.models.source import Source
from taut.store.dtypes import raw_bytes, same_bits
from taut.store.slabs import slabs
from taut.store.tensor_file import Deferred


def check_finite(source: Source) -> None:
    linears = [linear for name, linear in source.plan.linears().items() if name not in source.weights.packed]
    tensors = [(linear.tensor, source.weights.dense(linear)) for linear in linears]
    tensors += [
        (name, np.atleast_2d(source.weights.tensor(name, *shape))) for name, shape in source.plan.plain_tensors()
    ]
    for name, tensor in tensors:
        if not all(np.isfinite(slab).all() for _, slab in slabs(tensor)):
            raise ModelError(
                f"The tensor {name} of {source.name} holds NaN or infinity, and only finite weights can be rounded or "
                "scored. Use an undamaged checkpoint."
            )
        source.weights.checkpoint.release()


def checksum_of(source: Source) -> str:
    checksum = xxhash.xxh3_64()
    for name, tensor in source.weights.checkpoint.tensors.items():
        checksum.update(ascii((name, tensor.dtype, tensor.shape)).encode())
        checksum.update(raw_bytes(tensor).data)
        source.weights.checkpoint.release()
    return checksum.hexdigest()


def check_compressible(source: Source) -> None:
    if source.manifest:
        raise ModelError(
            f"{source.name} is already compressed, in taut's format, and rounding it again would add to its error. "
            f"Compress the original, {source.manifest.about.get('source')}."
        )
    if source.plan.context < 4:
        raise ModelError(f"{source.name} has a context of {source.plan.context} tokens; calibration needs at least 4.")


def check_unquantized(source: Source) -> None:
    if method := source.quantized_with:
        raise ModelError(
            f"{source.name} is already quantized, with {method}, and rounding it again would add to its error. "
            "Give `taut compress` no recipe or budget, to repack it as it is, or give it the original."
        )


def check_same_codes(original: Source, weights: Weights) -> None:
    """Check that the matrices that were already quantized read back unchanged."""
    for name, matrix in original.weights.packed.items():
        if name in weights.packed:
            before, facts = describe_matrices({name: matrix})
            after, found = describe_matrices({name: weights.packed[name]})
            if facts != found or not all(same_bits(before[key], after[key]) for key in before):
                raise _misread(name)


def _misread(name: str) -> ModelError:
    return ModelError(f"{name} did not read back as it was written. Check the disk and the memory, and try again.")


def check_same_bits(original: Source, weights: Weights) -> None:
    """Compare every tensor of the written file with the original. A lossless recipe is not scored on text."""
    found = original_tensors(original.plan, weights)
    for name, tensor in original.weights.checkpoint.tensors.items():
        kept = found[name]
        if not same_bits(kept.make() if isinstance(kept, Deferred) else kept, tensor):
            raise _misread(name)
        original.weights.checkpoint.release()
        weights.checkpoint.release()
