"""Test the files that ASE would misread, or in which it would guess the elements."""

import ase.io
import pytest
from ase.build import bulk, molecule

import taut
from taut.potential.data.labels import LabelReader
from taut.potential.data.structures import check_writable, read_frames, read_structure, write_structure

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


def one_atom(tmp_path, comment, row="Cu 0 0 0"):
    (tmp_path / "a.xyz").write_text(f'1\n{comment} lattice="3 0 0 0 3 0 0 0 3"\n{row}\n')
    return read_structure(tmp_path / "a.xyz")


@pytest.mark.parametrize("pbc", ['"t t f"', '"1 1 0"', "[true, TRUE, fAlse]", '"TTF"', '" .T. .t. .false. "'])
def test_pbc_in_any_spelling(tmp_path, pbc):
    assert one_atom(tmp_path, f"Pbc = {pbc}").pbc.tolist() == [True, True, False]


@pytest.mark.parametrize("comment", ['pbc="p p f"', 'pbc="T T"', "pbc=T T F", "pbc=no", "by=O'Neil"])
def test_a_cell_or_pbc_that_cannot_be_read_is_refused(tmp_path, comment):
    with pytest.raises(taut.InputError, match=r"pbc|hides Lattice"):
        one_atom(tmp_path, comment)


def test_other_flags_and_keys_in_any_letter_case(tmp_path):
    atoms = one_atom(tmp_path, "CHARGE=1 properties=species:s:1:pos:r:3:move_mask:l:3", "Cu 0 0 0 t f TRUE")
    assert (atoms.constraints[0].mask.tolist(), atoms.info["charge"]) == ([False, True, False], 1)
    (tmp_path / "POSCAR").write_text("a\n1\n3 0 0\n0 3 0\n0 0 3\nCu\n1\nselective\ndirect\n0 0 0 t f .FALSE.\n")
    assert read_structure(tmp_path / "POSCAR").constraints[0].mask.tolist() == [False, True, True]
    (tmp_path / "a.xyz").write_text('1\ncell="3 0 0 0 3 0 0 0 3"\nCu 0 0 0\n')
    with pytest.warns(taut.TautWarning, match="read without a cell"):
        read_structure(tmp_path / "a.xyz")


@pytest.mark.parametrize("name", ["a.extxyz", "a.pdb", "a.cif", "a.traj", "XDATCAR"])
def test_skipped_frames_are_named(tmp_path, name):
    ase.io.write(tmp_path / name, [COPPER] * 3)
    with pytest.warns(taut.TautWarning, match="has 3 frames. Only the last is used"):
        assert read_structure(tmp_path / name).pbc.all()


def test_every_model_of_a_pdb_or_gro_file_is_read_with_its_cell(tmp_path):
    ase.io.write(tmp_path / "a.pdb", COPPER)
    cell, _, model = (tmp_path / "a.pdb").read_text().partition("\n")
    for ending in (model + "END\n", model.replace("ENDMDL", "")):
        (tmp_path / "a.pdb").write_text(f"{cell}\n{model}{ending}")
        assert [(len(atoms), atoms.pbc.all()) for atoms in read_frames(tmp_path / "a.pdb")] == [(4, True)] * 2
    (tmp_path / "a.pdb").write_text(model.replace("\nATOM", "\n ATOM", 1))
    with pytest.raises(taut.InputError, match="does not start in the first column"):
        read_structure(tmp_path / "a.pdb")
    ase.io.write(tmp_path / "a.gro", COPPER)
    (tmp_path / "a.gro").write_text((tmp_path / "a.gro").read_text() * 2)
    assert [len(atoms) for atoms in read_frames(tmp_path / "a.gro")] == [4, 4]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("XDATCAR", lambda text: text + "\n" + text, "starts 2 frames, but only 1"),
        ("POSCAR", lambda text: text * 2, "holds 2 structures"),
    ],
)
def test_a_reader_that_stops_early_says_so(tmp_path, name, damage, message):
    ase.io.write(tmp_path / name, COPPER)
    (tmp_path / name).write_text(damage((tmp_path / name).read_text()))
    with pytest.warns(taut.TautWarning, match=message):
        assert len(list(read_frames(tmp_path / name))) == 1


def test_a_dump_with_a_blank_line_or_a_cut_frame(tmp_path):
    frame = DUMP.replace("ATOMS\n1", "ATOMS\n2") + " element\n1 1 0 0 0 Cu\n2 1 1.5 0 0 Cu\n"
    (tmp_path / "a.dump").write_text(f"{frame}\n{frame}".replace("\n", " \r\n"))
    assert [len(atoms) for atoms in read_frames(tmp_path / "a.dump")] == [2, 2]
    for cut in (
        frame[:30],
        frame[: frame.rindex("2 1")],
        frame[:-6],
        frame.replace(" pp", ""),
        frame[: frame.rindex("2 1")] + frame,
    ):
        (tmp_path / "a.dump").write_text(frame + cut)
        with pytest.raises(taut.InputError, match="Cannot read frame 1"):
            list(read_frames(tmp_path / "a.dump"))
