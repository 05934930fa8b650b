"""A molecular dynamics run that writes as it goes, and resumes when it is asked for again."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from ase import Atoms, units
from ase.calculators.singlepoint import SinglePointCalculator
from ase.stress import full_3x3_to_voigt_6_stress

from taut.errors import InputError, OutputError, check_integer
from taut.kernels.device import Device
from taut.potential.model import State
from taut.potential.runtime.evaluator import Evaluator
from taut.potential.simulate.integrator import STRETCH, Integrator, Settings
from taut.potential.simulate.md_files import Records, Saved
from taut.potential.simulate.stress_average import StressAverage
from taut.potential.source import Potential
from taut.store.staging import START_OVER

_SAVE_SECONDS = 1.0
_COLUMNS = ("step", "time_ps", "temperature_K", "potential_eV", "kinetic_eV", "total_eV", "pressure_GPa", "volume_A3")


@dataclass(frozen=True)
class Progress:
    first_step: int  # Above zero when the run was resumed.
    step: int
    temperature: float
    ns_per_day: float
    atom_steps_per_s: float
    frames: int


class Run:
    def __init__(
        self, potential: Potential, device: Device, atoms: Atoms, state: State, settings: Settings, output: Path
    ) -> None:
        self.records = Records(output)
        self.stress = StressAverage(0, 0)  # Gathered in npt only.
        self._atoms = atoms
        self._motion = Integrator(Evaluator(potential.model, potential.table, device), atoms, state, settings)
        given = [atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, atoms.get_masses(), self._motion.free]
        self._identity = dataclasses.asdict(settings) | {
            "model": potential.fingerprint(),
            "structure": xxhash.xxh3_64_hexdigest(b"".join(array.tobytes() for array in [*given, atoms.get_momenta()])),
            "charge state": state and list(state),
        }

    def to_step(
        self, steps: int, *, interval: int | None, keep_velocities: bool, force: bool, watch: Callable[[Progress], None]
    ) -> Progress:
        """By default the interval is the power of ten that gives from 100 to 1,000 frames."""
        check_integer("--steps", steps, 0)
        motion, records = self._motion, self.records
        if interval is not None:
            check_integer("--interval", interval, 1)
        if saved := records.find_saved(force=force):
            self._resume(saved, steps, interval)
        elif not keep_velocities:
            motion.draw_velocities()
        interval = saved.interval if saved else interval or 10 ** max(0, len(str(steps)) - 3)
        motion.start()

        first, started = motion.step, time.monotonic()
        last_save = last_watch = started
        self.stress = StressAverage(max(first, steps // 2), steps)

        def progress() -> Progress:
            rate = (motion.step - first) / max(time.monotonic() - started, 1e-9)
            ns_per_day = rate * motion.settings.timestep * 86400e-6
            return Progress(first, motion.step, motion.temperature, ns_per_day, rate * len(self._atoms), records.frames)

        def mark() -> Saved:
            return records.mark(self._identity, motion.step, interval, motion.positions, motion.velocities, motion.cell)

        beginning = Saved(self._identity, 0, 0, interval, 0, 0, 0, "", motion.positions, motion.velocities, motion.cell)
        with records.opened(saved or beginning, resumes=saved is not None):
            if not records.frames:
                self._record()
            latest = mark()
            watch(progress())
            while motion.step < steps:
                try:
                    motion.advance()
                except InputError as problem:
                    raise InputError(
                        f"{problem} The {records.frames} frames so far are in {records.trajectory}."
                    ) from None
                if motion.settings.ensemble == "npt" and self.stress.wants(motion.step):
                    self.stress.add(motion.step, motion.stress)
                if motion.step % interval == 0:
                    self._record()
                now = time.monotonic()
                if motion.step % STRETCH == 0:
                    latest = mark()
                    if now - last_save >= _SAVE_SECONDS:
                        records.save(latest)
                        last_save = now
                if now - last_watch >= 0.2 or motion.step == steps:
                    watch(progress())
                    last_watch = now
            if steps % interval:  # The last frame. A longer run drops it, and keeps its frames evenly spaced.
                self._record()
            records.save(dataclasses.replace(latest, reached=steps))
        return progress()

    def describe_leftover_stress(self) -> str | None:
        return self.stress.describe_leftover(len(self._atoms), self._motion.volume, self._motion.settings.temperature)

    def _resume(self, saved: Saved, steps: int, interval: int | None) -> None:
        motion, output = self._motion, self.records.trajectory
        earlier = saved.run | {"interval": saved.interval}
        for name, value in (self._identity | {"interval": interval or saved.interval}).items():
            if earlier.get(name) != value:
                was = "" if name in ("model", "structure") else f" ({earlier.get(name)}, not {value})"
                raise OutputError(f"{output} holds a run with another {name.replace('_', ' ')}{was}. {START_OVER}")
        if saved.reached > steps:
            raise OutputError(
                f"{output} has already reached step {saved.reached}, beyond --steps {steps}. {START_OVER}"
            )
        if (saved.positions.shape, saved.velocities.shape, saved.cell.shape) != (*[motion.positions.shape] * 2, (3, 3)):
            raise OutputError(f"Cannot resume: {self.records.state} is damaged. {START_OVER}")
        motion.step, motion.positions, motion.velocities, motion.cell = (
            saved.step,
            saved.positions,
            saved.velocities,
            saved.cell,
        )

    def _record(self) -> None:
        motion, frame = self._motion, self._atoms.copy()
        result, femtoseconds = motion.result, motion.step * motion.settings.timestep
        frame.positions, frame.cell = motion.positions, motion.cell
        frame.set_velocities(motion.velocities)
        frame.info |= {"step": motion.step, "time_fs": femtoseconds}
        stress = None if np.isnan(motion.volume) else full_3x3_to_voigt_6_stress(result.virial) / -motion.volume
        frame.calc = SinglePointCalculator(frame, energy=result.energy, forces=result.forces, stress=stress)
        energies = (result.energy, motion.kinetic_energy, result.energy + motion.kinetic_energy)
        values = (femtoseconds / 1000, motion.temperature, *energies, motion.pressure / units.GPa, motion.volume)
        header = (
            "" if self.records.frames else f"#{_COLUMNS[0]:>9}" + "".join(f"{name:>18}" for name in _COLUMNS[1:]) + "\n"
        )
        self.records.add(frame, f"{header}{motion.step:10}" + "".join(f" {value:17.6f}" for value in values) + "\n")
