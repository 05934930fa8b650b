"""Check whether compressing a pruned language model has filled in its zeros."""

from collections.abc import Mapping

import numpy as np

from taut.formats.decoding import decoded_slabs
from taut.formats.matrix import Matrix
from taut.graph.values import Linear
from taut.lm.documents.reading import spread
from taut.lm.models.source import Source
from taut.recipes.assignment import Assignment
from taut.recipes.recipe import TABLES
from taut.recipes.zeros import count_zeros, is_pruned, spread_sample, warn_of_lost_zeros

_MOST_EXAMINED = 256  # To look at every expert would read a large model once more.


def check_zeros(original: Source, rewritten: Source, matrices: Mapping[str, Matrix], assignment: Assignment) -> None:
    weights, changed = original.weights, rewritten.plan.linears()

    def has_zeros(linear: Linear) -> bool:
        is_packed = linear.name in weights.packed
        rows: np.ndarray = next(decoded_slabs(weights.matrix(linear)))[1] if is_packed else weights.dense(linear)
        found = is_pruned(rows)
        weights.release()
        return found

    fitted = [w for w in original.plan.linears().values() if w.role not in TABLES and w.name in assignment.methods]
    counts = (
        count_zeros(weights.dense(w), matrices[w.name], rewritten.weights.dense(changed[w.name]))
        for w in spread_sample([*filter(has_zeros, spread(fitted, _MOST_EXAMINED))])
    )
    warn_of_lost_zeros(original.name, assignment.name, counts)
    weights.release()
