"""Files in which ASE would guess what the atoms are."""

import ase.io
import pytest
from ase.build import bulk, molecule

import taut
from taut.potential.structures import check_writable, read_structure, write_structure

COPPER = bulk("Cu", cubic=True)
DUMP = (
    "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n1\nITEM: BOX BOUNDS pp pp pp\n0 3\n0 3\n0 3\nITEM: ATOMS id type x y z"
)


def test_lammps_files_must_say_their_elements(tmp_path):
    for atoms in (COPPER, bulk("H", "sc", 2)):
        write_structure(tmp_path / "ours.lammps-data", atoms)
        assert read_structure(tmp_path / "ours.lammps-data").numbers.tolist() == atoms.numbers.tolist()
    (tmp_path / "named.dump").write_text(f"{DUMP} element\n1 1 0 0 0 Cu\n")
    assert read_structure(tmp_path / "named.dump").symbols == "Cu"
    ase.io.write(tmp_path / "bare.lammps-data", COPPER)
    (tmp_path / "bare.dump").write_text(f"{DUMP}\n1 1 0 0 0\n")
    for name in ("bare.lammps-data", "bare.dump"):
        with pytest.raises(taut.InputError, match="atom types but no elements"):
            read_structure(tmp_path / name)


def test_a_partly_occupied_site_is_refused(tmp_path):
    ase.io.write(tmp_path / "a.cif", COPPER)
    assert len(read_structure(tmp_path / "a.cif")) == 4
    (tmp_path / "a.cif").write_text((tmp_path / "a.cif").read_text().rstrip().removesuffix("1.0000") + "0.6\n")
    with pytest.raises(taut.InputError, match=r"partly occupied site \(Cu 0.6\)"):
        read_structure(tmp_path / "a.cif")


def test_a_format_that_cannot_hold_the_structure(tmp_path):
    with pytest.raises(taut.OutputError, match="cannot write this structure"):
        check_writable(tmp_path / "water.vasp", molecule("H2O"))
