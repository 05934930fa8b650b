"""Stream the documents of a file or a folder, with at most one record in memory."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from taut.errors import InputError, TautError
from taut.lm.documents.json_values import MOST_RECORD_CHARACTERS, json_lines, json_values, parse_or_none
from taut.lm.documents.omissions import Omissions
from taut.lm.documents.records import EXPECTED, Document, checked_text, fields_to_read, read_record
from taut.store.text import TextStream

PIECE_CHARACTERS = 16_000
_FORMATS = "Give UTF-8 text, JSON Lines, a JSON array, CSV, TSV or Parquet, or a folder of those."
_OPENERS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
_ARRAY_OF_OBJECTS = re.compile(r'\s*\[\s*\{\s*"')
_DELIMITERS = {".csv": ",\t;|", ".tsv": "\t,;|"}  # The first is assumed if the header has no delimiter.
_MOST_TITLE_LINES = 10
_PARQUET_BATCH_BYTES = 1_000_000
_MOST_FIELDS_NAMED = 1000


class Continuation(str):
    """A piece of text that follows the one before it with nothing between them."""


@contextlib.contextmanager
def _opened(path: Path, advice: str) -> Iterator[tuple[io.BufferedReader, str]]:
    """Yield a file's bytes, unpacked if it is compressed, and the ending that says what they hold."""
    ending = path.suffix.lower()
    try:
        with contextlib.ExitStack() as stack:
            file: io.BufferedReader = stack.enter_context(path.open("rb"))
            if opener := _OPENERS.get(ending):
                file, ending = stack.enter_context(opener(file)), Path(path.stem).suffix.lower()
            yield file, ending
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as problem:
        raise InputError(f"Cannot read {path}: {getattr(problem, 'strerror', None) or problem}. {advice}") from None


def read_records(path: Path) -> Iterator[tuple[str, object]]:
    """Yield the records of JSON Lines, a JSON array or Parquet, each with its location."""
    advice = "Give JSON Lines or a JSON array, saved as UTF-8, or Parquet."
    with _opened(path, advice) as (file, ending):
        if ending in _DELIMITERS:
            raise InputError(f"{path} is a table in text, which cannot hold a record's lists. {advice}")
        if _is_parquet(file, ending):
            with _parquet_file(path, lambda: 0) as table:
                rows = (row for batch in table.iter_batches(64, use_threads=False) for row in batch.to_pylist())
                yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
            return
        with contextlib.closing(TextStream(file, path, advice)) as stream:
            yield from json_values(stream)


def _is_parquet(file: io.BufferedReader, ending: str) -> bool:
    return ending == ".parquet" or file.peek(5).startswith(b"PAR1\x15")


@contextlib.contextmanager
def _parquet_file(path: Path, rows_read: Callable[[], int]) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer, a row group is streamed instead of being read whole.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as problem:
        after = f" after row {rows_read()}" if rows_read() else ""
        advice = "Unpack it first." if path.suffix.lower() in _OPENERS else "Copy or export it again."
        raise InputError(f"Cannot read {path} as Parquet{after} ({problem}). {advice}") from None


