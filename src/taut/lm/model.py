"""Load a language model, and generate text with it from Python."""

import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from taut.errors import InputError, TautWarning, check_integer
from taut.lm.generate.drafts import Speculation
from taut.lm.generate.engine import Engine, Feed
from taut.lm.generate.generation import Client, Event, Generation
from taut.lm.generate.harmony_parser import HarmonyParser
from taut.lm.generate.json_schema import checked_schema, unknown_keywords
from taut.lm.generate.memory import Memory
from taut.lm.generate.prefix_cache import Offloading, PrefixCache
from taut.lm.generate.prompt_compression import Outcome, PromptCompressor, cached_length, shared_in_batch
from taut.lm.generate.reply_parser import ReplyParser
from taut.lm.generate.reply_stats import StatsKeeper
from taut.lm.generate.sampling import DECLARABLE, Sampler, Sampling, read_declared_sampling, read_suppression
from taut.lm.generate.scheduler import Scheduler
from taut.lm.generate.shared_scheduler import NewGeneration, SharedScheduler
from taut.lm.models.source import Source
from taut.lm.text.chat import ChatOptions, Messages, Rendered
from taut.lm.text.prompts import Prompts
from taut.lm.text.reply import Reply, ReplyStats, ReplyText, StopStrings

if TYPE_CHECKING:
    from taut.lm.generate.grammar import Constraint, Grammar, Vocabulary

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
    json_schema: Mapping[str, Any] | bool | None


