"""Files that ASE would misread, or in which it would guess what the atoms are."""

import ase.io
import pytest
from ase.build import bulk, molecule

import taut
from taut.potential.labels import LabelReader
from taut.potential.structures import check_writable, read_frames, read_structure, write_structure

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


FRAME = """2
Lattice="3.5 0 0 0 4.0 0 0 0 5.0" Properties=species:S:1:pos:R:3:forces:R:3:mass:R:1 energy=-1.5e+1 pbc="T T F" name=3d5
Cu 0.0 0.0 0.0 1.0e-1 0 0 65.0
Cd 1.5e0 0.0 0.0 -1.0e-1 0 0 112.0
"""


@pytest.mark.parametrize(
    "change",
    [
        str,
        lambda text: text.replace("Lattice", "lattice").replace("Properties", "properties").replace("pbc", "PBC"),
        lambda text: text.replace("species:S", "Species:s").replace("pos:R", "POS:r").replace("forces", "Forces"),
        lambda text: text.replace("e+", "D+").replace("e-", "d-").replace("e0", "D0").replace("3.5", "0.35D1"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n",
    ],
)
def test_extended_xyz_as_other_programs_write_it(tmp_path, change):
    (path := tmp_path / "dé jà.EXTXYZ").write_bytes(change(2 * FRAME).encode())
    first, atoms = read_frames(path)
    labels = LabelReader().read(atoms)
    assert (first, atoms.cell.lengths().tolist(), atoms.pbc.tolist()) == (atoms, [3.5, 4, 5], [True, True, False])
    assert (str(atoms.symbols), atoms.positions[1, 0], atoms.get_masses()[0]) == ("CuCd", 1.5, 65)
    assert (labels.energy, labels.forces[:, 0].tolist(), atoms.info["name"]) == (-15, [0.1, -0.1], "3d5")


def test_a_cell_in_vec_lines_and_a_dump_without_an_energy(tmp_path):
    ase.io.write(tmp_path / "a.xyz", [COPPER] * 2, vec_cell=True)
    assert [atoms.cell.lengths().tolist() for atoms in read_frames(tmp_path / "a.xyz")] == [[3.61] * 3] * 2
    (tmp_path / "a.dump").write_text(f"{DUMP} element fx fy fz\n1 1 0 0 0 Cu 0.5 0 0\n")
    labels = LabelReader().read(next(read_frames(tmp_path / "a.dump")))
    assert (labels.energy, labels.forces.tolist()) == (None, [[0.5, 0, 0]])
