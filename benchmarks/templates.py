"""Try real chat templates: python benchmarks/templates.py DIR, where DIR holds NAME.jinja files.

Each template gets a byte-level tokenizer in which its own tags are special tokens. The script checks four things.
A message that quotes those tags must add no special token to the prompt. taut must infer the template's tool-call
format. Random replies under the grammar of a forced tool call must parse as calls that follow the schema. And a
conversation with two calls and their results must reach the prompt whole.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pydantic
import tokenizers

from taut.errors import TautError
from taut.lm.calls.form import HARMONY, CallForm
from taut.lm.calls.grammars import ReplyFormat
from taut.lm.calls.parsing import CallParser
from taut.lm.calls.tool_template import ToolTemplate
from taut.lm.generate.grammar import Vocabulary
from taut.lm.generate.harmony_parser import HarmonyParser
from taut.lm.generate.reply_parser import ReplyParser
from taut.lm.text import harmony
from taut.lm.text.chat import ChatTemplate, read_chat_template
from taut.lm.text.reply import ReplyText, StopStrings
from taut.lm.text.tokenizer import Tokenizer

TAGS = r"<[|\N{FULLWIDTH VERTICAL LINE}][^<>\s'\"]+>|\[/?[A-Z_]{4,}\]"


class Booking(pydantic.BaseModel, extra="forbid", strict=True):
    name: str = pydantic.Field(max_length=5)
    nights: int = pydantic.Field(ge=1, le=9)
    meals: list[bool] = pydantic.Field([], max_length=2)


def unwritten_tokens(template: str) -> list[str]:
    """Return the tokens that a family's tokenizer has, though its template never writes them."""
    if "List of tools: " in template:  # LFM2
        return ["<|tool_call_start|>", "<|tool_call_end|>"]
    return [harmony.CONSTRAIN] if harmony.CHANNEL in template else []


def tokenizer_for(template: str, folder: Path) -> Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    built = tokenizers.Tokenizer(tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    built.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = tokenizers.decoders.ByteLevel()
    built.add_special_tokens(sorted({"<s>", "</s>", *re.findall(TAGS, template), *unwritten_tokens(template)}))
    built.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(folder, built.get_vocab_size())


def content_stays_text(template: ChatTemplate, tokenizer: Tokenizer) -> bool:
    def markers(content: str) -> list[int]:
        ids = template.encode([{"role": "user", "content": content}])
        return [token for token in ids if token in tokenizer.hidden_tokens]

    return markers("Hi") == markers(" ".join(tokenizer.hidden_tokens.values()))


def valid_calls(form: CallForm, tokenizer: Tokenizer, tries: int) -> int:
    functions, end = {"book": Booking.model_json_schema()}, tokenizer.added_tokens["</s>"]
    vocabulary, valid = Vocabulary(tokenizer, tokenizer.size, frozenset([end])), 0
    wanted = ReplyFormat(form=form, functions=functions, channel="" if form is HARMONY else None)
    start = vocabulary.constraint(vocabulary.grammar(wanted, "tools"))

    def new_call_parser(*, is_enforced: bool) -> CallParser:
        return CallParser([form], functions)

    for seed in range(tries):
        constraint, random, text = start.copy(), np.random.default_rng(seed), ""
        reply = ReplyText(tokenizer, [], frozenset([end]), StopStrings(None))
        while not constraint.is_complete and (token := int(random.choice(np.flatnonzero(constraint.allowed())))) != end:
            constraint.take(token)
            text += reply.add(token)
        parser = (HarmonyParser if form is HARMONY else ReplyParser)(reply, new_call_parser=new_call_parser)
        calls = parser.add(text + reply.rest(), is_last=True).calls
        valid += len(calls) == 1 and bool(Booking.model_validate(calls[0][1]))
    return valid


def lost_parts(template: ChatTemplate, tool_template: ToolTemplate) -> list[str]:
    """Return the parts of a conversation with tools that the prompt does not show."""
    tools = tool_template.completed([{"type": "function", "function": {"name": "the_tool"}}])
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "book", "arguments": {"name": f"argument{n}"}}}
        for n in (1, 2)
    ]
    messages = [
        {"role": "system", "content": "instructions"},
        {"role": "user", "content": "a question"},
        {"role": "assistant", "content": "a preamble", "reasoning_content": "Hm.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": f"call_{n}", "content": f"result{n}"} for n in (1, 2)),
    ]
    prompt = template.render(tool_template.adapt(messages, tools), tools)
    parts = ("instructions", "the_tool", "a question", "a preamble", "argument1", "argument2", "result1", "result2")
    return [part for part in parts if part not in prompt]


def describe(path: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = tokenizer_for(path.read_text(encoding="utf-8"), Path(folder))
        template = read_chat_template(tokenizer)
        assert template
        tool_template = ToolTemplate(template, tokenizer, [tokenizer.added_tokens["</s>"]])
        text = "content stays text" if content_stays_text(template, tokenizer) else "CONTENT ADDS TOKENS"
        reasoning = template.reasoning.opening if template.reasoning else "no reasoning"
        if not (tool_template.shows_tools and tool_template.form):
            return f"{text}; {reasoning}; " + ("tools refused" if tool_template.shows_tools else "no tools")
        form = f"{tool_template.form.trigger} with {'pairs' if tool_template.form.pairs else 'JSON'}"
        valid, lost = valid_calls(tool_template.form, tokenizer, 20), ", ".join(lost_parts(template, tool_template))
        return f"{text}; {reasoning}; {form}; {valid} of 20 forced calls valid" + (f"; DROPS {lost}" if lost else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for path in sorted(parser.parse_args().folder.glob("*.jinja")):
        try:
            print(f"{path.stem:48.48}{describe(path)}", flush=True)
        except TautError as problem:
            print(f"{path.stem:48.48}{problem}")
