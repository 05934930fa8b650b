"""Run the recurrent steps in PyTorch, a chunk at a time for all sequences of a batch together.

Bytes:  a sequence's carried page and open page have the CPU's sizes and offsets, in a plainer order. A convolution
        carries [tap][channel], and keeps each token's input. A scan carries [head][key][value], and keeps each token's
        keys, what it wrote, and the logarithm of its decay.
Needs:  rounds. Each takes the next tokens of every sequence that has some left, up to the end of their chunk.
Twin:   taut.graph.torch_recurrence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from taut.kernels.device import CHUNK
from taut.kernels.program import Record
from taut.kernels.triton.launcher import Launcher

_LINE_FLOATS = 16


@dataclass(frozen=True)
class Round:
    """A round has one chunk of each of its sequences. A slot of a chunk holds an old token, a new one, or nothing."""

    floats: Tensor  # This is the arena.
    carried_pages: Tensor  # These are counted in floats, like the open pages.
    open_pages: Tensor
    has_past: Tensor  # Says whether an earlier chunk has filled the carried page.
    rows: Tensor  # Gives the batch's row for each slot that is new.
    is_old: Tensor
    is_new: Tensor
    new_slots: Tensor  # This and the next list slots by their number in the round.
    kept_slots: Tensor  # They are the new ones whose chunk stays open.
    closing: Tensor  # Lists the sequences whose chunk is now full.

    def new(self, rows: Tensor) -> Tensor:
        """Return the batch's rows as [sequence][slot][column], with zeros in the slots that are not new."""
        return torch.where(self.is_new[..., None], rows[self.rows], 0)


def split_into_rounds(launcher: Launcher, batch: Record) -> list[Round]:
    counts = batch.arrays["sequences"][:, 0].astype(np.int64)
    rows, slots, rounds = np.cumsum(counts) - counts, np.arange(CHUNK), []
    positions = batch.arrays["positions"][rows].astype(np.int64)
    pages = np.array([batch.arrays[f"recurrent {index}"] for index in range(len(counts))], np.int64) * _LINE_FLOATS
    arena: Any = batch.results["pages"]
    while len(counts):
        first = positions % CHUNK
        taken = np.minimum(counts, CHUNK - first)
        is_old, closes = slots < first[:, None], first + taken == CHUNK
        is_new = ~is_old & (slots < (first + taken)[:, None])
        fields = (*pages.T, positions >= CHUNK, ((rows - first)[:, None] + slots) * is_new, is_old, is_new)
        lists = map(np.flatnonzero, (is_new, is_new & ~closes[:, None], closes))
        rounds.append(Round(arena.view(torch.float32), *map(launcher.upload, (*fields, *lists))))
        left = counts > taken
        counts, rows, positions, pages = (x[left] for x in (counts - taken, rows + taken, positions + taken, pages))
    return rounds


def recurrent_function(launcher: Launcher, record: Record) -> Callable[..., Tensor]:
    """Return the function from a batch's rounds and a recurrent step's inputs to its output."""
    if record.kind == "convolve":
        return _Convolution(launcher, record)
    scan = _Scan(launcher, record)
    return scan.delta_rule if record.kind == "delta_rule" else scan.state_space


class _Pages:
    """This is one step's part of the pages of a round's sequences."""

    def __init__(self, record: Record, chunks: Round, carried_floats: int, token_floats: int) -> None:
        carried, opened, stride = (int(record.numbers[key]) for key in ("carried_offset", "open_offset", "open_stride"))
        # A chunk closes with its last token, so the open page has no row for that slot.
        slots = torch.arange(CHUNK, device=chunks.floats.device).clamp(max=CHUNK - 2)
        self._chunks, self._starts = chunks, chunks.carried_pages + carried
        self._row_starts = chunks.open_pages[:, None] + opened + slots * stride
        self._states, self._rows = (chunks.floats.unfold(0, size, 1) for size in (carried_floats, token_floats))

    def carried(self) -> Tensor:
        return torch.where(self._chunks.has_past[:, None], self._states[self._starts], 0)

    def tokens(self, rows: Tensor) -> Tensor:
        """Return the rows of the old tokens and of the new ones, as [sequence][slot][column]."""
        return torch.where(self._chunks.is_old[..., None], self._rows[self._row_starts], self._chunks.new(rows))

    def keep(self, tokens: Tensor) -> None:
        kept = self._chunks.kept_slots
        self._rows[self._row_starts.ravel()[kept]] = tokens.flatten(0, 1)[kept]

    def carry(self, states: Tensor) -> None:
        """Store the states of the sequences whose chunk closes."""
        self._states[self._starts[self._chunks.closing]] = states.flatten(1)


