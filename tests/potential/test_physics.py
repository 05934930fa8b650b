"""Test the physical laws that hold for any weights, and the structures that break neighbour searches."""

import dataclasses

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, make_supercell, molecule
from hypothesis import given, strategies
from potentials import ELEMENTS, assert_same, fused, random_model
from scipy.spatial.transform import Rotation

from taut import InputError
from taut.kernels.cpu import choose_cpu
from taut.potential.data.sample_structures import rattled_crystal
from taut.potential.runtime.reference import Reference

MODEL = random_model("air", hidden=(32, 32), degree=4)
SMALL = random_model(hidden=(16,))


@pytest.fixture(scope="module")
def evaluate():
    return fused(MODEL, choose_cpu())


@pytest.fixture
def atoms():
    atoms = rattled_crystal(ELEMENTS, 8, 3.9, 0.2)
    atoms.set_cell(atoms.cell @ [[1, 0.2, 0], [0, 1, 0.1], [-0.15, 0, 1]], scale_atoms=True)
    return atoms


@pytest.mark.parametrize("mirror", [1, -1])
def test_rotation_and_reflection(evaluate, atoms, mirror):
    before, transverse = evaluate(atoms), mirror * Rotation.random(random_state=0).as_matrix()
    atoms.set_cell(atoms.cell @ transverse, scale_atoms=True)
    rotated = {
        "forces": before.forces @ transverse,
        "virial": transverse.T @ before.virial @ transverse,
        "virials": transverse.T @ before.virials @ transverse,
    }
    assert_same(evaluate(atoms), dataclasses.replace(before, **rotated))


def test_permutation(evaluate, atoms):
    before, order = evaluate(atoms), np.random.default_rng(0).permutation(len(atoms))
    moved = {name: getattr(before, name)[order] for name in ("energies", "forces", "virials")}
    assert_same(evaluate(atoms[order]), dataclasses.replace(before, **moved))


def test_forces_and_virial_are_the_energys_derivatives(evaluate, atoms):
    exact, step, random = evaluate(atoms), 5e-3, np.random.default_rng(0)
    assert np.abs(exact.forces.sum(axis=0)).max() < 1e-12
    for _ in range(4):
        push, strain = random.normal(size=(len(atoms), 3)), random.normal(size=(3, 3)) / 5

        def energy(amount, push, strain):
            moved = atoms.copy()
            moved.positions += amount * push
            moved.set_cell(moved.cell @ (np.eye(3) + amount * strain), scale_atoms=True)
            return evaluate(moved).energy

        for change, work in (((push, 0), exact.forces * push), ((0, strain), exact.virial * strain)):
            slope = (energy(step, *change) - energy(-step, *change)) / (2 * step)
            assert abs(slope + work.sum()) < 3e-3 * np.abs(work).sum()


@pytest.mark.parametrize(
    "multiples", [np.eye(3) * 3, [[1, 0, 0], [7, 1, 0], [-40, 23, 1]], [[2, 1, 0], [0, 1, 3], [1, 0, 1]]]
)
def test_supercells_and_skewed_cells(evaluate, multiples):
    small = bulk("Cu", a=3.6)
    small.set_cell(small.cell @ [[1, 0.05, 0], [0, 1, 0], [0, 0.1, 0.97]])
    large = make_supercell(small, multiples)
    one, many = evaluate(small), evaluate(large)
    assert many.energies == pytest.approx(one.energy, abs=1e-5)
    assert np.abs(many.forces).max() < 1e-5
    assert many.virial / len(large) == pytest.approx(one.virial, abs=1e-5)


def test_atoms_outside_the_cell_or_on_its_faces(evaluate, atoms):
    atoms.positions[0] = [-4e-52, 0, 0]
    before = evaluate(atoms)
    atoms.positions += np.random.default_rng(0).integers(-5000, 5000, (len(atoms), 3)) @ atoms.cell
    given_positions = atoms.get_positions()
    assert_same(evaluate(atoms), before)
    assert np.array_equal(atoms.positions, given_positions)


def test_the_last_neighbour_leaves_smoothly(evaluate):
    alone = evaluate(Atoms("CuO", [(0, 0, 0), (1e6, 0, 0)]))
    assert not alone.forces.any()
    assert alone.energies[0] == evaluate(Atoms("Cu", [(0, 0, 0)])).energy
    near = [evaluate(Atoms("CuO", [(0, 0, 0), (6 - gap, 0, 0)])) for gap in (0.02, 0.01, 1e-4, 0)]
    assert near[0].forces[0, 0] / near[1].forces[0, 0] == pytest.approx(8, rel=0.1)  # The force falls as a cube.
    for result in near[2:]:
        assert result.energy == pytest.approx(alone.energy, abs=1e-7)
        assert np.abs(result.forces).max() < 1e-9


