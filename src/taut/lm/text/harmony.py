"""Describe the Harmony format of gpt-oss, in which a reply is several messages, each on a channel.

A message is START role CHANNEL name MESSAGE text END. A header that names a recipient makes the message a tool call.
"""

import contextlib
import re
from typing import Any

from taut.errors import InputError
from taut.lm.text.reasoning import FIELDS, THINK, Reasoning
from taut.lm.text.templates import Template

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
REPLY_ENDS = ("<|return|>", "<|call|>")  # END closes only one message of a reply.
ANALYSIS, COMMENTARY, FINAL = "analysis", "commentary", "final"
NEXT_MESSAGE = f"{END}{START}assistant"
FUNCTIONS = "functions."  # The name of a recipient starts with this if it is one of the request's tools.
REASONING = Reasoning(CHANNEL + ANALYSIS + MESSAGE, NEXT_MESSAGE)
LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # The format has low, medium and high.
_SHOWN_REASONING = re.compile(rf"{THINK.opening}(.*?)(?:{THINK.closing}|\Z)", re.DOTALL)


def is_written_by(template: Template) -> bool:
    if CHANNEL in template.text:
        messages = [{"role": role, "content": f"taut{role}"} for role in ("user", "assistant", "user")]
        with contextlib.suppress(InputError):
            text = template.run({"messages": messages, "tools": None, "add_generation_prompt": False})
            return f"{CHANNEL}{FINAL}{MESSAGE}tautassistant" in text
    return False


def with_reasoning_apart(message: dict[str, Any]) -> dict[str, Any]:
    """Take the reasoning out of a reply that `Model` returned as one text. Drop fields that are empty."""
    message = {key: value for key, value in message.items() if value or key not in (*FIELDS, "tool_calls")}
    if message["role"] != "assistant" or not (found := _SHOWN_REASONING.match(message["content"])):
        return message
    answer = message["content"][found.end() :].removeprefix("\n\n")
    return {"thinking": found[1].strip(), "reasoning_content": found[1].strip(), **message, "content": answer}
