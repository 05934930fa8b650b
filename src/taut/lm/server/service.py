"""Load a model, and turn each request into generations for the scheduler."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from taut.errors import InputError
from taut.kernels.choice import choose_device
from taut.kernels.device import PAGE_SLOTS
from taut.lm.calls.grammars import ReplyFormat
from taut.lm.calls.tool_template import ToolTemplate
from taut.lm.generate.cache_settings import open_offloading
from taut.lm.generate.drafts import Speculation
from taut.lm.generate.generation import Client, Generation
from taut.lm.generate.grammar import Grammar, Vocabulary, may_reason_first
from taut.lm.generate.harmony_parser import HarmonyParser
from taut.lm.generate.memory import CappedMemory
from taut.lm.generate.opening import Fallback, open_for_generating
from taut.lm.generate.prefix_cache import PrefixCache
from taut.lm.generate.reply_parser import ReplyParser
from taut.lm.generate.sampling import DECLARABLE, Sampler, Sampling, read_declared_sampling, read_suppression
from taut.lm.server.errors import ApiError
from taut.lm.server.requests import MOST_CHOICES, ChatRequest, CompletionRequest, Request
from taut.lm.server.settings import MOST_HELD_LOGPROBS, MOST_REQUEST_BYTES, ServerSettings
from taut.lm.server.toolbox import Toolbox
from taut.lm.server.worker import Worker
from taut.lm.text.chat import ChatOptions, Rendered
from taut.lm.text.prompts import ContextError, Prompts
from taut.lm.text.reply import ReplyText, StopStrings

MOST_UNREAD_EVENTS = 256
_MOST_NAMED = 32  # A response names at most this many ignored fields.


@dataclass(eq=False)
class HttpClient(Client):
    """This counts the events of one response. The scheduler's thread posts them, and the event loop writes them."""

    posted: int = 0
    written: int = 0

    @property
    def is_behind(self) -> bool:
        return self.posted - self.written > MOST_UNREAD_EVENTS


@dataclass
class Job:
    """A job is a request that has been checked and is ready to run."""

    is_chat: bool
    streams: bool
    reports_usage: bool
    choices_per_prompt: int
    unused: list[str]  # These fields of the request have no effect.
    client: HttpClient = field(default_factory=HttpClient)
    generations: list[Generation] = field(default_factory=list)  # Each choice has one.
    echoes: list[str] = field(default_factory=list)  # Each choice's text starts with one of these.
    toolbox: Toolbox | None = None
    grammars: list[Grammar] = field(default_factory=list)  # The first is the reply's; a second checks calls.

    @property
    def nbytes(self) -> int:
        tokens = sum(len(generation.prompt) for generation in self.generations[:: self.choices_per_prompt])
        return 40 * tokens + sum(len(grammar.text) for grammar in self.grammars)

    @classmethod
    def of(cls, request: Request) -> "Job":
        usage = bool(request.stream_options.include_usage)
        unknown = [*islice(request.model_extra or (), _MOST_NAMED)]
        return cls(isinstance(request, ChatRequest), request.stream, usage, request.n, unknown)


def _dropped(request: ChatRequest, rendered: Rendered) -> list[str]:
    """Name the system messages, and the texts beside calls, that the template left out. Look for a phrase of each."""
    text = rendered.text
    suspects = [
        (number, message.content)
        for number, message in enumerate(request.messages)
        if isinstance(message.content, str) and (message.tool_calls or message.role in ("system", "developer"))
    ]
    return [
        f"messages[{number}].content"
        for number, content in suspects[:_MOST_NAMED]
        if (words := re.findall(r"[A-Za-z0-9 ]{8,}|\w+", content[-200:])) and max(words, key=len).strip() not in text
    ]


def _chat_options(request: ChatRequest) -> ChatOptions:
    variables = request.chat_template_kwargs | ({"documents": request.documents} if request.documents else {})
    variables = {key: value for key, value in variables.items() if value is not None}
    prompting, continues = request.add_generation_prompt, request.continue_final_message
    try:
        return ChatOptions(prompting, continues, request.reasoning_effort, variables)
    except InputError as problem:
        raise ApiError(str(problem), "chat_template_kwargs") from None


