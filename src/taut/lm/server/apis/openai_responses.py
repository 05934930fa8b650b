"""Serve OpenAI's Responses API: read its requests here, and write its responses in response_writer.py."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from taut.lm.server.apis.conversation import Conversation
from taut.lm.server.apis.exchange import Exchange, Writer
from taut.lm.server.apis.response_store import ResponseStore
from taut.lm.server.apis.response_writer import ResponseWriter
from taut.lm.server.bodies import Json, List, OpenPart
from taut.lm.server.errors import ApiError
from taut.lm.server.job import Job
from taut.lm.server.requests import MOST_MESSAGES, MOST_TOOLS, ChatRequest, read_arguments
from taut.lm.server.service import Service

_OWN_TOOLS = ("function", "custom")  # The other types are tools that OpenAI runs or defines.
_STATEFUL = ("background", "conversation", "prompt")  # These need what only OpenAI's servers keep.


class _Text(OpenPart):
    type: Literal["input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text"]
    text: str = ""
    refusal: str = ""
    # A client sends these back as it got them.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


_Texts = str | List[Annotated[_Text, Field(discriminator="type")]]


def _joined(texts: str | list[_Text]) -> str:
    return texts if isinstance(texts, str) else "\n".join(part.text or part.refusal for part in texts)


class _Item(OpenPart):
    id: str | None = None
    status: str | None = None


class _Message(_Item):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: _Texts


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: _Texts = ""
    summary: _Texts = ""


class _Call(_Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class _CallOutput(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Texts


class _Reference(OpenPart):
    type: Literal["item_reference"]
    id: str


def _with_type(item: object) -> object:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
    return item


_AnyItem = Annotated[
    _Message | _Reasoning | _Call | _CallOutput | _Reference, Field(discriminator="type"), BeforeValidator(_with_type)
]


class _Items(OpenPart):
    input: str | Annotated[List[_AnyItem], Field(max_length=MOST_MESSAGES)] = Field(default_factory=list)


class _Tool(OpenPart):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: List["_Tool"] = Field(default_factory=list, max_length=MOST_TOOLS)  # A namespace has these.

    def translated(self, namespace: str | None = None) -> Json:
        own = {"name": _full_name(namespace, self.name), "description": self.description}
        if self.type == "function":
            return {"type": "function", "function": own | {"parameters": self.parameters, "strict": self.strict}}
        has_grammar = (self.format or {}).get("type") == "grammar"
        return {"type": "custom", "custom": own | {"format": {"grammar": self.format} if has_grammar else None}}


def _full_name(namespace: str | None, name: str | None) -> str | None:
    return f"{namespace}.{name}" if namespace and name else name


class _ToolChoice(OpenPart):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    mode: str = "auto"
    tools: List[_Tool] = Field(default_factory=list, max_length=MOST_TOOLS)

    def translated(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.translated() for tool in self.tools if tool.type in _OWN_TOOLS]}
        return {"type": self.type, self.type: allowed if self.type == "allowed_tools" else {"name": self.name}}


class _Format(OpenPart):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    strict: bool | None = None  # A schema is always enforced.
    schema_: Json | None = Field(default=None, alias="schema")


class _TextSettings(OpenPart):
    format: _Format = _Format()


class _ReasoningSettings(OpenPart):
    effort: str | None = None


class _Body(_Items):
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = Field(default_factory=dict)
    tools: List[_Tool] = Field(default_factory=list, max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice = "auto"
    text: _TextSettings = _TextSettings()
    reasoning: _ReasoningSettings = _ReasoningSettings()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: List[str] = Field(default_factory=list)
    # The translated request validates these.
    max_output_tokens: Any = None
    parallel_tool_calls: Any = True
    stream: Any = None
    temperature: Any = None
    top_p: Any = None


def _add(conversation: Conversation, item: object, origin: str) -> None:
    match item:
        case _Message():
            conversation.add_text(item.role, _joined(item.content), origin)
        case _Reasoning():
            conversation.add_reasoning(_joined(item.content or item.summary), origin)
        case _Call():
            is_custom = item.type == "custom_tool_call"
            arguments = {"input": item.input} if is_custom else read_arguments(item.arguments, origin)
            conversation.add_call(item.call_id, _full_name(item.namespace, item.name) or "", arguments, origin)
        case _CallOutput():
            conversation.add_result(item.call_id, _joined(item.output), origin)


class Responses(Exchange):
    def __init__(self, store: ResponseStore) -> None:
        super().__init__()
        self._store = store
        self._namespaces: dict[str, str] = {}  # Maps the full name of a tool in a namespace to that namespace.

    def read(self, values: Json) -> None:
        for name in filter(values.get, _STATEFUL):
            raise ApiError(f"{name} is not supported. Leave it out, and use previous_response_id or input.", name)
        body = self._body = _Body.checked(values)
        self.model, self.unused = body.model, body.undeclared()
        self.unused += ["truncation"] * (body.truncation == "auto") + ["include"] * bool(body.include)
        self._echoed = {"tools": values.get("tools") or [], "tool_choice": values.get("tool_choice") or "auto"}
        conversation, wanted = self._conversation(body, values.get("input")), body.text.format
        if wanted.type == "json_schema" and wanted.schema_ is None:
            raise ApiError("text.format.schema is missing, and that type needs it. Add it.", "text.format.schema")
        translated = {name: getattr(body, name) for name in ("parallel_tool_calls", "stream", "temperature", "top_p")}
        translated |= {
            "messages": conversation.messages,
            "max_tokens": body.max_output_tokens,
            "tools": self._tools(body),
            "tool_choice": body.tool_choice if isinstance(body.tool_choice, str) else body.tool_choice.translated(),
            "reasoning_effort": body.reasoning.effort,
            "response_format": {"type": wanted.type, "schema": wanted.schema_},
        }
        self.spellings |= {f"tool_choice.{kind}": "tool_choice" for kind in (*_OWN_TOOLS, "allowed_tools")}
        self.spellings |= conversation.spellings() | {
            "messages": "input",
            "max_tokens": "max_output_tokens",
            "reasoning_effort": "reasoning.effort",
            "response_format": "text.format",
        }
        self._request = ChatRequest.checked(translated)

    def _conversation(self, body: _Body, given: Any) -> Conversation:
        """Gather the earlier responses' items and the new ones, and keep them all in `_items` for the next response."""
        earlier = self._store.items_of(body.previous_response_id) if body.previous_response_id else []
        if isinstance(body.input, str):
            new, origins = [{"role": "user", "content": body.input}], ["input"]
        else:
            origins = [f"input[{number}]" for number in range(len(body.input))]
            new = self._resolved(body.input, given or [], origins)
        self._items, conversation = earlier + new, Conversation()
        if body.instructions:
            conversation.add_text("system", body.instructions, "instructions")
        origins = ["previous_response_id"] * len(earlier) + origins
        for item, origin in zip(_Items.checked({"input": self._items}).input, origins, strict=True):
            _add(conversation, item, origin)
        if not conversation.messages:
            raise ApiError("input is missing or empty. Give a text, or a list of items.", "input")
        return conversation

    def _resolved(self, items: Sequence[object], given: list[Json], origins: list[str]) -> list[Json]:
        """Return the items as the client gave them, but with each reference replaced by the stored item."""
        wanted: dict[str, str] = {}
        for item, origin in zip(items, origins, strict=True):
            # Repeated references would let a small request grow without limit.
            if isinstance(item, _Reference) and wanted.setdefault(item.id, origin) != origin:
                raise ApiError(f"{origin} refers to the same item as {wanted[item.id]}. Leave it out.", origin)
        stored = self._store.items(wanted)
        return [
            stored[own.id] if isinstance(own, _Reference) else plain for own, plain in zip(items, given, strict=True)
        ]

    def _tools(self, body: _Body) -> list[Json]:
        tools: list[Json] = []
        for number, outer in enumerate(body.tools):
            namespace = outer.name if outer.type == "namespace" else None
            self.unused += [f"tools[{number}].description"] if namespace and outer.description else []
            for inner, tool in enumerate(outer.tools if namespace else [outer]):
                place = f"tools[{number}]" + f".tools[{inner}]" * bool(namespace)
                if tool.type not in _OWN_TOOLS:
                    self.unused.append(place)
                    continue
                self.spellings[f"tools[{len(tools)}].{tool.type}"] = place
                self._namespaces |= {f"{namespace}.{tool.name}": namespace} if namespace else {}
                tools.append(tool.translated(namespace))
        return tools

    def prepare(self, service: Service) -> tuple[Job, Writer] | Json:
        job, body = service.chat(self._request), self._body
        echoed = {"instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "reasoning"}
        settings = body.model_dump(include=echoed | {"parallel_tool_calls", "temperature", "top_p"}) | self._echoed
        settings |= {"model": service.name, "text": body.text.model_dump(by_alias=True, exclude_none=True)}
        history = json.dumps(self._items).encode() if body.store else None

        def keep(response: Json) -> None:
            if history is not None:
                self._store.add(response, history)

        return job, ResponseWriter(job, settings, self._namespaces, keep)


class InputTokens(Responses):
    def prepare(self, service: Service) -> Json:
        return {"object": "response.input_tokens", "input_tokens": len(self.prompt_of(service, self._request))}
