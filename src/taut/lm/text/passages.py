"""Cut a text into passages of whole sentences, and find the question or instruction at its edges."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# Lengths are in bytes of UTF-8, which follow the number of tokens more closely across scripts than characters do.
PASSAGE_BYTES = 250
_LONGEST_SENTENCE = 600  # A longer one is cut at a space, or anywhere if it has none. This is in characters.
_LONGEST_EDGE_BYTES = 600
GAP = "[...]"
_SENTENCE_END = re.compile(r"""(?<!\b[A-Z])(?<!\b[A-Z][a-z])[.!?]["'”’)\]]*\s+(?![a-z\s])|[。！？]\s*|\n\s*""")  # noqa: RUF001
_QUESTION_MARK = re.compile("[?？؟]")  # noqa: RUF001


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _sentences(text: str) -> Iterator[str]:
    """Yield the sentences and lines. Each keeps the space after it, except for the next line's indentation."""
    start = 0
    for end in [*(_before_indentation(found) for found in _SENTENCE_END.finditer(text)), len(text)]:
        while end - start > _LONGEST_SENTENCE:
            cut = text.rfind(" ", start + 1, start + _LONGEST_SENTENCE) + 1 or start + _LONGEST_SENTENCE
            yield text[start:cut]
            start = cut
        if end > start:
            yield text[start:end]
        start = end


def _before_indentation(found: re.Match[str]) -> int:
    return found.start() + found[0].rfind("\n") + 1 if "\n" in found[0] else found.end()


def _ends_paragraph(sentence: str) -> bool:
    return sentence[len(sentence.rstrip()) :].count("\n") > 1


def _passages(sentences: Sequence[str]) -> list[str]:
    """Join sentences until they are long enough. A paragraph's end cuts a passage that is half as long."""
    passages, current = [], ""
    for sentence in sentences:
        current += sentence
        if _size(current) >= (PASSAGE_BYTES // 2 if _ends_paragraph(sentence) else PASSAGE_BYTES):
            passages.append(current)
            current = ""
    return [*passages, current] if current else passages


def _edge(sentences: Sequence[str], breaks: Sequence[bool]) -> int:
    """Return how many sentences from the start make up short paragraphs, or one if the first paragraph is long."""
    count, size = min(1, len(sentences)), 0
    for index, (sentence, is_break) in enumerate(zip(sentences, breaks, strict=True)):
        size += _size(sentence)
        if size > _LONGEST_EDGE_BYTES:
            break
        if is_break:
            count = index + 1
    return count


@dataclass(frozen=True)
class Document:
    """A text is its opening, its passages and its ending, joined. A question or an instruction is at either edge."""

    opening: str
    passages: list[str]
    ending: str

    @classmethod
    def of(cls, text: str) -> "Document":
        sentences = [*_sentences(text)]
        breaks = [*map(_ends_paragraph, sentences)]
        first = _edge(sentences, breaks)
        rest = sentences[first:]
        last = len(rest) - _edge(rest[::-1], breaks[first - 1 : -1][::-1])
        return cls("".join(sentences[:first]), _passages(rest[:last]), "".join(rest[last:]))

    @property
    def question(self) -> str:
        """Return the line with a question mark, an opening line with a colon, or else the last paragraph."""
        opening, ending = self.opening.strip().splitlines(), self.ending.strip().splitlines()
        asking = [line for line in (*ending[::-1], *opening) if _QUESTION_MARK.search(line)]
        introducing = [line for line in opening[:1] if line.rstrip().endswith(":")]
        last = re.split(r"\n\s*\n", (self.ending or self.opening).strip())[-1]
        return [*asking, *introducing, last][0].strip()

    def with_only(self, kept: Sequence[bool]) -> str:
        """Return the text with a mark in place of each run of passages that are not kept."""
        parts = [self.opening]
        for index, passage in enumerate(self.passages):
            if kept[index]:
                parts.append(passage)
            elif index + 1 == len(kept) or kept[index + 1]:
                parts.append(GAP + passage[len(passage.rstrip()) :])
        return "".join([*parts, self.ending])
