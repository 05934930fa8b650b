"""The bodies that the two routes take. Unknown fields are ignored, and a null is the same as no value."""

import json
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, StringConstraints

from taut.lm.server.errors import ApiError

MOST_CHOICES = 64
Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


class StreamOptions(_Part):
    include_usage: bool | None = None


class JsonSchema(_Part):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not self.json_schema:
            raise ApiError("response_format.json_schema is missing, and that type needs it. Add it.", "response_format")
        return self.json_schema.schema_


class Request(_Part):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    # Not OpenAI's.
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3)
    ignore_eos: bool = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:  # This parser refuses deep nesting and broken Unicode.
            values = pydantic.TypeAdapter(dict[str, Any]).validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except pydantic.ValidationError as problem:
            raise ApiError(f"The body is not a JSON object: {problem.errors()[0]['msg']}. Correct it.") from None
        try:
            return cls.model_validate(_without_nulls(values))
        except pydantic.ValidationError as problem:
            raise _explain(problem, _without_nulls(values)) from None


def _explain(problem: pydantic.ValidationError, values: object) -> ApiError:
    """Of a union's complaints, the one that got furthest into the value."""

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
    return ApiError(f"{param} is {json.dumps(error['input']):.80}. {error['msg']}.", param)


class CompletionRequest(Request):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""


class Function(_Part):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None  # Templates show the fields in this order.
    parameters: dict[str, Any] | None = None
    model_config = pydantic.ConfigDict(extra="allow")


class Tool(_Part):
    type: Literal["function"]
    function: Function


class Called(_Part):
    name: str
    arguments: str | dict[str, Any]


class ToolCall(_Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


class TextPart(_Part):
    type: Literal["text"]
    text: str


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self, number: int) -> dict[str, Any]:
        """Templates take a call's arguments as an object, and know no developer."""
        if self.content is None and not self.tool_calls:
            raise ApiError(f"messages[{number}].content is missing; give text.", f"messages[{number}].content")
        message: dict[str, Any] = {"content": ""} | self.model_dump(exclude_none=True)
        if not self.tool_calls:  # Templates ask only whether the key is there.
            message.pop("tool_calls", None)
        for call in message.get("tool_calls", []):
            if isinstance(given := call["function"]["arguments"], str):
                try:
                    call["function"]["arguments"] = json.loads(given or "{}")
                except (ValueError, RecursionError):
                    param = f"messages[{number}].tool_calls"
                    raise ApiError(f"{param} has the arguments {given!r:.60}; give JSON.", param) from None
        return message | {"role": "system" if self.role == "developer" else self.role}


class TemplateSwitches(_Part):
    enable_thinking: bool | None = None


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field(default_factory=list, max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    # What OpenAI has and taut lacks.
    modalities: list[Literal["text"]] | None = None
    audio: None = None
    functions: None = None
    web_search_options: None = None
