"""A language model, ready to use."""

import os
from collections import deque
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import TypedDict, Unpack

import numpy as np

from taut.errors import InputError, check_integer
from taut.kernels.cpu import choose_cpu
from taut.lm import cache
from taut.lm.chat import ChatTemplate, Messages, read_chat_template
from taut.lm.engine import Engine, Feed
from taut.lm.reply import Detokenizer, Reply, StopStrings, text_pieces
from taut.lm.sampling import Sampler, Sampling
from taut.lm.source import Source, open_source
from taut.lm.tokenizer import Tokenizer, has_tokenizer

DEFAULT_MAX_TOKENS = 512


class Options(TypedDict, total=False):
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None
    stop: str | Sequence[str] | None


class Model:
    """Made by `taut.load`. Several threads may use one model at once."""

    def __init__(self, source: Source, engine: Engine) -> None:
        self._source = source
        self._engine = engine
        self._last_sequence: deque[cache.Sequence] = deque(maxlen=1)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._source.folder, self._source.plan.vocabulary)

    @cached_property
    def _template(self) -> ChatTemplate | None:
        return read_chat_template(self._tokenizer) if has_tokenizer(self._source.folder) else None

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._source.plan.context

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def encode(self, prompt: str | Messages) -> list[int]:
        """The token ids that `stream` starts from: of plain text, or of messages in the chat template."""
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, add_special_tokens=True)
        if self._template is None:
            raise InputError(
                f"{self._source.name} has no chat template, so it cannot take messages. "
                "Give it plain text to continue (`taut run`, or `generate` in Python)."
            )
        return self._tokenizer.encode(self._template.render(prompt), add_special_tokens=False)

    def logits(self, token_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """float32, tokens x vocabulary: at each position, the scores of the next token."""
        tokens = self._checked_tokens(token_ids)
        return self._engine.forward(Feed(self._engine.new_sequence(), tokens, len(tokens)))

    def stream(self, prompt: str | Messages, **options: Unpack[Options]) -> Reply:
        """Continues a text, or answers a list of messages, piece by piece. Bad input is refused at once.

        Options: `max_tokens` (512), `temperature` (0 takes the likeliest token), `top_k`, `top_p`, `min_p`,
        `repetition_penalty`, `seed`, and `stop`, strings at which the text is cut.
        """
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InputError(
                f"There is no option {min(unknown)}; the options are {', '.join(Options.__annotations__)}."
            )
        max_tokens = options.pop("max_tokens", DEFAULT_MAX_TOKENS)
        check_integer("max_tokens", max_tokens, 0)
        stops = StopStrings(options.pop("stop", None))
        sampler = Sampler(Sampling(**options))  # type: ignore[misc]
        tokens = self.encode(prompt) or self._source.config.token_ids("bos_token_id")[:1]
        if not tokens or not 0 <= tokens[0] < self._source.plan.vocabulary:
            raise InputError("The prompt is empty, and the model has no token to start from. Give it some text.")
        if len(tokens) >= self.context_length:
            raise InputError(
                f"The prompt has {len(tokens)} tokens, which leaves no room for a reply in the model's context of "
                f"{self.context_length}. Shorten it."
            )
        plain = isinstance(prompt, str)
        end_tokens = self._source.end_tokens
        if (not plain or not end_tokens) and (eos := self._tokenizer.token_id("eos")) is not None:
            end_tokens |= {eos}
        new_tokens = self._continue(tokens, min(max_tokens, self.context_length - len(tokens)), sampler)
        return Reply(text_pieces(new_tokens, end_tokens, Detokenizer(self._tokenizer, tokens if plain else []), stops))

    def generate(self, prompt: str, **options: Unpack[Options]) -> str:
        """The text that follows `prompt`, with no chat template. Takes the options of `stream`."""
        if not isinstance(prompt, str):
            raise InputError(f"The prompt is a {type(prompt).__name__}; give text, or pass messages to `chat`.")
        return "".join(self.stream(prompt, **options))

    def chat(self, messages: Messages, **options: Unpack[Options]) -> str:
        """The assistant's reply to [{"role": "user", "content": "..."}, ...]. Takes the options of `stream`."""
        if isinstance(messages, str):
            raise InputError("messages is a string; give a list like [{'role': 'user', 'content': 'Hi'}].")
        return "".join(self.stream(messages, **options))

    def _continue(self, prompt: list[int], count: int, sampler: Sampler) -> Generator[int, None, None]:
        sequence = self._resume(prompt)
        tokens = prompt[len(sequence.tokens) :]
        try:
            for _ in range(count):
                tokens = [sampler.choose(self._engine.forward(Feed(sequence, tokens))[0], sequence.tokens)]
                yield tokens[0]
        finally:
            self._last_sequence.append(sequence)

    def _resume(self, prompt: list[int]) -> cache.Sequence:
        """Keeps what the last call cached of this prompt, as in a chat. That changes no logit."""
        try:
            sequence = self._last_sequence.pop()
        except IndexError:
            return self._engine.new_sequence()
        most = min(len(sequence.tokens), len(prompt) - 1)
        sequence.truncate(next((at for at in range(most) if sequence.tokens[at] != prompt[at]), most))
        return sequence

    def _checked_tokens(self, token_ids: Sequence[int] | np.ndarray) -> list[int]:
        try:
            ids = np.asarray(token_ids)
        except (ValueError, TypeError):
            ids = np.empty(())
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(f"token_ids is {token_ids!r:.60}; give one flat list of whole numbers.")
        vocabulary = self._source.plan.vocabulary
        if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise InputError(f"The token id {outside[0]} is outside the model's 0..{vocabulary - 1}. Check the ids.")
        if len(ids) > self.context_length:
            raise InputError(f"{len(ids)} tokens exceed the model's context of {self.context_length}. Give fewer.")
        return [int(token) for token in ids]


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Opens a taut folder or an uncompressed model, given as a folder or as a name on the Hugging Face Hub."""
    cpu = choose_cpu(threads)
    source = open_source(path)
    return Model(source, Engine(source.plan, source.weights, cpu))
