import json
import re
import subprocess
import sys
import time

import ase.io
import numpy as np
import pytest
from ase.build import bulk, molecule
from commands import command, output
from potentials import ELEMENTS, VECTORS

from taut.potential import Calculator
from taut.potential.data.sample_structures import rattled_crystal


@pytest.fixture
def structure(tmp_path):
    ase.io.write(tmp_path / "POSCAR", rattled_crystal(ELEMENTS, 32))
    return tmp_path / "POSCAR"


def test_compress_info_and_bench(tmp_path):
    printed = output("potential", "compress", VECTORS / "options.pt", "-o", tmp_path / "modèle")
    assert "Force error" in printed
    assert printed == output("potential", "info", tmp_path / "modèle")
    found = json.loads(output("potential", "info", tmp_path / "modèle", "--json"))
    assert found["elements"] == ["Na", "Cl", "O"]
    assert found["bytes"] == sum(path.stat().st_size for path in (tmp_path / "modèle").iterdir())
    assert 0 < found["report"]["force_error_max"] < 1e-4 * max(1, found["report"]["largest_force"])
    speed = json.loads(output("potential", "bench", tmp_path / "modèle", "--atoms", 100, "--seconds", 0, "--json"))
    assert speed["atoms"] == 108
    assert speed["ns_per_day"] == pytest.approx(speed["atom_steps_per_s"] / 108 * 0.0864)


def test_test_with_plots(tmp_path):
    arguments = ["potential", "test", VECTORS / "charge.pt", VECTORS / "charge.extxyz"]
    printed = output(*arguments, "--plot", tmp_path / "parity.png")
    assert "'forces' in 7 frames" in printed
    assert "┌" in printed
    assert (tmp_path / "parity.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(output(*arguments, "--json"))["forces"]["mae"] < 1e-4


def test_relax(tmp_path):
    ase.io.write(tmp_path / "in.cif", bulk("NaCl", "rocksalt", 5.0))
    arguments = ["potential", "relax", VECTORS / "options.pt", tmp_path / "in.cif", "--cell", "--fmax", 1e-3]
    result = json.loads(output(*arguments, "-o", tmp_path / "out.extxyz", "--json"))
    relaxed = ase.io.read(tmp_path / "out.extxyz")
    assert relaxed.get_potential_energy() == pytest.approx(result["energy"])
    assert result["energy"] < result["first_energy"]
    relaxed.calc = Calculator(VECTORS / "options.pt")
    assert np.abs(relaxed.get_stress()).max() * relaxed.get_volume() < 3e-3
    status, _, errors = command(*arguments, "-o", tmp_path / "early.vasp", "--steps", 1)
    assert (status, "still above" in errors, len(ase.io.read(tmp_path / "early.vasp"))) == (1, True, 2)


def test_md_resumes_after_a_kill(potential, structure, tmp_path):
    def arguments(name, steps):
        options = ["--temperature", 100, "--timestep", 0.01, "--interval", 500, "--steps", steps, "--threads", 1]
        return ["potential", "md", potential, structure, *options, "-o", tmp_path / name]

    line = [sys.executable, "-m", "taut", *map(str, arguments("killed.extxyz", 10**9))]
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
        state, step = tmp_path / "killed.extxyz.state", 0
        while not step and process.poll() is None:
            time.sleep(0.05)
            step = state.exists() and json.loads(dict(np.load(state))["facts"].item())["step"]
        process.kill()
    steps = json.loads(dict(np.load(state))["facts"].item())["step"] + 700
    status, printed, errors = command(*arguments("killed.extxyz", steps))
    assert (status, "Resuming at step" in errors, "ns/day" in printed) == (0, True, True), errors
    output(*arguments("whole.extxyz", steps))
    assert (tmp_path / "killed.extxyz").read_text() == (tmp_path / "whole.extxyz").read_text()


def test_bad_input_gets_one_line(potential, structure, tmp_path):
    ase.io.write(tmp_path / "water.xyz", molecule("H2O"))
    (tmp_path / "notes.txt").write_text("not a structure")
    md = ["md", potential, "--steps", 1, "-o", tmp_path / "out.traj"]
    cases = {
        "There is no model": ["info", tmp_path / "none.pt"],
        "not a kind of model": ["info", structure],
        "At step 0: Atom 1 is H": [*md, tmp_path / "water.xyz"],
        "Cannot tell the format": [*md, tmp_path / "notes.txt"],
        "No such file": [*md, tmp_path / "none.cif"],
        "not periodic": [*md, tmp_path / "water.xyz", "--repeat", 2, 1, 1],
        "is the structure itself": [
            "md",
            potential,
            tmp_path / "water.xyz",
            "--steps",
            1,
            "-o",
            tmp_path / "water.xyz",
            "--force",
        ],
        "already exists": ["relax", potential, structure, "-o", structure],
        "which format to write": ["relax", potential, structure, "-o", tmp_path / "out.what"],
    }
    before = set(tmp_path.iterdir())
    for message, arguments in cases.items():
        status, printed, errors = command("potential", *arguments)
        assert (status, printed, errors.count("\n"), message in errors) == (1, "", 1, True), errors
    assert set(tmp_path.iterdir()) == before


def test_every_command_prints_the_formula(potential, tmp_path):
    atoms = bulk("NiO", "rocksalt", 4.2, cubic=True)
    atoms.info["energy"] = -1.0
    ase.io.write(file := tmp_path / "in.extxyz", atoms)
    commands = {
        "Ni4O4": ["relax", potential, file, "--fmax", 100, "-o", tmp_path / "out.xyz", "--force"],
        "Ni8O8": ["md", potential, file, "--repeat", 2, 1, 1, "--steps", 1, "-o", tmp_path / "md.xyz", "--force"],
        "Cu32": ["bench", potential, "--atoms", 32, "--seconds", 0],
    }
    for formula, arguments in [*commands.items(), ("Ni4O4", ["test", potential, file])]:
        assert re.search(rf"^Formula +{formula}\b", output("potential", *arguments), re.MULTILINE)
        assert json.loads(output("potential", *arguments, "--json"))["formula"] == formula
