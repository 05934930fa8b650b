"""Compute a batch's descriptor and its first and second derivatives, with native passes that keep no state."""

import numpy as np

from taut.kernels.device import Device
from taut.kernels.program import Record, floats
from taut.potential.architecture import Architecture
from taut.potential.formulas.invariants import MOMENTS, ROOTS, MomentLayout, matrix_shapes, raw_entries
from taut.potential.formulas.register_code import RegisterCode
from taut.potential.training.frames import Batch


class EdgePasses:
    """The native passes over a batch's edges.

    `table` and `pairs` have the layout of the operator's narrow channels, and every channel counts as narrow.
    """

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
        self._device.run_job(Record("edges", self._numbers, arrays, results, names={"pass": name}))
        return list(results.values())

    def moments(self) -> np.ndarray:
        return self._run("moments", {}, moments=(self._atoms, self._width))[0]

    def forces(self, grads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the forces and each centre's virial (xx yy zz xy xz yz) from the energy's gradients in the moments."""
        forces, virials = self._run("forces", {"grads": grads}, forces=(self._atoms, 4), virials=(self._atoms, 6))
        return forces[:, :3], virials

    def rates(self, output_grads: dict[str, np.ndarray]) -> np.ndarray:
        """Return the loss's gradient with respect to the `grads` that `forces` took.

        `output_grads` has the loss's gradients with respect to the forces and the virials.
        """
        return self._run("rates", output_grads, moments=(self._atoms, self._width))[0]

    def table_gradients(
        self, output_grads: dict[str, np.ndarray], grads: np.ndarray, loss_grads: np.ndarray
    ) -> list[np.ndarray]:
        """Return the loss's gradients with respect to the table and the pairs.

        They flow through the forces, and through the moments, whose gradients are `loss_grads`.
        """
        shapes = {
            "table_gradients": self._arrays["narrow_table"].shape,
            "pair_gradients": self._arrays["narrow_pairs"].shape,
        }
        return self._run("tables", output_grads | {"grads": grads, "loss_grads": loss_grads}, **shapes)


class InvariantPasses:
    """The native passes from moments to invariants.

    An atom's `inputs` are its moments, followed by the entries of the mixing and probe matrices.
    """

    def __init__(self, device: Device, architecture: Architecture) -> None:
        self._device = device
        layout = MomentLayout(architecture, narrow=architecture.channels)
        self.width, count = layout.size, architecture.invariants
        forward = RegisterCode(MOMENTS + layout.size, ROOTS)
        matrices = {
            name: [forward.allocate(columns) for _ in range(rows)]
            for name, (rows, columns) in matrix_shapes(architecture).items()
        }
        inputs = range(MOMENTS, forward.registers)
        grads, rates = forward.allocate(count), forward.allocate(layout.size)
        entries = [
            forward.add(terms, forward.allocate(1)[0]) for terms in raw_entries(architecture, layout, forward, matrices)
        ]

        both, gradients = forward.with_gradients(dict(zip(entries, grads, strict=True)), inputs)
        twice, second = both.with_gradients(dict(zip(gradients, rates, strict=False)), [*inputs, *grads])
        self._codes = [
            (code.registers, code.arrays("code") | {"outputs": np.array(outputs, np.int32)})
            for code, outputs in ((forward, entries), (both, gradients), (twice, second))
        ]

    def _run(self, *given: np.ndarray) -> np.ndarray:
        (registers, arrays), values = self._codes[len(given) - 1], np.concatenate(given, axis=1, dtype=np.float32)
        results = np.empty((len(values), len(arrays["outputs"])), np.float32)
        numbers: dict[str, float] = {"registers": registers, "atoms": len(values), "inputs": values.shape[1]}
        self._device.run_job(Record("registers", numbers, arrays | {"values": values}, {"results": results}))
        return results

    def entries(self, inputs: np.ndarray) -> np.ndarray:
        """Return the invariants before normalization."""
        return self._run(inputs)

    def backward(self, inputs: np.ndarray, grads: np.ndarray) -> np.ndarray:
        """Return the gradient with respect to the inputs, given `grads` with respect to the entries."""
        return self._run(inputs, grads)

    def double_backward(self, inputs: np.ndarray, grads: np.ndarray, rates: np.ndarray) -> list[np.ndarray]:
        """Return a loss's gradients with respect to both arguments of `backward`.

        `rates` is the loss's gradient with respect to the moments' part of the result of `backward`.
        """
        return np.split(self._run(inputs, grads, rates), [inputs.shape[1]], axis=1)
