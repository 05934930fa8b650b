"""Find out how a chat template handles tools and calls, and adapt a conversation to that."""

import contextlib
import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from taut.errors import InputError
from taut.lm.calls.form import BARE, COMMON, FORMS_BY_MARKER, HARMONY, Call, CallForm
from taut.lm.calls.form_inference import IDS, NAMES, PARAMETERS, PLAIN, infer_form, own_part, reads_back
from taut.lm.text import harmony
from taut.lm.text.chat import ChatTemplate, Tools
from taut.lm.text.message_escaper import NO_CONTENT, Verbatim
from taut.lm.text.reasoning import FIELDS
from taut.lm.text.tokenizer import Tokenizer

Message = dict[str, Any]
_QUESTION, _ANSWER = "tautquestion", "tautanswer"
_ASKED = [{"role": "user", "content": _QUESTION}]
_RESULT = {"role": "tool", "tool_call_id": IDS[0], "content": "tautresult"}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A sample.", "parameters": PARAMETERS}}
    for name in NAMES
]
# DeepSeek V3's templates write calls, but leave it to the system message to offer the tools.
_OFFER = "## Tools\nYou have access to these functions:"
_INSTRUCTION = "To call one, use exactly this format, with JSON arguments that follow its schema:"
_BLANKS = {"description": "", "parameters": {"type": "object", "properties": {}}}
_PREAMBLE = harmony.CHANNEL + harmony.COMMENTARY + harmony.MESSAGE


class ToolTemplate:
    """A chat template's handling of tools, which is found once by rendering sample conversations."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._template = template
        self._ends = [token for token, number in tokenizer.added_tokens.items() if number in end_tokens]
        self._tools_in_system = self._arguments_as_text = self._describes_tools = self._needs_null = False
        if NAMES[0] not in (prompt := self._render(_ASKED)):
            self._tools_in_system = True
            prompt = self._render(_ASKED)
        self.shows_tools = NAMES[0] in prompt
        samples = self._sample_calls()
        if not _has_calls(samples):  # DeepSeek V3's first template shows the calls only of a message without content.
            self._needs_null = True
            self._needs_null = _has_calls(with_null := self._sample_calls())
            samples = with_null if self._needs_null else samples
        self._shows_calls = _has_calls(samples)
        self.form: CallForm | None = None  # It stays None if taut cannot parse the model's calls.
        if template.is_harmony:
            self.form = HARMONY
        elif self._shows_calls:
            self.form = self._learn(prints_objects=str(PLAIN) in (samples[0] or ""))
        elif samples != [None, None]:
            self.form = _form_by_marker(prompt, tokenizer)
        if not self.shows_tools and self._shows_calls and self.form and not self.form.pairs:
            self._describes_tools = True
            self.shows_tools = self._describes_tools = NAMES[0] in self._render(_ASKED)
        pair = self._write([(name, PLAIN) for name in NAMES], self._arguments_as_text) or ""
        self._takes_several = not self._shows_calls or all(name in pair for name in NAMES)
        odd_id = self._turn([(NAMES[0], PLAIN)], self._arguments_as_text, ["call_1"])
        self._takes_any_id = not self._shows_calls or bool(self._render([*_ASKED, odd_id]))
        self._needs = {
            key: blank for key, blank in _BLANKS.items() if not self._render(_ASKED, [_without(_TOOLS[0], key)])
        }
        announced = self._turn([(NAMES[0], PLAIN)], self._arguments_as_text, IDS) | {"content": _ANSWER}
        shown = self._render([*_ASKED, announced, _RESULT])
        self._shows_text_late = _ANSWER in shown.partition(_RESULT["content"])[2]
        self._lacks_preambles = template.is_harmony and _PREAMBLE + _ANSWER not in shown

    def _render(self, messages: Sequence[Message], tools: Tools = _TOOLS, *, prompting: bool = True) -> str:
        with contextlib.suppress(InputError):
            return self._template.render(self._offering(messages, tools), tools, prompting=prompting)
        return ""

    def _write(self, calls: Sequence[Call], as_text: bool) -> str | None:
        """Return the text that the template writes for these calls, or None if it refuses them."""

        def after_question(*turns: Message) -> str:
            return self._render([*_ASKED, *turns], prompting=not turns).partition(_QUESTION)[2]

        if not (sample := after_question(self._turn(calls, as_text, IDS))):
            return None
        answer = after_question({"role": "assistant", "content": _ANSWER, "reasoning_content": ""})
        text = own_part(sample, answer, after_question(), _ANSWER)
        if reasoning := self._template.reasoning:
            text = text.rpartition(reasoning.closing)[2]
        for end in self._ends:
            before, name, after = text.rpartition(calls[-1][0])
            text = before + name + after.partition(end)[0]
        return text.rstrip()

    def _sample_calls(self) -> list[str | None]:
        return [self._write([(NAMES[0], PLAIN)], as_text) for as_text in (False, True)]

    def _turn(self, calls: Sequence[Call], as_text: bool, ids: Sequence[str]) -> Message:
        listed = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, (name, arguments) in zip(ids, calls, strict=False)
        ]
        listed = [*map(_with_text_arguments, listed)] if as_text else listed
        content = NO_CONTENT if self._needs_null else ""
        return {"role": "assistant", "content": content, "reasoning_content": "", "tool_calls": listed}

    def _learn(self, *, prints_objects: bool) -> CallForm | None:
        """Infer the form of calls. Older templates expect arguments as JSON text, and print objects as Python."""
        trials = [(False, False), (False, True), (True, False)]
        for as_text, in_pairs in trials[::-1] if prints_objects else trials:
            if form := infer_form(partial(self._write, as_text=as_text), in_pairs=in_pairs):
                self._arguments_as_text = as_text
                return form
        return next((form for form in COMMON if reads_back(form, partial(self._write, as_text=False))), None)

    def completed(self, tools: Tools) -> list[dict[str, Any]]:
        """Return the tools with blanks for any optional fields that the template cannot do without."""
        return [
            {**tool, "function": tool["function"] | {k: v for k, v in self._needs.items() if k not in tool["function"]}}
            for tool in tools
        ]

    def adapt(self, messages: Sequence[Message], tools: Tools | None) -> list[Message]:
        """Return the same conversation in a shape that the template takes, with all of its calls."""
        adapted = [*map(self._adapted, messages if self._takes_several else _one_call_a_turn(messages))]
        return self._offering(adapted, tools) if tools else adapted

    def _offering(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """Put the tools into the system message, for a template that reads them there (Phi-4-mini) or nowhere."""
        if not self._tools_in_system:
            return list(messages)
        first, *rest = messages if messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]
        listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        if not (self._describes_tools and self.form):
            return [first | {"tools": listed}, *rest]
        given = self._template.escaped_external(f"{first['content']}\n\n{_OFFER}\n{listed}".lstrip())
        sample = self.form.spell("FUNCTION_NAME", '{"PARAMETER": "VALUE"}')
        return [first | {"content": Verbatim(f"{given}\n\n{_INSTRUCTION}\n{sample}")}, *rest]

    def _adapted(self, message: Message) -> Message:
        if message["role"] == "tool" and not self._takes_any_id:
            return message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
        if not (calls := message.get("tool_calls")):
            return message
        if not self._shows_calls and self.form:
            made = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            text, made = self._template.escaped([message["content"], made])
            return message | {"content": Verbatim(text + self.form.write(made))}
        if self._needs_null:
            message = message | {"content": NO_CONTENT}
        if self._shows_text_late and message["content"]:
            # Gemma 4's template would take this text for the answer that follows the results, and end the turn.
            both = f"{_reasoning_of(message)}\n\n{message['content']}".lstrip()
            message = message | dict.fromkeys(FIELDS, both) | {"content": ""}
        if self._lacks_preambles and message["content"]:
            message = self._with_preamble(message)
        if not self._takes_any_id:
            calls = [call | {"id": _short_id(call.get("id"))} for call in calls]
        return message | {"tool_calls": [*map(_with_text_arguments, calls)] if self._arguments_as_text else calls}

    def _with_preamble(self, message: Message) -> Message:
        """Write the text beside a call as a message after the reasoning. gpt-oss's template refuses to take both."""
        reasoning, preamble = self._template.escaped([_reasoning_of(message), message["content"]])
        both = Verbatim(reasoning + harmony.NEXT_MESSAGE + _PREAMBLE + preamble)
        return message | dict.fromkeys(FIELDS, both) | {"content": ""}


