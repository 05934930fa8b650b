"""Gather the facts that `taut info` shows."""

from collections import Counter
from typing import Any

from taut.kernels.device import PAGE_SLOTS
from taut.lm.models.source import Source
from taut.lm.state.layout import Layout
from taut.lm.state.prepared import prepared_methods
from taut.lm.text.chat import read_chat_template
from taut.lm.text.tokenizer import Tokenizer, has_tokenizer
from taut.store.folder import folder_bytes


def describe(source: Source) -> dict[str, Any]:
    plan = source.plan
    formats: Counter[str] = Counter()
    for linear in plan.linears().values():
        formats[source.weights.matrix(linear).label] += linear.outputs * linear.inputs
    tokenizer = Tokenizer(source.folder, plan.vocabulary) if has_tokenizer(source.folder) else None
    size = folder_bytes(source.folder)
    return {
        "architecture": source.config.values["model_type"],
        "layers": sum(step.properties.has_state for step in plan.steps),
        "experts": max((len(step.experts) for step in plan.mixtures), default=0),
        "experts_per_token": max((step.chosen for step in plan.mixtures), default=0),
        "weights": plan.weight_count(),
        "vocabulary": plan.vocabulary,
        "context_length": plan.context,
        "chat_template": bool(tokenizer and read_chat_template(tokenizer)),
        "cache_bytes_per_token": Layout(plan.steps).bytes_for(PAGE_SLOTS) // PAGE_SLOTS,
        "cache_prepared_for": prepared_methods(source),
        "folder_bytes": size,
        "bits_per_weight": 8 * size / plan.weight_count(),
        "weights_by_format": dict(formats.most_common()),
        "report": source.manifest.about if source.manifest else None,
    }
