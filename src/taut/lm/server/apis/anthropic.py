"""Serve Anthropic's Messages API."""

import json
import secrets
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from taut.lm.generate.generation import Event
from taut.lm.server.apis.conversation import Conversation
from taut.lm.server.apis.exchange import Exchange, Writer
from taut.lm.server.bodies import Json, List, OpenPart
from taut.lm.server.errors import ApiError
from taut.lm.server.job import Job
from taut.lm.server.requests import MOST_MESSAGES, MOST_TOOLS, ChatRequest
from taut.lm.server.service import Service
from taut.lm.server.toolbox import new_call_id

_KINDS = {404: "not_found_error", 408: "timeout_error", 413: "request_too_large", 503: "overloaded_error"}
# Claude Code starts its system prompt with such a block. It differs between requests, and would spoil the prefix cache.
_BILLING = "x-anthropic-billing-header:"
_SIGNATURE = "taut"  # Clients send a thinking block back only if it has a signature, which taut has no need to check.


def error_body(error: ApiError) -> Json:
    kind = _KINDS.get(error.status) or ("api_error" if error.status >= 500 else error.kind)
    # These are the words by which Anthropic's clients know that they must shorten a conversation.
    message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else error.with_param
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": message} | details}


class _Text(OpenPart):
    type: Literal["text"]
    text: str


