"""Collect the tools that a request offers, and what it demands of their calls."""

import json
import secrets
from collections.abc import Callable
from typing import Any

from taut.lm.calls.form import COMMON, Call, CallForm
from taut.lm.calls.parsing import CallParser
from taut.lm.calls.schemas import Schema, in_schema_order
from taut.lm.calls.tool_template import ToolTemplate
from taut.lm.server.errors import ApiError
from taut.lm.server.requests import AllowedTools, ChatRequest, Tool

_NO_PARAMETERS = {"additionalProperties": False}


def new_call_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates take no other length.


class Toolbox:
    def __init__(self, request: ChatRequest, tool_template: ToolTemplate | None, model: str) -> None:
        choice, listed = request.tool_choice, {tool.name: tool for tool in request.tools}
        mode: str
        if isinstance(choice, AllowedTools):
            names, mode = [tool.name for tool in choice.allowed_tools.tools], choice.allowed_tools.mode
        elif isinstance(choice, Tool):
            names, mode = [choice.name], "required"
        else:
            names, mode = [] if choice == "none" else [*listed], choice
        if listed.keys() < {*listed, *names} or (mode == "required" and not names):
            raise ApiError("tool_choice asks for a function that tools does not list. Add it there.", "tool_choice")
        self._offered = {name: listed[name] for name in names}
        self.must_call, self.several_calls = mode == "required", request.parallel_tool_calls
        self.is_strict = any(tool.is_strict for tool in self._offered.values())
        self.shown = [tool.as_function() for tool in request.tools] if names else None
        self.check: Callable[[str], bool] | None = None  # This checks a name and its arguments against their grammar.
        self.unused = [
            f"tools[{number}].custom.format"  # The model is shown the grammar, but is not constrained to it.
            for number, tool in enumerate(request.tools)
            if tool.custom and "grammar" in (tool.custom.format or {})
        ]
        self.form: CallForm | None = tool_template.form if tool_template and names else None
        if names and not (tool_template and tool_template.shows_tools):
            raise ApiError(f"The chat template of {model} has no place for tools. Leave them out.", "tools")
        if names and not self.form:
            raise ApiError(
                f"The chat template of {model} writes tool calls in a form that taut cannot read. Leave tools out.",
                "tools",
            )
        if tool_template and self.shown:
            self.shown = tool_template.completed(self.shown)
        self._schemas = {
            name: {"type": "object"} | (tool.as_function()["function"].get("parameters") or _NO_PARAMETERS)
            for name, tool in self._offered.items()
        }

    def schemas(self, *, strict_only: bool) -> dict[str, Schema]:
        """Return each function's schema. With `strict_only`, functions that are not strict take any arguments."""
        return {
            name: schema if self._offered[name].is_strict or not strict_only else {"type": "object"}
            for name, schema in self._schemas.items()
        }

    def new_call_parser(self, *, is_enforced: bool) -> CallParser:
        """Return a parser for one reply. `is_enforced` says that the request's grammar, if any, applies to the text."""
        assert self.form
        is_enforced = is_enforced and (bool(self.form.opening.strip()) or self.must_call)
        return CallParser([self.form, *COMMON], self._schemas, self._is_valid, self.form.trigger * is_enforced)

    def _is_valid(self, call: Call) -> bool:
        """Check a call against its schema, since a model can evade the grammar by writing it in another form."""
        name, arguments = call
        if not self.check:
            return True
        ordered = in_schema_order(arguments, self._schemas[name], self._schemas[name])
        return self.check(f"{name} {json.dumps(ordered, ensure_ascii=False)}".encode(errors="replace").decode())

    def described(self, call: Call) -> dict[str, Any]:
        """Return the call as the OpenAI API reports it."""
        name, arguments = call
        call_id, text = new_call_id(), json.dumps(arguments, ensure_ascii=False)
        if self._offered[name].type == "function":
            return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
        given = arguments.get("input")
        return {
            "id": call_id,
            "type": "custom",
            "custom": {"name": name, "input": given if isinstance(given, str) else text},
        }
