"""Test that elements come from what a file says, and that an ambiguous file gives a warning or an error."""

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.lammps import convert

import taut
from taut.potential.data.structures import formula_summary, read_frames, read_structure, write_structure

ANGLES = ("alpha", "beta", "gamma")


@pytest.fixture
def read(tmp_path):
    def from_text(name, text):
        (tmp_path / name).write_text(text)
        return read_structure(tmp_path / name)

    return from_text


def data_file(sections, types=("1", "2"), title="title"):
    box = "".join(f"0 5 {axis}lo {axis}hi\n" for axis in "xyz")
    atoms = f"Atoms # atomic\n\n2 {types[1]} 2.5 0 0\n1 {types[0]} 0 0 0\n"
    return f"{title}\n\n2 atoms\n2 atom types\n{box}\n{sections}\n{atoms}"


@pytest.mark.parametrize(
    ("first", "second", "symbols"),
    [
        ("40 # Ca", "32 # S", "CaS"),
        ("6.94 # Li", "3.016 # T", "LiH"),
        ("59 # Ni", "59 #Co", "NiCo"),
        ("12.011 # CA", "1.008 # HO", "CH"),
        ("40.08 # CA", "15.9994 # Os", "CaO"),
        ("40 # calcium ions", "2.014 # H", "CaH"),
        ("63.55", "15.9994", "CuO"),
        ("208.98", "2.014", "BiH"),
    ],
)
def test_a_data_file_gives_its_elements_and_keeps_its_masses(read, first, second, symbols):
    atoms = read("a.lammps-data", data_file(f"Masses\n\n1 {first}\n2 {second}\n"))
    assert str(atoms.symbols) == symbols
    stated = np.array([float(line.partition("#")[0]) for line in (first, second)])
    assert atoms.get_masses().tolist() == convert(stated, "mass", "metal", "ASE").tolist()


@pytest.mark.parametrize("masses", ["", "Masses\n\n1 40\n2 16\n", "Masses\n\nO2 16\nCa 40\n"])
@pytest.mark.parametrize("types", [("1", "2"), ("Ca", "O2")])
def test_type_labels(read, masses, types):
    atoms = read("a.lammps-data", data_file(f"Atom Type Labels\n\n1 Ca\n2 O2\n\n{masses}", types))
    assert (str(atoms.symbols), atoms.positions[:, 0].tolist()) == ("CaO", [0, 2.5])


@pytest.mark.parametrize(
    ("line", "message", "symbol"),
    [("56", "read as Fe because it weighs 56", "Fe"), ("58.69 # Cu", "named Cu but weighs 58.69", "Cu")],
)
def test_a_doubtful_mass_is_named(read, line, message, symbol):
    with pytest.warns(taut.TautWarning, match=message):
        assert read("a.lammps-data", data_file(f"Masses\n\n1 {line}\n2 15.999\n")).symbols[0] == symbol


@pytest.mark.parametrize(("mass", "message"), [(40, "both Ar and Ca"), (59, "both Co and Ni"), (15.035, "no element")])
def test_a_mass_that_does_not_tell_is_refused(read, mass, message):
    with pytest.raises(taut.InputError, match=f"type 1 .*{message}.*Name each type"):
        read("a.lammps-data", data_file(f"Masses\n\n1 {mass}\n2 15.999\n"))


def test_velocities_keep_their_units_and_masses_survive_a_round_trip(read, tmp_path):
    text = data_file("Masses\n\n1 40 # Ca\n2 2.014 # D\n", title="via write_data, units = real")
    atoms = read("a.lammps-data", f"{text}\nVelocities\n\n1 0.01 0 0\n2 0.02 0 0\n")
    assert atoms.get_velocities()[:, 0] * units.fs == pytest.approx([0.01, 0.02])
    for name in ("b.lammps-data", "b.extxyz"):
        write_structure(tmp_path / name, atoms)
        again = read_structure(tmp_path / name)
        assert (str(again.symbols), again.get_masses().tolist()) == ("CaH", pytest.approx([40, 2.014]))


def test_isotopes_are_written_as_types_of_their_own(tmp_path):
    write_structure(tmp_path / "a.lammps-data", Atoms("OHH", np.eye(3), masses=[16, 2.014, 1.008], cell=[5] * 3))
    atoms = read_structure(tmp_path / "a.lammps-data")
    assert atoms.arrays["type"].tolist() == [3, 2, 1]
    assert "\n1 1.008 # H\n2 2.014 # H\n3 16 # O\n" in (tmp_path / "a.lammps-data").read_text()


