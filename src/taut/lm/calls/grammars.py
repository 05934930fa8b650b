"""Write the grammar that constrains a reply to a JSON schema, or to tool calls in the model's own form."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from taut.errors import InputError
from taut.lm.calls.form import CallForm, Field, Pairs
from taut.lm.calls.lark import ANY_TEXT, Lark, exactly, regex
from taut.lm.calls.schemas import Schema, alternatives, resolved, with_definitions
from taut.lm.text import harmony
from taut.lm.text.reasoning import Reasoning

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
# llguidance applies `format` only inside JSON, so strings without quotes need these.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*",
    "uri": r"[a-z][a-z0-9+.-]*:[\w/?#@!$&()*+,;=:.~%-]+",
}
_LOGIC = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas")
_STRING_LIMITS = ("enum", "format", "pattern", "minLength", "maxLength")
_WHOLE_OBJECT = ("enum", "const", "minProperties", "maxProperties", "patternProperties", "propertyNames")


@dataclass(frozen=True)
class ReplyFormat:
    """The kinds of reply that a grammar allows."""

    content: Schema | None = None  # Allows JSON that follows this schema.
    free_text: bool = False  # Allows any text, with or without calls after it.
    form: CallForm | None = None
    functions: Mapping[str, Schema] = field(default_factory=dict)
    several_calls: bool = False
    reasoning: Reasoning | None = None  # Allows reasoning between these markers first.
    is_reasoning: bool = False  # The prompt has already opened the reasoning.
    channel: str | None = None  # A reply in the Harmony format begins in this channel, or with a header if it is "".


def write_grammar(lark: Lark, reply_format: ReplyFormat) -> str:
    if reply_format.channel is not None:
        return lark.grammar(_harmony_reply(lark, reply_format))
    form, space = reply_format.form, lark.rule('(" " | "\\n"){0,3}')
    if form and reply_format.free_text:
        return lark.grammar(_free_reply(lark, form, reply_format))
    answers = [] if reply_format.content is None else [lark.json(reply_format.content)]
    if form and reply_format.functions:
        leading = space if form.opening != form.opening.lstrip() else ""
        answers.append(f"{leading} {_calls(lark, form, reply_format, '')}")
    answer = lark.rule(" | ".join(answers))
    if not (markers := reply_format.reasoning):
        return lark.grammar(answer)
    thought = f"{_between_tokens(lark, markers.closing, ANY_TEXT)} {lark.until(markers.closing)} {space}"
    return lark.grammar(
        f"{thought} {answer}" if reply_format.is_reasoning else f"({lark.literal(markers.opening)} {thought})? {answer}"
    )


def write_argument_grammar(lark: Lark, functions: Mapping[str, Schema]) -> str:
    """Match a function's name, a space, and its arguments as JSON."""
    return lark.grammar(
        " | ".join(f"{lark.literal(name + ' ')} {lark.json(schema)}" for name, schema in functions.items())
    )


def _harmony_reply(lark: Lark, reply_format: ReplyFormat) -> str:
    """Match reasoning, and then an answer or one call. Only a reply that may be free text can have a preamble."""

    def one_of(*texts: str) -> str:
        return f"({' | '.join(map(lark.literal, texts))})"

    answers = [] if reply_format.content is None else [lark.json(reply_format.content)]
    answers += [lark.without(harmony.END)] if reply_format.free_text else []
    if reply_format.channel and answers:
        return " | ".join(answers)
    channels = [harmony.CHANNEL + name for name in (harmony.COMMENTARY, harmony.ANALYSIS)]
    data_type = one_of(f" {harmony.CONSTRAIN}json", f"{harmony.CONSTRAIN}json", " json")
    opening = f"{data_type}? {lark.literal(harmony.MESSAGE)}"
    last = [f"{lark.literal(harmony.CHANNEL + harmony.FINAL)} {opening} {answer}" for answer in answers]
    for name, schema in reply_format.functions.items():
        recipient = f" to={harmony.FUNCTIONS}{name}"
        header = one_of(*(channel + recipient for channel in channels), recipient + channels[0])
        last.append(f"{header} {opening} {lark.json(schema)}")
    rest = f"{lark.literal(harmony.MESSAGE)} {lark.until(harmony.END)} {lark.literal(harmony.START + 'assistant')}"
    if reply_format.channel:  # A call is required, so the message that the prompt left open ends here.
        first = lark.literal(harmony.NEXT_MESSAGE)
    elif reply_format.free_text:
        first = f"({one_of(*channels)} {rest})*"
    else:
        first = f"({lark.literal(channels[1])} {rest})?" if reply_format.reasoning else ""
    return f"{first} ({' | '.join(last)})"


