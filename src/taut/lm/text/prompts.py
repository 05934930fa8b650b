"""Turn a user's text, messages or token ids into the checked tokens of a prompt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from taut.errors import InputError
from taut.lm.models.source import Source
from taut.lm.text import harmony
from taut.lm.text.chat import ChatOptions, ChatTemplate, Messages, Rendered, Tools, read_chat_template
from taut.lm.text.escaping import EscapedEncoder, escaper
from taut.lm.text.infill import InfillPrompt
from taut.lm.text.media import refuse_media
from taut.lm.text.tokenizer import Tokenizer, has_tokenizer

_MOST_CHARACTERS_A_TOKEN = 64  # A text whose tokens would have to be longer on average is refused without encoding it.


class Prompts:
    def __init__(self, source: Source) -> None:
        self._source = source

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._source.folder, self._source.plan.vocabulary)

    @cached_property
    def template(self) -> ChatTemplate | None:
        return read_chat_template(self.tokenizer) if has_tokenizer(self._source.folder) else None

    def render(
        self,
        messages: Messages,
        tools: Tools | None = None,
        options: ChatOptions | None = None,
        *,
        answers_at_once: bool = False,
    ) -> Rendered:
        """Apply the chat template. With `answers_at_once`, switch off any reasoning that it opens unasked."""
        refuse_media(messages)
        if self.template is None:
            raise NoTemplateError(
                "The model has no chat template, so it cannot take messages. "
                "Give it plain text to continue (`taut run`, `generate` in Python, or /v1/completions)."
            )
        options = options or ChatOptions()
        rendered = self.template.apply(messages, tools, options)
        is_unasked = rendered.is_reasoning and not (options.asks_for_reasoning or options.continue_final_message)
        if answers_at_once and is_unasked and self.template.has_reasoning_switch:
            return self.template.apply(messages, tools, replace(options, reasoning_effort="none"))
        return rendered

    def encode(self, prompt: str | Rendered | InfillPrompt, context: int | None = None) -> list[int]:
        """Return the prompt's tokens. Given a context length, refuse a far longer text without encoding all of it."""
        text = prompt if isinstance(prompt, str) else prompt.text
        if context and (
            len(text) > _MOST_CHARACTERS_A_TOKEN * context + 100_000 or self.tokenizer.is_far_longer(text, context)
        ):
            raise ContextError(
                f"The prompt has {len(text):,} characters, which make more tokens than the context of {context}. "
                "Shorten it."
            )
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, add_special_tokens=True)
        if isinstance(prompt, InfillPrompt):
            return prompt.tokens()
        assert self.template
        return self.template.tokens_of(prompt)

    def encode_literally(self, text: str) -> list[int]:
        """Return the tokens of a text in which the spelling of a special token is ordinary text."""
        return self._literal_encoder.encode(escaper(self.tokenizer.hidden_tokens.values())(text))

    @cached_property
    def _literal_encoder(self) -> EscapedEncoder:
        return EscapedEncoder(self.tokenizer, self.tokenizer.hidden_tokens.values())

    def with_room(self, tokens: list[int], context: int) -> list[int]:
        """Return the tokens, or a BOS if there are none. Raise if they leave no room for a reply."""
        tokens = tokens or self._source.config.integers("bos_token_id")[:1]
        if not tokens or not 0 <= tokens[0] < self._source.plan.vocabulary:
            raise InputError("The prompt is empty, and the model has no token to start from. Give it some text.")
        if len(tokens) >= context:
            raise ContextError(
                f"The prompt has {len(tokens)} tokens, which leaves no room for a reply in the model's context of "
                f"{context}.{self._source.plan.context_note} Shorten it."
            )
        return tokens

    def end_tokens(self, *, chat: bool) -> frozenset[int]:
        ends = self._source.end_tokens
        if (chat or not ends) and (eos := self.tokenizer.token_id("eos")) is not None:
            ends |= {eos}
        if chat and harmony.END in (added := self.tokenizer.added_tokens) and self._is_harmony:
            return ends - {added[harmony.END]} | {added[end] for end in harmony.REPLY_ENDS if end in added}
        return ends

    @property
    def _is_harmony(self) -> bool:
        return harmony.CHANNEL in self.tokenizer.added_tokens and bool(self.template and self.template.is_harmony)

    def checked_ids(self, token_ids: Sequence[int] | np.ndarray) -> list[int]:
        try:
            ids = np.asarray(token_ids)
        except (ValueError, TypeError):
            ids = np.empty(())
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(f"token_ids is {token_ids!r:.60}; give one flat list of whole numbers.")
        vocabulary, context = self._source.plan.vocabulary, self._source.plan.context
        if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise InputError(f"The token id {outside[0]} is outside the model's 0..{vocabulary - 1}. Check the ids.")
        if len(ids) > context:
            note = self._source.plan.context_note
            raise ContextError(f"{len(ids)} tokens exceed the model's context of {context}.{note} Give fewer.")
        return [int(token) for token in ids]


class ContextError(InputError):
    """A prompt is too long."""


class NoTemplateError(InputError):
    """A model that has no chat template was given messages."""
