"""Run a program's records in PyTorch, with Triton for products and attention. Twin: taut.graph.torch_executor."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from taut.formats.trellis import Band, TrellisGrid
from taut.kernels.program import Record
from taut.kernels.torch_steps import mixing_function, row_function
from taut.kernels.triton.attention import Attention
from taut.kernels.triton.batch import Batch, Shape, flatten
from taut.kernels.triton.first_use import check_trellis_codes
from taut.kernels.triton.launcher import Launcher, download
from taut.kernels.triton.matrix import GpuMatrix
from taut.kernels.triton.projection import Projection
from taut.kernels.triton.recurrence import recurrent_function, split_into_rounds
from taut.kernels.triton.table import GpuTable
from taut.kernels.triton.trellis import GpuBand

_MOST_CAPTURED_ROWS = 64
_LEAST_CAPTURED_NUMBERS = 1 << 16


class _Buffers:
    def __init__(self, launcher: Launcher, widths: list[int], rows: int, given: dict[int, Tensor]) -> None:
        self._launcher, self._widths, self.rows, self.held = launcher, widths, rows, given

    def view(self, number: int, offset: int, width: int) -> Tensor:
        if number not in self.held:
            self.held[number] = self._launcher.empty(self.rows, self._widths[number])
        whole = self.held[number]
        return whole if width == whole.shape[1] else whole[:, offset : offset + width]

    def write(self, number: int, offset: int, width: int, result: Tensor, inputs: list[Tensor]) -> None:
        """Keep a step's result. One that fills its buffer becomes that buffer, which saves a launch."""
        is_new = all(result.untyped_storage().data_ptr() != own.untyped_storage().data_ptr() for own in inputs)
        fills = result.shape == (self.rows, self._widths[number]) and result.dtype == torch.float32
        if is_new and fills and result.is_contiguous():
            self.held[number] = result
        else:
            self.view(number, offset, width).copy_(result)


Operation = Callable[[Any, _Buffers], None]  # A map has no batch.


