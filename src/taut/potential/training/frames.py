"""Labelled structures with their edges, and batches of them."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from ase import Atoms

from taut.potential.data.edges import Edges, search_edges
from taut.potential.data.frame_names import Place
from taut.potential.data.labels import Labels
from taut.potential.model import State


@dataclass
class Frame:
    atoms: Atoms
    labels: Labels  # Those that are in use.
    source: str
    group: str  # The configuration type.
    state: State = None
    held_out: bool = False
    guessed: bool = False  # Labelled by a model of this run's own, and so no evidence of anything.
    stress_use: str = "all"  # Or "shear", which leaves out the pressure, or "none".
    volume: float = 0.0
    place: Place = Place("the data", 0)  # noqa: RUF009 (it is immutable)
    _edges: Edges | None = field(default=None, repr=False)
    _given: Labels | None = field(default=None, repr=False)

    @property
    def given_labels(self) -> Labels:
        """All labels, including those that are set aside."""
        return self._given or self.labels

    @property
    def is_informative(self) -> bool:
        return self.labels.energy is not None or self.labels.forces is not None

    def set_aside(self, kinds: Collection[str]) -> None:
        """Stop using these kinds of label, and use all others again."""
        given = self.given_labels
        self._given = given if kinds else None
        self.labels = dataclasses.replace(given, **dict.fromkeys(kinds)) if kinds else given  # type: ignore[arg-type]

    def edges(self, cutoff: float) -> Edges:
        return self._edges or search_edges(self.atoms, cutoff)

    def keep(self, edges: Edges) -> None:
        self._edges = edges


class Batch:
    """Frames laid end to end. A `kind` is an element in one charge state."""

    def __init__(self, frames: list[Frame], cutoff: float, rows_by_number: np.ndarray) -> None:
        self.frames = frames
        self.sizes = np.array([len(frame.atoms) for frame in frames])
        self.starts = np.cumsum(self.sizes) - self.sizes
        parts = [frame.edges(cutoff) for frame in frames]
        self.edges = Edges(
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.neighbours + np.int32(start) for part, start in zip(parts, self.starts, strict=True)]),
            np.concatenate([part.offsets for part in parts]),
        )
        self.rows = rows_by_number[np.concatenate([frame.atoms.numbers for frame in frames])]
        states = list(dict.fromkeys(frame.state for frame in frames))
        codes = np.repeat([states.index(frame.state) for frame in frames], self.sizes) * len(rows_by_number) + self.rows
        distinct = np.flatnonzero(np.bincount(codes))
        self.kinds = np.searchsorted(distinct, codes).astype(np.int32)
        state_numbers, self.kind_rows = np.divmod(distinct, len(rows_by_number))
        self.kind_states = None if states[0] is None else np.array(states)[state_numbers]

    def by_frame(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.add.reduceat(values, self.starts, dtype=np.float64))
