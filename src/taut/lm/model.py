"""A language model, ready to use."""

import os
import warnings
from collections.abc import Generator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypedDict, Unpack

import numpy as np

from taut.errors import InputError, TautWarning, check_integer
from taut.kernels.choice import choose_device
from taut.lm.generate.cache_settings import open_engine, open_offloading, read_settings
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.prefix_cache import Offloading, PrefixCache, run_through
from taut.lm.generate.sampling import Sampler, Sampling, read_declared_sampling
from taut.lm.models.source import Source, open_source
from taut.lm.text.chat import ChatOptions, Messages, Rendered
from taut.lm.text.prompts import Prompts
from taut.lm.text.reply import Reply, ReplyText, StopStrings, text_pieces
from taut.store.hub import with_revision

DEFAULT_MAX_TOKENS = 512


class TemplateOptions(TypedDict, total=False):
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any]
    continue_final_message: bool


class Options(TemplateOptions, total=False):
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None
    stop: str | Sequence[str] | None
    recommended_sampling: bool


def _check_names(options: Mapping[str, object], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise InputError(f"There is no option {min(unknown)}; the options are {', '.join(known.__annotations__)}.")


class Model:
    """Made by `taut.load`. Several threads may use one model at once."""

    def __init__(self, source: Source, engine: Engine, offloading: Offloading | None = None) -> None:
        self._source = source
        self._engine = engine
        self._prompts = Prompts(source)
        self._prefixes = PrefixCache(engine, offloading)

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._source.plan.context

    @property
    def has_chat_template(self) -> bool:
        return self._prompts.template is not None

    def encode(self, prompt: str | Messages, **options: Unpack[TemplateOptions]) -> list[int]:
        """The token ids that `stream` starts from: of plain text, or of messages in the chat template."""
        _check_names(options, TemplateOptions)
        return self._prompts.encode(self._rendered(prompt, dict(options)))

    def _rendered(self, prompt: str | Messages, options: dict[str, Any]) -> str | Rendered:
        """Take the template's options out of `options`, and apply them."""
        given = {key: options.pop(key, None) for key in TemplateOptions.__annotations__}
        given = {key: value for key, value in given.items() if value not in (None, False, {})}
        if isinstance(prompt, str):
            if given:
                raise InputError(f"{min(given)} is for the chat template, which plain text does not use. Leave it out.")
            return prompt
        rendered = self._prompts.render(prompt, None, ChatOptions(**given))
        if rendered.unused:
            unused = ", ".join(rendered.unused)
            warnings.warn(f"The model's chat template has no use for {unused}.", TautWarning, stacklevel=3)
        return rendered

    @cached_property
    def _recommended(self) -> dict[str, Any]:
        return read_declared_sampling(self._source.folder)

    def logits(self, token_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """float32, tokens x vocabulary: at each position, the scores of the next token."""
        tokens = self._prompts.checked_ids(token_ids)
        return self._engine.forward(Feed(self._engine.new_sequence(), tokens, len(tokens)))

    def stream(self, prompt: str | Messages, **options: Unpack[Options]) -> Reply:
        """Continues a text, or answers a list of messages, piece by piece. Bad input is refused at once.

        Options: `max_tokens` (512), `temperature` (0 takes the likeliest token), `top_k`, `top_p`, `min_p`,
        `repetition_penalty`, `seed`, and `stop`, strings at which the text is cut. With `recommended_sampling`, the
        model's generation_config.json supplies those that are not given. For messages there are also
        `reasoning_effort` ("none" turns reasoning off), `chat_template_kwargs` and `continue_final_message`.
        """
        rest: dict[str, Any] = dict(options)
        tokens = self._prompts.encode(self._rendered(prompt, rest), self.context_length)
        plain = isinstance(prompt, str) or bool(options.get("continue_final_message"))
        return self._reply(tokens, rest, plain=plain, chat=not isinstance(prompt, str))

    def _reply(self, tokens: list[int], options: dict[str, Any], *, plain: bool, chat: bool) -> Reply:
        """A `plain` reply continues the prompt's text. A `chat` also ends at the tokenizer's end token."""
        _check_names(options, Options)
        if options.pop("recommended_sampling", False):
            options = self._recommended | options
        max_tokens = options.pop("max_tokens", DEFAULT_MAX_TOKENS)
        check_integer("max_tokens", max_tokens, 0)
        stops = StopStrings(options.pop("stop", None))
        sampler = Sampler(Sampling(**options))
        tokens = self._prompts.with_room(tokens, self.context_length)
        # Without its markers, the reasoning could not be told from the answer.
        reasoning = self._prompts.template.reasoning if chat and self._prompts.template else None
        kept = reasoning.opening + reasoning.closing if reasoning else ""
        ends = self._prompts.end_tokens(chat=chat)
        text = ReplyText(self._prompts.tokenizer, tokens if plain else [], ends, stops, kept)
        new_tokens = self._continue(tokens, min(max_tokens, self.context_length - len(tokens)), sampler)
        return Reply(text_pieces(new_tokens, text))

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
        """Starts from what the last call cached of this prompt, as in a chat."""
        with self._engine.kv.pool.lock:
            sequence, restoring = self._prefixes.begin(prompt)
            self._prefixes.idle.clear()
            if restoring:
                run_through(restoring)
        tokens = prompt[len(sequence.tokens) :]
        for _ in range(count):
            tokens = [sampler.choose(self._engine.forward(Feed(sequence, tokens))[0], sequence.tokens)]
            try:
                yield tokens[0]
            except GeneratorExit:
                break
        with self._engine.kv.pool.lock:
            self._prefixes.idle.clear()
            self._prefixes.keep(sequence)
            run_through(self._prefixes.offload(sequence))


def load(
    path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    threads: int | None = None,
    device: str = "cpu",
    kv: str = "f16",
    kv_budget: int | None = None,
    kv_policy: str | None = None,
    kv_store: str | os.PathLike[str] | None = None,
) -> Model:
    """Opens a taut folder or an uncompressed model, given as a folder or as a name on the Hugging Face Hub.

    `kv` encodes the cache: "f16", "q8", "q4", "qjl" or "palu". `kv_budget`, in tokens, turns on eviction by
    `kv_policy`: "rocketkv" or "fastgen". `kv_store`, a folder or "memory", keeps conversations coded for later.
    `device` is "cpu", "cuda" or "cuda:N". `revision` is a branch, tag or commit on the Hub, as in NAME@REVISION.
    """
    chosen, settings = choose_device(device, threads), read_settings(kv, kv_budget, kv_policy, kv_store)
    source = open_source(with_revision(path, revision))
    engine = open_engine(source, chosen, settings)
    return Model(source, engine, open_offloading(source, engine, settings))