class DocumentStream:
    def __init__(self, path: Path, *, other_json_is_text: bool = False) -> None:
        """Open a file or a folder. With `other_json_is_text`, JSON in no known layout is read as text, not refused."""
        self._path, self._other_json_is_text = path, other_json_is_text
        self._unused: set[str] = set()
        self.omissions = Omissions()

    def documents(self) -> Generator[Document, None, None]:
        """Yield each document. A long text comes as a first piece and its continuations."""
        for document in self._folder() if self._path.is_dir() else self._file(self._path):
            if isinstance(document, str) and len(document) > PIECE_CHARACTERS:
                for start in range(0, len(document), PIECE_CHARACTERS):
                    yield (Continuation if start else type(document))(document[start : start + PIECE_CHARACTERS])
            else:
                yield document

    def _folder(self) -> Iterator[Document]:
        """Yield the documents of every file. One that fails at its start is taken not to be data, and is skipped."""
        for path in self._files_in_folder():
            documents = self._file(path)
            try:
                first = [*itertools.islice(documents, 1)]
            except TautError as problem:
                self._skip(path, str(problem).replace(str(path), "it").partition(". ")[0])
            else:
                yield from itertools.chain(first, documents)

    def _files_in_folder(self) -> Iterator[Path]:
        def unreadable(problem: OSError) -> None:
            self._skip(Path(problem.filename), str(problem.strerror))

        for folder, subfolders, files in os.walk(self._path, onerror=unreadable):
            for path in sorted(Path(folder, name) for name in (*files, *subfolders)):
                if path.name.startswith("."):
                    self._skip(path, "hidden")
                elif path.is_file():
                    yield path
                elif path.is_symlink() or not path.is_dir():
                    self._skip(path, "a link to a folder, or no ordinary file")
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))

    def _skip(self, path: Path, reason: str) -> None:
        self.omissions.add(f"These files in {self._path} were skipped", f"{path.relative_to(self._path)} ({reason})")

    def _file(self, path: Path) -> Iterator[Document]:
        with _opened(path, _FORMATS) as (file, ending):
            if _is_parquet(file, ending):
                yield from self._parquet(path)
                return
            with contextlib.closing(TextStream(file, path, _FORMATS)) as stream:
                yield from self._text(stream, ending)

    def _text(self, stream: TextStream, ending: str) -> Iterator[Document]:
        start = stream.peek().lstrip()
        if not start:
            raise InputError(f"{stream.path} is empty. Give a file that holds text.")
        if ending in _DELIMITERS:
            return self._table(stream, _DELIMITERS[ending])
        first_line, _, rest = start.partition("\n")
        first = parse_or_none(first_line)
        is_array = start.startswith("[") if ending in _JSON_ENDINGS else not ending and _ARRAY_OF_OBJECTS.match(start)
        has_whole_lines = first is not None and bool(rest.strip())
        is_other_json = self._other_json_is_text and (is_array or ending in _JSON_ENDINGS) and _is_other_json(start)
        if not is_other_json:
            if (is_array or ending == ".json") and not has_whole_lines:
                return self._records(json_values(stream))
            if ending in _JSON_ENDINGS or (isinstance(first, dict) and fields_to_read(first)):
                return self._records(json_lines(stream))
        if is_other_json or isinstance(first, dict):
            self.omissions.add(f"Read as plain text, since the JSON there has none of {EXPECTED}", str(stream.path))
        return _plain_text(stream)

    def _records(self, records: Iterable[tuple[str, object]]) -> Iterator[Document]:
        for place, record in records:
            if isinstance(record, str):
                yield checked_text(record, place)
                continue
            record = {"messages": record} if isinstance(record, list) else record
            if not isinstance(record, dict) or not (fields := fields_to_read(record)):
                found = f"has the fields {[*record]!r:.100}" if isinstance(record, dict) else f"is {record!r:.60}"
                raise InputError(f"{place}, {found}; expected an object with {EXPECTED}. Rename or correct it.")
            if len(record) > len(fields):  # Numbers, such as ids and scores, are not text, so they get no warning.
                self._name_unused(
                    fields, (name for name, v in record.items() if v and isinstance(v, str | list | dict))
                )
            yield from self._document(record, fields, place)

    def _document(self, record: Mapping[str, Any], fields: list[str], place: str) -> Iterator[Document]:
        if (document := read_record(record, fields, place)) is None:
            self.omissions.add("These records hold no text, and were skipped", place)
        else:
            yield document

    def _name_unused(self, fields: list[str], names: Iterable[str]) -> None:
        for name in names:
            if name not in fields and name not in self._unused and len(self._unused) < _MOST_FIELDS_NAMED:
                self._unused.add(name)
                self.omissions.add(
                    f"In {self._path}, taut reads {', '.join(map(repr, fields))} and not", f"{name!r:.60}"
                )

    def _table(self, stream: TextStream, delimiters: str) -> Iterator[Document]:
        if not (found := _find_header(stream.peek(), delimiters)):
            sentence = f"Read whole as plain text, since no column is named {EXPECTED}"
            self.omissions.add(sentence, f"{stream.path}, which starts with {stream.peek().splitlines()[0]!r:.100}")
            yield from _plain_text(stream)
            return
        titles, delimiter, names = found
        for _ in range(titles + 1):
            if stream.read_line().strip(f" \n{delimiter}") and stream.lines_read <= titles:
                self.omissions.add("Skipped above the header", f"{stream.path}, line {stream.lines_read}")
        fields = self._columns_to_read(names, stream.path)
        for place, row in _table_rows(stream, delimiter, len(names)):
            yield from self._document(
                {name: cell or None for name, cell in zip(names, row, strict=False)}, fields, place
            )

    def _columns_to_read(self, names: list[str], path: Path) -> list[str]:
        fields = fields_to_read(names)
        if repeated := [name for name in fields if names.count(name) > 1]:
            raise InputError(f"{path} has several columns named {repeated[0]!r}. Rename all but the one to read.")
        self._name_unused(fields, filter(None, names))
        return fields

    def _parquet(self, path: Path) -> Iterator[Document]:
        number = 0
        with _parquet_file(path, lambda: number) as file:
            schema, sizes = file.schema_arrow, file.metadata
            names = _column_names(schema.names)
            strings = [name for name, kind in zip(names, schema.types, strict=True) if str(kind).endswith("string")]
            if not fields_to_read(names):
                if len(strings) != 1:
                    raise InputError(
                        f"{path} is a Parquet file with the columns {schema.names!r:.200}; expected {EXPECTED}. "
                        'Rename the column to read to "text".'
                    )
                names[names.index(strings[0])] = "text"
            fields = self._columns_to_read(names, path)
            columns = [schema.names[names.index(name)] for name in fields]
            groups = (sizes.row_group(group) for group in range(sizes.num_row_groups))
            row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
            rows = max(1, min(64, _PARQUET_BATCH_BYTES // max(1, row_bytes)))
            for batch in file.iter_batches(rows, columns=columns, use_threads=False):
                for values in zip(*(batch[column].to_pylist() for column in columns), strict=True):
                    number += 1
                    yield from self._document(dict(zip(fields, values, strict=True)), fields, f"{path}, row {number}")


def _plain_text(stream: TextStream) -> Iterator[Document]:
    yield stream.read(PIECE_CHARACTERS)
    while piece := stream.read(PIECE_CHARACTERS):
        yield Continuation(piece)


def _is_other_json(start: str) -> bool:
    """Return whether the first value, or an array's first item, is valid JSON but neither a record nor a message."""
    try:
        first, _ = json.JSONDecoder().raw_decode(start.removeprefix("[").lstrip())
    except (ValueError, RecursionError):
        return False
    if isinstance(first, dict):
        return not fields_to_read(first) and first.keys().isdisjoint({"role", "from"})
    return not isinstance(first, str | list)


def _column_names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _find_header(start: str, delimiters: str) -> tuple[int, str, list[str]] | None:
    """Find the first line that names a known column. Return its index, its delimiter and its column names."""
    lines = start.split("\n", _MOST_TITLE_LINES + 1)[: _MOST_TITLE_LINES + 1]
    for number, line in enumerate(lines):
        for delimiter in sorted(delimiters, key=line.count, reverse=True):
            with contextlib.suppress(csv.Error):
                *titles, header = (next(csv.reader([each], delimiter=delimiter)) for each in lines[: number + 1])
                # If an earlier line has as many cells, that is the header, and this is a row that happens to say
                # "text".
                is_fullest = all(sum(map(bool, title)) < sum(map(bool, header)) for title in titles)
                names = _column_names(header)
                if is_fullest and fields_to_read(names):
                    return number, delimiter, names
    return None


def _has_bare_quotes(start: str) -> bool:
    """Return whether a TSV file's quotes are plain text. That shows where text follows a closing quote."""
    try:
        deque(csv.reader(io.StringIO(start), delimiter="\t", strict=True), maxlen=0)
    except csv.Error as problem:
        return "expected after" in str(problem)  # Any other error may come from cutting the file short.
    return False


def _table_rows(stream: TextStream, delimiter: str, width: int) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_RECORD_CHARACTERS))
    quote = None if delimiter == "\t" and _has_bare_quotes(stream.peek()) else '"'
    rows = csv.reader(iter(stream.read_line, ""), delimiter=delimiter, quotechar=quote, strict=True)
    advice = f"Put a cell that holds {delimiter!r} or a quote in double quotes, and double the quotes inside it."
    while True:
        place = f"{stream.path}, line {stream.lines_read + 1}"
        try:
            if (row := next(rows, None)) is None:
                return
        except csv.Error as problem:
            raise InputError(f"{place}, is not a valid row ({problem}). {advice}") from None
        if any(cell.strip() for cell in row[width:]):
            raise InputError(f"{place}, has {len(row)} cells, and the header has {width}. {advice}")
        if any(cell.strip() for cell in row):
            yield place, row