class Service:
    def __init__(self, settings: ServerSettings, fallback: Fallback) -> None:
        self.settings, device = settings, choose_device(settings.device, settings.threads)
        source, engine, draft = open_for_generating(
            settings.model, device, settings.cache, settings.draft, fallback, private=True
        )
        self._source = source
        local = source.local_name.encode(errors="replace").decode()
        self.name = settings.name or (local if source.is_local else source.name)
        self._prompts = Prompts(source)
        tokenizer, template, ends = self._prompts.tokenizer, self._prompts.template, self._prompts.end_tokens(chat=True)
        self.vocabulary = Vocabulary(tokenizer, source.plan.vocabulary, ends)
        self._tool_template = ToolTemplate(template, tokenizer, ends) if template else None
        self._sampling: dict[str, Any] = {"temperature": 1.0} | read_declared_sampling(source.folder)
        self._suppression = read_suppression(source.folder, source.plan.vocabulary)
        prefixes = PrefixCache(engine, open_offloading(source, engine, settings.cache))
        memory = CappedMemory(prefixes, engine, draft, settings.cache_bytes, settings.idle_limit)
        if memory.longest < (least := min(PAGE_SLOTS, source.plan.context)):
            raise InputError(
                f"--cache-memory is {memory.limit / 1e6:,.3f} MB, and {least} tokens of this model take "
                f"{memory.claim(least) / 1e6:,.3f} MB. Give more."
            )
        self.context = memory.longest
        self.worker = Worker(engine, memory, Speculation(settings.lookup, draft), settings)

    def complete(self, body: bytes) -> Job:
        request = CompletionRequest.parse(body)
        if request.best_of not in (None, request.n):
            raise ApiError(f"best_of is {request.best_of}, and taut returns every choice it makes. Use n.", "best_of")
        given = request.prompt
        prompts = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
        self._check_choices(request, len(prompts))
        job = Job.of(request)
        if (schema := request.wanted_schema()) is not None:
            job.grammars = [self.vocabulary.grammar(ReplyFormat(schema), "response_format")]
        for prompt in prompts:
            tokens, echo = self._tokens(prompt, "prompt"), ""
            if request.echo:
                echo = prompt if isinstance(prompt, str) else self._prompts.tokenizer.decode(tokens)
            self._add_choices(job, request, tokens, request.max_tokens, request.logprobs, ReplyParser, continues=True)
            job.echoes += [echo] * request.n
        self._check_echo(job)
        return job

    def chat(self, body: bytes) -> Job:
        request = ChatRequest.parse(body)
        self._check_choices(request, 1)
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs, which is false. Set it to true.", "top_logprobs")
        job, toolbox = Job.of(request), Toolbox(request, self._tool_template, self.name)
        options = _chat_options(request)
        most = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
        is_constrained = toolbox.must_call or request.wanted_schema() is not None
        rendered = self._render(request, options, toolbox, answers_at_once=is_constrained and most is not None)
        tokens = self._tokens(rendered, "messages")
        job.toolbox = toolbox
        job.unused = [*job.unused, *rendered.unused, *toolbox.unused, *_dropped(request, rendered)][:_MOST_NAMED]
        may_reason = may_reason_first(rendered, options, is_limited=most is not None)
        job.grammars = self._grammars(request, toolbox, rendered, may_reason=may_reason)
        new_parser = partial(self._new_parser, rendered, toolbox)
        logprobs = request.top_logprobs if request.logprobs else None
        self._add_choices(job, request, tokens, most, logprobs, new_parser, continues=request.continue_final_message)
        return job

    def _new_parser(self, rendered: Rendered, toolbox: Toolbox, reply: ReplyText) -> ReplyParser:
        calls = toolbox.new_call_parser if toolbox.form else None, None if toolbox.several_calls else 1
        if rendered.channel is not None:
            return HarmonyParser(reply, rendered.channel, *calls)
        template = self._prompts.template
        reasoning = template.reasoning if template and (rendered.is_reasoning or rendered.may_reason) else None
        return ReplyParser(reply, reasoning, rendered.is_reasoning, *calls)

    def constrain(self, job: Job) -> None:
        """Compile the job's grammars. This is a step of its own, because a new grammar can take seconds."""
        reply, *arguments = map(self.vocabulary.constraint, job.grammars)
        for generation in job.generations:
            generation.constraint = reply.copy()
        if job.toolbox and arguments:
            job.toolbox.check = partial(self.vocabulary.accepts, arguments[0])

    def _render(
        self, request: ChatRequest, options: ChatOptions, toolbox: Toolbox, *, answers_at_once: bool
    ) -> Rendered:
        messages = [message.for_template(number) for number, message in enumerate(request.messages)]
        try:
            messages = self._tool_template.adapt(messages, toolbox.shown) if self._tool_template else messages
            return self._prompts.render(messages, toolbox.shown, options, answers_at_once=answers_at_once)
        except InputError as problem:
            raise ApiError(str(problem), "messages") from None

    def _grammars(self, request: ChatRequest, tools: Toolbox, rendered: Rendered, *, may_reason: bool) -> list[Grammar]:
        schema = request.wanted_schema()
        if schema is None and not (tools.must_call or tools.is_strict):
            return []
        is_free = schema is None and not tools.must_call
        may_reason = may_reason or (is_free and rendered.may_reason)
        reply_format = ReplyFormat(
            content=None if tools.must_call else schema,
            free_text=is_free,
            form=tools.form,
            functions=tools.schemas(strict_only=is_free),
            several_calls=tools.several_calls and not tools.must_call,
            reasoning=self._prompts.template.reasoning if self._prompts.template and may_reason else None,
            is_reasoning=rendered.is_reasoning,
            channel=rendered.channel,
        )
        reply = self.vocabulary.grammar(reply_format, "tools" if reply_format.content is None else "response_format")
        return [reply, self.vocabulary.argument_grammar(reply_format.functions)] if reply_format.functions else [reply]

    def _check_echo(self, job: Job) -> None:
        scored = sum(len(g.prompt) * max(1, g.top_logprobs or 0) for g in job.generations if g.scores_prompt)
        if scored > MOST_HELD_LOGPROBS:
            message = (
                f"echo asks for {scored:,} log-probabilities, and the limit is {MOST_HELD_LOGPROBS:,}. Ask for fewer."
            )
            raise ApiError(message, "logprobs")
        if (echoed := sum(map(len, job.echoes))) > MOST_REQUEST_BYTES:
            message = f"echo asks for {echoed:,} characters, and the limit is {MOST_REQUEST_BYTES:,}. Lower n."
            raise ApiError(message, "echo")

    def _check_choices(self, request: Request, prompts: int) -> None:
        if self.settings.name and request.model not in (None, self.name):
            message = f"There is no model {request.model!r:.80} here. Ask for {self.name!r}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        most = min(MOST_CHOICES, self.settings.max_streams + self.settings.max_queue)
        if not 0 < prompts * request.n <= most:
            message = (
                f"{prompts} prompts with n of {request.n} make {prompts * request.n} choices; ask for 1 to {most}."
            )
            raise ApiError(message, "n" if request.n > 1 else "prompt")

    def _tokens(self, prompt: object, param: str) -> list[int]:
        context = self._source.plan.context
        try:
            if not isinstance(prompt, str | Rendered):
                tokens = self._prompts.checked_ids(prompt)  # type: ignore[arg-type]
            else:
                tokens = self._prompts.encode(prompt, context)
            tokens = self._prompts.with_room(tokens, context)
            if len(tokens) >= self.context:
                raise ContextError(
                    f"The prompt has {len(tokens)} tokens, which leaves no room for a reply in the {self.context} "
                    "that the server's --cache-memory holds. Shorten it."
                )
        except InputError as problem:
            raise ApiError(
                str(problem), param, code="context_length_exceeded" if isinstance(problem, ContextError) else None
            ) from None
        return tokens

    def _bias(self, request: Request) -> dict[int, float]:
        size = self._source.plan.vocabulary
        for key in request.logit_bias:
            if not (key.isascii() and key.isdigit() and len(key) < 12 and int(key) < size):
                raise ApiError(
                    f"logit_bias has the key {key!r:.40}; give a token id from 0 to {size - 1}.", "logit_bias"
                )
        return {int(key): value for key, value in request.logit_bias.items()}

    def _add_choices(
        self,
        job: Job,
        request: Request,
        tokens: list[int],
        most: int | None,
        logprobs: int | None,
        new_parser: Callable[[ReplyText], ReplyParser],
        *,
        continues: bool,
    ) -> None:
        """Add a generation for each choice. One that `continues` the prompt's text keeps any leading space."""
        ends = self._prompts.end_tokens(chat=job.is_chat or bool(job.grammars))
        ends = frozenset[int]() if request.ignore_eos and not job.grammars else ends
        if logprobs is not None:
            self.vocabulary.load()
        settings = self._sampling | request.model_dump(include={*DECLARABLE}, exclude_none=True)
        settings |= {"top_k": max(0, settings.get("top_k", 0)), "top_p": max(settings.get("top_p", 1), 1e-9)}
        settings |= {"presence_penalty": request.presence_penalty, "frequency_penalty": request.frequency_penalty}
        settings |= {"logit_bias": self._suppression | self._bias(request)}
        room = self.context - len(tokens)
        for choice in range(request.n):
            seed = None if request.seed is None else request.seed % 2**64 + (choice << 64)
            reply = ReplyText(self._prompts.tokenizer, tokens if continues else [], ends, StopStrings(request.stop))
            generation = Generation(
                tokens,
                room if most is None else min(most, room),
                Sampler(Sampling(**settings, seed=seed)),
                reply,
                new_parser(reply),
                job.client,
                top_logprobs=logprobs,
                scores_prompt=isinstance(request, CompletionRequest) and request.echo and logprobs is not None,
            )
            job.generations.append(generation)
