"""Encode documents as one run of tokens. Blank lines join texts, and conversations go through the chat template."""

import itertools
import re
import warnings
from collections.abc import Iterable

from taut.errors import InputError, TautWarning
from taut.lm.documents.omissions import Omissions
from taut.lm.documents.records import Chat, Document
from taut.lm.text.chat import ChatTemplate, read_chat_template
from taut.lm.text.tokenizer import Tokenizer

_BATCH_CHARACTERS = 50_000  # The tokenizer needs some hundred bytes for each character that it is given at once.
_CONTEXT_CHARACTERS = 200
_END_OF_WORD = re.compile(r"(?<=\S)\s")


def template_for(documents: list[Document], tokenizer: Tokenizer) -> ChatTemplate | None:
    """Return the model's chat template, or None if there are no conversations that need it."""
    return read_chat_template(tokenizer) if any(isinstance(document, Chat) for document in documents) else None


def as_texts(documents: list[Document]) -> list[str]:
    """Return the documents as plain texts, for a model that has no chat template."""
    if chat := next((document for document in documents if isinstance(document, Chat)), None):
        problem = f"The model has no chat template, so conversations are read as plain text, from {chat.place} on."
        warnings.warn(problem, TautWarning, stacklevel=2)
    return [document if isinstance(document, str) else document.as_text() for document in documents]


def encode_documents(documents: list[Document], tokenizer: Tokenizer, template: ChatTemplate | None) -> list[int]:
    """Return the documents' tokens, without the tokenizer's BOS, which each chunk gets later."""
    if template is None:
        return _encode_texts(as_texts(documents), tokenizer)
    tokens: list[int] = []
    rejected = Omissions()
    for is_text, group in itertools.groupby(documents, lambda document: isinstance(document, str)):
        if is_text:
            tokens += _encode_texts(map(str, group), tokenizer)
            continue
        for chat in (chat for chat in group if isinstance(chat, Chat)):
            try:
                tokens += template.encode(*chat.unpack(), prompting=False)
            except InputError as problem:
                rejected.add("These conversations were skipped", f"{chat.place} ({str(problem).rpartition('. ')[0]})")
    if not tokens and rejected.sentences():
        raise InputError(f"No conversation can be used. {rejected.sentences()[0]} Correct them, or give plain text.")
    rejected.warn()
    opening = tokenizer.opening
    return tokens[len(opening) :] if tokens[: len(opening)] == opening else tokens


def _encode_texts(texts: Iterable[str], tokenizer: Tokenizer) -> list[int]:
    """Return the tokens of the joined texts. They are encoded in batches that end where a token ends."""
    text = "\n\n".join(texts)

    def encode(start: int, stop: int) -> list[int]:
        return tokenizer.encode(text[max(0, start) : stop], add_special_tokens=False)

    def ends_a_token(place: int) -> bool:
        before = encode(place - _CONTEXT_CHARACTERS, place)
        return encode(place - _CONTEXT_CHARACTERS, place + _CONTEXT_CHARACTERS)[: len(before)] == before

    tokens: list[int] = []
    start = len(text) if text.isspace() else 0
    while start < len(text):
        places = (match.start() for match in _END_OF_WORD.finditer(text, start + _BATCH_CHARACTERS))
        stop = next(filter(ends_a_token, itertools.islice(places, 100)), len(text))
        # With the text before it, a batch does not get the space that some tokenizers put at a text's start.
        context = start - _CONTEXT_CHARACTERS
        tokens += encode(context, stop)[len(encode(context, start)) if start else 0 :]
        start = stop
    return tokens