def _check_names(options: Mapping[str, object], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise InputError(f"There is no option {min(unknown)}; the options are {', '.join(known.__annotations__)}.")


def _chat_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for the chat template that are set."""
    given = {key: options.get(key) for key in TemplateOptions.__annotations__}
    return {key: value for key, value in given.items() if value not in (None, False, {})}


def _warn(message: str) -> None:
    """Warn at the caller's own line, however deep in taut this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("taut."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TautWarning, stacklevel=level)


def _text_of(whole: Event, options: Mapping[str, Any], name: str = "The reply") -> str:
    """Return a whole reply's text. Its caller gets no finish reason, so warn of JSON that was cut short."""
    if whole.finish == "length" and options.get("json_schema") is not None:
        _warn(f"{name} reached max_tokens or the model's context before its JSON was complete.")
    return whole.parts.content


@contextmanager
def _blaming(prompt_name: str) -> Iterator[None]:
    try:
        yield
    except InputError as problem:
        raise InputError(f"{prompt_name}: {problem}") from None


class Model:
    """A language model that `taut.load` has opened. Several threads may use it, and their calls are batched."""

    def __init__(
        self,
        source: Source,
        engine: Engine,
        offloading: Offloading | None = None,
        speculation: Speculation | None = None,
        new_compressor: Callable[[Engine, Prompts], PromptCompressor] | None = None,
    ) -> None:
        self._source = source
        self._engine = engine
        self._prompts = Prompts(source)
        self._compressor = new_compressor(engine, self._prompts) if new_compressor else None
        self._prefixes, self._stats = PrefixCache(engine, offloading), StatsKeeper()
        self._scheduler = SharedScheduler(
            partial(Scheduler, engine, Memory(self._prefixes), speculation or Speculation(), observer=self._stats)
        )

    @property
    def context_length(self) -> int:
        """Return the most tokens that a prompt and its reply may have together."""
        return self._source.plan.context

    @property
    def has_chat_template(self) -> bool:
        return self._prompts.template is not None

    @property
    def _can_reason(self) -> bool:
        return bool(self._prompts.template and self._prompts.template.reasoning)

    def encode(self, prompt: str | Messages, **options: Unpack[TemplateOptions]) -> list[int]:
        """Return the token ids of plain text, or of messages in the chat template, with no prompt compression."""
        _check_names(options, TemplateOptions)
        return self._prompts.encode(self._rendered(prompt, options))

    def _rendered(self, prompt: str | Messages, options: Mapping[str, Any]) -> str | Rendered:
        """Apply the chat template to messages. Plain text stays as it is."""
        given = _chat_options(options)
        if isinstance(prompt, str):
            if given:
                raise InputError(f"{min(given)} is for the chat template, which plain text does not use. Leave it out.")
            return prompt
        is_constrained = options.get("json_schema") is not None
        rendered = self._prompts.render(prompt, None, ChatOptions(**given), answers_at_once=is_constrained)
        if rendered.unused:
            _warn(f"The model's chat template has no use for {', '.join(rendered.unused)}.")
        return rendered

    @cached_property
    def _recommended(self) -> dict[str, Any]:
        return read_declared_sampling(self._source.folder)

    @cached_property
    def _suppression(self) -> dict[int, float]:
        return read_suppression(self._source.folder, self._source.plan.vocabulary)

    def logits(self, token_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the logits of the next token at each position, as a float32 array of tokens x vocabulary."""
        tokens = self._prompts.checked_ids(token_ids)
        return self._engine.forward(Feed(self._engine.new_sequence(), tokens, len(tokens)))

    def stream(self, prompt: str | Messages, **options: Unpack[Options]) -> Reply:
        """Continue a text, or answer a list of messages, piece by piece. Bad input is refused at once.

        Options: `max_tokens` (512), `temperature` (0 is greedy), `top_k`, `top_p`, `min_p`, `repetition_penalty`,
        `seed`, and `stop`, strings at which the text is cut. With `recommended_sampling`, the model's
        generation_config.json supplies those that are not given. `json_schema` constrains the reply to JSON that
        follows a schema; {} allows any JSON. For messages there are also `reasoning_effort` ("none" turns reasoning
        off), `chat_template_kwargs` and `continue_final_message`.
        """
        return self._stream(prompt, options)

    def _stream(
        self,
        prompt: str | Messages,
        options: Mapping[str, Any],
        is_stopped: Callable[[], bool] = lambda: False,
        *,
        thoughts: bool = False,
    ) -> Reply:
        """With `thoughts`, the reasoning comes as pieces of the type `Thought`."""
        start = time.monotonic()
        prompt, outcomes = self._compressed(prompt, options)
        dropped = {outcome.index: outcome.dropped for outcome in outcomes if outcome.dropped}
        has_worked = any(outcome.is_new and outcome.dropped for outcome in outcomes)
        stats = ReplyStats(compression_seconds=time.monotonic() - start if has_worked else 0)
        tokens, rendered = self._encoded(prompt, options)
        stats.prompt_tokens = len(tokens)
        watched = self._stats.watching(self._prepare_encoded(tokens, rendered, options, thoughts=thoughts), stats)
        return Reply(self._scheduler.stream(watched, is_stopped, thoughts=thoughts), stats, dropped)

    def generate(self, prompt: str, **options: Unpack[Options]) -> str:
        """Return the text that follows `prompt`, with no chat template. The options are those of `stream`."""
        if not isinstance(prompt, str):
            raise InputError(f"The prompt is a {type(prompt).__name__}; give text, or pass messages to `chat`.")
        (whole,) = self._scheduler.complete([self._prepare(prompt, options)])
        return _text_of(whole, options)

    def chat(self, messages: Messages, **options: Unpack[Options]) -> str:
        """Return the reply to [{"role": "user", "content": "..."}, ...]. The options are those of `stream`."""
        if isinstance(messages, str):
            raise InputError("messages is a string; give a list like [{'role': 'user', 'content': 'Hi'}].")
        (whole,) = self._scheduler.complete([self._prepare(messages, options)])
        return _text_of(whole, options)

    def batch(self, prompts: Iterable[str | Messages], **options: Unpack[Options]) -> list[str]:
        """Return the replies to many prompts, in order. Each is a text or a list of messages, as for `stream`.

        The replies are generated together, which is faster, and each is what it would be alone with these options.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise InputError(f"prompts is {prompts!r:.60}; give a list of texts, or a list of lists of messages.")
        named = {f"prompts[{index}]": prompt for index, prompt in enumerate(prompts)}
        with closing(self._complete_all(named, options)) as replies:
            pairs = zip(named, replies, strict=True)
            return [_text_of(whole, options, f"The reply to {name}") for name, whole in pairs]

    def _complete_all(
        self, prompts: Mapping[str, str | Messages], options: Mapping[str, Any]
    ) -> Generator[Event, None, None]:
        """Check every prompt, and then yield their whole replies in order. An error gives the bad prompt's key."""
        self._prepare_tokens([0], options, plain=True, chat=False)  # A bad option's error names no prompt.
        whole_prompts, prepared = [], []
        for name, prompt in prompts.items():
            with _blaming(name):
                if self._compressor and not isinstance(prompt, str):
                    whole_prompts.append(self._compressor.checked(self._rendered(prompt, options)))
        whole_prompts.sort()
        for name, prompt in prompts.items():
            with _blaming(name):
                prepared.append(self._prepare(prompt, options, whole_prompts, f"{name}: "))
        with closing(self._scheduler.complete(prepared)) as replies:
            for name in prompts:
                with _blaming(name):
                    whole = next(replies)
                yield whole

    def _reply(self, tokens: list[int], options: Mapping[str, Any], *, plain: bool, chat: bool) -> Reply:
        """Stream the reply to a prompt that is already encoded."""
        return Reply(self._scheduler.stream(self._prepare_tokens(tokens, options, plain=plain, chat=chat)))

    def _prepare(
        self, prompt: str | Messages, options: Mapping[str, Any], batch: Sequence[list[int]] = (), name: str = ""
    ) -> NewGeneration:
        prompt, _ = self._compressed(prompt, options, batch, name)
        return self._prepare_encoded(*self._encoded(prompt, options), options)

    def _compressed(
        self, prompt: str | Messages, options: Mapping[str, Any], batch: Sequence[list[int]] = (), name: str = ""
    ) -> tuple[str | Messages, list[Outcome]]:
        """Return the prompt that the model reads, and what became of its long messages. `batch` is sorted."""
        if not self._compressor:
            return prompt, []
        if isinstance(prompt, str):
            _warn("compress_prompt shortens only messages, so plain text is left whole.")
            return prompt, []
        self._prepare_tokens([0], options, plain=True, chat=False)  # This refuses bad options before the long work.
        messages, outcomes = self._compressor.compress(
            prompt,
            partial(self._rendered, options=options),
            lambda tokens: max(cached_length(self._prefixes, tokens), shared_in_batch(batch, tokens)),
        )
        for outcome in outcomes:
            if outcome.is_new:
                _warn(name + outcome.told(self._compressor.rates))
        return messages, outcomes

    def _encoded(self, prompt: str | Messages, options: Mapping[str, Any]) -> tuple[list[int], Rendered | None]:
        rendered = self._rendered(prompt, options)
        return self._prompts.encode(rendered, self.context_length), None if isinstance(rendered, str) else rendered

    def _prepare_encoded(
        self, tokens: list[int], rendered: Rendered | None, options: Mapping[str, Any], *, thoughts: bool = False
    ) -> NewGeneration:
        chat = rendered is not None
        plain = not chat or bool(options.get("continue_final_message"))
        return self._prepare_tokens(tokens, options, plain=plain, chat=chat, rendered=rendered, thoughts=thoughts)

    def _prepare_tokens(
        self,
        tokens: list[int],
        options: Mapping[str, Any],
        *,
        plain: bool,
        chat: bool,
        rendered: Rendered | None = None,
        thoughts: bool = False,
    ) -> NewGeneration:
        """Check the options, and return a function that starts the reply.

        A `plain` reply continues the prompt's text. A `chat` reply also stops at the tokenizer's EOS token.
        """
        _check_names(options, Options)
        given = {**(self._recommended if options.get("recommended_sampling") else {}), **options}
        max_tokens, schema = given.get("max_tokens", DEFAULT_MAX_TOKENS), given.get("json_schema")
        check_integer("max_tokens", max_tokens, 0)
        stops = StopStrings(given.get("stop")).stops
        settings = {key: given[key] for key in (*DECLARABLE, "seed") if key in given}
        sampling = Sampling(**settings, logit_bias=self._suppression)
        tokens = self._prompts.with_room(tokens, self.context_length)
        max_tokens = min(max_tokens, self.context_length - len(tokens))
        tokenizer, ends = self._prompts.tokenizer, self._prompts.end_tokens(chat=chat or schema is not None)
        reasoning = self._prompts.template.reasoning if chat and self._prompts.template else None
        constraint = None if schema is None else self._constraint(schema, rendered, options)
        # Reasoning stays in the text, with the markers that set it apart. A reply with a schema is only its JSON.
        channel = rendered.channel if rendered else None
        splits = thoughts or constraint is not None
        kept = reasoning.opening + reasoning.closing if reasoning and not splits and channel is None else ""
        is_reasoning = bool(rendered and rendered.is_reasoning)
        removed = reasoning if splits and rendered and (is_reasoning or rendered.may_reason) else None

        def new_generation(client: Client) -> Generation:
            text = ReplyText(tokenizer, tokens if plain else [], ends, StopStrings(stops), kept)
            parser = (
                ReplyParser(text, removed, is_reasoning)
                if channel is None
                else HarmonyParser(text, channel, shows_reasoning=not splits)
            )
            own_constraint = constraint.copy() if constraint else None
            return Generation(tokens, max_tokens, Sampler(sampling), text, parser, client, own_constraint)

        return new_generation

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from taut.lm.generate.grammar import Vocabulary

        return Vocabulary(self._prompts.tokenizer, self._source.plan.vocabulary, self._prompts.end_tokens(chat=True))

    @cached_property
    def _compile(self) -> Callable[["Grammar"], "Constraint"]:
        """Return a compiler that remembers its last results, so that the prompts of a batch share one."""
        return lru_cache(2)(self._vocabulary.constraint)

    def _constraint(self, schema: object, rendered: Rendered | None, options: Mapping[str, Any]) -> "Constraint":
        # These import llguidance, which a reply without a schema does not wait for.
        from taut.lm.calls.grammars import ReplyFormat
        from taut.lm.generate.grammar import may_reason_first

        content, template = checked_schema(schema), self._prompts.template
        if unknown := ", ".join(map(repr, sorted(unknown_keywords(content)))):
            _warn(f"json_schema has keys that are not JSON Schema keywords, and so constrain nothing: {unknown:.200}.")
        reply_format = ReplyFormat(content, channel=rendered.channel if rendered else None)
        if template and rendered and may_reason_first(rendered, ChatOptions(**_chat_options(options)), is_limited=True):
            reply_format = replace(reply_format, reasoning=template.reasoning, is_reasoning=rendered.is_reasoning)
        return self._compile(self._vocabulary.grammar(reply_format, "json_schema"))
