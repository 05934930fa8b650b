"""Turn a job's events into the JSON of the OpenAI API, whole or in chunks."""

import secrets
import time
from typing import Any

from taut.lm.generate.generation import Event, Scored
from taut.lm.generate.grammar import Vocabulary
from taut.lm.server.service import Job

Json = dict[str, Any]


class ResponseBuilder:
    def __init__(self, job: Job, model: str, vocabulary: Vocabulary) -> None:
        self._job, self._vocabulary = job, vocabulary
        self._is_chat, self._streams = job.is_chat, job.streams
        kind = ("chat.completion.chunk" if self._streams else "chat.completion") if self._is_chat else "text_completion"
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        self._calls = [0] * len(job.generations)  # Each choice has reported this many calls.
        self._begun: set[int] = set()

    def whole(self, events: dict[int, Event]) -> Json:
        """Return the whole response, given one joined event for each choice."""
        choices = [choice for index in sorted(events) for choice in self._choices(index, events[index])]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunks(self, index: int, event: Event) -> list[Json]:
        usage = {"usage": None} if self._job.reports_usage else {}
        return [self._head | {"choices": [choice]} | usage for choice in self._choices(index, event)]

    def last_chunks(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._job.reports_usage else []

    def _usage(self) -> Json:
        firsts = self._job.generations[:: self._job.choices_per_prompt]
        prompt = sum(len(generation.prompt) for generation in firsts)
        completion = sum(generation.generated for generation in self._job.generations)
        details = {"cached_tokens": sum(generation.cached_tokens for generation in firsts)}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": details,
        }

    def _choices(self, index: int, event: Event) -> list[Json]:
        is_first = index not in self._begun
        self._begun.add(index)
        return (self._chat_choices if self._is_chat else self._text_choices)(index, event, is_first)

    def _chat_choices(self, index: int, event: Event, is_first: bool) -> list[Json]:
        generation, toolbox, logprobs = self._job.generations[index], self._job.toolbox, None
        text, reasoning, first = event.parts.content, event.parts.reasoning, self._calls[index]
        calls = [toolbox.described(call) for call in event.parts.calls] if toolbox else []
        self._calls[index] += len(calls)
        # A reply that was cut off may have had more calls to make.
        is_whole = event.finish == "stop" or (event.finish and generation.parser.has_all_calls)
        finish = "tool_calls" if is_whole and self._calls[index] else event.finish
        if generation.top_logprobs is not None:
            listed = [
                self._entry(s.token, s.logprob) | {"top_logprobs": [self._entry(*pair) for pair in s.likeliest]}
                for s in event.scored
            ]
            logprobs = {"content": listed, "refusal": None}
        if not self._streams:
            message: Json = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
            message |= {"reasoning_content": reasoning} if reasoning else {}
            message |= {"tool_calls": calls} if calls else {}
            return [{"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish}]

        def choice(delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
            return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}

        choices = [choice({"role": "assistant", "content": ""})] if is_first else []
        delta = {"reasoning_content": reasoning} if reasoning else {}
        delta |= {"content": text} if text or (event.scored and not reasoning) else {}
        choices += [choice(delta, logprobs)] if delta else []
        choices += [choice({"tool_calls": [{"index": number} | call]}) for number, call in enumerate(calls, first)]
        return choices + ([choice({}, finish=finish)] if finish else [])

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {"token": self._text_of(token), "logprob": logprob, "bytes": [*self._vocabulary.bytes_of(token)]}

    def _text_of(self, token: int) -> str:
        """Return a token's text. Part of a character is spelt in bytes, so that no two tokens look the same."""
        data = self._vocabulary.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _text_choices(self, index: int, event: Event, is_first: bool) -> list[Json]:
        generation, echo, logprobs = self._job.generations[index], self._job.echoes[index], None
        if generation.top_logprobs is not None:
            echoed = generation.prompt_scores if is_first else []
            offsets = [*self._offsets(echoed, echo), *(len(echo) + scored.offset for scored in event.scored)]
            logprobs = {
                "tokens": [self._text_of(scored.token) for scored in echoed + event.scored],
                "token_logprobs": [scored.logprob for scored in echoed + event.scored],
                "top_logprobs": [self._likeliest(scored) for scored in echoed + event.scored],
                "text_offset": offsets,
            }
        text = echo * is_first + event.parts.content
        return [{"index": index, "text": text, "logprobs": logprobs, "finish_reason": event.finish}]

    def _offsets(self, echoed: list[Scored], echo: str) -> list[int]:
        """Return where each token starts in the echo. One that is not in the text, such as a BOS, takes no room."""
        data, at, offsets = echo.encode(), 0, [0]
        for scored in echoed:
            piece = self._vocabulary.bytes_of(scored.token)
            piece = next((form for form in (piece, piece.lstrip(b" ")) if data.startswith(form, at)), b"")
            at += len(piece)
            offsets.append(offsets[-1] + sum(byte & 0xC0 != 0x80 for byte in piece))
        return offsets[:-1]

    def _likeliest(self, scored: Scored) -> dict[str, float] | None:
        if scored.logprob is None:
            return None
        return {self._text_of(token): logprob for token, logprob in [*scored.likeliest, (scored.token, scored.logprob)]}
