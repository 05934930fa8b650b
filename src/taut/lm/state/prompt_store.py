"""Keep offloaded KV caches in memory, or in a folder that outlives the process. docs/formats.md has the files."""

import contextlib
import os
import warnings
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from taut.errors import ModelError, OutputError, TautWarning
from taut.formats.stored import compact_json, read_metadata
from taut.lm.state.offloaded import CHUNK_TOKENS, FIRST_EXACT, Chunk, Offloaded, RecurrentStates
from taut.lm.state.sequence import shared_length
from taut.store.staging import explaining, staged_file
from taut.store.tensor_file import TensorFile, write_tensors
from taut.store.work_folders import remove_abandoned
from taut.store.workspace import key_of

MOST_BYTES = 4_000_000_000
_MOST_CONVERSATIONS = 1024
_KEY = "taut.conversation"
_PLAIN_VERSION, _RECURRENT_VERSION = 1, 2


@dataclass(frozen=True, eq=False)
class Entry:
    tokens: np.ndarray
    nbytes: int
    content: Offloaded | Path
    state_lengths: frozenset[int] = frozenset()  # A model with recurrent layers can go on only from these.

    def restorable(self, length: int) -> int:
        """Return the greatest length, up to this one, that the conversation can be restored to."""
        return max(own for own in (0, *self.state_lengths) if own <= length) if self.state_lengths else length


class PromptStore:
    """The oldest entries go when the store is full. It touches only the files of `owner`, a model and an encoding."""

    def __init__(self, folder: Path | None, owner: str, most_bytes: int = MOST_BYTES) -> None:
        self.folder, self._owner, self._most_bytes = folder, owner, most_bytes
        self.entries: list[Entry] = []
        if folder:
            with explaining(folder):
                if folder.exists() and not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
                    raise OutputError(
                        f"Cannot keep conversations in {folder}: it is no folder that may be written. Choose another."
                    )
                folder.mkdir(mode=0o700, exist_ok=True)
                remove_abandoned(folder)
            self._scan(folder)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    def _scan(self, folder: Path) -> None:
        found = []
        for path in folder.glob(f"{self._owner}-*.kv"):
            with contextlib.suppress(OSError):  # Another process may have just replaced it.
                status = path.stat()
                try:
                    tensors = _open(path).tensors
                    entry = Entry(tensors["tokens"].copy(), status.st_size, path, frozenset(_state_checks(tensors)))
                    found.append((status.st_mtime, entry))
                except (ModelError, ValueError):
                    self.discard(Entry(np.zeros(0), 0, path))
        self.entries = [entry for _, entry in sorted(found, key=lambda pair: pair[0])]

    def put(self, offloaded: Offloaded) -> None:
        """Store a conversation in place of its earlier turns. A failure only costs a later prefill, so it warns."""
        entry = Entry(offloaded.tokens, offloaded.nbytes, offloaded, frozenset(offloaded.states))
        longer = (old for old in self.entries if shared_length(old.tokens, entry.tokens) == len(entry.tokens))
        if any(old.state_lengths >= entry.state_lengths for old in longer):
            return
        if self.folder:
            path = self.folder / f"{self._owner}-{key_of(offloaded.tokens.tobytes())}.kv"
            try:
                _write(path, offloaded)
            except OutputError as problem:
                return warnings.warn(f"A conversation was not kept. {problem}", TautWarning, stacklevel=2)
            entry = replace(entry, content=path)
            self.entries = [old for old in self.entries if old.content != path]
        for old in [old for old in self.entries if shared_length(old.tokens, offloaded.tokens) == len(old.tokens)]:
            self._remove(old)
        self.entries.append(entry)
        while self.nbytes > self._most_bytes or len(self.entries) > _MOST_CONVERSATIONS:
            self._remove(self.entries[0])

    def load(self, entry: Entry) -> Offloaded:
        """Raise ValueError for a file that is damaged or gone."""
        try:
            offloaded = _read(entry.content) if isinstance(entry.content, Path) else entry.content
        except ModelError as problem:
            raise ValueError(problem) from None
        if not np.array_equal(offloaded.tokens, entry.tokens):
            raise ValueError("other tokens")
        return offloaded

    def discard(self, entry: Entry) -> None:
        if isinstance(entry.content, Path) and entry.content.exists():
            problem = f"{entry.content} is damaged, so it is removed. Its conversation will be prefilled again."
            self._remove(entry)
            warnings.warn(problem, TautWarning, stacklevel=2)
        self._remove(entry)

    def _remove(self, entry: Entry) -> None:
        self.entries = [other for other in self.entries if other is not entry]
        if isinstance(entry.content, Path):
            with contextlib.suppress(OSError):
                entry.content.unlink()


