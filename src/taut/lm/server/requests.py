"""Define and validate the bodies of the two completion routes. A null is the same as no value."""

import json
from itertools import islice
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field, StringConstraints

from taut.lm.server.errors import ApiError
from taut.lm.text.media import MediaError, refuse_attachments, refuse_media
from taut.lm.text.reasoning import EFFORTS, FIELDS

MOST_CHOICES = 64
MOST_MESSAGES = 20_000
_MOST_BIASES = 1024
_ANY_JSON = pydantic.TypeAdapter[Any](Any)
_Item = TypeVar("_Item")
# Validation stops at the first bad item, since an error takes far more memory than the item did.
_List = Annotated[list[_Item], Field(fail_fast=True)]
Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


class StreamOptions(_Part):
    include_usage: bool | None = None


class JsonSchema(_Part):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(_Part):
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


class Request(_Part):
    """A sampling setting of None leaves the choice to the model's generation_config.json."""

    model_config = pydantic.ConfigDict(extra="allow")
    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stop | Annotated[_List[Stop], Field(max_length=16)] | None = None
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

    def wanted_schema(self) -> dict[str, Any] | None:
        return self.response_format.wanted_schema() if self.response_format else None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:  # This parser refuses deep nesting and broken Unicode.
            values = pydantic.TypeAdapter(dict[str, Any]).validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except pydantic.ValidationError as problem:
            raise ApiError(f"The body is not a JSON object: {problem.errors()[0]['msg']}. Correct it.") from None
        _refuse_media(values)
        bias = values.get("logit_bias")
        if isinstance(bias, dict) and len(bias) > _MOST_BIASES:
            raise ApiError(f"logit_bias has {len(bias):,} entries; give at most {_MOST_BIASES:,}.", "logit_bias")
        try:
            return cls.model_validate(_without_nulls(values))
        except pydantic.ValidationError as problem:
            raise _explain(problem, _without_nulls(values)) from None


def _refuse_media(values: dict[str, Any]) -> None:
    try:
        refuse_media(values.get("messages"))
        refuse_attachments(values)
        if isinstance(nested := values.get("multi_modal_data"), dict):
            refuse_attachments(nested, "multi_modal_data.")
    except MediaError as problem:
        raise ApiError(str(problem), problem.place) from None


def _explain(problem: pydantic.ValidationError, values: object) -> ApiError:
    """Explain the first bad field. Of a union's errors, choose the one that got furthest into the value."""

    def path_of(error: Any) -> list[str | int]:
        path, value = [], values
        for step in error["loc"]:
            if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
                path.append(step)
                value = value[step]
        return [*path, error["loc"][-1]] if error["type"] == "missing" else path

    errors = problem.errors()
    own = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
    error = max(own, key=lambda error: (len(path_of(error)), not error["type"].endswith("_type")))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path_of(error)).lstrip(".")[:200]
    if error["type"] == "missing":
        return ApiError(f"{param} is missing, and is needed. Add it.", param)
    shown = "".join(islice(json.JSONEncoder().iterencode(error["input"]), 80))
    return ApiError(f"{param} is {shown:.80}. {error['msg'].removeprefix('Value error, ')}.", param)


class CompletionRequest(Request):
    prompt: str | _List[int] | _List[str] | Annotated[_List[_List[int]], Field(max_length=MOST_CHOICES)]
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""


_Name = Annotated[str, StringConstraints(pattern=r"^[\w.-]{1,128}$")]


class Function(_Part):
    model_config = pydantic.ConfigDict(extra="allow")
    name: _Name
    description: str | None = None  # Templates show the fields in this order.
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomTool(_Part):
    name: _Name
    description: str | None = None
    format: dict[str, Any] | None = None


class _FunctionOrCustom(_Part):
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


class _Allowed(_Part):
    mode: Literal["auto", "required"]
    tools: _List[Tool] = Field(max_length=128)


class AllowedTools(_Part):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class Called(_Part):
    name: str
    arguments: str | dict[str, Any]


class CustomCalled(_Part):
    name: str
    input: str


class ToolCall(_FunctionOrCustom):
    id: str | None = None
    type: Literal["function", "custom"] = "function"
    function: Called | None = None
    custom: CustomCalled | None = None

    def for_template(self, param: str) -> dict[str, Any]:
        """Return the call with its arguments as an object, as templates expect."""
        called = getattr(self, self.type)
        arguments = {"input": called.input} if self.type == "custom" else called.arguments
        if isinstance(arguments, str):
            try:
                arguments = _ANY_JSON.validate_json(arguments or "{}")
            except pydantic.ValidationError:
                raise ApiError(f"{param} has the arguments {arguments!r:.60}; give JSON.", param) from None
        call = {"type": "function", "function": {"name": called.name, "arguments": arguments}}
        return call if self.id is None else {"id": self.id} | call


class TextPart(_Part):
    type: Literal["text"]
    text: str


class RefusalPart(_Part):
    type: Literal["refusal"]
    refusal: str


class Message(_Part):
    model_config = pydantic.ConfigDict(extra="allow")  # A template may read any field.
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[TextPart | RefusalPart] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: _List[ToolCall] | None = Field(None, max_length=1024)
    tool_call_id: str | None = None

    def for_template(self, number: int) -> dict[str, Any]:
        """Return the message as templates expect it: with no developer role, and no empty tool_calls."""
        message = _without_nulls(self.model_dump(exclude={"content", "tool_calls"}))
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
    messages: _List[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: _List[Tool] = Field(default_factory=list, max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal[EFFORTS] | None = None  # type: ignore[valid-type]
    # These fields are not in OpenAI's API.
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    documents: _List[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # These fields of OpenAI's API are unsupported, and are refused.
    modalities: _List[Literal["text"]] | None = None
    audio: None = None
    functions: None = None
    web_search_options: None = None
