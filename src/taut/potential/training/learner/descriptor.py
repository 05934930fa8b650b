"""The descriptor of a batch and its first and second derivatives, from native passes that keep no state."""

import numpy as np

from taut.kernels.device import Device
from taut.kernels.program import Record, floats
from taut.potential.architecture import Architecture
from taut.potential.formulas.invariants import MOMENTS, ROOTS, MomentLayout, matrix_shapes, raw_entries
from taut.potential.formulas.register_code import SlotCode
from taut.potential.training.frames import Batch

_PASSES = ("moments", "forces", "rates", "tables")


class EdgePasses:
    """`table` and `pairs` are laid out as the operator's narrow ones, with every channel narrow."""

    def __init__(
        self, device: Device, architecture: Architecture, batch: Batch, table: np.ndarray, pairs: np.ndarray, width: int
    ) -> None:
        self._device, self._atoms, self._width = device, len(batch.kinds), width
        self._numbers: dict[str, float] = {
            "atoms": self._atoms,
            "elements": len(pairs),
            "cutoff": architecture.cutoff,
            "intervals": table.shape[1] - 5,
            "narrow": architecture.channels,
            "wide": 0,
            "modes": architecture.modes,
        }
        for degree in range(1, 5):
            self._numbers[f"degree{degree}"] = architecture.channels_of(degree) * (degree <= architecture.degree)
        self._arrays = batch.edges._asdict() | {"kinds": batch.kinds, "narrow_table": table, "narrow_pairs": pairs}

    def _run(self, name: str, given: dict[str, np.ndarray], **shapes: tuple[int, ...]) -> list[np.ndarray]:
        results = {result: np.zeros(shape, np.float32) for result, shape in shapes.items()}
        arrays = self._arrays | {key: floats(values) for key, values in given.items()}
        self._device.run_job(Record("edges", self._numbers | {"pass": _PASSES.index(name)}, arrays, results))
        return list(results.values())

    def moments(self) -> np.ndarray:
        return self._run("moments", {}, moments=(self._atoms, self._width))[0]

    def forces(self, pulls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the energy's gradient in the moments: forces, and each centre's virial as xx yy zz xy xz yz."""
        forces, virials = self._run("forces", {"pulls": pulls}, forces=(self._atoms, 4), virials=(self._atoms, 6))
        return forces[:, :3], virials

    def rates(self, motion: dict[str, np.ndarray]) -> np.ndarray:
        """From a loss's `force_pulls` and `virial_pulls`: its gradient in the `pulls` that gave them."""
        return self._run("rates", motion, moments=(self._atoms, self._width))[0]

    def table_gradients(
        self, motion: dict[str, np.ndarray], pulls: np.ndarray, loss_pulls: np.ndarray
    ) -> list[np.ndarray]:
        """Of the loss in the table and the pairs: through the forces, and through the moments' `loss_pulls`."""
        shapes = {
            "table_gradients": self._arrays["narrow_table"].shape,
            "pair_gradients": self._arrays["narrow_pairs"].shape,
        }
        return self._run("tables", motion | {"pulls": pulls, "loss_pulls": loss_pulls}, **shapes)


class InvariantPasses:
    """An atom's `inputs` are its moments and then the entries of the mixing and probe matrices."""

    def __init__(self, device: Device, architecture: Architecture) -> None:
        self._device = device
        layout = MomentLayout(architecture, narrow=architecture.channels)
        self.width, count = layout.size, architecture.invariants
        forward = SlotCode(MOMENTS + layout.size, ROOTS)
        matrices = {
            name: [forward.take(columns) for _ in range(rows)]
            for name, (rows, columns) in matrix_shapes(architecture).items()
        }
        inputs = range(MOMENTS, forward.slots)
        pulls, rates = forward.take(count), forward.take(layout.size)
        entries = [
            forward.add(terms, forward.take(1)[0]) for terms in raw_entries(architecture, layout, forward, matrices)
        ]

        both, gradients = forward.with_gradients(dict(zip(entries, pulls, strict=True)), inputs)
        twice, second = both.with_gradients(dict(zip(gradients, rates, strict=False)), [*inputs, *pulls])
        self._codes = [
            (code.slots, code.arrays("code") | {"outputs": np.array(outputs, np.int32)})
            for code, outputs in ((forward, entries), (both, gradients), (twice, second))
        ]

    def _run(self, *given: np.ndarray) -> np.ndarray:
        (slots, arrays), values = self._codes[len(given) - 1], np.concatenate(given, axis=1, dtype=np.float32)
        results = np.empty((len(values), len(arrays["outputs"])), np.float32)
        numbers: dict[str, float] = {"slots": slots, "atoms": len(values), "inputs": values.shape[1]}
        self._device.run_job(Record("slots", numbers, arrays | {"values": values}, {"results": results}))
        return results

    def entries(self, inputs: np.ndarray) -> np.ndarray:
        """Not yet calibrated."""
        return self._run(inputs)

    def pull_back(self, inputs: np.ndarray, pulls: np.ndarray) -> np.ndarray:
        """From a gradient in the entries to one in the inputs."""
        return self._run(inputs, pulls)

    def pull_back_twice(self, inputs: np.ndarray, pulls: np.ndarray, rates: np.ndarray) -> list[np.ndarray]:
        """From a loss's gradient in the moments' part of pull_back to its gradients in both of that's arguments."""
        return np.split(self._run(inputs, pulls, rates), [inputs.shape[1]], axis=1)
