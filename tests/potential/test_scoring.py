"""Test scoring on labels in the forms that people write."""

import gzip

import numpy as np
import pytest
from ase.stress import voigt_6_to_full_3x3_stress
from potentials import ELEMENTS, fused, random_model

import taut
from taut.kernels.cpu import choose_cpu
from taut.potential import Calculator
from taut.potential.data.sample_structures import rattled_crystal
from taut.potential.measure.scoring import score


def numbers(values):
    return " ".join(f"{value:.10f}" for value in np.ravel(values))


@pytest.fixture(scope="module")
def frame(potential):
    """Return a frame's text, labelled by the model itself. In `info`, braces stand for the right values."""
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


def test_a_weight_of_zero_means_no_label(frame, scored):
    with pytest.warns(taut.TautWarning, match=r"no label with a weight above zero in frames 5 and 6 of .*data"):
        found = scored(
            frame("energy=0 stress={six} config_energy_weight=0")
            + frame("energy=none Energy_Weight=0.0 virial={virial} weight=2")
            + frame("energy={energy} stress={swapped} virial={virial} config_stress_weight=0 config_forces_weight=0")
            + frame("energy={energy} virial={negated} config_virials_weight=0 config_weight=7")
            + frame('energy={energy} virial="' + "-1e6 " * 9 + '"')
            + frame("energy=0 config_weight=0").replace("\nO ", "\nAu ")
            + frame("energy=0 weight=0")
        )
    assert [found[kind]["frames"] for kind in ("energy", "forces", "stress")] == [3, 4, 3]
    assert max(found[kind]["max"] for kind in ("energy", "forces", "stress")) < 1e-5
    with pytest.raises(taut.InputError, match=r"Every label of .* has a weight of zero"):
        scored(frame("energy=0 weight=0"))


@pytest.mark.parametrize("weight", ["-1", "nan", "inf", "heavy", "T", '"1 2"'])
def test_a_bad_weight_is_refused(frame, scored, weight):
    with pytest.raises(taut.InputError, match=r"Frame 1 of .*Its config_forces_weight is .*one number from 0"):
        scored(frame("energy={energy}") + frame(f"config_forces_weight={weight}"))


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ("force_weight=2 energy_sigma=0.1", "has energy_sigma, force_weight, which taut does not use"),
        ("virial={virial} config_stress_weight=0", "config_stress_weight without that label.*config_virials_weight"),
    ],
)
def test_a_weight_that_has_no_effect_is_named(frame, scored, info, message):
    with pytest.warns(taut.TautWarning, match=message):
        scored(frame(info))


def test_a_frame_without_labels_is_named(frame, scored):
    with pytest.warns(taut.TautWarning, match="no energy, forces or stress in frame 1 of"):
        scored(frame("energy={energy}") + frame("energy=nan", "unrelated"))


def test_outlier_labels_are_named_and_move_no_fit(frame, scored):
    frames = [frame("energy={energy} stress={six}")] * 20
    exact = float(frame("{energy}").splitlines()[1].split()[-1])
    frames[3], frames[8] = frame(f"energy={exact + 8}"), frame('stress="9 9 9 0 0 0"')
    with pytest.warns(taut.TautWarning, match=r"frame 3 of .*energy is far off.*frame 8 of .*stress is far") as caught:
        found = scored("".join(frames))
    assert len(caught) == 1
    assert [(one["frame"], one["label"]) for one in found["outliers"]] == [(3, "energy"), (8, "stress")]
    assert (found["energy"]["max"], found["energy"]["shifted"]["max"]) == pytest.approx((2, 2), abs=1e-5)
    assert max(found[kind]["without_outliers"]["max"] for kind in ("energy", "stress")) < 1e-5
    assert list(found["stress"]["slopes"].values()) == pytest.approx([1] * 6, abs=1e-3)


def test_a_plain_key_standing_in_for_a_prefixed_one_gets_a_warning(frame, scored):
    with pytest.warns(taut.TautWarning, match="lack 'REF_energy' take their energy from 'energy'"):
        scored(frame("energy=0 REF_energy={energy}") + frame("energy=0"))
