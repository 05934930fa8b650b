"""Load a model, and turn each request into generations for the scheduler."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from taut.errors import InputError
from taut.kernels.choice import choose_device
from taut.kernels.device import PAGE_SLOTS
from taut.lm.calls.grammars import ReplyFormat
from taut.lm.calls.tool_template import ToolTemplate
from taut.lm.generate.cache_settings import open_offloading
from taut.lm.generate.drafts import Speculation
from taut.lm.generate.generation import Generation
from taut.lm.generate.grammar import Grammar, Vocabulary, may_reason_first
from taut.lm.generate.harmony_parser import HarmonyParser
from taut.lm.generate.memory import CappedMemory
from taut.lm.generate.opening import Fallback, open_for_generating
from taut.lm.generate.prefix_cache import PrefixCache
from taut.lm.generate.prompt_compression import Outcome, PromptCompressor, cached_length
from taut.lm.generate.reply_parser import ReplyParser
from taut.lm.generate.sampling import DECLARABLE, Sampler, Sampling, read_declared_sampling, read_suppression
from taut.lm.server.bodies import MOST_NAMED
from taut.lm.server.catalog import located_of, model_id
from taut.lm.server.errors import ApiError
from taut.lm.server.job import Job, NamingStops
from taut.lm.server.metrics import Metrics
from taut.lm.server.requests import MOST_CHOICES, ChatRequest, CompletionRequest, Request
from taut.lm.server.settings import MOST_HELD_LOGPROBS, MOST_REQUEST_BYTES, ServerSettings
from taut.lm.server.toolbox import Toolbox
from taut.lm.server.turns import Turns
from taut.lm.server.worker import Worker
from taut.lm.text.chat import ChatOptions, Messages, Rendered
from taut.lm.text.infill import Gap, InfillPrompt, find_infill
from taut.lm.text.prompts import ContextError, NoTemplateError, Prompts
from taut.lm.text.reply import ReplyText

_CODES = {ContextError: "context_length_exceeded", NoTemplateError: "no_chat_template"}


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
        for number, content in suspects[:MOST_NAMED]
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


def _refusal(problem: InputError, param: str) -> ApiError:
    return ApiError(str(problem), param, code=_CODES.get(type(problem)))


class Service:
    def __init__(
        self, settings: ServerSettings, fallback: Fallback, metrics: Metrics | None = None, turns: Turns | None = None
    ) -> None:
        """The models of one server share its `metrics`, and take `turns` on the cores."""
        assert settings.model is not None
        self.settings, device = settings, choose_device(settings.device, settings.threads)
        source, engine, draft = open_for_generating(
            settings.model, device, settings.cache, settings.draft, fallback, private=True
        )
        self.source = source
        self.name = settings.name or model_id(source.name, located_of(source))
        self.prompts = Prompts(source)
        tokenizer, template, ends = self.prompts.tokenizer, self.prompts.template, self.prompts.end_tokens(chat=True)
        self.vocabulary = Vocabulary(tokenizer, source.plan.vocabulary, ends)
        self._tool_template = ToolTemplate(template, tokenizer, ends) if template else None
        self._infill = find_infill(tokenizer)
        self.declared_sampling = read_declared_sampling(source.folder)
        self._suppression = read_suppression(source.folder, source.plan.vocabulary)
        prefixes = PrefixCache(engine, open_offloading(source, engine, settings.cache))
        memory = CappedMemory(prefixes, engine, draft, settings.cache_bytes, settings.idle_limit)
        if memory.longest < (least := min(PAGE_SLOTS, source.plan.context)):
            raise InputError(
                f"--cache-memory is {memory.limit / 1e6:,.3f} MB, and {least} tokens of this model take "
                f"{memory.claim(least) / 1e6:,.3f} MB. Give more."
            )
        self.context, self._cached = memory.longest, partial(cached_length, prefixes)
        self.compressor: PromptCompressor | None = None
        if (small := settings.compress_prompt) is not None:
            share = settings.kept_share
            self.compressor = PromptCompressor(small, engine, self.prompts, share, context=self.context, private=True)
        speculation = Speculation(settings.lookup, draft)
        self.worker = Worker(engine, memory, speculation, settings, metrics or Metrics(), turns or Turns())

    def complete(self, request: CompletionRequest) -> Job:
        if request.best_of not in (None, request.n):
            raise ApiError(f"best_of is {request.best_of}, and taut returns every choice it makes. Use n.", "best_of")
        given = request.prompt
        prompts = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
        if request.suffix:
            texts = [prompt for prompt in prompts if isinstance(prompt, str)]
            if request.echo or len(texts) < len(prompts):
                raise ApiError("suffix needs a prompt of text, and no echo. Change the request.", "suffix")
            return self.fill(request, [Gap(text, request.suffix) for text in texts])
        job = self._text_job(request, len(prompts))
        ends = self.prompts.end_tokens(chat=bool(job.grammars))
        for prompt in prompts:
            tokens, echo = self._tokens(prompt, "prompt"), ""
            if request.echo:
                echo = prompt if isinstance(prompt, str) else self.prompts.tokenizer.decode(tokens)
            self._add_text_choices(job, request, tokens, ends, echo)
        self._check_echo(job)
        return job

    def fill(self, request: CompletionRequest, gaps: list[Gap]) -> Job:
        """Fill in the middle of each gap. The gaps take the place of the request's prompt."""
        if not self._infill:
            raise ApiError(
                f"suffix needs a model with tokens for filling in the middle, and {self.name} has none. Use a code "
                "model, such as Qwen2.5-Coder.",
                "suffix",
            )
        job = self._text_job(request, len(gaps))
        ends = self.prompts.end_tokens(chat=True) | self._infill.end_tokens
        for gap in gaps:
            self._add_text_choices(job, request, self._tokens(self._infill.prompt(gap), "prompt"), ends)
        return job

    def _text_job(self, request: CompletionRequest, prompts: int) -> Job:
        self._check_choices(request, prompts)
        job = Job.of(request)
        if (schema := request.wanted_schema()) is not None:
            job.grammars = [self.vocabulary.grammar(ReplyFormat(schema), "response_format")]
        return job

    def _add_text_choices(
        self, job: Job, request: CompletionRequest, tokens: list[int], ends: frozenset[int], echo: str = ""
    ) -> None:
        most, logprobs = request.max_tokens, request.logprobs
        self._add_choices(job, request, tokens, ends, most, logprobs, ReplyParser, continues=True)
        job.echoes += [echo] * request.n

    def prompt_of(self, request: ChatRequest) -> tuple[list[int], list[str]]:
        """Return the prompt's tokens, even if they exceed the context, and the fields that have no effect on them."""
        _, rendered, unused = self._render(request)
        try:
            return self.prompts.encode(rendered), unused
        except InputError as problem:
            raise ApiError(str(problem), "messages") from None

    def chat(self, request: ChatRequest) -> Job:
        self._check_choices(request, 1)
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs, which is false. Set it to true.", "top_logprobs")
        job, most = Job.of(request), request.most_tokens
        toolbox, rendered, job.unused = self._render(request, job.compressed)
        tokens, job.toolbox = self._tokens(rendered, "messages"), toolbox
        may_reason = may_reason_first(rendered, _chat_options(request), is_limited=most is not None)
        job.grammars = self._grammars(request, toolbox, rendered, may_reason=may_reason)
        new_parser = partial(self._new_parser, rendered, toolbox)
        logprobs = request.top_logprobs if request.logprobs else None
        ends, continues = self.prompts.end_tokens(chat=True), request.continue_final_message
        self._add_choices(job, request, tokens, ends, most, logprobs, new_parser, continues=continues)
        return job

    def _new_parser(self, rendered: Rendered, toolbox: Toolbox, reply: ReplyText) -> ReplyParser:
        calls = toolbox.new_call_parser if toolbox.form else None, None if toolbox.several_calls else 1
        if rendered.channel is not None:
            return HarmonyParser(reply, rendered.channel, *calls)
        template = self.prompts.template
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
        self, request: ChatRequest, outcomes: list[Outcome] | None = None
    ) -> tuple[Toolbox, Rendered, list[str]]:
        """Return the request's tools, its prompt, and its fields that have no effect.

        Given `outcomes`, long messages may be compressed, and what became of each is added to that list.
        """
        toolbox, options = Toolbox(request, self._tool_template, self.name), _chat_options(request)
        is_constrained = toolbox.must_call or request.wanted_schema() is not None
        at_once = is_constrained and request.most_tokens is not None
        messages: Messages = [message.for_template(number) for number, message in enumerate(request.messages)]

        def render(shown: Messages) -> Rendered:
            shown = self._tool_template.adapt([*map(dict, shown)], toolbox.shown) if self._tool_template else shown
            return self.prompts.render(shown, toolbox.shown, options, answers_at_once=at_once)

        try:
            if self.compressor and outcomes is not None:
                messages, outcomes[:] = self.compressor.compress(messages, render, self._cached)
            rendered = render(messages)
        except InputError as problem:
            raise _refusal(problem, "messages") from None
        return toolbox, rendered, [*request.unknown, *rendered.unused, *toolbox.unused, *_dropped(request, rendered)]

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
            reasoning=self.prompts.template.reasoning if self.prompts.template and may_reason else None,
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
        most = min(MOST_CHOICES, self.settings.max_streams + self.settings.max_queue)
        if not 0 < prompts * request.n <= most:
            message = (
                f"{prompts} prompts with n of {request.n} make {prompts * request.n} choices; ask for 1 to {most}."
            )
            raise ApiError(message, "n" if request.n > 1 else "prompt")

    def _tokens(self, prompt: object, param: str) -> list[int]:
        context = self.source.plan.context
        try:
            if not isinstance(prompt, str | Rendered | InfillPrompt):
                tokens = self.prompts.checked_ids(prompt)  # type: ignore[arg-type]
            else:
                tokens = self.prompts.encode(prompt, context)
            tokens = self.prompts.with_room(tokens, context)
            if len(tokens) >= self.context:
                raise ContextError(
                    f"The prompt has {len(tokens)} tokens, which leaves no room for a reply in the {self.context} "
                    "that the server's --cache-memory holds. Shorten it."
                )
        except InputError as problem:
            raise _refusal(problem, param) from None
        return tokens

    def _bias(self, request: Request) -> dict[int, float]:
        size = self.source.plan.vocabulary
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
        ends: frozenset[int],
        most: int | None,
        logprobs: int | None,
        new_parser: Callable[[ReplyText], ReplyParser],
        *,
        continues: bool,
    ) -> None:
        """Add a generation for each choice. One that `continues` the prompt's text keeps any leading space."""
        ends = frozenset[int]() if request.ignore_eos and not job.grammars else ends
        if logprobs is not None:
            self.vocabulary.load()
        settings: dict[str, Any] = {"temperature": 1.0} | self.declared_sampling
        settings |= request.model_dump(include={*DECLARABLE}, exclude_none=True)
        settings |= {"top_k": max(0, settings.get("top_k", 0)), "top_p": max(settings.get("top_p", 1), 1e-9)}
        settings |= {"presence_penalty": request.presence_penalty, "frequency_penalty": request.frequency_penalty}
        settings |= {"logit_bias": self._suppression | self._bias(request)}
        room = self.context - len(tokens)
        for choice in range(request.n):
            seed = None if request.seed is None else request.seed % 2**64 + (choice << 64)
            job.stops.append(NamingStops(request.stop))
            reply = ReplyText(self.prompts.tokenizer, tokens if continues else [], ends, job.stops[-1])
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