def _write(path: Path, offloaded: Offloaded) -> None:
    parts = [offloaded.first, *(chunk.data for chunk in offloaded.chunks), offloaded.last]
    tensors = {"tokens": offloaded.tokens, "stops": np.array([chunk.stop for chunk in offloaded.chunks], np.int32)}
    if states := offloaded.states:
        tensors["states"] = np.array([(length, _state_check(state)) for length, state in states.items()], np.int64)
    facts = {
        "version": _RECURRENT_VERSION if states else _PLAIN_VERSION,
        "long_context": offloaded.long_context,
        "check": _check_of(tensors, offloaded.long_context),
    }
    tensors |= {f"part.{number}": np.frombuffer(part, np.uint8) for number, part in enumerate(parts)}
    tensors |= {f"state.{length}.{name}": array for length, state in states.items() for name, array in state.items()}
    with staged_file(path) as staging:
        staging.touch(mode=0o600)  # It holds what was said.
        write_tensors(staging, tensors, {_KEY: compact_json(facts)}, aligned=False)


def _check_of(tensors: dict[str, np.ndarray], long_context: object) -> str:
    """Return the checksum of all but the parts and the states, which have their own."""
    states = [tensors["states"].tobytes()] if "states" in tensors else []
    return key_of(tensors["tokens"].tobytes(), tensors["stops"].tobytes(), long_context, *states)


def _state_check(state: dict[str, np.ndarray]) -> int:
    check = 0
    for name in sorted(state):
        check = zlib.crc32(state[name].reshape(-1).view(np.uint8).data, check)
    return check


def _state_checks(tensors: dict[str, np.ndarray]) -> dict[int, int]:
    """Return the checksum of the recurrent state at each length that has one."""
    table = tensors.get("states", np.zeros((0, 2), np.int64))
    if table.dtype != np.int64 or table.shape[1:] != (2,) or not (table[:, 0] > 0).all():
        raise ValueError("wrong states")
    return dict(table.tolist())


def _read_states(tensors: dict[str, np.ndarray]) -> RecurrentStates:
    states = {}
    for length, check in _state_checks(tensors).items():
        prefix = f"state.{length}."
        states[length] = {name[len(prefix) :]: tensors[name].copy() for name in tensors if name.startswith(prefix)}
        if _state_check(states[length]) != check:
            raise ValueError("a damaged state")
    return states


def _open(path: Path) -> TensorFile:
    file = TensorFile(path)
    facts, tensors = read_metadata(file, _KEY), file.tensors
    listed = all(
        name in tensors and tensors[name].dtype == np.int32 and tensors[name].ndim == 1 for name in ("tokens", "stops")
    )
    if (
        not listed
        or facts.get("version") != (_RECURRENT_VERSION if "states" in tensors else _PLAIN_VERSION)
        or facts.get("check") != _check_of(tensors, facts.get("long_context"))
    ):
        raise ValueError("a wrong header")
    spans = np.diff([FIRST_EXACT, *tensors["stops"].tolist()])
    if not ((spans > 0) & (spans <= CHUNK_TOKENS)).all() or any(
        f"part.{n}" not in tensors for n in range(len(spans) + 2)
    ):
        raise ValueError("wrong parts")
    return file


def _read(path: Path) -> Offloaded:
    file = _open(path)
    stops = file.tensors["stops"].tolist()
    first, *coded, last = (file.tensors[f"part.{number}"].tobytes() for number in range(len(stops) + 2))
    long_context = bool(read_metadata(file, _KEY)["long_context"])
    chunks, states = [*map(Chunk, stops, coded)], _read_states(file.tensors)
    return Offloaded(file.tensors["tokens"].copy(), long_context, first, chunks, last, states)
