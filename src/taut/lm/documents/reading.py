"""Read as much of a text, a data set or a folder as is needed, in memory that does not grow with its size."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from taut.errors import InputError
from taut.lm.documents.files import PIECE_CHARACTERS, Continuation, DocumentStream
from taut.lm.documents.records import Document

_MOST_CHARACTERS = 4_000_000  # A longer text is sampled.
_SAMPLED_PASSAGES = 100
_Item = TypeVar("_Item")


def spread(items: Sequence[_Item], count: int) -> list[_Item]:
    """Return at most `count` items, evenly spaced from first to last."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def name_of(path: Path) -> str:
    """Return the text's name for a report, which should not reveal the user's whole path."""
    return path.name if path.name not in ("", "..") else path.resolve().name


def read_documents(path: Path) -> list[Document]:
    """Return all documents, or evenly spaced passages of a long text. Every record is checked either way."""
    stream = DocumentStream(path)
    kept: list[list[Document]] = []
    stride, characters = 1, 0
    # The length is not known in advance, so every other passage is dropped whenever too many are kept.
    for number, passage in enumerate(_passages(stream.documents())):
        if number % stride == 0:
            kept.append(passage)
            characters += _size(passage)
            if characters > _MOST_CHARACTERS + 2 and len(kept) > 1:
                kept, stride = kept[::2], 2 * stride
                characters = sum(map(_size, kept))
    if stride == 1:
        return _checked(_joined(piece for passage in kept for piece in passage), stream, path)
    sample = [document for passage in spread(kept, _SAMPLED_PASSAGES) for document in _joined(passage)]
    return _checked(sample, stream, path)


def read_first_documents(path: Path, characters: int) -> list[Document]:
    """Return the first documents, up to about that many characters. Any JSON file counts as a text to score on."""
    stream, pieces = DocumentStream(path, other_json_is_text=not path.is_dir()), []
    with contextlib.closing(stream.documents()) as documents:
        for piece in documents:
            pieces.append(piece)
            if (characters := characters - _size([piece])) <= 0:
                break
    return _checked(_joined(pieces), stream, path)


def _size(pieces: list[Document]) -> int:
    """Return the number of characters, with the blank lines that will separate the documents."""
    return sum(len(piece) + (0 if isinstance(piece, Continuation) else 2) for piece in pieces)


def _passages(pieces: Iterable[Document]) -> Iterator[list[Document]]:
    passage: list[Document] = []
    characters = 0
    for piece in pieces:
        passage.append(piece)
        if (characters := characters + len(piece) + 2) >= PIECE_CHARACTERS:
            yield passage
            passage, characters = [], 0
    if passage:
        yield passage


def _joined(pieces: Iterable[Document]) -> list[Document]:
    groups: list[list[Document]] = []
    for piece in pieces:
        if isinstance(piece, Continuation) and groups:
            groups[-1].append(piece)
        else:
            groups.append([piece])
    return ["".join(map(str, group)) if isinstance(group[0], str) else group[0] for group in groups]


def _checked(documents: list[Document], stream: DocumentStream, path: Path) -> list[Document]:
    if not any(not isinstance(document, str) or document.strip() for document in documents):
        raise InputError(" ".join([f"{path} holds no text.", *stream.omissions.sentences(), "Give some text."]))
    stream.omissions.warn()
    return documents
