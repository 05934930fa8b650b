"""A loaded model, and the work that a request asks of it."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from taut.errors import InputError
from taut.kernels.choice import choose_device
from taut.lm.cache.settings import open_engine, open_rest
from taut.lm.prompts import ContextError, Prompts
from taut.lm.reply import Detokenizer, ReplyText, StopStrings
from taut.lm.sampling import Sampler, Sampling
from taut.lm.server.drafts import open_draft
from taut.lm.server.errors import ApiError
from taut.lm.server.generation import Generation
from taut.lm.server.grammar import Vocabulary, grammar_for
from taut.lm.server.requests import MOST_CHOICES, ChatRequest, CompletionRequest, Request, Tool
from taut.lm.server.scheduler import Scheduler
from taut.lm.server.settings import ServerSettings
from taut.lm.source import open_source

_MOST_CHARACTERS_A_TOKEN = 64  # On average. A longer text is refused without the time that encoding it would take.
_PROBE = "taut_probe_function"


@dataclass
class Job:
    request: Request
    generations: list[Generation]  # One for each choice.
    functions: list[str] = field(default_factory=list)  # That a reply may call.
    echoes: list[str] = field(default_factory=list)  # What each choice's text starts with.


class Service:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings, device = settings, choose_device(settings.device, settings.threads)
        source = self._source = open_source(settings.model)
        local = Path(os.path.abspath(source.folder)).name.encode(errors="replace").decode()  # noqa: PTH100
        self.name = settings.name or (local if source.is_local else source.name)
        self._prompts = Prompts(source)
        self.vocabulary = Vocabulary(
            self._prompts.tokenizer, source.plan.vocabulary, self._prompts.end_tokens(chat=True)
        )
        self._takes_tools = self._template_takes_tools()
        engine = open_engine(source, device, settings.cache)
        draft = None if settings.draft is None else open_draft(open_source(settings.draft), source, device)
        self.scheduler = Scheduler(engine, draft, open_rest(source, engine, settings.cache), settings)
        self.context = self.scheduler.memory.longest

    def _template_takes_tools(self) -> bool:
        function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        try:
            template, tools = self._prompts.template, [{"type": "function", "function": function}]
            return template is not None and _PROBE in template.render([{"role": "user", "content": "Hi"}], tools)
        except InputError:
            return False

    def complete(self, body: bytes) -> Job:
        request = CompletionRequest.parse(body)
        if request.best_of not in (None, request.n):
            raise ApiError(f"best_of is {request.best_of}, and taut returns every choice it makes. Use n.", "best_of")
        given = request.prompt
        prompts = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
        self._check_choices(request, len(prompts))
        job = Job(request, [])
        for prompt in prompts:
            tokens = self._tokens(prompt, "prompt")
            shown = (
                (prompt if isinstance(prompt, str) else self._prompts.tokenizer.decode(tokens)) if request.echo else ""
            )
            for generation in self._generations(request, tokens, request.max_tokens, request.logprobs, []):
                job.generations.append(generation)
                job.echoes.append(shown)
        return job

    def chat(self, body: bytes) -> Job:
        request = ChatRequest.parse(body)
        self._check_choices(request, 1)
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs, which is false. Set it to true.", "top_logprobs")
        offered = self._offered_tools(request)
        messages = [message.for_template(number) for number, message in enumerate(request.messages)]
        shown = [tool.model_dump(exclude_none=True) for tool in request.tools] if offered else None
        try:
            text = self._prompts.render(messages, shown, request.chat_template_kwargs.enable_thinking)
        except InputError as problem:
            raise ApiError(str(problem), "messages") from None
        most = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
        logprobs = request.top_logprobs if request.logprobs else None
        generations = self._generations(request, self._tokens(text, "messages"), most, logprobs, offered)
        return Job(request, generations, [tool.function.name for tool in offered])

    def _offered_tools(self, request: ChatRequest) -> list[Tool]:
        choice = request.tool_choice
        offered = [] if choice == "none" else request.tools
        if isinstance(choice, Tool):
            offered = [tool for tool in offered if tool.function.name == choice.function.name]
        if not offered and choice not in ("none", "auto"):
            raise ApiError("tool_choice asks for a function that tools does not list. Add it there.", "tool_choice")
        if offered and not self._takes_tools:
            raise ApiError(f"The chat template of {self.name} has no place for tools. Leave them out.", "tools")
        return offered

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
            if not isinstance(prompt, str):
                tokens = self._prompts.checked_ids(prompt)  # type: ignore[arg-type]
            elif len(prompt) > _MOST_CHARACTERS_A_TOKEN * context + 100_000:
                raise ContextError(
                    f"The prompt has {len(prompt)} characters, and the model's context is {context} tokens. Shorten it."
                )
            else:
                tokens = self._prompts.tokenizer.encode(prompt, add_special_tokens=param == "prompt")
            if len(tokens := self._prompts.with_room(tokens, context)) >= self.context:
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

    def _generations(
        self, request: Request, tokens: list[int], most: int | None, logprobs: int | None, tools: list[Tool]
    ) -> list[Generation]:
        is_chat = isinstance(request, ChatRequest)
        must_call = isinstance(request, ChatRequest) and request.tool_choice not in ("none", "auto")
        schema = request.response_format.wanted_schema() if request.response_format and not must_call else None
        functions = [
            (tool.function.name, {"type": "object"} | (tool.function.parameters or {"additionalProperties": False}))
            for tool in tools
        ]
        grammar = grammar_for(schema, functions) if must_call or schema is not None else None
        ends = (
            frozenset[int]()
            if request.ignore_eos and not grammar
            else self._prompts.end_tokens(chat=is_chat or bool(grammar))
        )
        constraint = (
            self.vocabulary.constraint(grammar, "tools" if must_call else "response_format") if grammar else None
        )
        if logprobs is not None:
            self.vocabulary.load()
        room, bias, generations = self.context - len(tokens), self._bias(request), []
        for choice in range(request.n):
            seed = None if request.seed is None else request.seed % 2**64 + (choice << 64)
            sampling = Sampling(
                request.temperature,
                max(0, request.top_k),
                max(request.top_p, 1e-9),
                request.min_p,
                request.repetition_penalty,
                seed,
            )
            detokenizer = Detokenizer(self._prompts.tokenizer, [] if is_chat else tokens)
            generation = Generation(
                tokens,
                room if most is None else min(most, room),
                Sampler(sampling),
                ReplyText(ends, detokenizer, StopStrings(request.stop)),
                constraint=constraint and constraint.copy(),
                top_logprobs=logprobs,
                scores_prompt=isinstance(request, CompletionRequest) and request.echo and logprobs is not None,
                bias=bias,
                presence_penalty=request.presence_penalty,
                frequency_penalty=request.frequency_penalty,
            )
            generations.append(generation)
        return generations
