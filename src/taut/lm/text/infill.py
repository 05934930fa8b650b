"""Write the prompt that asks a code model to fill in the middle of a text.

The spellings of the markers are those that llama.cpp looks for (src/llama-vocab.cpp), and the layout of other files
is the one in its server's README.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from taut.lm.text.escaping import EscapedEncoder, escaper, unescaped
from taut.lm.text.tokenizer import Tokenizer

# Each family has a marker before the prefix, one before the suffix, and one before the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
)
_REPOSITORY_MARKERS = (("<|repo_name|>", "<|file_sep|>"), ("<repo_name>", "<file_sep>"))  # Qwen, StarCoder2
# A model may end the middle with one of these, and not with the end token of its config.
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|file_separator|>", "\u2581<EOT>", "<EOT>")


@dataclass(frozen=True)
class Gap:
    prefix: str
    suffix: str
    begun: str = ""  # The middle starts with this text.
    files: Sequence[tuple[str, str]] = ()  # These other files, each a name and a text, come first as context.


@dataclass(frozen=True)
class InfillPrompt:
    escaped: str  # The markers in the user's text are escaped. See escaping.py.
    opening: list[int]
    encoder: EscapedEncoder

    @property
    def text(self) -> str:
        return unescaped(self.escaped)

    def tokens(self) -> list[int]:
        return self.opening + self.encoder.encode(self.escaped)


class Infill:
    def __init__(self, tokenizer: Tokenizer, markers: tuple[str, str, str]) -> None:
        added = tokenizer.added_tokens
        self._markers, self._opening = markers, tokenizer.opening
        self._repository = next((pair for pair in _REPOSITORY_MARKERS if added.keys() >= {*pair}), None)
        structural = {*markers, *(self._repository or ()), *(added.keys() & _ENDS)}
        self.end_tokens = frozenset(added[token] for token in structural)
        special = structural | {*tokenizer.hidden_tokens.values()}
        self._escape, self._encoder = escaper(special), EscapedEncoder(tokenizer, special)

    def prompt(self, gap: Gap) -> InfillPrompt:
        parts = zip(self._markers, (gap.prefix, gap.suffix, gap.begun), strict=True)
        text = self._context(gap.files) + "".join(marker + self._escape(part) for marker, part in parts)
        return InfillPrompt(text, self._opening, self._encoder)

    def _context(self, files: Sequence[tuple[str, str]]) -> str:
        if not (files and self._repository):
            return self._escape("".join(f"{text}\n\n" for _, text in files))
        repository, separator = self._repository
        # No API names the project or the file that is being edited, and the layout needs a name for both.
        listed = "".join(separator + self._escape(f"{name}\n{text}") for name, text in files)
        return f"{repository}project\n{listed}{separator}file\n"


def find_infill(tokenizer: Tokenizer) -> Infill | None:
    """Return None if the tokenizer has no markers for filling in the middle."""
    found = (markers for markers in _MARKERS if tokenizer.added_tokens.keys() >= {*markers})
    return Infill(tokenizer, markers) if (markers := next(found, None)) else None
