"""Serve Ollama's chat and generate routes."""

import time
from typing import Any, Literal, TypeVar

from pydantic import Field

from taut.errors import InputError
from taut.lm.generate.generation import Event
from taut.lm.server.apis.exchange import Exchange, Writer
from taut.lm.server.apis.models import timestamp
from taut.lm.server.apis.openai_completions import listed_logprobs
from taut.lm.server.apis.options import SAMPLING, text_request, translated_options
from taut.lm.server.bodies import Json, List, OpenPart, without_nulls
from taut.lm.server.catalog import Listing
from taut.lm.server.errors import ApiError
from taut.lm.server.job import Job
from taut.lm.server.pool import Pool
from taut.lm.server.requests import MOST_MESSAGES, MOST_TOOLS, ChatRequest, Request
from taut.lm.server.service import Service
from taut.lm.server.settings import read_duration
from taut.lm.server.toolbox import new_call_id

_OPTIONS = SAMPLING | {"max_tokens": "num_predict"}
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # These are Ollama's.
_Request = TypeVar("_Request", bound=Request)
_PLAIN_TEMPLATE = "{{.Prompt}}"  # Without its spaces, this template means the same as `raw`.


def error_body(error: ApiError) -> Json:
    return {"error": error.with_param}


class _Body(OpenPart):
    model: str | None = None
    options: Json = Field(default_factory=dict)
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    keep_alive: float | str | None = None
    logprobs: bool = False
    images: List[Any] | None = None  # One that is not empty has been refused already.
    # The translated request validates these.
    stream: Any = True
    top_logprobs: Any = 0

    @property
    def effort(self) -> str | None:
        return ("medium" if self.think else "none") if isinstance(self.think, bool) else self.think


class _Called(OpenPart):
    name: str
    arguments: Json = Field(default_factory=dict)
    index: int = 0


class _ToolCall(OpenPart):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called


class _Message(OpenPart):
    role: str
    content: str = ""
    thinking: str = ""
    images: List[Any] | None = None
    tool_calls: List[_ToolCall] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""

    def translated(self) -> Json:
        if self.role == "thinking":  # Continue sends a reply's reasoning as a message of its own.
            return {"role": "assistant", "content": "", "reasoning_content": self.content}
        given = {"reasoning_content": self.thinking, "name": self.tool_name, "tool_call_id": self.tool_call_id}
        calls = [call.model_dump(include={"id": True, "function": {"name", "arguments"}}) for call in self.tool_calls]
        optional = {key: value for key, value in (given | {"tool_calls": calls}).items() if value}
        return {"role": self.role.lower(), "content": self.content} | optional


class _Tool(OpenPart):
    type: str = "function"
    function: Json

    def translated(self) -> Json:
        """Ollama's Go client writes a null for each part of a schema that is not there."""
        parameters = self.function.get("parameters")
        schema = {"parameters": without_nulls(parameters)} if isinstance(parameters, dict) else {}
        return {"type": self.type or "function", "function": self.function | schema}


class _ChatBody(_Body):
    messages: List[_Message] = Field(default_factory=list, max_length=MOST_MESSAGES)
    tools: List[_Tool] = Field(default_factory=list, max_length=MOST_TOOLS)


class _GenerateBody(_Body):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    context: List[int] = Field(default_factory=list)


