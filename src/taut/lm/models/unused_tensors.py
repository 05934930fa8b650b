"""Warn of the tensors in a checkpoint that its model does not read."""

import re
import warnings
from pathlib import Path

from taut.errors import TautWarning
from taut.graph.plan import Plan
from taut.graph.weights import Weights, unwrapped_name
from taut.store.dtypes import FLOATS, same_bits, widen

# Older releases of transformers stored these, and they follow from the config.
_BUFFERS = re.compile(
    r"(^|\.)(rotary_emb\w*\.\w*(inv_freq|cos_cached|sin_cached)|(attn|attention)\.(masked_)?bias|position_ids)$"
)
PREDICTION_PREFIXES = ("mtp.", "model.mtp.")  # Multi-token prediction only drafts tokens.
_MOST_NAMED = 5


def unused_names(weights: Weights, plan: Plan) -> list[str]:
    """Return the tensors that the plan does not read, without those of a draft head and those that mean nothing."""
    known = (*PREDICTION_PREFIXES, *plan.prediction_prefixes, *plan.unused_prefixes)
    tensors, linears = weights.checkpoint.tensors, plan.linears()
    used = {weights.stored_name(name) for name in plan.tensor_names()}
    tables = [weights.dense(w) for w in linears.values() if w.role == "head" and w.name not in weights.packed]

    def is_harmless(name: str) -> bool:
        own, part, tensor = unwrapped_name(name), name.rpartition(".")[2], tensors[name]
        if own.startswith(known) or weights.published_name(own) != name:
            return True  # The latter lies outside a wrapper's text model.
        if _BUFFERS.search(name):
            return True
        if not tensor.size or tensor.dtype == bool or (not tensor.ndim and tensor.dtype not in FLOATS):
            return True  # It is a placeholder, a mask or a step counter.
        if part == "bias" and tensor.dtype in FLOATS:  # AutoGPTQ gives every layer a bias of zeros.
            return not widen(tensor).any()
        return any(same_bits(tensor, table) for table in tables)

    unused = [name for name in tensors if name not in used and not is_harmless(name)]
    weights.checkpoint.release()
    return unused


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"{name:.100}" for name in names[:_MOST_NAMED]) + more


def warn_of_unused(entry: Path, unused: list[str]) -> None:
    if unused:
        warnings.warn(
            f"{entry} has tensors that config.json does not call for, so they are not used: "
            f"{listed(unused)}. If the model needs them, use the config.json that came with these weights.",
            TautWarning,
            stacklevel=3,
        )
