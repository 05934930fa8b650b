"""Test that wrong labels are told from hard structures, and that they do not move the reference energies."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk

from taut.potential.data.frame_names import Place, name_frames
from taut.potential.data.reference_energies import fit_constants
from taut.potential.data.sample_structures import rattled_crystal
from taut.potential.measure.outliers import find_outliers

ORDINARY = [rattled_crystal(["Cu"], 8, 3.6, 0.08, seed) for seed in range(40)]
USUAL_ERRORS = np.array([0.005, 0.1, 0.002])


def found(structures, changes):
    errors = np.random.default_rng(0).normal(size=(len(structures), 3)) * USUAL_ERRORS
    for place, error in changes.items():
        errors[place] = error
    return {(outlier.frame, outlier.kind) for outlier in find_outliers(structures, errors)}


def test_many_wrong_labels_of_any_size_do_not_hide_each_other():
    energies = {(frame, 0): error for frame, error in enumerate([0.5, -0.5, 3, 3, 3, 3, 3, 50, 1e6, 1e30])}
    expected = {(frame, "energy") for frame in range(10)} | {(20, "forces"), (21, "stress")}
    assert found(ORDINARY, energies | {(20, 1): 8, (21, 2): 0.5, (22, 1): np.nan}) == expected


def test_a_structure_like_no_other_may_have_a_large_error_but_not_an_unphysical_one():
    hard = [
        (Atoms("Cu"), [3.5, 0, np.nan]),
        (Atoms("Cu2", [(0, 0, 0), (1, 0, 0)]), [60, 400, np.nan]),
        (Atoms("Cu2", [(0, 0, 0), (3, 0, 0)]), [2, 3, np.nan]),
        (bulk("Cu", a=2.7), [9, 0, 5]),
        (bulk("Cu", "sc", a=2.4), [0.15, 0, 0.03]),
    ]
    structures = ORDINARY + [atoms for atoms, _ in hard]
    errors = {len(ORDINARY) + index: errors for index, (_, errors) in enumerate(hard)}
    assert found(structures, errors) == set()
    assert found(structures, errors | {40: [400, 0, np.nan]}) == {(40, "energy")}


def test_an_ordered_compound_is_unlike_its_solid_solutions():
    ordered, random = bulk("MoTa", "cesiumchloride", a=3.23).repeat(2), np.random.default_rng(0)
    solutions = [
        Atoms(random.permutation(ordered.numbers), ordered.positions, cell=ordered.cell, pbc=True) for _ in range(40)
    ]
    assert found([*solutions, ordered], {(0, 0): -0.2, (40, 0): -0.2}) == {(0, "energy")}


def test_a_small_molecule_may_be_off_by_a_fraction_of_a_bond():
    dimers = [Atoms("N2", [(0, 0, 0), (1.1 + step / 2000, 0, 0)]) for step in range(30)]
    assert found(dimers, {(5, 0): 0.3, (9, 0): 0.8, (..., 2): np.nan}) == {(9, "energy")}


def test_a_model_that_fails_on_a_strange_structure_does_not_discredit_its_labels():
    structures = [*ORDINARY, Atoms("Cu2", [(0, 0, 0), (3, 0, 0)])]
    assert found(structures, {40: [30, -200, np.nan]}) == set()
    assert found(structures, {40: [30, 200, np.nan]}) == {(40, "energy"), (40, "forces")}


def test_reference_energies_ignore_wrong_frames_and_follow_weights():
    random = np.random.default_rng(0)
    shares, constants = random.dirichlet([1, 1, 1], 60), np.array([-2000.0, -3.0, -40.0])
    energies = shares @ constants + random.uniform(-0.002, 0.002, 60)
    assert fit_constants(shares, energies) == pytest.approx(np.linalg.lstsq(shares, energies)[0], abs=1e-5)
    energies[:6] += [50, 50, 3, -7, 1e6, 1e30]
    assert fit_constants(shares, energies) == pytest.approx(constants, abs=0.003)
    weighted = fit_constants(np.ones((4, 1)), np.array([0.0, 1, 2, 3]), np.array([1, 1, 1, 2]))
    assert weighted == pytest.approx([9 / 5])


def test_a_long_list_of_frames_is_counted():
    places = [Place("a.xyz", number) for number in range(25)] + [Place("b.xyz", 4)]
    assert name_frames(places).endswith("18, 19 and 5 more of a.xyz and frame 4 of b.xyz")
