"""Gather the facts that `taut info` shows."""

from collections import Counter
from typing import Any

from taut.formats.trellis import TrellisMatrix
from taut.graph.recurrent import Recurrent
from taut.kernels.arena import HostArena
from taut.kernels.device import PAGE_SLOTS
from taut.lm.models.draft_head import open_draft_head
from taut.lm.models.source import Source, fetch_for_transformers
from taut.lm.models.towers import Towers, open_towers
from taut.lm.state.layout import Layout
from taut.lm.state.pool import PagePool
from taut.lm.state.prepared import prepared_methods
from taut.lm.state.recurrent import RecurrentCache
from taut.lm.state.windows import Windows
from taut.lm.text.chat import read_chat_template
from taut.lm.text.tokenizer import Tokenizer, has_tokenizer
from taut.store.folder import folder_bytes


def describe(source: Source) -> dict[str, Any]:
    plan = source.plan
    formats: Counter[str] = Counter()
    for linear in plan.linears().values():
        matrix = source.weights.matrix(linear)
        for part in matrix.bands if isinstance(matrix, TrellisMatrix) else [matrix]:
            formats[part.label] += part.outputs * part.inputs
    fetch_for_transformers(source)
    towers = open_towers(source) or Towers({}, {})
    for matrix in towers.matrices.values():
        formats[matrix.label] += matrix.outputs * matrix.inputs
    count = plan.weight_count() + towers.weight_count
    tokenizer = Tokenizer(source.folder, plan.vocabulary) if has_tokenizer(source.folder) else None
    size, layout = folder_bytes(source.folder), Layout(plan.steps)
    recurs = any(isinstance(step, Recurrent) for step in plan.steps)
    recurrent_bytes = RecurrentCache(plan.steps, PagePool(HostArena())).bytes_for(0) if recurs else 0
    return {
        "architecture": source.config.values["model_type"],
        "layers": len({linear.layer for linear in plan.linears().values()} - {None}),
        "experts": max((len(step.experts) for step in plan.mixtures), default=0),
        "experts_per_token": max((step.chosen for step in plan.mixtures), default=0),
        "weights": count,
        "packed_layers": len(source.weights.packed) + len(towers.matrices),
        "vocabulary": plan.vocabulary,
        "context_length": plan.context,
        "chat_template": bool(tokenizer and read_chat_template(tokenizer)),
        "cache_bytes_per_token": layout.bytes_for(PAGE_SLOTS) // PAGE_SLOTS,
        "cache_bytes_at_full_context": Windows(layout).bytes_for(plan.context),
        "recurrent_state_bytes": recurrent_bytes,
        "draft_head_weights": head.plan.weight_count() if (head := open_draft_head(source)) else 0,
        "cache_prepared_for": prepared_methods(source),
        "folder_bytes": size,
        "bits_per_weight": 8 * size / count,
        "weights_by_format": dict(formats.most_common()),
        "report": source.manifest.about if source.manifest else None,
    } | _gguf_facts(source)


def _gguf_facts(source: Source) -> dict[str, Any]:
    """Describe the GGUF file itself. The other facts are those of its copy, which is what runs."""
    if not (record := source.gguf):
        return {}
    facts = {"files": record.paths, "type": record.file_type, "weights_by_type": record.weights_by_type}
    sizes = {"bytes": record.file_bytes, "bits_per_weight": 8 * record.file_bytes / source.plan.weight_count()}
    return {"gguf": facts | sizes | {"copy": str(record.entry)}}
