"""Find outlier labels, such as those of a DFT calculation that did not converge.

A large error alone does not show a wrong label, since a model is also far off on a lone atom or a crushed cell that it
has not learned. So a frame is compared with the frames whose geometry is most like its own, and the less alike those
are, the larger its error may be.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from taut.errors import InputError
from taut.potential.data.cell import volume_of
from taut.potential.data.charge_state import state_or_neutral
from taut.potential.data.edges import Edges, search_edges
from taut.potential.data.frame_names import Place, listed, name_frames
from taut.potential.data.labels import KINDS, SHOWN
from taut.potential.data.reference_energies import element_shares, fit_constants

_RATIO = 15  # An outlier's error is this many times the median, both of all frames and of the similar ones.
# No smaller error is an outlier. The units are eV/atom, eV/Å, and eV/atom of virial.
_MIN_ERROR = {"energy": 0.1, "forces": 1.0, "stress": 0.3}
_MIN_FRAME_ENERGY = 1.0  # It is in eV. One strained bond can give a small molecule a large error for each atom.
# No structure explains a larger error, unless it is compressed or charged. The units are those of _MIN_ERROR.
_PHYSICAL_LIMIT = {"energy": 15.0, "forces": 50.0, "stress": 50.0}
_SIMILAR_FRAMES, _CLOSEST_FRAMES, _MAX_COMPARED = 15, 3, 5000
_RANGE, _SHELLS = 5.0, np.arange(1.0, 5.0, 0.5)  # Angstrom.

Pairs = dict[str, tuple[np.ndarray, np.ndarray]]  # Maps a kind of label to its labelled and predicted values.


@dataclass(frozen=True)
class Outlier:
    frame: int  # This is its index among the frames that were compared.
    kind: str
    error: float  # It is in eV/atom, eV/Å or eV/Å³. For forces and stress, it is the worst component's error.
    usual_error: float  # This is the median over all frames.

    def data(self, places: Sequence[Place]) -> dict[str, str | float]:
        file, number = places[self.frame]
        return {"file": file, "frame": number, "label": self.kind, "error": self.error, "usual_error": self.usual_error}


@dataclass(frozen=True)
class _Geometry:
    features: np.ndarray  # Frames are alike if each of these differs by less than 1.
    limit_factor: float  # Compression and charge raise the physical limits by this factor.


def frame_errors(pairs: Pairs) -> list[float]:
    """Return one error for each kind of label, or NaN without one. It is positive if the label is the larger."""
    errors = dict.fromkeys(KINDS, np.nan)
    for kind, (labelled, predicted) in pairs.items():
        excess = labelled.item() - predicted.item() if kind == "energy" else abs(labelled).max() - abs(predicted).max()
        errors[kind] = float(np.copysign(abs(labelled - predicted).max(), excess))
    return list(errors.values())


def find_outliers(
    structures: Sequence[Atoms],
    errors: np.ndarray,
    edges_of: Callable[[int], Edges] | None = None,
    leniency: float = 1.0,
) -> list[Outlier]:
    """Return the outliers, given each structure's `frame_errors`. `leniency` multiplies the minimum error of one."""
    shares = element_shares([atoms.numbers for atoms in structures])

    @functools.cache
    def geometry(index: int) -> _Geometry:
        atoms = structures[index]
        return _describe(atoms, edges_of(index) if edges_of else _search(atoms), shares[index])

    # If the model's own forces are absurd, a large error does not show that the label is unphysical.
    model_failed = errors[:, KINDS.index("forces")] < -_PHYSICAL_LIMIT["forces"] / 2
    outliers = []
    for kind, column in zip(KINDS, errors.T, strict=True):
        if not (frames := np.flatnonzero(np.isfinite(column)).tolist()):
            continue
        found = column[frames]
        if kind == "energy":
            found = found - shares[frames] @ fit_constants(shares[frames], found)
        found = np.abs(found)
        sizes = found * [volume_of(structures[i]) / len(structures[i]) for i in frames] if kind == "stress" else found
        least = max(_RATIO * float(np.median(sizes)), leniency * _MIN_ERROR[kind])
        suspects = np.flatnonzero(sizes > least).tolist()
        if kind == "energy":
            suspects = [at for at in suspects if sizes[at] * len(structures[frames[at]]) > _MIN_FRAME_ENERGY]
        if not suspects:
            continue
        sample = np.random.default_rng(0).permutation(len(frames))[:_MAX_COMPARED]
        features = np.array([geometry(index).features for index in np.take(frames, sample).tolist()])
        for suspect in suspects:
            own, others = geometry(frames[suspect]), sample != suspect
            distances = np.abs(features - own.features).max(axis=1)[others]
            unphysical = sizes[suspect] > _PHYSICAL_LIMIT[kind] * own.limit_factor and not model_failed[frames[suspect]]
            if unphysical or sizes[suspect] > _limit(least, distances, sizes[sample][others]):
                outliers.append(Outlier(int(frames[suspect]), kind, float(found[suspect]), float(np.median(found))))
    return outliers


