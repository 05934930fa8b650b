"""Store tokens so that a query can find and read just a few of them. The attention kernels read these bytes."""

from dataclasses import dataclass

import numpy as np

from taut.lm.state.layout import LINE_BYTES, round_up

INDEX_STEPS = 16  # The keys' bounds are quantized to this many levels per standard deviation.


@dataclass(frozen=True)
class Selection:
    group: int  # This many consecutive tokens are chosen together.
    channels: int  # A group's score is estimated from this many of the query's channels.
    chosen_groups: int


def _index_stride(capacity: int, group: int) -> int:
    return round_up(-(-capacity // group), LINE_BYTES)


def table_bytes(head_size: int, capacity: int, bits: int, group: int) -> int:
    padded = round_up(head_size, 32)
    return 16 * padded + 2 * head_size * _index_stride(capacity, group) + capacity * (8 + padded * bits // 4)


class SparseIndex:
    """Each table holds the same number of tokens. Each channel is centred and scaled as its first tokens were."""

    def __init__(self, tables: int, head_size: int, capacity: int, bits: int, selection: Selection) -> None:
        self.tokens, self.capacity, self.bits, self.selection = 0, capacity, bits, selection
        self._size, self._padded = head_size, round_up(head_size, 32)
        self._stride = _index_stride(capacity, selection.group)
        self._rows_start = 16 * self._padded + 2 * head_size * self._stride
        self.data = np.zeros((tables, table_bytes(head_size, capacity, bits, selection.group)), np.uint8)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    @property
    def settings(self) -> np.ndarray:
        rule = self.selection
        return np.array(
            [self.tokens, self.capacity, self.bits, rule.group, rule.channels, rule.chosen_groups], np.int32
        )

    @property
    def bytes_read(self) -> int:
        """Return how many bytes one token reads."""
        rule, row_bytes = self.selection, (self.data.shape[1] - self._rows_start) // self.capacity
        chosen = min(self.tokens, rule.group * rule.chosen_groups)
        return len(self.data) * (self.tokens // rule.group * rule.channels + chosen * row_bytes)

    def channels(self, tables: slice) -> np.ndarray:
        """Return [table][keys, values][offset, step][channel]."""
        floats = self.data[tables, : 16 * self._padded].view(np.float32)
        return floats.reshape(-1, 2, 2, self._padded)[..., : self._size]

    def index(self, tables: slice) -> np.ndarray:
        """Return the bounds of the keys, as [table][channel][largest, smallest][group]."""
        return self.data[tables, 16 * self._padded : self._rows_start].reshape(-1, self._size, 2, self._stride)

    def _rows(self, tables: slice, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the scales and packed codes, as [table][token][key, value]."""
        rows = self.data[tables, self._rows_start :]
        rows = rows.reshape(len(rows), self.capacity, -1)[:, start:stop]
        return rows[..., :8].view(np.float32), rows[..., 8:].reshape(*rows.shape[:2], 2, -1)

    def write(self, tables: slice, start: int, keys: np.ndarray, values: np.ndarray) -> None:
        """Write [table][token][dimension] as the tokens from `start` on. The caller then adds them to `tokens`."""
        channels, (scales, packed) = self.channels(tables), self._rows(tables, start, start + keys.shape[1])
        top = (1 << self.bits - 1) - 1
        for side, numbers in enumerate((keys, values)):
            if not start:
                spread = numbers.std(axis=1)
                channels[:, side, 0] = numbers.mean(axis=1)
                channels[:, side, 1] = np.maximum(spread, 0.05 * spread.mean(axis=1, keepdims=True) + 1e-18)
            numbers = numbers - channels[:, side, 0, None]
            numbers /= channels[:, side, 1, None]
            if side == 0:
                self._extend_index(tables, start, numbers)
            scales[..., side] = np.maximum(np.abs(numbers).max(axis=2), 1e-18) / top
            numbers /= scales[..., side, None]
            codes = np.zeros((*numbers.shape[:2], self._padded), np.int16)
            codes[..., : self._size] = np.rint(numbers, out=numbers)
            if self.bits < 16:
                codes += top + 1
            if self.bits == 4:
                codes = codes[..., : self._padded // 2] | codes[..., self._padded // 2 :] << 4
            packed[:, :, side] = codes.view(np.uint8) if self.bits == 16 else codes

    def _extend_index(self, tables: slice, start: int, keys: np.ndarray) -> None:
        """Update the bounds of each group, rounding them outward."""
        group, index = self.selection.group, self.index(tables)
        first, before = divmod(start, group)
        keys = np.pad(keys, [(0, 0), (before, -(start + keys.shape[1]) % group), (0, 0)], "edge")
        for side, (extreme, outward) in enumerate([(np.maximum, np.ceil), (np.minimum, np.floor)]):
            found = extreme.reduce(keys.reshape(len(keys), -1, group, self._size), axis=2)
            bounds = np.clip(outward(found * INDEX_STEPS) + 128, 0, 255).astype(np.uint8).transpose(0, 2, 1)
            if before:
                bounds[..., 0] = extreme(bounds[..., 0], index[:, :, side, first])
            index[:, :, side, first : first + bounds.shape[2]] = bounds

    def read(self, tables: slice) -> tuple[np.ndarray, np.ndarray]:
        (scales, packed), channels = self._rows(tables, 0, self.tokens), self.channels(tables)[:, None]
        if self.bits == 16:
            codes = packed.view(np.int16).astype(np.float32)
        else:
            codes = (packed if self.bits == 8 else np.concatenate([packed & 15, packed >> 4], axis=-1)).astype(
                np.float32
            )
            codes -= 1 << self.bits - 1
        numbers = codes[..., : self._size] * scales[..., None] * channels[..., 1, :] + channels[..., 0, :]
        return numbers[:, :, 0], numbers[:, :, 1]
