"""Make a tiny model write a given reply, and serve it."""

import contextlib
import json

import dialects
import tiny
from serving import running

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


@contextlib.contextmanager
def scripted_server(folder, text, special):
    tiny.save(tiny.build(max_position_embeddings=1024), folder)
    tokenizer, tokens = dialects.save(folder, text, special), []
    with running(folder, lookup=False) as server:
        script(server.scheduler.engine, tokens)

        def answer(reply, messages=HI, **options):
            """Return the reasoning, content, calls and finish reason, which streaming must not change."""
            tokens[:] = tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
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