def _between_tokens(lark: Lark, marker: str, text: str, barred: str = "") -> str:
    others = lark.other_tokens(marker + barred)
    return f"({lark.without(marker, text)} {others})*" if others else ""


def _free_reply(lark: Lark, form: CallForm, reply_format: ReplyFormat) -> str:
    """Match any text with optional calls. Reasoning is not constrained, and may be the whole reply."""
    if not (markers := reply_format.reasoning):
        return _text_and_calls(lark, form, reply_format, [])
    closed = f"{lark.until(markers.closing)} {_text_and_calls(lark, form, reply_format, [])}"
    thought = f"{_between_tokens(lark, markers.closing, ANY_TEXT)} ({lark.without(markers.closing)} | {closed})"
    if reply_format.is_reasoning:
        return thought
    return f"{lark.opening(markers.opening)} {thought} | {_text_and_calls(lark, form, reply_format, [markers.opening])}"


def _text_and_calls(lark: Lark, form: CallForm, reply_format: ReplyFormat, barred: list[str]) -> str:
    """Match text and then optional calls. The text may not start with any of the `barred` markers."""
    if form.opening.strip():
        text, trigger = lark.not_starting(barred), form.trigger
        calls = f"{lark.until(trigger, text)} {_calls(lark, form, reply_format, trigger)}"
        return f"{_between_tokens(lark, trigger, text, ''.join(barred))} ({lark.without(trigger, text)} | {calls})"
    # With no marker, a call is known by a function's name at the start. Any other JSON is just text.
    at = form.body.index(Field.NAME)
    if not all(isinstance(part, str) for part in form.body[:at]):
        return ANY_TEXT
    starts = {name: "".join(map(str, form.body[:at])) + name + '"' for name in reply_format.functions}
    rest = (str(form.body[at + 1]).removeprefix('"'), *form.body[at + 2 :])
    options = [
        " ".join([lark.opening(starts[name]), *(_part(lark, form, part, name, schema) for part in rest)])
        for name, schema in reply_format.functions.items()
    ]
    text, others = lark.not_starting([*barred, *starts.values()]), lark.other_tokens("".join(barred))
    more = f"{text} {others}" if others else ""
    if reply_format.several_calls:
        options = [f"({' | '.join(options)}) {ANY_TEXT}"]
    return f"{f'({more})*' if more else ''} ({text} | {' | '.join(options)})"


def _calls(lark: Lark, form: CallForm, reply_format: ReplyFormat, written: str) -> str:
    """Match a turn's calls, less the start that is `written` already."""
    lead, *body = form.body if isinstance(form.body[0], str) else ("", *form.body)
    options = [
        " ".join(_part(lark, form, part, name, schema) for part in body)
        for name, schema in reply_format.functions.items()
    ]
    call = lark.rule(" | ".join(options))
    repeats = reply_format.several_calls and form.separator is not None
    more = f"({lark.literal(f'{form.separator}{lead}')} {call})*" if repeats else ""
    opening = f"{form.opening}{lead}".lstrip().removeprefix(written)
    return f"{lark.literal(opening)} {call} {more} {lark.literal(form.closing)}"


def _part(lark: Lark, form: CallForm, part: str | Field, name: str, parameters: Schema) -> str:
    if part is Field.ID:
        return lark.terminal("/[0-9A-Za-z]{1,9}/")
    if part is not Field.ARGUMENTS:
        return lark.literal(name if part is Field.NAME else part)
    if not form.pairs:
        return lark.json(parameters)
    try:
        return _PairRules(lark, form.pairs, parameters).arguments()
    except _UnenforceableError as keyword:
        raise InputError(
            f"The parameters of {name} use {keyword}, which taut cannot enforce in this model's form of calls. "
            "Take that out of the schema."
        ) from None


class _UnenforceableError(Exception):
    pass


