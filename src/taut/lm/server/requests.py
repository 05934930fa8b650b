"""Define the requests that a model serves: OpenAI's two kinds of completion, to which other APIs translate."""

from itertools import islice
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, StringConstraints

from taut.lm.server.bodies import MOST_NAMED, Json, List, Part, without_nulls
from taut.lm.server.errors import ApiError
from taut.lm.text.reasoning import EFFORTS, FIELDS

MOST_CHOICES = 64
MOST_MESSAGES = 20_000
MOST_TOOLS = 128
_MOST_BIASES = 1024
_ANY_JSON = pydantic.TypeAdapter[Any](Any)
Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class StreamOptions(Part):
    include_usage: bool | None = None


class JsonSchema(Part):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp's clients put it here.

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.schema_ is not None and self.type != "text" and not (self.type == "json_schema" and self.json_schema):
            return self.schema_
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not self.json_schema:
            raise ApiError("response_format.json_schema is missing, and that type needs it. Add it.", "response_format")
        return self.json_schema.schema_


class Request(Part):
    """A sampling setting of None leaves the choice to the model's generation_config.json."""

    model_config = pydantic.ConfigDict(extra="allow")
    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stop | Annotated[List[Stop], Field(max_length=32)] | None = None
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    # These fields are not in OpenAI's API.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=1e-3, le=1e3)
    ignore_eos: bool = False

    @property
    def unknown(self) -> list[str]:
        return [*islice(self.model_extra or (), MOST_NAMED)]

    def wanted_schema(self) -> dict[str, Any] | None:
        return self.response_format.wanted_schema() if self.response_format else None

    @classmethod
    def checked(cls, values: Json) -> Self:
        bias = values.get("logit_bias")
        if isinstance(bias, dict) and len(bias) > _MOST_BIASES:
            raise ApiError(f"logit_bias has {len(bias):,} entries; give at most {_MOST_BIASES:,}.", "logit_bias")
        return super().checked(values)


class CompletionRequest(Request):
    prompt: str | List[int] | List[str] | Annotated[List[List[int]], Field(max_length=MOST_CHOICES)]
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""


_Name = Annotated[str, StringConstraints(pattern=r"^[\w.-]{1,128}$")]


class Function(Part):
    model_config = pydantic.ConfigDict(extra="allow")
    name: _Name
    description: str | None = None  # Templates show the fields in this order.
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomTool(Part):
    name: _Name
    description: str | None = None
    format: dict[str, Any] | None = None


class _FunctionOrCustom(Part):
    @pydantic.model_validator(mode="after")
    def _check_body(self) -> Self:
        kind = self.type  # type: ignore[attr-defined]
        if getattr(self, kind) is None:
            raise ValueError(f"Its type is {kind}, so it needs a field of that name")
        return self


class Tool(_FunctionOrCustom):
    type: Literal["function", "custom"]
    function: Function | None = None
    custom: CustomTool | None = None

    @property
    def name(self) -> str:
        return str(getattr(self, self.type).name)

    @property
    def is_strict(self) -> bool:
        return bool(self.function and self.function.strict)

    def as_function(self) -> dict[str, Any]:
        """Return the tool as a function, which is all that templates know. A custom tool takes one string."""
        if self.type == "function" or not self.custom:
            return self.model_dump(exclude_none=True)
        description = "The tool's input."
        match self.custom.format:
            case {"grammar": {"definition": str(definition), "syntax": str(syntax)}}:
                description += f" It must follow this {syntax} grammar:\n{definition}"
        properties = {"input": {"type": "string", "description": description}}
        parameters = {"type": "object", "properties": properties, "required": ["input"], "additionalProperties": False}
        function = {"name": self.name, "description": self.custom.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


class _Allowed(Part):
    mode: Literal["auto", "required"]
    tools: List[Tool] = Field(max_length=MOST_TOOLS)


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class Called(Part):
    name: str
    arguments: str | dict[str, Any]


class CustomCalled(Part):
    name: str
    input: str


def read_arguments(text: str, param: str) -> Any:
    try:
        return _ANY_JSON.validate_json(text or "{}")
    except pydantic.ValidationError:
        raise ApiError(f"{param} has the arguments {text!r:.60}; give JSON.", param) from None


class ToolCall(_FunctionOrCustom):
    id: str | None = None
    type: Literal["function", "custom"] = "function"
    function: Called | None = None
    custom: CustomCalled | None = None

    def for_template(self, param: str) -> dict[str, Any]:
        """Return the call with its arguments as an object, as templates expect."""
        called = getattr(self, self.type)
        arguments = {"input": called.input} if self.type == "custom" else called.arguments
        arguments = read_arguments(arguments, param) if isinstance(arguments, str) else arguments
        call = {"type": "function", "function": {"name": called.name, "arguments": arguments}}
        return call if self.id is None else {"id": self.id} | call


class TextPart(Part):
    type: Literal["text"]
    text: str


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str


class Message(Part):
    model_config = pydantic.ConfigDict(extra="allow")  # A template may read any field.
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[TextPart | RefusalPart] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: List[ToolCall] | None = Field(None, max_length=1024)
    tool_call_id: str | None = None

    def for_template(self, number: int) -> dict[str, Any]:
        """Return the message as templates expect it: with no developer role, and no empty tool_calls."""
        message = without_nulls(self.model_dump(exclude={"content", "tool_calls"}))
        content = self.refusal if self.content is None else self.content
        if content is None and not self.tool_calls and message.keys().isdisjoint(FIELDS):
            raise ApiError(f"messages[{number}].content is missing; give text.", f"messages[{number}].content")
        if isinstance(content, list):
            content = "\n".join(getattr(part, part.type) for part in content)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template(f"messages[{number}].tool_calls") for call in self.tool_calls]
        role = "system" if message.pop("role") == "developer" else self.role
        return {"role": role, "content": content or ""} | message


class ChatRequest(Request):
    messages: List[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: List[Tool] = Field(default_factory=list, max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal[EFFORTS] | None = None  # type: ignore[valid-type]
    # These fields are not in OpenAI's API.
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    documents: List[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # These fields of OpenAI's API are unsupported, and are refused.
    modalities: List[Literal["text"]] | None = None
    audio: None = None
    functions: None = None
    web_search_options: None = None

    @property
    def most_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