def _search(atoms: Atoms) -> Edges:
    try:
        return search_edges(atoms, _RANGE)
    except InputError:  # The frame is too dense for this search. Without edges, it resembles no other frame.
        return Edges(np.zeros(len(atoms), int), np.zeros(0, int), np.zeros((0, 3)))


def _limit(least: float, distances: np.ndarray, errors: np.ndarray) -> float:
    """Return the largest error that is plausible for a frame at these distances from frames with these errors."""
    order = np.argsort(distances, kind="stable")[:_SIMILAR_FRAMES]
    dissimilarity = max(1.0, float(distances[order[:_CLOSEST_FRAMES]].max()))
    similar = order[distances[order] <= 2 * dissimilarity]
    return max(least, _RATIO * float(np.median(errors[similar]))) * dissimilarity**3


def _describe(atoms: Atoms, edges: Edges, shares: np.ndarray) -> _Geometry:
    """Summarise how many neighbours the atoms have, at which distances, and how crowded they are."""
    centres, lengths = edges.centres, np.linalg.norm(edges.offsets, axis=1).astype(float)
    radii = covalent_radii[atoms.numbers]
    closeness = (radii[centres] + radii[edges.neighbours]) / lengths
    fade = np.maximum(0, 1 - (lengths / _RANGE) ** 2)
    overlap = fade * closeness**6
    crowding = np.log(0.02 + np.bincount(centres, overlap, len(atoms)))
    # An ordered compound can lie far below the solid solutions that have its lattice and composition.
    unlike = overlap[atoms.numbers[centres] != atoms.numbers[edges.neighbours]].sum() / (0.02 + overlap.sum())
    neighbours = np.log(0.2 + np.bincount(centres, fade, len(atoms)))
    shells = np.exp(-(((lengths[:, None] - _SHELLS) / 0.4) ** 2)).sum(axis=0) / len(atoms)
    closest = closeness.max(initial=0.5)
    try:
        charge, multiplicity = state_or_neutral(atoms)
    except InputError:  # Such keys mean something else here.
        charge, multiplicity = 0, 1
    features = [
        crowding.mean() / 0.2,
        crowding.min() / 0.4,
        crowding.max() / 0.4,
        neighbours.mean() / 0.1,
        neighbours.min() / 0.2,
        np.log(closest) / 0.07,
        *np.log(2 + shells) / 0.15,
        unlike / 0.05,
        10 * charge,
        10 * multiplicity,
    ]
    limit_factor = max(1.0, closest / 1.3) ** 8 + charge**2 / len(atoms)
    return _Geometry(np.concatenate([features, 2 * (shares > 0) + shares / 0.15]), limit_factor)


def describe_outliers(outliers: Sequence[Outlier], places: Sequence[Place]) -> list[str]:
    """Return a sentence, without its full stop, for each set of labels that are outliers in the same frames."""
    by_frame, groups = defaultdict(list), defaultdict(list)
    for outlier in outliers:
        by_frame[outlier.frame].append(outlier)
    for frame in sorted(by_frame):
        groups[tuple(outlier.kind for outlier in by_frame[frame])].append(frame)
    sentences = []
    for kinds, frames in groups.items():
        by_kind = zip(*(by_frame[frame] for frame in frames), strict=True)
        worst = [max(same, key=lambda one: one.error) for same in by_kind]
        errors = listed([_with_unit(outlier.kind, outlier.error) for outlier in worst], 3)
        usual = listed([_with_unit(outlier.kind, outlier.usual_error) for outlier in worst], 3)
        verb = "is" if kinds in (("energy",), ("stress",)) else "are"
        sentences.append(
            f"In {name_frames(places[frame] for frame in frames)} (counting from 0), the {listed(list(kinds), 3)} "
            f"{verb} far off: by {'up to ' * (len(frames) > 1)}{errors}, where the usual error is {usual}"
        )
    return sentences


def _with_unit(kind: str, error: float) -> str:
    factor, unit = SHOWN[kind]
    return f"{float(f'{error * factor:.3g}'):,.7g} {unit}"
