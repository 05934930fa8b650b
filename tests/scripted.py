"""Make a tiny model write a given reply, and serve it."""

import contextlib
import json

import dialects
import tiny
from serving import running

from taut.errors import ModelError

HI = [{"role": "user", "content": "Hi"}]
DAYS = {"type": "object", "properties": {"days": {"enum": [1, 2]}}, "required": ["days"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": DAYS}} for name in ("tide", "ebb")]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "days", "schema": DAYS}}


def script(engine, tokens):
    """Make the model prefer `tokens`, and then its end token."""
    forward = engine.forward

    def scripted(*feeds):
        logits = forward(*feeds)
        for row, feed in zip(logits, [feed for feed in feeds if feed.wanted], strict=True):
            row[[*tokens[len(feed.sequence.tokens) - feed.sequence.prompt_length :], tiny.EOS][0]] += 50
        return logits

    engine.forward = scripted


def tagged_call(name="tide", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments or {'days': 2}})}\n</tool_call>"


def failing_step(server, monkeypatch):
    """Make the model fail at its next step."""

    def fail(*_):
        raise ModelError("It broke.")

    monkeypatch.setattr(server.scheduler.engine, "forward", fail)


def agent_server(folder, **options):
    """Serve a scripted model that reasons and calls tools, and whose template shows all that it is given."""
    text = dialects.template("tagged", dialects.THINKING)
    thought = "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    text = text.replace("{{ message.content }}", thought + "{{ message.content }}")
    return scripted_server(folder / "tiny", text, ["<tool_call>", "<think>", "</think>"], **options)


@contextlib.contextmanager
def scripted_server(folder, text, special, **options):
    tiny.save(tiny.build(max_position_embeddings=1024), folder)
    tokenizer, tokens = dialects.save(folder, text, special), []
    with running(folder, lookup=False, **options) as server:
        script(server.scheduler.engine, tokens)

        submit, server.prompts = server.worker.submit, []

        def recording(generations):
            server.prompts.append(generations[0].prompt)
            submit(generations)

        def will_say(reply):
            tokens[:] = tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply

        server.worker.submit, server.will_say = recording, will_say
        server.prompt = lambda: tokenizer.decode(server.prompts[-1], with_special=True)

        def answer(reply, messages=HI, **options):
            """Return the reasoning, content, calls and finish reason, which streaming must not change."""
            will_say(reply)
            options = {"max_tokens": None} | options
            (choice,) = server.chat(messages, **options).choices
            made = [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or []]
            whole = getattr(choice.message, "reasoning_content", ""), choice.message.content or "", made
            chunks = [chunk.choices[0] for chunk in server.chat(messages, stream=True, **options)]
            calls = [each for chunk in chunks for each in chunk.delta.tool_calls or []]
            assert [each.index for each in calls] == [*range(len(made))]
            assert whole == (
                "".join(getattr(chunk.delta, "reasoning_content", "") for chunk in chunks),
                "".join(chunk.delta.content or "" for chunk in chunks),
                [(each.function.name, json.loads(each.function.arguments)) for each in calls],
            )
            assert chunks[-1].finish_reason == choice.finish_reason
            return *whole, choice.finish_reason

        server.answer, server.tokenizer = answer, tokenizer
        yield server
