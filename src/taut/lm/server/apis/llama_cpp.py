"""Serve llama.cpp's /infill, and /tokenize and /detokenize in its shape and in vLLM's."""

from pydantic import Field

from taut.errors import InputError
from taut.lm.generate.generation import Event
from taut.lm.server.apis.exchange import Exchange, Writer
from taut.lm.server.apis.openai_completions import token_text
from taut.lm.server.apis.options import SAMPLING, text_request, translated_options
from taut.lm.server.bodies import Json, List, OpenPart
from taut.lm.server.errors import ApiError
from taut.lm.server.job import Job
from taut.lm.server.requests import ChatRequest
from taut.lm.server.service import Service
from taut.lm.server.settings import MOST_HELD_LOGPROBS
from taut.lm.text.infill import Gap

_FIELDS = SAMPLING | {"max_tokens": "n_predict", "stream": "stream", "ignore_eos": "ignore_eos"}


def error_body(error: ApiError) -> Json:
    return {"error": {"code": error.status, "message": error.with_param, "type": error.kind, "param": error.param}}


class _File(OpenPart):
    filename: str = "file"
    text: str


class _InfillBody(OpenPart):
    model: str | None = None
    input_prefix: str
    input_suffix: str
    input_extra: List[_File] = Field(default_factory=list)
    prompt: str = ""


class Infill(Exchange):
    def read(self, values: Json) -> None:
        body = _InfillBody.checked(values)
        self.model, self.unused = body.model, [name for name in body.undeclared() if name not in _FIELDS.values()]
        files = [(file.filename, file.text) for file in body.input_extra]
        self._gap = Gap(body.input_prefix, body.input_suffix, body.prompt, files)
        self.spellings = _FIELDS | {"prompt": "input_prefix", "suffix": "input_suffix"}
        self._request = text_request(translated_options(values, _FIELDS) | {"prompt": ""})

    def prepare(self, service: Service) -> tuple[Job, Writer]:
        job = service.fill(self._request, [self._gap])
        return job, _InfillWriter(job, service.name)


class _InfillWriter(Writer):
    def __init__(self, job: Job, model: str) -> None:
        self._job, self._model = job, model

    def whole(self, events: dict[int, Event]) -> Json:
        return self.chunks(0, events[0])[0]

    def chunks(self, index: int, event: Event) -> list[Json]:
        job, matched = self._job, self._job.stops[0].matched
        chunk = {"index": 0, "content": event.parts.content, "stop": bool(event.finish)}
        if not event.finish:
            return [chunk]
        kind = "limit" if event.finish == "length" else "word" if matched else "eos"
        chunk |= {"model": self._model, "stop_type": kind, "stopping_word": matched or "", "truncated": False}
        counts = {"predicted": job.generated_tokens, "evaluated": job.prompt_tokens, "cached": job.cached_tokens}
        return [chunk | {f"tokens_{name}": count for name, count in counts.items()} | {"timings": job.timings()}]

    def failure(self, error: ApiError) -> Json:
        return error_body(error)


class _TokenizeBody(OpenPart):
    model: str | None = None
    # These are llama.cpp's.
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    # These are vLLM's. It may also send the fields of a chat completion.
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Tokenize(Exchange):
    """The response has the fields of both servers."""

    def read(self, values: Json) -> None:
        body = self._body = _TokenizeBody.checked(values)
        given = [name for name in ("content", "prompt", "messages") if values.get(name) is not None]
        if len(given) != 1:
            raise ApiError(f"The body has {len(given)} of content, prompt and messages. Give one.", "content")
        self.model, self._chat = body.model, None
        if given == ["messages"]:
            self._chat = ChatRequest.checked(body.model_extra or {})
            self.unused = ["add_special_tokens"] * bool(body.add_special_tokens)  # The template writes any BOS.
        else:
            self.unused = body.undeclared()

    def prepare(self, service: Service) -> Json:
        body, vocabulary = self._body, service.vocabulary
        tokens = self.prompt_of(service, self._chat) if self._chat else self._encoded(service)
        if (body.with_pieces or body.return_token_strs) and len(tokens) > MOST_HELD_LOGPROBS:
            name = "with_pieces" if body.with_pieces else "return_token_strs"
            raise ApiError(f"{name} takes up to {MOST_HELD_LOGPROBS:,} tokens, not {len(tokens):,}. Send less.", name)
        found: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": service.context}
        if body.with_pieces:
            found["tokens"] = [{"id": token, "piece": _piece(vocabulary.bytes_of(token))} for token in tokens]
        if body.return_token_strs:
            found["token_strs"] = [token_text(vocabulary, token) for token in tokens]
        return found

    def _encoded(self, service: Service) -> list[int]:
        body, tokenizer = self._body, service.prompts.tokenizer
        name, text = ("content", body.content) if body.content is not None else ("prompt", body.prompt or "")
        adds = (body.add_special or name == "prompt") if body.add_special_tokens is None else body.add_special_tokens
        try:
            if body.parse_special:
                return tokenizer.encode(text, add_special_tokens=adds)
            return tokenizer.opening * adds + service.prompts.encode_literally(text)
        except InputError as problem:
            raise ApiError(str(problem), name) from None


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return [*data]


class _DetokenizeBody(OpenPart):
    model: str | None = None
    tokens: List[int]


class Detokenize(Exchange):
    def read(self, values: Json) -> None:
        body = _DetokenizeBody.checked(values)
        self.model, self.unused, self._tokens = body.model, body.undeclared(), body.tokens

    def prepare(self, service: Service) -> Json:
        size = service.source.plan.vocabulary
        for token in (token for token in self._tokens if not 0 <= token < size):
            raise ApiError(f"tokens has the id {token!s:.40}; give ids from 0 to {size - 1}.", "tokens")
        text = service.prompts.tokenizer.decode(self._tokens, with_special=True)
        return {"content": text, "prompt": text}
