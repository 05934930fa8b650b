"""Serve OpenAI's two kinds of completion. Their requests need no translation."""

import secrets
import time

from taut.lm.generate.generation import Event, Scored
from taut.lm.generate.grammar import Vocabulary
from taut.lm.server.apis.exchange import Exchange, Writer
from taut.lm.server.bodies import Json
from taut.lm.server.job import Job
from taut.lm.server.requests import ChatRequest, CompletionRequest, Request
from taut.lm.server.service import Service


class Completion(Exchange):
    def read(self, values: Json) -> None:
        self._request = CompletionRequest.checked(values)
        self.model = self._request.model

    def prepare(self, service: Service) -> tuple[Job, Writer]:
        job = service.complete(self._request)
        return job, _CompletionWriter(job, self._request, service)


class ChatCompletion(Exchange):
    def read(self, values: Json) -> None:
        self._request = ChatRequest.checked(values)
        self.model = self._request.model

    def prepare(self, service: Service) -> tuple[Job, Writer]:
        job = service.chat(self._request)
        return job, _CompletionWriter(job, self._request, service)


def token_text(vocabulary: Vocabulary, token: int) -> str:
    """Return a token's text. Part of a character is spelt in bytes, so that no two tokens look the same."""
    data = vocabulary.bytes_of(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def listed_logprobs(vocabulary: Vocabulary, scores: list[Scored]) -> list[Json]:
    def entry(token: int, logprob: float | None) -> Json:
        return {"token": token_text(vocabulary, token), "logprob": logprob, "bytes": [*vocabulary.bytes_of(token)]}

    return [entry(s.token, s.logprob) | {"top_logprobs": [entry(*pair) for pair in s.likeliest]} for s in scores]


class _CompletionWriter(Writer):
    trailer = b"data: [DONE]\n\n"

    def __init__(self, job: Job, request: Request, service: Service) -> None:
        self._job, self._vocabulary = job, service.vocabulary
        self._is_chat, self._streams = isinstance(request, ChatRequest), job.streams
        self._reports_usage = bool(request.stream_options.include_usage)
        kind = ("chat.completion.chunk" if self._streams else "chat.completion") if self._is_chat else "text_completion"
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": service.name}
        self._calls = [0] * len(job.generations)  # Each choice has reported this many calls.
        self._begun: set[int] = set()
        self._unfinished = len(job.generations)

    def whole(self, events: dict[int, Event]) -> Json:
        choices = [choice for index in sorted(events) for choice in self._choices(index, events[index])]
        return self._head | {"choices": choices} | self._totals()

    def chunks(self, index: int, event: Event) -> list[Json]:
        usage = {"usage": None} if self._reports_usage else {}
        chunks = [self._head | {"choices": [choice]} | usage for choice in self._choices(index, event)]
        self._unfinished -= event.finish is not None
        if not (self._unfinished or self._reports_usage):
            chunks[-1]["timings"] = self._job.timings()
        return chunks

    def last_chunks(self) -> list[Json]:
        return [self._head | {"choices": []} | self._totals()] if self._reports_usage else []

    def _totals(self) -> Json:
        job = self._job
        usage = {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.generated_tokens,
            "total_tokens": job.prompt_tokens + job.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        }
        return {"usage": usage, "timings": job.timings()}

    def _choices(self, index: int, event: Event) -> list[Json]:
        is_first = index not in self._begun
        self._begun.add(index)
        return (self._chat_choices if self._is_chat else self._text_choices)(index, event, is_first)

    def _chat_choices(self, index: int, event: Event, is_first: bool) -> list[Json]:
        generation, toolbox, logprobs = self._job.generations[index], self._job.toolbox, None
        text, reasoning, first = event.parts.content, event.parts.reasoning, self._calls[index]
        calls = [toolbox.described(call) for call in event.parts.calls] if toolbox else []
        self._calls[index] += len(calls)
        is_whole = event.finish and not self._job.is_cut_short(index, event)
        finish = "tool_calls" if is_whole and self._calls[index] else event.finish
        if generation.top_logprobs is not None:
            logprobs = {"content": listed_logprobs(self._vocabulary, event.scored), "refusal": None}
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

    def _text_of(self, token: int) -> str:
        return token_text(self._vocabulary, token)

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
