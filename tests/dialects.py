"""Chat templates that write calls and reasoning as the main families of models do, and a tokenizer for each."""

import json

import tiny
import tokenizers

from taut.lm.calls.tool_template import ToolTemplate
from taut.lm.text.chat import read_chat_template
from taut.lm.text.tokenizer import Tokenizer

_PAIRS = "{% for key, value in call.function.arguments.items() %}"
_PLAIN = "{{ value if value is string else value | tojson }}"
_NAME, _JSON = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
_COMMA = "{{ ', ' if not loop.last }}"
_NINE = "{{ raise_exception('An id has nine characters') if call.id | length != 9 }}"
_QUOTED = """{% macro quoted(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}{% for k in v %}
{{- k }}:{{ quoted(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[{% for i in v %}
{{- quoted(i) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""

# What comes before a turn's calls, each call, what follows them, and the special tokens among all that.
FORMS = {
    "tagged": ("", f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_JSON}}}\n</tool_call>', "", ["<tool_call>"]),
    "bare": (
        "{{ raise_exception('One call at once') if message.tool_calls | length > 1 }}",
        f'{{"name": "{_NAME}", "parameters": {_JSON}}}',
        "",
        [],
    ),
    "listed": (
        "[CALLS][",
        f'{_NINE}{{"name": "{_NAME}", "arguments": {_JSON}, "id": "{{{{ call.id }}}}"}}{_COMMA}',
        "]",
        ["[CALLS]"],
    ),
    "markers": ("", f"[CALLS]{_NAME}[ID]{{{{ call.id }}}}[ARGS]{_JSON}", "", ["[CALLS]", "[ID]", "[ARGS]"]),
    "text arguments": (
        "<calls>",
        "<call>{{ call.function.name + '<sep>' + call.function.arguments }}</call>",
        "</calls>",
        [],
    ),
    "parameters": (
        "",
        f"<tool_call>\n<function={_NAME}>\n{_PAIRS}<parameter={{{{ key }}}}>\n{_PLAIN}\n</parameter>\n{{% endfor %}}"
        "</function>\n</tool_call>",
        "",
        ["<tool_call>", "</parameter>"],
    ),
    "keys and values": ("", f"<call>{_NAME}{_PAIRS}<k>{{{{ key }}}}</k><v>{_PLAIN}</v>{{% endfor %}}</call>", "", []),
    "python": (
        "<|call|>[",
        f"{_NAME}({_PAIRS}{{{{ key }}}}={{{{ [value] | string | trim('[') | reverse | replace(']', '', 1) | reverse"
        f" if value is string else value }}}}{_COMMA}{{% endfor %}}){_COMMA}",
        "]<|/call|>",
        ["<|call|>", "<|/call|>"],
    ),
    "quoted": ("", f"<|call>call:{_NAME}{{{{ quoted(call.function.arguments) }}}}<call|>", "", ["<|call>", "<|q|>"]),
}
THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def template(form="tagged", prompt="", calls=None):
    before, call, after, _ = calls or FORMS[form]
    return (
        _QUOTED + "{% for tool in tools or [] %}[tool]{{ tool.function.name }}\n{% endfor %}"
        "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% if message.tool_calls %}"
        f"{before}{{% for call in message.tool_calls %}}{call}{{% endfor %}}{after}"
        "{% endif %}<end>\n{% endfor %}{% if add_generation_prompt %}[assistant]" + prompt + "{% endif %}"
    )


def save(folder, text, special=(), added=()):
    """The tiny tokenizer, with more tokens."""
    tiny.save_tokenizer(folder, template=text)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder, tiny.VOCABULARY)


class Dialect:
    def __init__(self, folder, form="tagged", text=None, special=()):
        self.tokenizer = save(folder, text or template(form), special or FORMS[form][3])
        self.template = read_chat_template(self.tokenizer)
        self.tool_template = ToolTemplate(self.template, self.tokenizer, [tiny.END_OF_TURN])

    def written(self, *calls):
        """As the template writes these calls."""
        made = [
            {"id": "c", "function": {"name": name, "arguments": json.loads(json.dumps(given))}} for name, given in calls
        ]
        messages = self.tool_template.adapt([{"role": "assistant", "content": "", "tool_calls": made}], None)
        return self.template.render(messages, prompting=False).removeprefix("[assistant]").removesuffix("<end>\n")