class _Convolution:
    def __init__(self, launcher: Launcher, record: Record) -> None:
        self._record, self._held = record, {name: launcher.upload(array) for name, array in record.arrays.items()}

    def __call__(self, rounds: list[Round], x: Tensor) -> Tensor:
        (taps, channels), y = self._held["weight"].shape, x.new_empty(x.shape)
        for chunks in rounds:
            pages = _Pages(self._record, chunks, (taps - 1) * channels, channels)
            tokens = pages.tokens(x)
            history = torch.cat([pages.carried().unflatten(1, (taps - 1, channels)), tokens], dim=1)
            _write_new(y, chunks, (history.unfold(1, taps, 1) * self._held["weight"].T).sum(dim=3))
            pages.keep(tokens)
            pages.carry(history[chunks.closing, CHUNK:])
        y += self._held.get("bias", 0)
        return functional.silu(y) if self._record.numbers["silu"] else y


class _Scan:
    """This is the delta rule or the state space.

    In both, each token decays the state, and adds its key times its write.
    """

    def __init__(self, launcher: Launcher, record: Record) -> None:
        self._record, self._held = record, {name: launcher.upload(array) for name, array in record.arrays.items()}
        self._heads, self._groups, self._key_size, self._value_size = (
            int(record.numbers[name]) for name in ("heads", "groups", "key_size", "value_size")
        )

    def delta_rule(self, rounds: list[Round], q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
        log_decays = -self._held["rates"] * functional.softplus(a + self._held["step_bias"])
        strengths = self._record.numbers["strength"] * torch.sigmoid(b)
        queries = self._unit(q) * self._key_size**-0.5
        return self._scan(rounds, queries, self._unit(k), self._each_head_times(v, strengths), log_decays, strengths)

    def state_space(self, rounds: list[Round], x: Tensor, keys: Tensor, queries: Tensor, dt: Tensor) -> Tensor:
        numbers = self._record.numbers
        dt = functional.softplus(dt + self._held["step_bias"]).clamp(numbers["least_step"], numbers["most_step"])
        y = self._scan(rounds, queries, keys, self._each_head_times(x, dt), -self._held["rates"] * dt)
        return y + self._each_head_times(x, self._held["skip"])

    def _unit(self, x: Tensor) -> Tensor:
        groups = x.unflatten(1, (self._groups, -1))
        return (groups * torch.rsqrt(groups.square().sum(dim=2, keepdim=True) + 1e-6)).flatten(1)

    def _each_head_times(self, x: Tensor, factors: Tensor) -> Tensor:
        return (x.unflatten(1, (self._heads, -1)) * factors[..., None]).flatten(1)

    def _by_head(self, x: Tensor, size: int) -> Tensor:
        """Return [sequence][slot][column] as [sequence][head][slot][dimension]. A group's heads share their columns."""
        x = x.unflatten(2, (-1, size)).transpose(1, 2)
        return x.repeat_interleave(self._heads // x.shape[1], dim=1)

    def _scan(
        self,
        rounds: list[Round],
        queries: Tensor,
        keys: Tensor,
        writes: Tensor,
        log_decays: Tensor,
        strengths: Tensor | None = None,
    ) -> Tensor:
        """Return the outputs. With `strengths`, a write first loses that share of what its key recalls."""
        rows, y = torch.cat([keys, writes, log_decays], dim=1), torch.empty_like(writes)
        widths, sizes = [x.shape[1] for x in (keys, writes, log_decays)], (self._key_size, self._value_size, 1)
        for chunks in rounds:
            pages = _Pages(self._record, chunks, writes.shape[1] * self._key_size, rows.shape[1])
            tokens, state = pages.tokens(rows), pages.carried().unflatten(1, (self._heads, *sizes[:2]))
            columns = tokens.split(widths, dim=2)
            q, (k, u, logs) = self._by_head(chunks.new(queries), self._key_size), map(self._by_head, columns, sizes)
            # These say what is left at each slot of the carried state, and of the write of each earlier slot.
            of_state, of_writes = logs.cumsum(2).exp(), logs.expand(-1, -1, -1, CHUNK).tril(-1).cumsum(2).exp().tril()
            if strengths is not None:  # An old token's write is final, so its strength is zero here.
                recalling = k * self._by_head(chunks.new(strengths), 1)
                system, targets = recalling @ k.mT * of_writes, u - of_state * (recalling @ state)
                u = torch.linalg.solve_triangular(system, targets, upper=False, unitriangular=True)
                columns[1].copy_(u.transpose(1, 2).flatten(2))
            _write_new(y, chunks, (of_state * (q @ state) + (q @ k.mT * of_writes) @ u).transpose(1, 2).flatten(2))
            pages.keep(tokens)
            if len(chunks.closing):
                pages.carry((of_state[:, :, -1:] * state + k.mT * of_writes[:, :, -1:] @ u)[chunks.closing])
        return y


def _write_new(y: Tensor, chunks: Round, outputs: Tensor) -> None:
    y[chunks.rows.ravel()[chunks.new_slots]] = outputs.flatten(0, 1)[chunks.new_slots]
