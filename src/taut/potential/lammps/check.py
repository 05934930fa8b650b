"""Rebuild the pair style, and check in a real LAMMPS that it agrees with the ASE calculator."""

import dataclasses
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ase.io
import numpy as np

from taut.errors import InputError, TautError
from taut.potential.architecture import Architecture
from taut.potential.calculator import Calculator
from taut.potential.data.sample_structures import rattled_crystal
from taut.potential.formulas.initial_weights import initial_model
from taut.potential.lammps.plugin import Lammps, build, check_supported, installed_lammps
from taut.potential.model import Estimator, Model
from taut.potential.source import write_potential
from taut.potential.table import tabulate

_INPUT = """
units metal
read_data atoms.data
pair_style taut
pair_coeff * * model Cu Ni
compute uncertainty all taut/uncertainty
dump forces all custom 1 forces.dump id fx fy fz c_uncertainty
dump_modify forces sort id format float %.12g
run 0
print "$(pe:%.12g)" file energy.txt
"""
_TOLERANCE = 1e-4  # It is relative to the largest force or uncertainty, and in eV/atom for the energy.


@dataclass(frozen=True)
class Checked:
    program: str
    version: str
    plugin: Path
    force_difference: float  # eV/Angstrom
    uncertainty_difference: float  # eV/Angstrom


def find_program(name: str) -> str:
    """Find a program, looking beside this Python first, so that its environment need not be active."""
    found = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if found is None:
        raise InputError(f"There is no program {name}. Run `pip install 'taut[lammps]'`, or give its path with --lmp.")
    return str(Path(found).absolute())


def rebuild_and_check(lmp: str | None = None, headers: Path | None = None) -> Checked:
    check_supported()
    program = find_program(lmp or "lmp")
    lammps = Lammps(headers, _version_of(program)) if headers else installed_lammps()
    if lmp and (version := _version_of(program)) != lammps.version:
        raise TautError(
            f"{program} is LAMMPS {version}, and the headers in this Python are of {lammps.version}. "
            "Give that program's headers with --headers."
        )

    model = _sample_model()
    atoms = rattled_crystal(["Cu", "Ni"], 32)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "model").mkdir()
        write_potential(work / "model", model, tabulate(model), {})
        ase.io.write(work / "atoms.data", atoms, format="lammps-data", specorder=["Cu", "Ni"], masses=True)
        (work / "input").write_text(_INPUT, encoding="utf-8", newline="\n")
        for old_abi in (lammps.old_abi, not lammps.old_abi):  # Headers do not tell which ABI a program has.
            plugin = build(dataclasses.replace(lammps, old_abi=old_abi), again=True)
            result = _run([program, "-in", "input", "-log", "none"], work, {"LAMMPS_PLUGIN_PATH": str(plugin.parent)})
            if not re.search(rf"{re.escape(str(plugin))}: undefined symbol", result.stdout):
                break
            plugin.unlink()
        if result.returncode or not (work / "energy.txt").exists():
            lines = [line for line in result.stdout.splitlines() if re.search("error|failed|taut was", line, re.I)]
            raise TautError(
                f"{program} could not run pair_style taut ({' '.join(lines)[:400] or 'no message'}). "
                "It needs the PLUGIN package, and the headers that it was built from."
            )
        energy, columns = (
            float((work / "energy.txt").read_text(encoding="utf-8")),
            np.loadtxt(work / "forces.dump", skiprows=9),
        )
        atoms.calc = Calculator(work / "model", threads=1)
    difference = float(np.abs(columns[:, 1:4] - atoms.get_forces()).max())
    energy_difference = abs(energy - atoms.get_potential_energy()) / len(atoms)
    if not (difference <= _TOLERANCE * np.abs(atoms.get_forces()).max() and energy_difference <= _TOLERANCE):
        raise TautError(
            f"{program} differs from the ASE calculator by {difference:.2g} eV/Å and {energy_difference:.2g} eV "
            "an atom. "
            "Check that the headers are the ones that it was built from."
        )
    uncertainty = atoms.calc.get_property("force_uncertainty", atoms)
    uncertainty_difference = float(np.abs(columns[:, 4] - uncertainty).max())
    if not uncertainty_difference <= _TOLERANCE * uncertainty.max():
        raise TautError(
            f"The force uncertainty in {program} differs from the ASE calculator's by {uncertainty_difference:.2g} "
            "eV/Å. Check that the headers are the ones that it was built from."
        )
    return Checked(program, lammps.version, plugin, difference, uncertainty_difference)


def _sample_model() -> Model:
    """Return an untrained model. Its estimator means nothing, but its values depend on every atom's neighbours."""
    architecture = Architecture.of_variant("nano", ("Cu", "Ni"))
    whitening = np.eye(architecture.invariants + architecture.channels + 1, architecture.invariants, dtype=np.float32)
    estimator = Estimator(whitening, np.array([1e-4, 2e-4]), scales=np.array([0.1, 0.2]), limits=np.full(2, 1e6))
    return dataclasses.replace(initial_model(architecture, seed=0), estimator=estimator)


def _run(command: list[str], folder: Path | None, environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=300,
        )
    except (OSError, subprocess.TimeoutExpired) as problem:
        raise TautError(f"Cannot run {command[0]}: {problem}. Check that it starts on its own.") from None


def _version_of(program: str) -> str:
    found = re.search(r"LAMMPS \((\d+ \w+ \d{4})", _run([program, "-log", "none", "-in", os.devnull], None, {}).stdout)
    if found is None:
        raise TautError(f"{program} did not print a LAMMPS version. Give LAMMPS's program, usually named lmp.")
    return found[1]
