"""Choose the text that a model is calibrated on, and the held-out text that it is scored on."""

import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from taut.errors import InputError, TautWarning
from taut.fit.rotated import Rotated
from taut.formats.matrix import Matrix
from taut.kernels.device import Device
from taut.lm.calibration.built_in_text import BUILT_IN_TEXT, built_in_chunks, passages_by_kind
from taut.lm.calibration.chunks import CHUNK_TOKENS, chunks_of
from taut.lm.calibration.sampled_text import OWN_TEXT, Openings, openings, sample_chunks
from taut.lm.compression.effort import Effort
from taut.lm.compression.fitting import fit_model
from taut.lm.compression.memory import fits_in_memory, working_memory
from taut.lm.documents.reading import name_of, spread
from taut.lm.documents.records import Document
from taut.lm.generate.engine import Engine
from taut.lm.models.source import Source
from taut.lm.text.chat import ChatTemplate, read_chat_template
from taut.lm.text.tokenizer import Tokenizer, has_tokenizer
from taut.report.progress import Progress
from taut.store.workspace import remembered

HELD_OUT_CHUNKS = 4
# A copy in this format samples the calibration text. It is quick to make, fast to run, and close to the original.
DRAFT = Rotated(6, scale_tries=1)
_DRAFT_TABLES = Rotated(7, scale_tries=1)


@dataclass
class Text:
    origin: str
    chunks: list[list[int]]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.chunks))


class Texts:
    """The calibration text and the held-out text. A file is read at once, and the rest is sampled only if needed."""

    def __init__(
        self,
        source: Source,
        kept: Mapping[str, Matrix],
        file: Path | None,
        documents: list[Document] | None,
        effort: Effort,
    ) -> None:
        self._source, self._kept, self._effort = source, kept, effort
        self._tokenizer, self._template = _text_tools(source, needed=file is not None)
        self._has_file = file is not None
        self._size = min(CHUNK_TOKENS, source.plan.context)
        self.fitting, self.held_out = Text(OWN_TEXT, []), Text(OWN_TEXT, [])
        if file and documents and self._tokenizer:
            chunks = chunks_of(documents, self._tokenizer, self._size)
            if not chunks:
                raise InputError(f"{file} holds no text. Give some, or leave out the calibration file.")
            # The end of the file is held out, if it can spare enough to give a steady figure.
            spare = HELD_OUT_CHUNKS if len(chunks) >= 4 * HELD_OUT_CHUNKS else 0
            self.fitting = Text(name_of(file), spread(chunks[: len(chunks) - spare], effort.file_chunks))
            # A file that repeats itself may end with chunks that are also fitted on.
            if unseen := [chunk for chunk in chunks[len(chunks) - spare :] if chunk not in self.fitting.chunks]:
                self.held_out = Text(name_of(file), unseen)

    def complete(self, *, fitting: bool, work: Path, device: Device, progress: Progress) -> None:
        """Sample the held-out text if it is missing, and with `fitting` also the calibration text."""
        if fitting and self._has_file:
            self._warn_if_short()
        wanted = self._effort.sampled_chunks if fitting and not self.fitting.chunks else 0
        if wanted or not self.held_out.chunks:
            write = partial(self._write, wanted, work / "draft", device, progress)
            origin, chunks = remembered(work / f"text-of-{wanted}.json", write)
            self.held_out = self.held_out if self.held_out.chunks else Text(origin, chunks[:HELD_OUT_CHUNKS])
            self.fitting = Text(origin, chunks[HELD_OUT_CHUNKS:]) if wanted else self.fitting

    @property
    def draft_bytes(self) -> int:
        """Return the size of the copy that would sample the text."""
        others = self._source.plan.weight_count() - sum(kept.outputs * kept.inputs for kept in self._kept.values())
        return sum(kept.nbytes for kept in self._kept.values()) + int(others * (DRAFT.bits + 16 / DRAFT.group) / 8)

    @property
    def can_sample(self) -> bool:
        """Say whether the model writes the text that is missing. Without a tokenizer it must, however slowly."""
        return not self._tokenizer or (self._effort.writes_text and fits_in_memory(self.draft_bytes))

    def _write(self, wanted: int, folder: Path, device: Device, progress: Progress) -> tuple[str, list[list[int]]]:
        """Return the origin of the text, and the held-out chunks followed by about `wanted` others."""
        if self.can_sample or not self._tokenizer:
            return OWN_TEXT, self._sample(HELD_OUT_CHUNKS + wanted, folder, device, progress)
        if self._effort.writes_text:
            warnings.warn(
                f"{self._source.name} would need {self.draft_bytes / 1e6:,.0f} MB of memory to write its own text, "
                f"which is too much here. It is {'calibrated' if wanted else 'scored'} on {BUILT_IN_TEXT} instead. To "
                "choose the text, give at least 8,192 tokens with --calibration.",
                TautWarning,
                stacklevel=2,
            )
        shutil.rmtree(folder, ignore_errors=True)  # An earlier run may have had more memory.
        count = self._effort.file_chunks if wanted else 0
        return BUILT_IN_TEXT, built_in_chunks(
            self._tokenizer, self._size, HELD_OUT_CHUNKS, count, chats=bool(self._template)
        )

    def passages(self) -> dict[str, list[int]]:
        return passages_by_kind(self._tokenizer, self._template, self._size) if self._tokenizer else {}

    def openings(self, count: int = HELD_OUT_CHUNKS) -> list[Openings]:
        return openings(count, self._source.plan.vocabulary, self._tokenizer, self._template, HELD_OUT_CHUNKS)

    def _sample(self, count: int, folder: Path, device: Device, progress: Progress) -> list[list[int]]:
        plan = self._source.plan
        methods = {
            name: _DRAFT_TABLES if linear.role == "head" else DRAFT
            for name, linear in plan.linears().items()
            if name not in self._kept
        }
        draft = fit_model(self._source, methods, [], folder, device, partial(progress, "Drafting a quick copy"))
        advance = partial(progress, "Writing calibration text")
        engine, ends = Engine(plan, draft, device), self._source.end_tokens
        texts = sample_chunks(engine, self.openings(count), ends, self._size, advance, working_memory())
        del draft, engine  # Windows does not remove a file that is mapped.
        shutil.rmtree(folder, ignore_errors=True)
        return texts

    def _warn_if_short(self) -> None:
        texts, widest = self.fitting, max(self._source.plan.linears().values(), key=lambda linear: linear.inputs)
        if texts.tokens < widest.inputs and len(texts.chunks) < self._effort.file_chunks:
            warnings.warn(
                f"{texts.origin} has {texts.tokens:,} tokens, fewer than the {widest.inputs:,} inputs of "
                f"{widest.name}, so the fit leans on damping. Give more text, or none to let the model write its own.",
                TautWarning,
                stacklevel=3,
            )


def _text_tools(source: Source, *, needed: bool) -> tuple[Tokenizer | None, ChatTemplate | None]:
    if not needed and not has_tokenizer(source.folder):
        problem = f"{source.name} has no tokenizer.json, so the compressed model will take token ids but not text."
        warnings.warn(problem, TautWarning, stacklevel=3)
        return None, None
    tokenizer = Tokenizer(source.folder, source.plan.vocabulary)
    return tokenizer, read_chat_template(tokenizer)