def _refuse_any(keywords: tuple[str, ...], schema: Schema) -> None:
    if used := [keyword for keyword in keywords if keyword in schema]:
        raise _UnenforceableError(used[0])


class _PairRules:
    """The grammar rules for arguments that are written as key-value pairs, in the order of the schema."""

    def __init__(self, lark: Lark, pairs: Pairs, parameters: Schema) -> None:
        self._lark, self._pairs, self._root = lark, pairs, parameters

    def arguments(self) -> str:
        lark, pairs, schema = self._lark, self._pairs, resolved(self._root, self._root)
        _refuse_any(_LOGIC + _WHOLE_OBJECT, schema)
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise _UnenforceableError("properties that are no object, or a required that is no list")
        properties = properties | {str(key): {} for key in required if str(key) not in properties}
        between, extra = lark.literal(pairs.between), schema.get("additionalProperties", True)
        if not properties and extra is not False:
            pair = lark.rule(lark.terminal("/[A-Za-z_][A-Za-z0-9_.-]{0,99}/") + " " + self._value(extra))
            rest = f"{pair} ({between} {pair})*"
        else:
            rest, may_end = "", True
            for key, wanted in reversed(properties.items()):
                after = f"({between} {rest})" + "?" * may_end if rest else ""
                skipped = f"| {rest}" if rest and key not in required else ""
                rest = lark.rule(f"{lark.literal(key)} {self._value(wanted)} {after} {skipped}")
                may_end &= key not in required
        if not rest:
            return lark.literal(pairs.empty)
        some = f"{lark.literal(pairs.first)} {rest} {lark.literal(pairs.last)}"
        if required:
            return some
        return f"({some} | {lark.literal(pairs.empty)})" if pairs.empty else f"({some})?"

    def _value(self, schema: object) -> str:
        lark, pairs, options = self._lark, self._pairs, alternatives(schema, self._root)
        is_json = pairs.quote in ("'", '"')
        strings = [] if is_json else [option for option in options if option.get("type", "string") == "string"]
        others = [option for option in options if option not in strings or "type" not in option]
        is_ambiguous = pairs.string_opening == pairs.other_opening
        if strings and is_ambiguous and any(option.keys().isdisjoint(_STRING_LIMITS) for option in strings):
            others = []  # A string with no limits can spell any other value.
        rules = []
        if strings:
            text = lark.terminal(" | ".join(map(self._string, strings)))
            is_counted = any(option.get("maxLength") or option.get("minLength", 0) > 8 for option in strings)
            rules.append(
                f"{lark.literal(pairs.string_opening)} {lark.until(pairs.string_closing, text, is_counted=is_counted)}"
            )
        if others:
            value = lark.json(with_definitions(others[0] if len(others) == 1 else {"anyOf": others}, self._root))
            rules.append(f"{lark.literal(pairs.other_opening)} {value} {lark.literal(pairs.other_closing)}")
        return lark.rule(" | ".join(rules))

    def _string(self, schema: Schema) -> str:
        _refuse_any(_LOGIC, schema)
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        if type(least) is not int or type(most) not in (int, type(None)):
            raise _UnenforceableError("a length that is no whole number")
        limits = [f"/(?s:.{{{least},{'' if most is None else most}}})/"]
        if "enum" in schema:
            if not isinstance(schema["enum"], list) or not schema["enum"]:
                raise _UnenforceableError("an enum that is no list of values")
            limits.append(f"/({'|'.join(exactly(str(value)) for value in schema['enum'])})/")
        if "format" in schema:
            if str(schema["format"]) not in _FORMATS:
                raise _UnenforceableError(f"the format {schema['format']!r:.40}")
            limits.append(regex(_FORMATS[schema["format"]]))
        if "pattern" in schema:
            pattern = str(schema["pattern"])
            before, after = ("" if is_tied else "(?s:.*)" for is_tied in (pattern[:1] == "^", _is_tied_to_end(pattern)))
            inner = pattern.removeprefix("^")[: -1 if _is_tied_to_end(pattern) else None]
            limits.append(regex(f"{before}({inner}){after}"))
        return f"({' & '.join(limits)})"


def _is_tied_to_end(pattern: str) -> bool:
    return pattern.endswith("$") and not pattern.endswith("\\$")