class _ToolReference(OpenPart):
    """A search for tools found this one. The model has been shown every tool, so the name is enough."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


class _Thinking(OpenPart):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class _RedactedThinking(OpenPart):
    type: Literal["redacted_thinking"]  # Only Anthropic can read its data.


class _ToolUse(OpenPart):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(OpenPart):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | List[Annotated[_Text | _ToolReference, Field(discriminator="type")]] = ""
    is_error: bool = False

    @property
    def text(self) -> str:
        said = self.content if isinstance(self.content, str) else "\n\n".join(block.text for block in self.content)
        return "Error: " * self.is_error + said


_Block = Annotated[_Text | _Thinking | _RedactedThinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(OpenPart):
    role: Literal["user", "assistant", "system"]
    content: str | List[_Block]

    def add_to(self, conversation: Conversation, origin: str) -> None:
        if isinstance(self.content, str):
            return conversation.add_text(self.role, self.content, origin)
        for number, block in enumerate(self.content):
            place = f"{origin}.content[{number}]"
            match block:
                case _Text():
                    conversation.add_text(self.role, block.text, place)
                case _Thinking():
                    conversation.add_reasoning(block.thinking, place)
                case _ToolUse():
                    conversation.add_call(block.id, block.name, block.input, place)
                case _ToolResult():
                    conversation.add_result(block.tool_use_id, block.text, place)


class _Tool(OpenPart):
    type: str = "custom"  # The other types are tools that Anthropic runs or defines.
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ToolChoice(OpenPart):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def translated(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _ThinkingSettings(OpenPart):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _Format(OpenPart):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _OutputSettings(OpenPart):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class _Body(OpenPart):
    model: str | None = None
    messages: List[_Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: str | List[Annotated[_Text, Field(discriminator="type")]] = ""
    tools: List[_Tool] = Field(default_factory=list, max_length=MOST_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingSettings | None = None
    output_config: _OutputSettings = _OutputSettings()
    output_format: _Format | None = None  # This is the earlier spelling of output_config.format.
    # The translated request validates these.
    max_tokens: Any = None
    stop_sequences: Any = None
    stream: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None


class Messages(Exchange):
    def read(self, values: Json) -> None:
        if values.get("thread"):  # On this code, Anthropic's tool runner sends whole conversations from then on.
            message = "thread is not supported, since the server keeps no threads. Send the whole conversation."
            raise ApiError(message, "thread", code="thread_unsupported_request")
        body = _Body.checked(values)
        self.model, self.unused = body.model, body.undeclared()
        conversation, wanted = self._conversation(body), body.output_config.format or body.output_format
        last, thinks = conversation.messages[-1:], body.thinking and body.thinking.type != "disabled"
        self.unused += ["output_config.effort"] if body.output_config.effort and not thinks else []
        translated = {name: getattr(body, name) for name in ("max_tokens", "stream", "temperature", "top_k", "top_p")}
        translated |= {
            "messages": conversation.messages,
            "continue_final_message": any(own["role"] == "assistant" and "tool_calls" not in own for own in last),
            "stop": body.stop_sequences,
            "tools": self._tools(body),
            "tool_choice": body.tool_choice.translated(),
            "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": (body.output_config.effort or "medium") if thinks else "none",
            "response_format": wanted and {"type": "json_schema", "schema": wanted.schema_},
        }
        self.spellings |= conversation.spellings() | {
            "stop": "stop_sequences",
            "tool_choice.function": "tool_choice",
            "reasoning_effort": "thinking" if body.thinking else "",
            "response_format": "output_config.format" if body.output_config.format else "output_format",
        }
        self._request = ChatRequest.checked(translated)

    def _conversation(self, body: _Body) -> Conversation:
        conversation = Conversation()
        for number, text in enumerate([body.system] if isinstance(body.system, str) else [b.text for b in body.system]):
            if text.startswith(_BILLING) and "\n" not in text.strip():
                self.unused.append(f"system[{number}]")
            elif text:
                conversation.add_text("system", text, "system")
        for number, message in enumerate(body.messages):
            message.add_to(conversation, f"messages[{number}]")
        return conversation

    def _tools(self, body: _Body) -> list[Json]:
        tools: list[Json] = []
        for number, tool in enumerate(body.tools):
            if tool.type != "custom":
                self.unused.append(f"tools[{number}]")
                continue
            self.spellings[f"tools[{len(tools)}].function"] = f"tools[{number}]"
            function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            tools.append({"type": "function", "function": function | {"strict": tool.strict}})
        return tools

    def prepare(self, service: Service) -> tuple[Job, Writer] | Json:
        job = service.chat(self._request)
        return job, _MessageWriter(job, service.name, self._request.max_tokens)


class CountTokens(Messages):
    def prepare(self, service: Service) -> Json:
        return {"input_tokens": len(self.prompt_of(service, self._request))}


class _MessageWriter(Writer):
    names_events = True
    ping: ClassVar[Json] = {"type": "ping"}

    def __init__(self, job: Job, model: str, max_tokens: int | None) -> None:
        self._job, self._max_tokens = job, max_tokens
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._index, self._open_type = -1, ""  # These describe the latest block of the stream.
        self._has_called = False

    def whole(self, events: dict[int, Event]) -> Json:
        return self._head | {"content": self._blocks(events[0])} | self._ending(events[0]) | {"usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        usage = {"input_tokens": self._job.prompt_tokens, "output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def chunks(self, index: int, event: Event) -> list[Json]:
        chunks = [chunk for block in self._blocks(event) for chunk in self._streamed(block)]
        if event.finish:
            ending = {"type": "message_delta", "delta": self._ending(event), "usage": self._usage()}
            chunks += [*self._close(), ending, {"type": "message_stop"}]
        return chunks

    def failure(self, error: ApiError) -> Json:
        return error_body(error)

    def _blocks(self, event: Event) -> list[Json]:
        parts, blocks = event.parts, list[Json]()
        blocks += [{"type": "thinking", "thinking": parts.reasoning, "signature": _SIGNATURE}] * bool(parts.reasoning)
        blocks += [{"type": "text", "text": parts.content}] * bool(parts.content)
        for name, arguments in parts.calls:
            blocks.append({"type": "tool_use", "id": f"toolu_{new_call_id()}", "name": name, "input": arguments})
        self._has_called |= bool(parts.calls)
        return blocks

    def _streamed(self, block: Json) -> list[Json]:
        """Return the chunks that add this block, or add its text to the open block of the same type."""
        kind, chunks = block["type"], list[Json]()
        empty: Json
        if kind == "tool_use":
            text = json.dumps(block["input"], ensure_ascii=False)
            empty, delta = block | {"input": {}}, {"type": "input_json_delta", "partial_json": text}
        else:
            empty, delta = {**dict.fromkeys(block, ""), "type": kind}, {"type": f"{kind}_delta", kind: block[kind]}
        if kind != self._open_type or kind == "tool_use":
            chunks += self._close()
            self._index, self._open_type = self._index + 1, kind
            chunks.append({"type": "content_block_start", "index": self._index, "content_block": empty})
        return [*chunks, self._delta(delta)]

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> list[Json]:
        signing = [self._delta({"type": "signature_delta", "signature": _SIGNATURE})] * (self._open_type == "thinking")
        return [*signing, {"type": "content_block_stop", "index": self._index}] if self._open_type else []

    def _ending(self, event: Event) -> Json:
        job, matched = self._job, self._job.stops[0].matched
        if job.is_cut_short(0, event):
            reason = "max_tokens" if job.generated_tokens == self._max_tokens else "model_context_window_exceeded"
        else:
            reason = "tool_use" if self._has_called else "stop_sequence" if matched else "end_turn"
        return {"stop_reason": reason, "stop_sequence": matched if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        """Anthropic counts the tokens that were cached apart from the others."""
        job = self._job
        cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": job.cached_tokens}
        return {"input_tokens": job.prompt_tokens - job.cached_tokens, "output_tokens": job.generated_tokens} | cache
