"""Run molecular dynamics, writing frames along the way. The same request resumes a run that was stopped."""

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
from taut.potential.simulate.integrator import RESUME_INTERVAL, Integrator, Settings
from taut.potential.simulate.md_files import MdFiles, SavedState
from taut.potential.simulate.stress_average import StressAverage
from taut.potential.source import Potential
from taut.store.staging import START_OVER

_SAVE_SECONDS = 1.0
_COLUMNS = ("step", "time_ps", "temperature_K", "potential_eV", "kinetic_eV", "total_eV", "pressure_GPa", "volume_A3")


@dataclass(frozen=True)
class Progress:
    first_step: int  # It is above zero if the run was resumed.
    step: int
    temperature: float
    ns_per_day: float
    atom_steps_per_s: float
    frames: int


class MdRun:
    def __init__(
        self, potential: Potential, device: Device, atoms: Atoms, state: State, settings: Settings, output: Path
    ) -> None:
        self.files = MdFiles(output)
        self.stress = StressAverage(0, 0)  # Only npt fills it.
        self._atoms = atoms
        self._integrator = Integrator(Evaluator(potential.model, potential.table, device), atoms, state, settings)
        given = [atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, atoms.get_masses(), self._integrator.free]
        self._identity = dataclasses.asdict(settings) | {
            "model": potential.fingerprint(),
            "structure": xxhash.xxh3_64_hexdigest(b"".join(array.tobytes() for array in [*given, atoms.get_momenta()])),
            "charge state": state and list(state),
        }

    def to_step(
        self, steps: int, *, interval: int | None, keep_velocities: bool, force: bool, watch: Callable[[Progress], None]
    ) -> Progress:
        """Advance to step `steps`. The default `interval` is the power of ten that gives from 100 to 1,000 frames."""
        check_integer("--steps", steps, 0)
        integrator, files = self._integrator, self.files
        if interval is not None:
            check_integer("--interval", interval, 1)
        if saved := files.find_saved(force=force):
            self._resume(saved, steps, interval)
        elif not keep_velocities:
            integrator.draw_velocities()
        interval = saved.interval if saved else interval or 10 ** max(0, len(str(steps)) - 3)
        integrator.start()

        first, started = integrator.step, time.monotonic()
        last_save = last_watch = started
        self.stress = StressAverage(max(first, steps // 2), steps)

        def progress() -> Progress:
            rate = (integrator.step - first) / max(time.monotonic() - started, 1e-9)
            ns_per_day = rate * integrator.settings.timestep * 86400e-6
            return Progress(
                first, integrator.step, integrator.temperature, ns_per_day, rate * len(self._atoms), files.frames
            )

        def mark() -> SavedState:
            return files.mark(
                self._identity, integrator.step, interval, integrator.positions, integrator.velocities, integrator.cell
            )

        beginning = SavedState(
            self._identity, 0, 0, interval, 0, 0, 0, "", integrator.positions, integrator.velocities, integrator.cell
        )
        with files.opened(saved or beginning, resumes=saved is not None):
            if not files.frames:
                self._write_frame()
            latest = mark()
            watch(progress())
            while integrator.step < steps:
                try:
                    integrator.advance()
                except InputError as problem:
                    raise InputError(f"{problem} The {files.frames} frames so far are in {files.trajectory}.") from None
                if integrator.settings.ensemble == "npt" and self.stress.wants(integrator.step):
                    self.stress.add(integrator.step, integrator.stress)
                if integrator.step % interval == 0:
                    self._write_frame()
                now = time.monotonic()
                if integrator.step % RESUME_INTERVAL == 0:
                    latest = mark()
                    if now - last_save >= _SAVE_SECONDS:
                        files.save(latest)
                        last_save = now
                if now - last_watch >= 0.2 or integrator.step == steps:
                    watch(progress())
                    last_watch = now
            if steps % interval:  # Write the last frame. A longer run drops it, and keeps its frames evenly spaced.
                self._write_frame()
            files.save(dataclasses.replace(latest, reached=steps))
        return progress()

    def describe_anisotropic_stress(self) -> str | None:
        return self.stress.describe_anisotropy(
            len(self._atoms), self._integrator.volume, self._integrator.settings.temperature
        )

    def _resume(self, saved: SavedState, steps: int, interval: int | None) -> None:
        integrator, output = self._integrator, self.files.trajectory
        earlier = saved.run | {"interval": saved.interval}
        for name, value in (self._identity | {"interval": interval or saved.interval}).items():
            if earlier.get(name) != value:
                was = "" if name in ("model", "structure") else f" ({earlier.get(name)}, not {value})"
                raise OutputError(f"{output} holds a run with another {name.replace('_', ' ')}{was}. {START_OVER}")
        if saved.reached > steps:
            raise OutputError(
                f"{output} has already reached step {saved.reached}, beyond --steps {steps}. {START_OVER}"
            )
        if (saved.positions.shape, saved.velocities.shape, saved.cell.shape) != (
            *[integrator.positions.shape] * 2,
            (3, 3),
        ):
            raise OutputError(f"Cannot resume: {self.files.state} is damaged. {START_OVER}")
        integrator.step, integrator.positions, integrator.velocities, integrator.cell = (
            saved.step,
            saved.positions,
            saved.velocities,
            saved.cell,
        )

    def _write_frame(self) -> None:
        integrator, frame = self._integrator, self._atoms.copy()
        result, femtoseconds = integrator.result, integrator.step * integrator.settings.timestep
        frame.positions, frame.cell = integrator.positions, integrator.cell
        frame.set_velocities(integrator.velocities)
        frame.info |= {"step": integrator.step, "time_fs": femtoseconds}
        stress = None if np.isnan(integrator.volume) else full_3x3_to_voigt_6_stress(result.virial) / -integrator.volume
        frame.calc = SinglePointCalculator(frame, energy=result.energy, forces=result.forces, stress=stress)
        energies = (result.energy, integrator.kinetic_energy, result.energy + integrator.kinetic_energy)
        values = (
            femtoseconds / 1000,
            integrator.temperature,
            *energies,
            integrator.pressure / units.GPa,
            integrator.volume,
        )
        header = (
            "" if self.files.frames else f"#{_COLUMNS[0]:>9}" + "".join(f"{name:>18}" for name in _COLUMNS[1:]) + "\n"
        )
        self.files.add(frame, f"{header}{integrator.step:10}" + "".join(f" {value:17.6f}" for value in values) + "\n")
