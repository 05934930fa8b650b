"""Define matrices that are made of others: products of factors, and sums and stacks of blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from taut.formats.matrix import Matrix
from taut.interrupts import interruptible


@dataclass(frozen=True, eq=False)
class RowMap(Matrix):
    """A cheap map that runs while a row is prepared for a product. It must be followed by a product."""

    def decode(self) -> np.ndarray:
        return self.follow(np.eye(self.outputs, dtype=np.float32))


@dataclass(frozen=True, eq=False)
class Gather(RowMap, layout="gather"):
    sources: np.ndarray  # Names the input that each output copies.

    @classmethod
    def of(cls, sources: np.ndarray, inputs: int) -> "Gather":
        return cls(len(sources), inputs, sources.astype(np.int32))

    def check(self) -> None:
        self.expect("sources", np.int32, self.outputs)
        if self.sources.min() < 0 or self.sources.max() >= self.inputs:
            raise ValueError("a source outside its inputs")

    @property
    def label(self) -> str:
        return "reordering"

    def multiply(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(rows[:, self.sources])

    def follow(self, later: np.ndarray) -> np.ndarray:
        columns = np.zeros((self.inputs, len(later)), np.float32)
        for source, column in zip(self.sources.tolist(), later.T, strict=True):
            columns[source] += column
        return columns.T


@dataclass(frozen=True, eq=False)
class Coupling(RowMap, layout="coupling"):
    """A map that joins two block-diagonal factors: output[i, k] = sum over j of factors[i, j, k] x input[j, k]."""

    factors: np.ndarray

    def check(self) -> None:
        self.expect("factors", np.float32, None, None, None)
        output_blocks, input_blocks, rank = self.factors.shape
        if (output_blocks * rank, input_blocks * rank) != (self.outputs, self.inputs):
            raise ValueError(f"coupling factors of shape {self.factors.shape}")

    @property
    def label(self) -> str:
        return "coupling"

    def multiply(self, rows: np.ndarray) -> np.ndarray:
        blocks = rows.reshape(len(rows), *self.factors.shape[1:])
        return np.asarray(np.einsum("ijk,tjk->tik", self.factors, blocks).reshape(len(rows), -1))

    def follow(self, later: np.ndarray) -> np.ndarray:
        blocks = later.reshape(len(later), len(self.factors), -1)
        return np.asarray(np.einsum("ijk,oik->ojk", self.factors, blocks).reshape(len(later), -1))


@dataclass(frozen=True, eq=False)
class Composite(Matrix):
    parts: tuple[Matrix, ...]

    def leaves(self) -> Iterator[Matrix]:
        for part in self.parts:
            yield from part.leaves()

    @property
    def label(self) -> str:
        return " + ".join(dict.fromkeys(part.label for part in self.parts if not isinstance(part, RowMap)))


@dataclass(frozen=True, eq=False)
class Chain(Composite, layout="chain"):
    """A product of factors, which applies its parts in order."""

    @classmethod
    def of(cls, *parts: Matrix) -> "Chain":
        return cls(parts[-1].outputs, parts[0].inputs, parts)

    def check(self) -> None:
        given, taken = [self.inputs, *(p.outputs for p in self.parts)], [*(p.inputs for p in self.parts), self.outputs]
        if not self.parts or given != taken or isinstance(self.parts[-1], RowMap):
            raise ValueError("factors that do not fit together")

    @property
    def label(self) -> str:
        factored = sum(not isinstance(part, RowMap) for part in self.parts) > 1
        return f"factors in {super().label}" if factored else super().label

    def multiply(self, rows: np.ndarray) -> np.ndarray:
        for part in self.parts:
            rows = part.multiply(rows)
        return rows

    @interruptible
    def decode(self) -> np.ndarray:
        product = self.parts[-1].decode()
        for part in self.parts[-2::-1]:
            product = part.follow(product)
        return product


@dataclass(frozen=True, eq=False)
class Blocks(Composite, layout="blocks"):
    """A matrix that places each part at a top left corner. Parts that start at one output are a band, and add up."""

    first_outputs: tuple[int, ...]
    first_inputs: tuple[int, ...]

    @classmethod
    def of(cls, *placed: tuple[int, int, Matrix]) -> "Blocks":
        rows, columns, parts = zip(*placed, strict=True)
        outputs = max(row + part.outputs for row, _, part in placed)
        return cls(outputs, max(column + part.inputs for _, column, part in placed), parts, rows, columns)

    @classmethod
    def diagonal(cls, parts: list[Matrix]) -> "Blocks":
        rows, columns = np.cumsum([(0, 0), *((part.outputs, part.inputs) for part in parts[:-1])], axis=0).T.tolist()
        return cls.of(*zip(rows, columns, parts, strict=True))

    def bands(self) -> dict[int, list[tuple[int, Matrix]]]:
        """Map each band's first output to the (first input, part) of its terms."""
        bands: dict[int, list[tuple[int, Matrix]]] = {}
        for row, column, part in zip(self.first_outputs, self.first_inputs, self.parts, strict=True):
            bands.setdefault(row, []).append((column, part))
        return dict(sorted(bands.items()))

    def check(self) -> None:
        reached, sound = 0, len(self.parts) == len(self.first_outputs) == len(self.first_inputs)
        for row, terms in self.bands().items() if sound else ():
            height = terms[0][1].outputs
            sound &= row == reached and not any(isinstance(part, RowMap) for _, part in terms)
            sound &= all(part.outputs == height and 0 <= at <= self.inputs - part.inputs for at, part in terms)
            reached += height
        if not sound or reached != self.outputs:
            raise ValueError("blocks that do not fit together")

    def multiply(self, rows: np.ndarray) -> np.ndarray:
        bands = self.bands().values()
        return np.hstack([sum(part.multiply(rows[:, at : at + part.inputs]) for at, part in terms) for terms in bands])

    @interruptible
    def decode(self) -> np.ndarray:
        weights = np.zeros((self.outputs, self.inputs), np.float32)
        for row, column, part in zip(self.first_outputs, self.first_inputs, self.parts, strict=True):
            weights[row : row + part.outputs, column : column + part.inputs] += part.decode()
        return weights
