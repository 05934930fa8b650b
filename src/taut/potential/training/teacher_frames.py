"""Generate frames for distillation by rattling, straining and the student's own MD. The teacher labels them."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from ase import Atoms
from ase.data import atomic_numbers

from taut.errors import InputError, TautError, check_number
from taut.kernels.device import Device
from taut.potential.data.cell import volume_of
from taut.potential.data.charge_state import carried_state
from taut.potential.data.frame_names import Place
from taut.potential.data.labels import Labels
from taut.potential.data.structures import formula_summary
from taut.potential.model import Model
from taut.potential.runtime.evaluator import Evaluator
from taut.potential.simulate.integrator import Integrator, Settings
from taut.potential.table import tabulate
from taut.potential.training.checkpoint import EarlierReading
from taut.potential.training.dataset import Dataset
from taut.potential.training.frames import Frame
from taut.potential.training.options import STAGES, Options

_LAST_STAGE = STAGES * 3 // 4  # Later stages add no frames, so that training can converge.
_TIME_SHARE, _EPOCHS, _MAX_ATOMS = 0.25, 25, 1_500_000
_FRAMES_PER_TRAJECTORY, _STEPS_PER_FRAME, _HOLD_OUT_EVERY = 5, 30, 20
_MIN_ATOMS, _MAX_FORCE = 32, 50.0
_NOT_METALS = [
    atomic_numbers[symbol]
    for symbol in "H He B C N O F Ne Si P S Cl Ar Ge As Se Br Kr Sb Te I Xe At Rn".split()  # noqa: SIM905
]


class TeacherFrames:
    generates_frames = True

    def __init__(
        self,
        teacher: Any,
        name: str,
        key: str,
        given: list[tuple[Place, Atoms]],
        temperature: float,
        options: Options,
        device: Device,
    ) -> None:
        """Check and enlarge the structures. `key` identifies the teacher when a run is resumed."""
        check_number("--temperature", temperature, 1, 1e5, "K")
        if not given:
            raise InputError("Distilling needs at least one structure.")
        self._places, structures = zip(*given, strict=True)
        if empty := [place for place, atoms in given if not len(atoms)]:
            raise InputError(f"{empty[0]} has no atoms. Remove it.")
        self._formulas = formula_summary(structures)
        self._teacher, self._name, self._key = teacher, name, key
        if len({repr(carried_state(atoms)) for atoms in structures}) > 1:
            raise InputError(
                "The structures differ in charge or multiplicity, and a student learns one state. Distil each apart."
            )
        self._structures = [_enlarged(atoms) for atoms in structures]
        self._temperature, self._options, self._device = temperature, options, device

    def identity(self) -> dict[str, Any]:
        parts = (
            array
            for atoms in self._structures
            for array in (atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc)
        )
        structures = xxhash.xxh3_64_hexdigest(b"".join(part.tobytes() for part in parts))
        first = self._label(self._structures[0], "given", held_out=False)  # Two teachers of one class may differ.
        return {
            "teacher": [self._key, first and f"{first.labels.energy:.5g}"],
            "structures": structures,
            "temperature": self._temperature,
        }

    def as_version_1(self) -> EarlierReading:
        return EarlierReading({}, [])

    def origin(self) -> list[str]:
        count = f"{len(self._structures):,} structure{'s' * (len(self._structures) > 1)}"
        return [
            f"Distilled from {self._name}, whose licence may apply, around {count} at up to {self._temperature:g} K; "
            f"formulas {self._formulas}."
        ]

    def first_frames(self) -> list[Frame]:
        random, frames = np.random.default_rng([self._options.seed, 4]), list[Frame]()
        for place, atoms in zip(self._places, self._structures, strict=True):
            if not (frame := self._label(atoms, "given", held_out=False)):
                raise InputError(
                    f"{place}: The teacher's labels are not finite, or its forces pass {_MAX_FORCE:g} eV/Å. Relax the "
                    "structure first, or remove it."
                )
            frame.place = place
            frames.append(frame)
        for index in self._budget(least=8, atoms_each=len(atoms), atoms_so_far=0):
            rattled = self._perturbed(random, rattle=0.15)
            frames += filter(None, [self._label(rattled, "rattled", held_out=index % 20 == 1)])
        self._number(frames[len(self._structures) :], len(self._structures))
        return frames

    def more_frames(self, student: Model, data: Dataset, stage: int) -> list[Frame]:
        if stage > _LAST_STAGE:
            return []
        random, frames = np.random.default_rng([self._options.seed, 4, stage]), list[Frame]()
        evaluator = Evaluator(student, tabulate(student), self._device, warns=False)
        so_far = sum(len(frame.atoms) for frame in data.frames)
        for index in self._budget(least=1, atoms_each=data.mean_size * _FRAMES_PER_TRAJECTORY, atoms_so_far=so_far):
            # Whole trajectories are held out, since their frames resemble each other.
            held_out = (index + stage) % _HOLD_OUT_EVERY == 0
            frames += self._short_trajectory(evaluator, data, random, held_out)
        self._number(frames, len(data.frames))
        return frames

    def _number(self, explored: list[Frame], frames_before: int) -> None:
        for number, frame in enumerate(explored, frames_before - len(self._structures)):
            frame.place = Place(f"the explored structures that {self._name} labelled", number)

    def _budget(self, least: int, atoms_each: float, atoms_so_far: int) -> Iterator[int]:
        """Yield an index for each piece of sampling in one stage.

        Stop when the stage's time is used up, or when more frames would each be trained on too rarely.
        """
        seconds, steps, started = self._options.seconds, self._options.steps, time.monotonic()
        atoms = min(_MAX_ATOMS, steps * self._options.batch / _EPOCHS if steps else _MAX_ATOMS) / (_LAST_STAGE + 1)
        for index in itertools.count():
            late = seconds is not None and time.monotonic() - started > seconds * _TIME_SHARE / STAGES
            if index >= least and (late or index * atoms_each >= atoms or atoms_so_far > _MAX_ATOMS):
                return
            yield index

    def _perturbed(self, random: np.random.Generator, rattle: float) -> Atoms:
        atoms = self._structures[random.integers(len(self._structures))].copy()
        if not np.isin(atoms.numbers, _NOT_METALS).any() and random.random() < 0.75:
            atoms.numbers = random.permutation(atoms.numbers)
        if atoms.pbc.any():
            shear = random.normal(0, 0.01, (3, 3))
            strain = np.eye(3) * (1 + random.uniform(-0.03, 0.05)) + shear + shear.T
            atoms.positions, atoms.cell = atoms.positions @ strain, atoms.cell.array @ strain
        lightest = atoms.get_masses().min()
        atoms.positions += random.normal(
            0, random.uniform(0.1, 1) * rattle * (0.5 if lightest < 4 else 1), (len(atoms), 3)
        )
        return atoms

    def _short_trajectory(
        self, evaluator: Evaluator, data: Dataset, random: np.random.Generator, held_out: bool
    ) -> Iterator[Frame]:
        """Yield labelled frames of a short MD run.

        Half of the runs continue an earlier frame, to reach melts and defects.
        """
        continues = not held_out and random.random() < 0.5
        atoms = (
            data.training[random.integers(len(data.training))].atoms
            if continues
            else self._perturbed(random, rattle=0.05)
        )
        temperature = self._temperature * random.uniform(0.05, 1)
        timestep = float(np.clip(0.6 * np.sqrt(atoms.get_masses().min()), 0.5, 4))
        settings = Settings(
            "nvt", temperature, timestep=timestep, thermostat_time=10 * timestep, seed=int(random.integers(2**31))
        )
        integrator = Integrator(evaluator, atoms, None, settings)
        integrator.draw_velocities()
        for _ in range(_FRAMES_PER_TRAJECTORY):
            try:
                if not integrator.step:
                    integrator.start()
                for _ in range(_STEPS_PER_FRAME):
                    integrator.advance()
            except InputError:
                return  # The student's dynamics blew up.
            moved = atoms.copy()
            moved.positions = integrator.positions
            third = min(2, int(3 * temperature / self._temperature))
            group = f"dynamics, {third * self._temperature / 3:.0f} to {(third + 1) * self._temperature / 3:.0f} K"
            if integrator.temperature > 4 * self._temperature + 1000 or not (
                frame := self._label(moved, group, held_out)
            ):
                return
            yield frame

    def _label(self, atoms: Atoms, group: str, held_out: bool) -> Frame | None:
        """Label a structure with the teacher. Return None if its labels are not finite or its forces are too large."""
        asked = atoms.copy()
        asked.info = self._structures[0].info.copy()
        asked.calc = self._teacher
        try:
            energy, forces = float(asked.get_potential_energy()), np.array(asked.get_forces(), float)
            has_stress = (
                atoms.pbc.all()
                and volume_of(atoms)
                and "stress" in getattr(self._teacher, "implemented_properties", ())
            )
            stress = np.array(asked.get_stress(), float) if has_stress else None
        except (TautError, MemoryError):
            raise
        except Exception as problem:  # The teacher is anyone's code.
            raise InputError(
                f"The teacher {self._name} failed on {atoms.get_chemical_formula()}: {type(problem).__name__}: "
                f"{problem}. Check that it runs on these structures by itself."
            ) from problem
        if not (
            np.isfinite(energy) and np.abs(forces).max() < _MAX_FORCE and (stress is None or np.isfinite(stress).all())
        ):
            return None
        plain = Atoms(numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
        return Frame(plain, Labels(energy, forces, stress), "exploration", group, held_out=held_out)


def _enlarged(given: Atoms) -> Atoms:
    """Repeat a small cell, which would show the student too few kinds of disorder."""
    atoms = given.copy()
    atoms.constraints, counts = [], np.ones(3, int)
    while atoms.pbc.any() and len(atoms) * counts.prod() < _MIN_ATOMS:
        counts[np.where(atoms.pbc, counts * atoms.cell.lengths(), np.inf).argmin()] += 1
    return atoms.repeat(counts) if counts.prod() > 1 else atoms
