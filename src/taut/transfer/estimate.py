"""Estimate the size of a compressed model, and the time and the memory that it takes to make.

The work of each stage is counted from the model's outline, and divided by the rates of this machine. The constants are
counts of passes over the data, which benchmarks/pull_estimate.py checks.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from taut.fit.method import Method
from taut.fit.trellis import Trellis
from taut.lm.calibration.chunks import CHUNK_TOKENS
from taut.lm.compression.effort import Effort
from taut.lm.compression.memory import fits_in_memory, working_memory
from taut.lm.compression.texts import DRAFT, HELD_OUT_CHUNKS
from taut.recipes.allocator import WIDTHS
from taut.recipes.choice import Budget, Choice
from taut.recipes.recipe import TOWER_SPARE_BITS
from taut.transfer.origins import Contents
from taut.transfer.outline import Outline
from taut.transfer.rates import Rates

_PROGRAM_BYTES = 120_000_000  # Python, the libraries, the tokenizer and the engine's buffers take this.
_MOST_SAMPLING_BYTES = 2_000_000_000
_KEPT_GROWTH = 1.05  # Quantized matrices are a little larger in taut's layouts.
_KL_BITS, _KL_TRIES = 6, 3  # A limit on the KL divergence settles its size only as it runs. These are guesses.
_GRADIENT_TOKENS = 256
_SCORED_CHUNKS = 8  # These are the held-out chunks, and a passage of each kind.
_SPEED_TEST_TOKENS = 3 * 512 + 128 * 6  # A decoded token costs about as much as six in a batch.


@dataclass(frozen=True)
class Workload:
    """A model with the choices for compressing it. `choice` is None if its matrices are only repacked."""

    contents: Contents
    outline: Outline
    choice: Choice | None
    effort: Effort

    @property
    def methods(self) -> Mapping[str, Method]:
        choice, inventory = self.choice, self.outline.inventory
        if choice is None or isinstance(choice, Budget):
            return self.effort.applied_to(dict.fromkeys(inventory.linears(), WIDTHS.probe) if choice else {})
        recipe = replace(choice, rules=()) if self.outline.is_guessed or self.outline.other_weights > 1e6 else choice
        return self.effort.applied_to(recipe.assign(inventory).methods)

    @property
    def main_method(self) -> Method:
        return self.choice.method if self.choice and not isinstance(self.choice, Budget) else WIDTHS.probe

    def folder_bytes(self) -> int:
        contents, outline, choice = self.contents, self.outline, self.choice
        if choice is None or contents.is_narrow:
            return int(_KEPT_GROWTH * contents.nbytes) + contents.carried_bytes
        if isinstance(choice, Budget):
            most = choice.max_bytes(outline.weight_count) or outline.weight_count * _KL_BITS // 8
            return min(most, contents.nbytes + contents.carried_bytes)
        methods, source_bits = self.methods, 8 * contents.nbytes / outline.weight_count
        bits = sum(w.outputs * w.inputs * _stored_bits(methods[w.name], source_bits) for w in outline.linears)
        bits += outline.other_weights * (_stored_bits(choice.method, source_bits) + TOWER_SPARE_BITS)
        return int(bits / 8) + contents.carried_bytes

    def running_bytes(self) -> int:
        """Return the memory that the result needs to run, with a conversation of the usual length."""
        return running_bytes(self.folder_bytes(), self.outline)

    @property
    def _draft_bytes(self) -> int:
        return int(self.outline.weight_count * (DRAFT.bits + 0.25) / 8)

    @property
    def is_exact(self) -> bool:
        return self.choice is None or self.main_method.is_exact

    @property
    def _writes_text(self) -> bool:
        return not self.is_exact and self.effort.writes_text and fits_in_memory(self._draft_bytes)

    @property
    def _chunks(self) -> int:
        if self.is_exact or not self.main_method.needs_inputs:
            return 0
        return self.effort.sampled_chunks if self._writes_text else self.effort.file_chunks

    @property
    def _gradient_tokens(self) -> int:
        if self.effort.fits_model_output and self.main_method.only_rounds:
            return self._chunks * CHUNK_TOKENS
        is_needed = isinstance(self.choice, Budget) or (self.effort.ranks_rows and self.main_method.needs_importance)
        return self.effort.gradient_texts * _GRADIENT_TOKENS if is_needed and self._chunks else 0

    def work_bytes(self) -> int:
        """Return the most disk that compressing takes, with its result. Matrices are saved as they are finished."""
        return max(int(2.2 * self.folder_bytes()), self._draft_bytes if self._writes_text else 0)

    def memory_bytes(self) -> tuple[int, int]:
        """Return the least memory that compressing needs, and what it takes at most if there is enough."""
        outline, tokens = self.outline, self._chunks * CHUNK_TOKENS
        widest, vocabulary = max(w.inputs for w in outline.linears), max(w.outputs for w in outline.linears)
        span = min(widest, getattr(next(iter(self.methods.values()), None), "span", 0) or widest)
        fitting = 4 * (2 * tokens * widest + 4 * widest * span) if tokens else 0
        scoring = 0 if self.is_exact else 4 * 4 * _GRADIENT_TOKENS * vocabulary
        sampling = (self._chunks + HELD_OUT_CHUNKS) * CHUNK_TOKENS * outline.cache_bytes_per_token
        gradients = 4 * _GRADIENT_TOKENS * (outline.values_per_token + 5 * vocabulary)
        peaks = [
            fitting,
            self.contents.nbytes + max(self.folder_bytes(), scoring),
            self._writes_text * (self._draft_bytes + min(sampling, _MOST_SAMPLING_BYTES, working_memory())),
            bool(self._gradient_tokens) * (self.contents.nbytes + gradients),
        ]
        least = max(fitting, scoring)
        return _PROGRAM_BYTES + least, _PROGRAM_BYTES + max(least, *peaks)

    def seconds(self, rates: Rates) -> dict[str, float]:
        """Return the time of each stage, under the name that its progress bar has."""
        costs, stages = _Costs(self.outline, rates), dict[str, float]()
        if self.is_exact:
            repacking = 12 * self.outline.weight_count / rates.elements
            return {"Compressing": repacking, "Measuring": costs.forward(_SPEED_TEST_TOKENS)}
        tokens, scored = self._chunks * CHUNK_TOKENS, _SCORED_CHUNKS * CHUNK_TOKENS
        if self._writes_text:
            stages["Drafting a quick copy"] = self.outline.weight_count / rates.rounded_weights
            stages["Writing calibration text"] = costs.sampling(tokens + HELD_OUT_CHUNKS * CHUNK_TOKENS)
        if isinstance(self.choice, Budget):
            stages["Probing"] = costs.fitting(self.methods, min(tokens // 2, self.effort.probe_chunks * CHUNK_TOKENS))
        if self._gradient_tokens:
            stages["Measuring sensitivity"] = costs.backward(self._gradient_tokens)
        stages["Compressing"] = costs.fitting(self.methods, tokens)
        if self.effort.fits_model_output and self.main_method.only_rounds:
            stages["Compressing"] += costs.original(tokens) + costs.drift(tokens)
        scoring = costs.forward(scored) + costs.original(scored) + costs.logits(scored // 2, passes=12)
        if isinstance(self.choice, Budget) and self.choice.max_kl is not None:
            stages["Compressing"] = _KL_TRIES * (stages["Compressing"] + scoring)
        return stages | {"Measuring": scoring + costs.forward(_SPEED_TEST_TOKENS)}


def running_bytes(folder_bytes: int, outline: Outline | None) -> int:
    return _PROGRAM_BYTES + folder_bytes + (outline.context * outline.cache_bytes_per_token if outline else 0)


def _stored_bits(method: Method, source_bits: float) -> float:
    if method.is_exact:
        return method.rough_bits if source_bits < 17 else source_bits
    return method.rough_bits + (0.02 if isinstance(method, Trellis) else 16 / (getattr(method, "group", 0) or math.inf))


class _Costs:
    """Each method returns the seconds that one kind of work takes."""

    def __init__(self, outline: Outline, rates: Rates) -> None:
        self._outline, self._rates = outline, rates
        products: Counter[str] = Counter()
        for w in outline.linears:
            products[w.role] += round(w.outputs * w.inputs * outline.shares.get(w.name, 1))
        self._head = products["head"]
        self._body = products.total() - self._head - products["embedding"] - products["position"]
        self._vocabulary = max((w.outputs for w in outline.linears if w.role == "head"), default=0)

    def _others(self, tokens: int) -> float:
        """Return the time of attention and of the steps on one row, which grows with the number of activations."""
        return tokens * (self._outline.values_per_token - self._vocabulary) * 60 / self._rates.float_products

    def forward(self, tokens: int) -> float:
        return tokens * self._body / self._rates.packed_products + self._others(tokens)

    def original(self, tokens: int) -> float:
        return tokens * self._body / self._rates.float_products + self._others(tokens)

    def logits(self, tokens: int, passes: int) -> float:
        return tokens * (self._head / self._rates.packed_products + passes * self._vocabulary / self._rates.elements)

    def sampling(self, tokens: int) -> float:
        return self.forward(tokens) + self.logits(tokens, passes=4)

    def backward(self, tokens: int) -> float:
        products = 2.5 * (self._body + self._head) / self._rates.float_products
        return tokens * (products + 5 * self._outline.values_per_token / self._rates.elements)

    def drift(self, tokens: int) -> float:
        squares = sum(group[0].inputs ** 2 for group in self._outline.inventory.same_input)
        return tokens * (squares + self._body) / self._rates.float_products

    def fitting(self, methods: Mapping[str, Method], tokens: int) -> float:
        outline, rates = self._outline, self._rates
        seconds = sum(w.outputs * w.inputs for w in outline.linears) / rates.fitted_weights
        for group in outline.inventory.same_input if tokens else ():
            inputs, outputs = group[0].inputs, sum(w.outputs for w in group)
            span = min(inputs, getattr(methods[group[0].name], "span", 0) or inputs)
            rows = tokens * outline.shares.get(group[0].name, 1)
            # These are the Hessian, the error feedback, and the factorization.
            seconds += inputs * span * (rows / 2 + outputs / 2 + span) / rates.float_products
            seconds += inputs * (2 * rows + 20 * span) / rates.elements
        return seconds + self.forward(tokens)