def dump(columns, *rows):
    box = "ITEM: BOX BOUNDS pp pp pp\n" + "0 5\n" * 3
    head = f"ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\n{box}ITEM: ATOMS id x y z vx vy vz {columns}\n"
    return f"{head}2 2.5 0 0 1 0 0 {rows[1]}\n1 0 0 0 1 0 0 {rows[0]}\n"


@pytest.mark.parametrize(
    ("columns", "rows", "masses"),
    [
        ("element mass", ["Ca 40", "H 3.016"], [40, 3.016]),
        ("type element mass", ["1 C 40.078", "2 C 1.008"], [40.078, 1.008]),
        ("type", ["Ca", "D"], [40.078, 2.014102]),
        ("type typelabel", ["1 Ca1", "2 H"], [40.078, 1.008]),
    ],
)
def test_dumps(read, columns, rows, masses):
    atoms = read("a.dump", dump(columns, *rows))
    assert (str(atoms.symbols), atoms.get_masses().tolist(), atoms.positions[1, 0]) == ("CaH", masses, 2.5)
    assert atoms.get_velocities()[:, 0] * units.fs == pytest.approx([1e-3] * 2)


@pytest.mark.parametrize("kind", ["lammps-data", "lammps-dump-text"])
def test_masses_and_momenta_are_ases_to_the_last_bit(tmp_path, kind):
    """An md run resumes only if the masses and momenta match the checksum that it stored."""
    for speed in np.random.default_rng(0).normal(size=10):
        data = data_file("Masses\n\n1 63.546\n2 58.6934\n") + f"\nVelocities\n\n1 {speed} 0 0\n2 0 {speed} 0\n"
        text = data if kind == "lammps-data" else dump("element", "Cu", "Ni").replace(" 1 0 0 ", f" {speed} 0 0 ")
        (tmp_path / "file").write_text(text)
        found, expected = read_structure(tmp_path / "file", kind), ase.io.read(tmp_path / "file", format=kind)
        assert np.array_equal(found.get_masses(), expected.get_masses())
        assert np.array_equal(found.get_momenta(), expected.get_momenta())


def test_the_units_lj_are_read_as_metal(read):
    data = data_file("Masses\n\n1 63.546\n2 58.6934\n", title="via write_data, units = lj")
    for name, text in {"a.lmp": data, "a.dump": "ITEM: UNITS\nlj\n" + dump("element", "Cu", "Ni")}.items():
        with pytest.warns(taut.TautWarning, match="states the units lj"):
            atoms = read(name, text)
        assert (str(atoms.symbols), atoms.positions[1, 0]) == ("CuNi", 2.5)


def test_lammps_and_runner_share_an_ending(read):
    assert str(read("a.data", data_file("Masses\n\n1 63.546\n2 58.6934\n")).symbols) == "CuNi"
    assert str(read("input.data", "begin\natom 0 0 0 Cu 0 0 0 0 0\nenergy 0\ncharge 0\nend\n").symbols) == "Cu"


def test_dumps_that_do_not_tell(read):
    with pytest.raises(taut.InputError, match=r"both Ar and Ca.*dump_modify element"):
        read("a.dump", dump("type mass", "1 40", "2 15.999"))
    with pytest.warns(taut.TautWarning, match="Every type .* is named C"):
        read("a.dump", dump("type element", "1 C", "2 C"))


OLD_POSCAR = "\n1.0\n5 0 0\n0 5 0\n0 0 5\n1 1\nDirect\n0 0 0\n0.5 0.5 0.5\n"


def test_a_poscar_without_names(read, tmp_path):
    for title in ("Ni Al", "BCC NiAl, relaxed", "Ni Al, from NiAl.cif"):
        with pytest.warns(taut.TautWarning, match="Ni Al was taken from its title"):
            assert str(read("POSCAR", title + OLD_POSCAR).symbols) == "NiAl"
    for title in ("POSCAR", "B2 Ni Al", "my alloy"):
        with pytest.raises(taut.InputError, match="Add a line of symbols"):
            read("POSCAR", title + OLD_POSCAR)
    (tmp_path / "POTCAR").write_text("TITEL = PAW_PBE Fe_pv 06Sep2000\nTITEL = PAW_PBE Si 05Jan2001\n")
    assert str(read("POSCAR", "Ni Al" + OLD_POSCAR).symbols) == "FeSi"


def pdb(*atoms):
    return "".join(
        f"HETATM{k:5} {name:<4} {residue:<4}{1:5}    {3 * k:8.3f}{0:8.3f}{0:8.3f}  1.00  0.00{element:>12}\n"
        for k, (name, residue, element) in enumerate(atoms)
    )


