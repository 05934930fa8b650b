"""Fit K-quants to the columns in llama.cpp's order, where that order would otherwise split their blocks."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from taut.fit.export_grids import COARSE_BLOCK, SteppedBlocks
from taut.fit.method import Method, Site
from taut.formats.composite import Chain, Gather
from taut.formats.matrix import Matrix
from taut.lm.models.source import Source
from taut.lm.models.wrappers import text_config


@dataclass(frozen=True)
class _Reordered(Method):
    """Another method, which sees the inputs in this order."""

    method: Method
    columns: tuple[int, ...]

    @property
    def needs_inputs(self) -> bool:
        return self.method.needs_inputs

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        columns = np.array(self.columns)
        weights, inputs = weights.take(columns, 1), None if site.inputs is None else site.inputs.take(columns, 1)
        fitted = self.method.fit(weights, Site(site.name, [weights], inputs, site.device))
        return Chain.of(Gather.of(columns, len(columns)), fitted)


def with_gguf_orders(source: Source, methods: Mapping[str, Method]) -> Mapping[str, Method]:
    """Return methods whose matrices can be exported with their blocks whole."""
    if not (stepped := {name: method for name, method in methods.items() if isinstance(method, SteppedBlocks)}):
        return methods
    from taut.lm.models.gguf.families import MODEL_TYPES, family_of_model  # These imports would slow every start.
    from taut.lm.models.gguf.family import PlannedModel
    from taut.lm.models.gguf.orders import whole_blocks

    config = text_config(source.config)
    if (model_type := config.values["model_type"]) not in MODEL_TYPES:
        return methods
    model, linears, changed = PlannedModel(source.name, config, source.plan), source.plan.linears(), dict(methods)
    family = family_of_model(model_type, model)
    for name, method in stepped.items():
        order = next((tensor.columns for tensor in family.find(f"{name}.weight")), None)
        if order and method.for_inputs(linears[name].inputs) == method:
            columns = order(model, linears[name].inputs)
            if whole_blocks(columns, COARSE_BLOCK) is None:
                changed[name] = _Reordered(method, tuple(columns.tolist()))
    return changed