class _Generating(Exchange):
    """A request with nothing to answer only loads its model, or unloads it if `keep_alive` is 0."""

    _is_chat: bool

    def _read_shared(self, body: _Body, *, is_empty: bool) -> Json:
        """Return the part of the translated request that both routes have."""
        self._started, self._is_empty = time.monotonic(), is_empty
        self.model, self.unused = body.model, body.undeclared()
        try:
            self.keep_alive = None if body.keep_alive is None else read_duration("keep_alive", body.keep_alive)
        except InputError as problem:
            raise ApiError(str(problem), "keep_alive") from None
        self.unused += [f"options.{name}" for name in without_nulls(body.options) if name not in _OPTIONS.values()]
        self.spellings = {own: f"options.{name}" for own, name in _OPTIONS.items()}
        self.spellings |= {"response_format": "format", "reasoning_effort": "think"}
        shared = translated_options(body.options, _OPTIONS)
        if shared["max_tokens"] == 0:  # To Ollama this is no limit, though to llama.cpp it is no tokens.
            shared["max_tokens"] = None
        if body.format != "":
            shared["response_format"] = {
                "type": "json_object",
                "schema": None if body.format == "json" else body.format,
            }
        return shared | {"stream": body.stream}

    def answer_unloaded(self, pool: Pool, listing: Listing) -> Json | None:
        if not (self._is_empty and self.keep_alive == 0):
            return None
        pool.dismiss(listing)
        return self.chunk(listing.name, Event()) | {"done": True, "done_reason": "unload"}

    def prepare(self, service: Service) -> tuple[Job, Writer] | Json:
        if self._is_empty:
            return self.chunk(service.name, Event()) | {"done": True, "done_reason": "load"}
        job = self._job(service)
        return job, _LineWriter(job, service, self)

    def _job(self, service: Service) -> Job:
        raise NotImplementedError

    def chunk(self, model: str, event: Event, first_call: int = 0) -> Json:
        parts = event.parts
        head = {"model": self.model or model, "created_at": timestamp(time.time())}
        thinking = {"thinking": parts.reasoning} if parts.reasoning else {}
        if not self._is_chat:
            return head | {"response": parts.content} | thinking | {"done": False}
        calls = [
            {"id": f"call_{new_call_id()}", "function": {"index": index, "name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(parts.calls, first_call)
        ]
        message = {"role": "assistant", "content": parts.content} | thinking | ({"tool_calls": calls} if calls else {})
        return head | {"message": message, "done": False}

    def totals(self, job: Job) -> Json:
        """Clients divide by these durations, which are in nanoseconds, so none is 0."""
        seconds = {"total": time.monotonic() - self._started, "load": self.load_seconds}
        seconds |= {"prompt_eval": job.prefill_seconds, "eval": job.decode_seconds}
        durations = {f"{name}_duration": max(1, round(1e9 * value)) for name, value in seconds.items()}
        return durations | {"prompt_eval_count": job.prompt_tokens, "eval_count": job.generated_tokens}


def _chat_request(body: _Body, shared: Json, messages: list[Json], **more: object) -> ChatRequest:
    scoring = {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
    return ChatRequest.checked(shared | scoring | {"messages": messages, "reasoning_effort": body.effort} | more)


def _with_defaults(request: _Request, service: Service) -> _Request:
    """Sample as Ollama would, unless the model has settings of its own."""
    defaults = {} if service.declared_sampling else _DEFAULTS
    return request.model_copy(
        update={name: value for name, value in defaults.items() if getattr(request, name) is None}
    )


class Chat(_Generating):
    _is_chat = True

    def read(self, values: Json) -> None:
        body = _ChatBody.checked(values)
        shared = self._read_shared(body, is_empty=not body.messages)
        if messages := self._messages(body):
            continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
            tools = [tool.translated() for tool in body.tools]
            self._request = _chat_request(body, shared, messages, tools=tools, continue_final_message=continues)

    def _messages(self, body: _ChatBody) -> list[Json]:
        """Translate the messages, and join each reply to any message that holds only its reasoning."""
        messages: list[Json] = []
        for number, given in enumerate(body.messages):
            message = given.translated()
            if number and body.messages[number - 1].role == "thinking" and message["role"] == "assistant":
                message["reasoning_content"] = messages.pop()["reasoning_content"] + message.get(
                    "reasoning_content", ""
                )
            self.spellings[f"messages[{len(messages)}]"] = f"messages[{number}]"
            messages.append(message)
        return messages

    def _job(self, service: Service) -> Job:
        return service.chat(_with_defaults(self._request, service))


class Generate(_Generating):
    _is_chat = False

    def read(self, values: Json) -> None:
        body = self._body = _GenerateBody.checked(values)
        if body.template.replace(" ", "") not in ("", _PLAIN_TEMPLATE):
            message = "template is a Go template, which taut does not run. Write the whole prompt, and set raw."
            raise ApiError(message, "template")
        if body.context:
            raise ApiError("context is not supported. Send the conversation's messages to /api/chat.", "context")
        shared = self._read_shared(body, is_empty=not (body.prompt or body.suffix))
        messages = [{"role": "system", "content": body.system}] if body.system else []
        self.spellings |= {"messages": "prompt"} | ({"messages[0].content": "system"} if body.system else {})
        self._chat = _chat_request(body, shared, [*messages, {"role": "user", "content": body.prompt}])
        scored = self._chat.top_logprobs if body.logprobs else None
        self._text = text_request(shared | {"prompt": body.prompt, "suffix": body.suffix, "logprobs": scored})

    def _job(self, service: Service) -> Job:
        body = self._body
        if service.prompts.template and not (body.raw or body.template or body.suffix):
            return service.chat(_with_defaults(self._chat, service))
        self.unused += [name for name in ("system", "think") if getattr(body, name)]
        self.unused += ["top_logprobs"] if body.top_logprobs and not body.logprobs else []
        return service.complete(_with_defaults(self._text, service))


class _LineWriter(Writer):
    content_type = "application/x-ndjson"

    def __init__(self, job: Job, service: Service, exchange: _Generating) -> None:
        self._job, self._service, self._exchange, self._calls = job, service, exchange, 0

    def whole(self, events: dict[int, Event]) -> Json:
        return self._chunk(events[0]) | self._ending(events[0])

    def chunks(self, index: int, event: Event) -> list[Json]:
        """As in Ollama, the last line of a stream has no text."""
        chunks = [self._chunk(event)] if event.parts or event.scored else []
        return chunks + ([self._chunk(Event()) | self._ending(event)] if event.finish else [])

    def failure(self, error: ApiError) -> Json:
        return error_body(error)

    def frame(self, chunk: Json, encoded: bytes) -> bytes:
        return encoded + b"\n"

    def _chunk(self, event: Event) -> Json:
        chunk = self._exchange.chunk(self._service.name, event, self._calls)
        self._calls += len(event.parts.calls)
        return chunk | ({"logprobs": listed_logprobs(self._service.vocabulary, event.scored)} if event.scored else {})

    def _ending(self, event: Event) -> Json:
        return {"done": True, "done_reason": event.finish} | self._exchange.totals(self._job)