class Program:
    def __init__(self, launcher: Launcher, records: list[Record], grids: Sequence[TrellisGrid] = ()) -> None:
        """Upload a program. A part is given the trellis `grids` of the whole, so that they share a kernel."""
        self._launcher, self.matrices = launcher, list[GpuMatrix | GpuBand]()
        own_grids = {record.source.grid for record in records if isinstance(record.source, Band)}
        self._grids = grids or sorted(own_grids, key=lambda grid: (grid.bits, grid.table))
        if own_grids and launcher.is_real:
            check_trellis_codes(launcher, tuple(self._grids))
        self._widths: list[int] = []
        self._operations: list[Operation] = []
        self._limits: dict[str, int] = {}  # The tokens and positions that are looked up stay below these.
        self._can_capture = True
        self._is_recurrent = False
        self._graphs: dict[Shape, Callable[[], Tensor]] = {}
        self._captured: tuple[Tensor, Tensor] | None = None  # The CUDA graphs read these numbers and this arena.
        with launcher.working():
            self._read(iter(records))

    def _read(self, records: Iterator[Record]) -> None:
        parts: list[Program] = []
        for record in records:
            if record.kind == "buffer":
                self._widths.append(int(record.numbers["width"]))
            elif isinstance(record.source, Band):
                self.matrices.append(GpuBand(self._launcher, record.source))
            elif record.source:
                bias = self._launcher.upload(record.arrays["bias"]) if "bias" in record.arrays else None
                self.matrices.append(GpuMatrix(self._launcher, record.source, bias))
            elif record.kind == "part":
                own = [*itertools.islice(records, int(record.numbers["records"]))]
                parts.append(Program(self._launcher, own, self._grids))
            else:
                self._operations.append(self._operation(record, parts))
                parts = []

    def _operation(self, record: Record, parts: list["Program"]) -> Operation:
        views, matrices = record.views, [self.matrices[number] for number in record.matrices]

        def select(batch: Batch, buffers: _Buffers) -> None:
            buffers.rows = len(batch.wanted)
            buffers.held = {number: buffers.held[number].index_select(0, batch.wanted) for number, _, _ in views}

        if record.kind == "select":
            return select
        if record.kind == "project":
            projection = Projection(self._launcher, matrices, views, self._grids)
            return lambda _, buffers: projection(buffers.view)
        function = self._function(record, matrices, parts)

        def apply(batch: Batch, buffers: _Buffers) -> None:
            inputs = [buffers.view(*view) for view in views[:-1]]
            buffers.write(*views[-1], function(batch, *inputs), inputs)

        return apply

    def _function(
        self, record: Record, matrices: list[GpuMatrix | GpuBand], parts: list["Program"]
    ) -> Callable[..., Tensor]:
        """Return the function from the batch and a step's inputs to its output."""
        numbers: dict[str, Any] = record.numbers
        match record.kind:
            case "embed":
                ids = "positions" if numbers["by_position"] else "tokens"
                table = GpuTable(self._launcher, record, matrices)
                self._limits[ids] = table.rows
                return lambda batch: table.look_up(getattr(batch, ids))
            case "angles":
                tables = (record.arrays[name] for name in ("frequencies", "long_frequencies"))
                frequencies = torch.stack([*map(self._launcher.upload, tables)])
                return lambda batch: _angles(batch, frequencies) * numbers["factor"]
            case "attend":
                attention = Attention(self._launcher, record)
                return lambda batch, *inputs: attention(batch.cache_for(inputs[0]), *inputs)
            case "convolve" | "delta_rule" | "state_space":
                self._can_capture, self._is_recurrent = False, True  # Its launches depend on which chunks close.
                recur = recurrent_function(self._launcher, record)
                return lambda batch, *inputs: recur(batch.rounds, *inputs)
            case "experts":
                self._can_capture = False  # Its launches depend on the routing.
                mix = mixing_function(record, lambda number, x: parts[1 + number].map(x), self._launcher.upload)
                return lambda _, *inputs: mix(inputs[0], parts[0].map(inputs[-1]))
        function = row_function(record, self._launcher.upload)
        return lambda _, *inputs: function(*inputs)

    def _execute(self, batch: Batch | None, rows: int, given: dict[int, Tensor]) -> dict[int, Tensor]:
        buffers = _Buffers(self._launcher, self._widths, rows, given)
        for operation in self._operations:
            if buffers.rows:
                operation(batch, buffers)
        return buffers.held

    def map(self, x: Tensor) -> Tensor:
        """Run a program that only maps rows. `x` is float32, and contiguous along a row."""
        with self._launcher.working():
            return self._execute(None, len(x), {0: x, 1: self._launcher.empty(len(x), self._widths[1])})[1]

    def run(self, record: Record) -> None:
        for name, limit in self._limits.items():
            if not 0 <= record.arrays[name].min() <= record.arrays[name].max() < limit:
                raise ValueError(f"{name} must be below {limit}")
        launcher, (shape, numbers) = self._launcher, flatten(record)
        arena: Any = record.results.get("pages")
        inputs, outputs = (
            {int(name.split()[1]): array for name, array in arrays.items() if name.startswith("buffer ")}
            for arrays in (record.arrays, record.results)
        )
        is_decode = shape.longest_piece == 1 and shape.wanted == shape.rows <= _MOST_CAPTURED_ROWS
        with launcher.working():
            if self._captured and self._captured[1] is not arena:
                self._graphs, self._captured = {}, None
            if self._can_capture and arena is not None and is_decode and not inputs and len(outputs) == 1:
                found = {0: self._replay(shape, torch.from_numpy(numbers), arena)}
            else:
                given = {number: launcher.upload(array) for number, array in inputs.items()}
                rounds = split_into_rounds(launcher, record) if self._is_recurrent else []
                found = self._execute(shape.batch(launcher.upload(numbers), arena, rounds), shape.rows, given)
            for number, array in outputs.items():
                if array.size:
                    download(found[number], array)

    def _replay(self, shape: Shape, numbers: Tensor, arena: Tensor) -> Tensor:
        """Run a decode step as a CUDA graph, which is captured once for each batch size."""
        if not self._captured or len(self._captured[0]) < len(numbers):
            self._graphs, self._pool = {}, self._launcher.new_pool()
            room = max(2 * len(numbers), _LEAST_CAPTURED_NUMBERS)
            self._captured = self._launcher.empty(room, dtype=torch.int32), arena
        self._captured[0][: len(numbers)].copy_(numbers)
        if shape not in self._graphs:
            batch = shape.batch(*self._captured)
            self._graphs[shape] = self._launcher.capture(lambda: self._execute(batch, shape.rows, {})[0], self._pool)
        return self._graphs[shape]()


def _angles(batch: Batch, frequencies: Tensor) -> Tensor:
    angles = batch.positions[:, None] * frequencies.index_select(0, batch.is_long)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
