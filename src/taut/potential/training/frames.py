"""Hold labelled structures with their edges, and join them into batches."""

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
    labels: Labels  # Holds only the labels that are in use.
    source: str
    group: str  # This is the frame's config_type.
    state: State = None
    held_out: bool = False
    pseudo_labelled: bool = False  # A model of this run made its labels, so no check or score uses them.
    stress_use: str = "all"  # Training uses "all" of the stress, only its "shear" part, or "none".
    volume: float = 0.0
    place: Place = Place("the data", 0)  # noqa: RUF009 (it is immutable)
    _edges: Edges | None = field(default=None, repr=False)
    _given: Labels | None = field(default=None, repr=False)

    @property
    def given_labels(self) -> Labels:
        """Return all labels, including the excluded ones."""
        return self._given or self.labels

    @property
    def is_informative(self) -> bool:
        return self.labels.energy is not None or self.labels.forces is not None

    def exclude_labels(self, kinds: Collection[str]) -> None:
        """Stop using these kinds of label, and use all others again."""
        given = self.given_labels
        self._given = given if kinds else None
        self.labels = dataclasses.replace(given, **dict.fromkeys(kinds)) if kinds else given  # type: ignore[arg-type]

    def edges(self, cutoff: float) -> Edges:
        return self._edges or search_edges(self.atoms, cutoff)

    def keep(self, edges: Edges) -> None:
        self._edges = edges


class Batch:
    """A concatenation of frames. A `kind` is an element in one charge state."""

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
