"""Measure a potential's speed, and compare it with the machine's peak floating-point rate."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from ase import Atoms

from taut.kernels.device import Device
from taut.potential.data.sample_structures import rattled_crystal, usual_elements
from taut.potential.model import Model, State
from taut.potential.runtime.evaluator import Evaluator
from taut.potential.runtime.reference import find_edges
from taut.potential.source import Potential


@dataclass(frozen=True)
class Speed:
    atoms: int
    element: str
    edges_per_atom: float
    threads: int
    kernels: str
    atom_steps_per_s: float
    ns_per_day: float  # Assumes a time step of 1 fs.
    arithmetic_share: float


def neutral_state(model: Model) -> State:
    return model.architecture.default_state or (0, 1) if model.architecture.charge_state else None


def forces_call(potential: Potential, device: Device, atoms: Atoms) -> Callable[[], object]:
    """Return a function that computes the forces. It has been called once, so its neighbour list is built."""
    evaluator = Evaluator(potential.model, potential.table, device, warns=False)
    arguments = (atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, neutral_state(potential.model))
    evaluator(*arguments)
    return lambda: evaluator(*arguments)


def seconds_for(call: Callable[[], object], at_least: float) -> float:
    """Return the median time of at least three calls."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < at_least:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_speed(potential: Potential, device: Device, count: int, seconds: float) -> Speed:
    """Time energy, forces and stress for one element on copper's lattice, rattled and held still."""
    architecture, symbols = potential.model.architecture, usual_elements(potential.model, 1)
    atoms, sample = rattled_crystal(symbols, count), rattled_crystal(symbols, 108)
    edges = len(find_edges(sample, architecture.cutoff)[0]) / len(sample)
    step = seconds_for(forces_call(potential, device, atoms), seconds)
    share = architecture.operations(edges) * len(atoms) / step / (2 * device.arithmetic_peak(integer=False))
    return Speed(len(atoms), symbols[0], edges, device.threads, device.tier, len(atoms) / step, 86400e-6 / step, share)
