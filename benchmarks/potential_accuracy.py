"""Compare potentials with deepmd-kit's results, and check a trained one's energy conservation and lattice constants."""

import argparse
import sys
from pathlib import Path

import ase.io
import numpy as np
from ase.build import bulk

from taut.kernels.cpu import Cpu, choose_cpu, supported_tiers
from taut.potential import Calculator
from taut.potential.data.charge_state import state_of
from taut.potential.runtime.evaluator import Evaluator
from taut.potential.simulate.integrator import Integrator, Settings
from taut.potential.simulate.relaxation import relax
from taut.potential.source import open_potential

CRYSTALS = {"Cu": ("fcc", 3.6), "Si": ("diamond", 5.4), "MgO": ("rocksalt", 4.2)}


def match(model: Path, frames: Path) -> bool:
    """Print the worst errors over all frames and instruction sets, as fractions of their tolerances."""
    potential, shares = open_potential(model), []
    for tier in supported_tiers():
        evaluator = Evaluator(potential.model, potential.table, Cpu(tier, 1))
        for atoms in ase.io.iread(frames):
            state = state_of(potential.model.architecture, atoms)
            found = evaluator(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, state)
            energy, forces = atoms.info["energy_f64"], atoms.arrays["forces_f64"]
            close = atoms.info["name"] == "close_pair"
            for_energy = max(1e-5 * abs(energy), 1e-4 * len(atoms)) if close else 1e-5 * len(atoms)
            for_forces = 1e-4 * max(1, np.abs(forces).max())
            virial_error = np.abs(found.virial.ravel() - atoms.info["virial_f64"].ravel()).max() / len(atoms)
            errors = [abs(found.energy - energy), np.abs(found.forces - forces).max(), virial_error]
            shares.append(np.divide(errors, [for_energy, for_forces, for_forces]))
    worst = np.max(shares, axis=0)
    print(f"{model.name}: energy {worst[0]:.0%}, forces {worst[1]:.0%}, virial {worst[2]:.0%} of the tolerance")
    return bool(worst.max() <= 1)


def lattice_constants(model: Path) -> None:
    for name, (lattice, guess) in CRYSTALS.items():
        atoms = bulk(name, lattice, a=guess, cubic=True)
        atoms.calc = Calculator(model)
        assert relax(atoms, cell=True, fmax=1e-4, steps=1000, watch=lambda *_: None).converged
        print(f"{name}: a = {atoms.get_volume() ** (1 / 3):.4f} Å")


def conservation(model: Path, femtoseconds: int = 10_000) -> None:
    potential, atoms = open_potential(model), bulk("MgO", "rocksalt", a=4.25, cubic=True).repeat(3)
    for timestep in (4, 2, 1, 0.5):
        evaluator = Evaluator(potential.model, potential.table, choose_cpu())
        integrator = Integrator(evaluator, atoms, None, Settings("nve", 1200, timestep=timestep))
        integrator.draw_velocities()
        integrator.start()
        energies = []
        for _ in range(round(femtoseconds / timestep)):
            energies.append((integrator.result.energy + integrator.kinetic_energy) / len(atoms) * 1e6)
            integrator.advance()
        settled = np.array(energies[len(energies) // 10 :])
        slope = np.polyfit(np.arange(len(settled)) * timestep / 1000, settled, 1)[0]
        figures = f"moved {settled.mean() - energies[0]:.3g}, spread {settled.std():.3g}, slope {slope:.2g} a ps"
        print(f"{timestep} fs, in µeV/atom: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=Path, nargs="+", default=[], help="folders with NAME.extxyz for each model")
    parser.add_argument("--published", type=Path, help="a trained universal checkpoint")
    options = parser.parse_args()
    frames = {path.stem: path for folder in options.vectors for path in folder.glob("*.extxyz")}
    models = [path for folder in options.vectors for path in sorted(folder.iterdir())] + [options.published or Path()]
    known = [path for path in models if path.stem in frames and path.suffix != ".extxyz"]
    matches = [match(path, frames[path.stem]) for path in known]
    if options.published:
        lattice_constants(options.published)
        conservation(options.published)
    sys.exit(0 if all(matches) else "Some results are outside their tolerance.")


if __name__ == "__main__":
    main()