def test_an_open_direction_ignores_the_cell(evaluate, atoms):
    atoms.pbc = [True, False, True]
    before = evaluate(atoms)
    for vector in ([0, 0, 0], [0.1, 0.2, 0], atoms.cell[0], [np.nan] * 3):
        atoms.cell[1] = vector
        assert_same(evaluate(atoms), before)


@given(strategies.integers(0, 2**32), strategies.integers(1, 120), strategies.tuples(*[strategies.booleans()] * 3))
def test_the_neighbour_search_agrees_with_ases(seed, count, periodic):
    random = np.random.default_rng(seed)
    cell = (np.diag(random.uniform(0.6, 1.6, 3)) + random.uniform(-0.25, 0.25, (3, 3))) * (25 * count) ** (1 / 3)
    positions = random.uniform(-1, 2, (count, 3)) @ cell
    atoms = Atoms(random.choice(ELEMENTS, count).tolist(), positions, cell=cell, pbc=periodic)
    assert_same(fused(SMALL, choose_cpu())(atoms), Reference(SMALL)(atoms), 3e-4)


def test_the_list_is_kept_within_its_skin_and_never_goes_stale():
    atoms, random = rattled_crystal(ELEMENTS, 256), np.random.default_rng(0)
    kept, fresh = fused(SMALL, choose_cpu()), fused(SMALL, choose_cpu(), skin=0)
    velocities = random.normal(0, 0.02, (len(atoms), 3))
    for step in range(60):
        if step < 30:
            atoms.positions += velocities
        else:
            atoms.set_cell(atoms.cell @ [[0.99, 0.006, 0], [0, 0.995, 0], [0, 0, 1.004]], scale_atoms=True)
        assert_same(kept(atoms), fresh(atoms))
    assert 4 <= kept.evaluator.builds <= 15
    assert fresh.evaluator.builds == 60
    atoms.numbers[:2], atoms.pbc[0] = 8, False
    assert_same(kept(atoms[:-5]), Reference(SMALL)(atoms[:-5]), 5e-5)


def test_a_large_system_is_many_copies_of_a_small_one(atoms):
    evaluate = fused(SMALL, choose_cpu())
    one, many = evaluate(atoms), evaluate(atoms.repeat(14))
    assert np.abs(many.forces.reshape(-1, len(atoms), 3) - one.forces).max() < 1e-5
    assert np.abs(many.virials.reshape(-1, len(atoms), 3, 3) - one.virials).max() < 1e-5


def test_a_crystal_among_far_flung_atoms():
    crystal = rattled_crystal(ELEMENTS, 16_000)
    crystal.pbc = False
    far = Atoms("O60", np.random.default_rng(0).normal(0, 1e6, (60, 3)))
    evaluate = fused(SMALL, choose_cpu())
    assert np.abs(evaluate(crystal + far).forces[:-60] - evaluate(crystal).forces).max() < 1e-5


def test_no_atoms(evaluate):
    result = evaluate(Atoms())
    assert (result.energy, result.forces.shape) == (0, (0, 3))


FAULTS = {
    r"Atom 5 \(\w+\) is at \(nan": lambda atoms: atoms.positions.__setitem__((5, 0), np.nan),
    r"Atom 2 \(\w+\) is at \(inf": lambda atoms: atoms.positions.__setitem__(2, np.inf),
    r"Atoms 1 \(\w+\) and 6 \(\w+\) coincide": lambda atoms: atoms.positions.__setitem__(
        6, atoms.positions[1] + atoms.cell[0]
    ),
    "Atom 3 is Au, which the model does not know. It has Cu Ni O": lambda atoms: atoms.numbers.__setitem__(3, 79),
    "far more neighbours.*in Å": lambda atoms: atoms.set_cell(atoms.cell / 100, scale_atoms=True),
    "periodic along a, b, c, but those cell vectors": lambda atoms: atoms.set_cell(np.zeros(3)),
    "The cell is.*nan": lambda atoms: atoms.cell.__setitem__(0, np.nan),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_structure_is_named_and_does_no_lasting_harm(evaluate, atoms, message):
    before, bad = evaluate(atoms), atoms.copy()
    FAULTS[message](bad)
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            evaluate(bad)
    assert_same(evaluate(atoms), before)


def test_an_overflow_is_named(cpu):
    model = dataclasses.replace(SMALL, weights=SMALL.weights | {"embedding": SMALL.weights["embedding"] * 1e25})

    with pytest.raises(InputError, match=r"energy or forces of atom \d \(O\).*not finite"):
        fused(model, cpu)(molecule("O3"))
