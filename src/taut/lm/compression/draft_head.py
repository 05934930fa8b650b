"""Pack a model's multi-token prediction head into a file of its own.

It gets 4 bits and no calibration. Its error can only lower the share of its draft tokens that are accepted.
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from taut.errors import ModelError
from taut.fit.method import Site
from taut.fit.rotated import Rotated
from taut.formats.matrix import Matrix
from taut.formats.stored import describe_matrices
from taut.formats.transform import Transform
from taut.graph.values import Linear
from taut.kernels.device import Device
from taut.lm.compression.checks import scan_tensors
from taut.lm.models.draft_head import DraftHead, open_draft_head, warn_of_unusable_head
from taut.lm.models.source import Source
from taut.report.progress import Advance
from taut.store.tensor_file import file_bytes, write_tensors
from taut.store.workspace import finished_file

_METHOD = Rotated(4, calibrated=False)
_ORIGINAL_BITS = 8  # A matrix that was quantized to fewer is not rounded again.


class HeadPacker:
    """This packs a head that has been checked in full."""

    def __init__(self, head: DraftHead) -> None:
        self._plan, self._weights = head.plan, head.weights
        self._linears = head.plan.linears()
        self._kept = {
            name: matrix for name, linear in self._linears.items() if (matrix := self._if_kept(linear)) is not None
        }
        scan = scan_tensors(head.weights.checkpoint.tensors)
        if scan.not_finite:
            raise ModelError("It holds NaN or infinity.")
        self.checksum = scan.checksum

    def _if_kept(self, linear: Linear) -> Matrix | None:
        matrix = self._weights.matrix(linear)
        self._weights.release()
        return matrix if 8 * matrix.nbytes < _ORIGINAL_BITS * linear.outputs * linear.inputs else None

    def _contents(self, matrices: Mapping[str, Matrix]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        packed, metadata = describe_matrices(matrices)
        plain = {name: self._weights.tensor(name, *shape) for name, shape in self._plan.plain_tensors()}
        return plain | packed, metadata

    @cached_property
    def most_bytes(self) -> int:
        """Return an upper bound on the size of the file, if it is not exact."""
        blanks = {
            name: _METHOD.blank(w.outputs, w.inputs, Transform(np.ones(w.inputs, np.float32), _METHOD.block))
            for name, w in self._linears.items()
        }
        return file_bytes(*self._contents({**blanks, **self._kept}))

    def write(self, path: Path, device: Device, advance: Advance, *, exact: bool) -> None:
        """Write the file in a workspace. With `exact`, no matrix is rounded."""
        matrices: dict[str, Matrix] = {}
        for name, linear in self._linears.items():
            advance(len(matrices) / len(self._linears))
            if exact or name in self._kept:
                matrices[name] = self._kept.get(name) or self._weights.matrix(linear)
            else:
                values = self._weights.dense(linear)
                matrices[name] = _METHOD.fit(values, Site(name, [values], None, device))
                self._weights.release()
        with finished_file(path) as staging:
            write_tensors(staging, *self._contents(matrices))
        advance(1.0)


def head_packer(source: Source) -> HeadPacker | None:
    """Return a packer for the model's head, unless it has none that can be used."""
    try:
        return HeadPacker(head) if (head := open_draft_head(source)) else None
    except ModelError as problem:
        warn_of_unusable_head(source, problem)
        return None
