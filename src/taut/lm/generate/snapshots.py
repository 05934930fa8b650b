"""Decide where a prompt gets snapshots, from which later prompts can start, and which of them a sequence keeps.

Only a model with recurrent layers or sliding windows needs them. Any other can go back to every length.
"""

from taut.graph.executor import BATCH_ROWS
from taut.lm.state.sequence import UNLIMITED, Sequence, Snapshot

MOST_SNAPSHOTS = 5
# The next turn of a chat may differ in this many of the prompt's last tokens, such as those that open the reasoning.
PROMPT_MARGIN = 16
LEAST_GAIN = 32  # Prefilling fewer tokens again costs less than splitting a batch and copying the state.


class SnapshotPlan:
    """This takes the snapshots of one prompt.

    They lie where it starts from the cache, where it parts from other prompts, shortly before its end, and between its
    batches. The last kind serves a prompt that is edited at a place that nothing announced.
    """

    def __init__(self) -> None:
        self._partings: set[int] = set()
        self._end = 0
        self._is_kept = True

    def add_parting(self, length: int) -> None:
        """Note that another prompt shares exactly this many tokens."""
        self._partings.add(length)

    def start(self, sequence: Sequence, end: int, *, is_kept: bool = True) -> None:
        """Begin to prefill a sequence whose last snapshot belongs at `end`.

        If the sequence will not be kept for later prompts, it only gets the snapshots that known prompts share.
        """
        self._end, self._is_kept = end, is_kept
        if sequence.needs_snapshots and len(sequence.tokens) >= LEAST_GAIN:
            _take(sequence, 1)

    def next_stop(self, sequence: Sequence) -> int:
        """Return the length at which the next batch must end."""
        return min((stop for stop in self._stops(sequence) if stop > len(sequence.tokens)), default=UNLIMITED)

    def after_batch(self, sequence: Sequence) -> None:
        """Take a snapshot if one is due."""
        if (length := len(sequence.tokens)) > self._end or not sequence.needs_snapshots:
            return
        if length in (stops := self._stops(sequence)):
            _take(sequence, stops[length])
        elif self._is_kept and _newest(sequence) + BATCH_ROWS <= length <= self._end - LEAST_GAIN:
            _take(sequence, 0)

    def _stops(self, sequence: Sequence) -> dict[int, int]:
        """Return the lengths that are worth a snapshot, each with its known uses."""
        if not sequence.needs_snapshots:
            return {}
        stops = {self._end: 0} if self._is_kept else {}
        stops |= {min(length, self._end): 2 for length in self._partings}
        return {length: uses for length, uses in stops.items() if length >= _newest(sequence) + LEAST_GAIN}


def prompt_end(sequence: Sequence, length: int, tail: int) -> int:
    """Return where the last snapshot of a prompt belongs, if its last `tail` tokens must always run."""
    return min(length, length - max(tail, PROMPT_MARGIN) + sequence.rewind_reach)


def spare_snapshots(sequence: Sequence) -> list[Snapshot]:
    """Return the snapshots that neither the next turn nor a shared prefix needs."""
    return [snapshot for snapshot in sequence.snapshots[:-1] if not snapshot.is_shared]


def _newest(sequence: Sequence) -> int:
    return sequence.snapshots[-1].length if sequence.snapshots else 0


def _take(sequence: Sequence, uses: int) -> None:
    """Take a snapshot. If that makes too many, drop the one that saves the least beside what follows it anyway."""
    sequence.snapshot().uses += uses
    snapshots = sequence.snapshots

    def worth(index: int) -> float:
        own, before = snapshots[index], snapshots[index - 1].length if index else 0
        return (1 + own.uses) ** 2 * (own.length - before) / (len(sequence.tokens) - own.length + BATCH_ROWS)

    if len(snapshots) > MOST_SNAPSHOTS:
        del snapshots[min(range(len(snapshots) - 1), key=worth)]