def _has_calls(samples: list[str | None]) -> bool:
    return any(NAMES[0] in sample for sample in samples if sample)


def _without(tool: Message, key: str) -> Message:
    return tool | {"function": {name: value for name, value in tool["function"].items() if name != key}}


def _form_by_marker(prompt: str, tokenizer: Tokenizer) -> CallForm:
    named = [form for marker, form in FORMS_BY_MARKER.items() if marker in prompt]
    return next(
        iter(named or [form for marker, form in FORMS_BY_MARKER.items() if marker in tokenizer.added_tokens]), BARE
    )


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _short_id(given: str | None) -> str:
    """Return an id of nine letters and digits, which Mistral's templates require."""
    return (
        given
        if given and len(given) == 9 and given.isalnum()
        else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
    )


def _reasoning_of(message: Message) -> str:
    return next((message[key] for key in FIELDS if isinstance(message.get(key), str)), "")


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Turn several calls and their results into a call, its result, the next call, and so on."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", [])) < 2:
            yield message
            continue
        results: dict[int, list[Message]] = {}
        places, start = {call["id"]: number for number, call in enumerate(calls) if call.get("id")}, at
        while at < len(messages) and messages[at]["role"] == "tool":
            place = places.get(messages[at].get("tool_call_id"), min(at - start, len(calls) - 1))
            results.setdefault(place, []).append(messages[at])
            at += 1
        for number, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if number else message) | {"tool_calls": [call]}
            yield from results.get(number, [])
