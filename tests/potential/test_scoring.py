"""Labels as people write them."""

import gzip

import numpy as np
import pytest
from ase.stress import voigt_6_to_full_3x3_stress
from potentials import ELEMENTS, fused, random_model

import taut
from taut.kernels.cpu import choose_cpu
from taut.potential import Calculator
from taut.potential.samples import rattled_crystal
from taut.potential.scoring import score


def numbers(values):
    return " ".join(f"{value:.10f}" for value in np.ravel(values))


@pytest.fixture(scope="module")
def frame(potential):
    """A frame of text labelled by the model itself; in `info`, braces stand for the right values."""
    atoms = rattled_crystal(ELEMENTS, 4, rattle=0.3)
    atoms.calc = Calculator(potential)
    six, volume = atoms.get_stress(), atoms.get_volume()
    nine = voigt_6_to_full_3x3_stress(six)
    values = {
        "six": six,
        "nine": nine,
        "virial": -volume * nine,
        "negated": volume * nine,
        "swapped": six[[0, 1, 2, 5, 4, 3]],
    }
    values = {name: f'"{numbers(value)}"' for name, value in values.items()} | {"energy": atoms.get_potential_energy()}

    def write(info, forces="forces"):
        columns = f"species:S:1:pos:R:3:{forces}:R:3:move_mask:L:1:note:S:1"
        rows = [
            f"{atom.symbol} {numbers([atom.position, force])} F x"
            for atom, force in zip(atoms, atoms.get_forces(), strict=True)
        ]
        return "\n".join(
            ["4", f'Lattice="{numbers(atoms.cell)}" Properties={columns} {info.format(**values)}', *rows, ""]
        )

    return write


@pytest.fixture
def scored(tmp_path):
    def run(text, name="data.extxyz", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return score(fused(random_model(), choose_cpu()).evaluator, tmp_path / name, **options).data()

    return run


@pytest.mark.filterwarnings("ignore:Frames of")
def test_the_usual_spellings_and_missing_labels(frame, scored):
    found = scored(
        frame("energy={energy} stress={nine}")
        + frame("free_energy={energy} stress={six}", "force")
        + frame("energy=0 REF_energy={energy} virial={virial}", "REF_forces")
        + frame("dft_energy={energy} stress={nine} virial={virial}", "dft_force")
        + frame("Energy={energy}", "unrelated")
        + frame("energy=nan")
    )
    assert found["frames"] == 6
    assert found["energy"]["keys"] == dict.fromkeys(["energy", "free_energy", "REF_energy", "dft_energy", "Energy"], 1)
    assert found["forces"]["keys"] == {"forces": 2, "force": 1, "REF_forces": 1, "dft_force": 1}
    assert found["stress"]["keys"] == {"stress": 3, "virial": 1}
    assert max(found[kind]["max"] for kind in ("energy", "forces", "stress")) < 1e-5
    assert list(found["stress"]["slopes"].values()) == pytest.approx([1] * 6, abs=1e-3)


def test_errors_are_what_they_say(frame, scored):
    exact = float(frame("{energy}").splitlines()[1].split()[-1])
    found = scored(frame(f"energy={exact + 0.4}") + frame(f"energy={exact - 1.2}"))
    assert [found["energy"][name] for name in ("mae", "rmse", "max")] == pytest.approx([0.2, 0.05**0.5, 0.3], abs=1e-5)
    assert found["stress"] is None
    assert scored(frame(f"energy={exact + 9}") * 15)["energy"]["shifted"]["max"] < 1e-9


def test_a_named_key_wins(frame, scored):
    text = frame("energy=1 mine={energy} stress={nine} virial={negated}", "pulls")
    found = scored(text, keys={"energy": "mine", "forces": "pulls", "stress": "stress"})
    assert max(found[kind]["max"] for kind in ("energy", "forces", "stress")) < 1e-5


@pytest.mark.parametrize(("info", "named"), [("virial={negated}", "xx -1"), ("stress={swapped}", "yz|xy")])
def test_a_wrong_sign_or_order_shows(frame, scored, info, named):
    with pytest.warns(taut.TautWarning, match=f"near 1, and is ({named})"):
        scored(frame(info))


def test_files_as_people_save_them(frame, scored):
    one = frame("energy={energy} stress={six}")
    clean = scored(one * 2)
    assert scored(f"\ufeff\n{one}\n\n{one.rstrip()}".replace("\n", "\r\n"), "dätä @1.XYZ") == clean
    assert scored(gzip.compress((one * 2).encode()), "data.extxyz.gz") == clean


def test_bad_data(frame, scored):
    good = frame("energy={energy}")
    cases = {
        "no energy, forces or stress.*Its keys are: e0, note": frame("e0=1", "pulls"),
        "Frame 1 of .*stress and virial disagree": good + frame("stress={nine} virial={negated}"),
        "Its energy is 'high'": frame("energy=high"),
        "Its stress is .* 6 or 9": frame('stress="1 2 3"'),
        "frame 1 of .* ends after 3 of its 4 atoms": good + "".join(good.splitlines(keepends=True)[:-1]),
        "frame 1 of .*'end' where the number of atoms": good + "end",
        "Frame 0 of .* is Au": good.replace("\nO ", "\nAu "),
        "it is empty": "",
    }
    for message, text in cases.items():
        with pytest.raises(taut.InputError, match=message):
            scored(text)
    with pytest.raises(taut.InputError, match="has the energy key 'typo'"):
        scored(good, keys={"energy": "typo"})


def test_a_plain_key_standing_in_for_a_prefixed_one_gets_a_warning(frame, scored):
    with pytest.warns(taut.TautWarning, match="lack 'REF_energy' take their energy from 'energy'"):
        scored(frame("energy=0 REF_energy={energy}") + frame("energy=0"))
