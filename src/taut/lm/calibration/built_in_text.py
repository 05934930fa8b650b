"""Supply the text that comes with taut: one to calibrate on, and a passage of each kind to score on."""

import contextlib
import tomllib
from pathlib import Path

from taut.errors import InputError
from taut.lm.calibration.chunks import chunks_of, without_middle
from taut.lm.documents.reading import read_documents, spread
from taut.lm.text.chat import ChatTemplate
from taut.lm.text.tokenizer import Tokenizer

BUILT_IN_TEXT = "taut's built-in text"  # Reports give this as its origin.
_FOLDER = Path(__file__).with_name("built_in")  # A language model wrote this text, for taut.
_PASSAGE_TOKENS = 256


def built_in_chunks(tokenizer: Tokenizer, size: int, held_out: int, fitting: int, *, chats: bool) -> list[list[int]]:
    """Return `held_out` chunks from all over the text, and then up to `fitting` of the others.

    This is for a model that is too large to sample its own, which would read all of it from the disk for each token.
    """
    documents = [each if chats or isinstance(each, str) else each.as_text() for each in read_documents(_FOLDER)]
    chunks = chunks_of(documents, tokenizer, size)
    spare = spread(chunks[1:], held_out)
    return spare + spread([chunk for chunk in chunks if chunk not in spare], fitting)


def passages_by_kind(tokenizer: Tokenizer, template: ChatTemplate | None, context: int) -> dict[str, list[int]]:
    """Return the tokens of a short passage for each kind of text. One that the model cannot read is left out."""
    passages = {}
    for kind, passage in tomllib.loads(_FOLDER.with_name("kinds.toml").read_text(encoding="utf-8")).items():
        with contextlib.suppress(InputError):
            if template and isinstance(passage, list):
                tokens, first_turn = (template.encode(turns, prompting=False) for turns in (passage, passage[:1]))
                tokens = without_middle(tokens[: len(first_turn)], _PASSAGE_TOKENS // 3) + tokens[len(first_turn) :]
            else:
                text = passage if isinstance(passage, str) else "\n\n".join(turn["content"] for turn in passage)
                tokens = tokenizer.opening + tokenizer.encode(text, add_special_tokens=False)
            if len(tokens := tokens[: min(context, _PASSAGE_TOKENS)]) > 1:
                passages[kind] = tokens
    return passages