def gro(*atoms):
    rows = "".join(f"{1:5}{residue:<5}{name:>5}{1:5}   0.100   0.100   0.100\n" for name, residue, _ in atoms)
    return f"title\n{len(atoms)}\n{rows}2 2 2\n"


@pytest.mark.parametrize(("name", "text"), [("a.pdb", pdb), ("a.gro", gro)])
def test_atom_names(read, name, text):
    brine = [(atom, residue, "") for atom, residue in (("OW", "SOL"), ("HW1", "SOL"), ("NA", "NA"), ("CL", "CL"))]
    assert list(read(name, text(*brine)).symbols) == ["O", "H", "Na", "Cl"]
    with pytest.warns(taut.TautWarning, match="SI1 as Si"):
        assert str(read(name, text(("SI1", "MOL", ""), ("O1", "MOL", ""))).symbols) == "SiO"
    with pytest.raises(taut.InputError, match="'CA' could be Ca or C"):
        read(name, text(("CA", "GLY", ""), ("C", "GLY", "")))
    with pytest.raises(taut.InputError, match="'MW' names no element"):
        read(name, text(("MW", "SOL", "")))


def test_the_element_column_of_a_pdb_file_decides(read):
    atoms = read("a.pdb", pdb(("CA", "GLY", "C"), ("CA", "GLY", "CA"), ("D1", "DOD", "D")))
    assert (str(atoms.symbols), atoms.get_masses().round().tolist()) == ("CCaH", [12, 40, 2])


def test_a_cif_in_capitals(read):
    def cif(column, names, formula=""):
        cell = "".join(f"_cell_length_{a} 5\n_cell_angle_{b} 90\n" for a, b in zip("abc", ANGLES, strict=True))
        loop = "".join(f"_atom_site_{tag}\n" for tag in (column, "fract_x", "fract_y", "fract_z"))
        return f"data_a\n{formula}\n{cell}loop_\n{loop}{names[0]} 0 0 0\n{names[1]} 0.5 0.5 0.5\n"

    assert str(read("a.cif", cif("type_symbol", ["FE2+", "SI"])).symbols) == "FeSi"
    assert str(read("a.cif", cif("label", ["FE1", "SI1"], "_chemical_formula_sum 'Fe Si'")).symbols) == "FeSi"
    assert str(read("a.cif", cif("label", ["Zn1", "HO1"])).symbols) == "ZnH"
    with pytest.warns(taut.TautWarning, match="FE1 as Fe, SI1 as Si"):
        assert str(read("a.cif", cif("label", ["FE1", "SI1"])).symbols) == "FeSi"


def test_species_in_xyz(read):
    atoms = read("a.xyz", "3\n\nO1 0 0 0\nd 1 0 0\nCU 0 2 0\n")
    assert (str(atoms.symbols), atoms.get_masses().round().tolist()) == ("OHCu", [16, 2, 64])
    assert str(read("a.xyz", "1\nProperties=Z:I:1:pos:R:3\n29 0 0 0\n").symbols) == "Cu"
    refused = {
        "1\n\n1 0 0 0\n": "atom type or an atomic number.*Properties=Z:I:1",
        "1\nProperties=type:I:1:pos:R:3\n1 0 0 0\n": "no column of elements",
        "1\nProperties=species:S:1:pos:R:3:Z:I:1\nCu 0 0 0 1\n": "Cu by its species and 1 by its Z",
        "1\n\nX 0 0 0\n": "atom 0 has no element",
    }
    for text, message in refused.items():
        with pytest.raises(taut.InputError, match=message):
            read("a.xyz", text)


@pytest.mark.parametrize(
    "kind", ["cif", "vasp", "proteindatabank", "gromacs", "gromos", "dlp4", "gpumd", "lammps-data"]
)
def test_what_ase_writes_is_read_back(tmp_path, kind):
    atoms = bulk("CaS", "rocksalt", 5.7, cubic=True)
    ase.io.write(tmp_path / "file", atoms, format=kind, **({"masses": True} if kind == "lammps-data" else {}))
    (found,) = read_frames(tmp_path / "file", kind)
    assert (list(found.symbols), found.pbc.all()) == (list(atoms.symbols), True)
    np.testing.assert_allclose(found.positions, atoms.positions, atol=1e-2)


def test_the_formulas_of_many_frames_fit_one_line():
    assert formula_summary([Atoms("OCaO"), Atoms("Cu4"), Atoms("Cu4")]) == "Cu4, CaO2"
    many = [Atoms(f"Cu{count}") for count in range(2, 50)] + [Atoms("O")]
    assert formula_summary(many) == "Cu2, Cu3, Cu4 and 46 other formulas, of the elements O Cu"
