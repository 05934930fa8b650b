"""Turn a reply's events into the output items of OpenAI's Responses API, and into the events that stream them."""

import itertools
import secrets
import time
from collections.abc import Callable

from taut.lm.calls.form import Call
from taut.lm.generate.generation import Event
from taut.lm.server.apis.exchange import Writer
from taut.lm.server.apis.response_store import item_id
from taut.lm.server.bodies import Json
from taut.lm.server.errors import ApiError
from taut.lm.server.job import Job

# Each type of text has its item's id prefix and fields, the fields of its part, and those of its events.
_TEXTS: dict[str, tuple[str, Json, Json, Json]] = {
    "reasoning_text": ("rs", {"type": "reasoning", "summary": []}, {}, {}),
    "output_text": ("msg", {"type": "message", "role": "assistant"}, {"annotations": []}, {"logprobs": []}),
}


class ResponseWriter(Writer):
    """A whole response is the one that its stream would end with."""

    names_events = True

    def __init__(self, job: Job, settings: Json, namespaces: dict[str, str], keep: Callable[[Json], None]) -> None:
        self._job, self._namespaces, self._keep = job, namespaces, keep
        self._id, self._numbers = f"resp_{secrets.token_hex(24)}", itertools.count()
        self._head = {"id": self._id, "object": "response", "created_at": int(time.time())} | settings
        self._output: list[Json] = []  # These items are done.
        self._open_type, self._pieces = "", list[str]()  # This is the text of the item in progress, if there is one.

    def whole(self, events: dict[int, Event]) -> Json:
        return dict(self.chunks(0, events[0])[-1]["response"])

    def first_chunks(self) -> list[Json]:
        return [self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress")]

    def chunks(self, index: int, event: Event) -> list[Json]:
        parts = event.parts
        chunks = self._add_text("reasoning_text", parts.reasoning) + self._add_text("output_text", parts.content)
        for call in parts.calls:
            chunks += self._close("completed") + self._add_call(call)
        if event.finish:
            is_cut = self._job.is_cut_short(0, event)
            status = "incomplete" if is_cut else "completed"
            if not (self._output or self._open_type or is_cut):  # An agent asks again and again if it gets no item.
                chunks += self._open("output_text")
            chunks += self._close(status)
            ending = {"incomplete_details": {"reason": "max_output_tokens"} if is_cut else None, "usage": self._usage()}
            response = self._response(status) | ending
            self._keep(response)
            chunks.append(self._event(status, response=response))
        return chunks

    def failure(self, error: ApiError) -> Json:
        reason = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": reason})

    def _response(self, status: str) -> Json:
        blanks = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | blanks | {"status": status, "output": [*self._output]}

    def _usage(self) -> Json:
        job = self._job
        return {
            "input_tokens": job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": job.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": job.reasoning_tokens[0]},
            "total_tokens": job.prompt_tokens + job.generated_tokens,
        }

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields

    def _item_event(self, name: str, /, **fields: object) -> Json:
        return self._event(name, output_index=len(self._output), **fields)

    def _finished(self, item: Json) -> Json:
        event = self._item_event("output_item.done", item=item)
        self._output.append(item)
        return event

    def _text_item(self, status: str, content: list[Json]) -> Json:
        prefix, fields, _, _ = _TEXTS[self._open_type]
        return {"id": item_id(prefix, self._id, len(self._output)), "status": status, "content": content} | fields

    def _text_part(self) -> Json:
        return {"type": self._open_type, "text": "".join(self._pieces)} | _TEXTS[self._open_type][2]

    def _part_event(self, name: str, /, **fields: object) -> Json:
        return self._item_event(name, item_id=self._text_item("", [])["id"], content_index=0, **fields)

    def _open(self, kind: str) -> list[Json]:
        self._open_type, self._pieces = kind, []
        added = self._item_event("output_item.added", item=self._text_item("in_progress", []))
        return [added, self._part_event("content_part.added", part=self._text_part())]

    def _add_text(self, kind: str, text: str) -> list[Json]:
        if not text:
            return []
        chunks = [] if kind == self._open_type else self._close("completed") + self._open(kind)
        self._pieces.append(text)
        return [*chunks, self._part_event(f"{kind}.delta", delta=text, **_TEXTS[kind][3])]

    def _close(self, status: str) -> list[Json]:
        if not (kind := self._open_type):
            return []
        part = self._text_part()
        chunks = [
            self._part_event(f"{kind}.done", text=part["text"], **_TEXTS[kind][3]),
            self._part_event("content_part.done", part=part),
            self._finished(self._text_item(status, [part])),
        ]
        self._open_type = ""
        return chunks

    def _add_call(self, call: Call) -> list[Json]:
        assert self._job.toolbox
        made = self._job.toolbox.described(call)
        is_custom, name = made["type"] == "custom", call[0]
        prefix, kind, key = ("ctc", "custom_tool_call", "input") if is_custom else ("fc", "function_call", "arguments")
        text, own_id = made[made["type"]][key], item_id(prefix, self._id, len(self._output))
        item = {"id": own_id, "type": kind, "call_id": f"call_{made['id']}", "name": name}
        if namespace := self._namespaces.get(name):
            item |= {"namespace": namespace, "name": name.removeprefix(f"{namespace}.")}
        return [
            self._item_event("output_item.added", item=item | {key: "", "status": "in_progress"}),
            self._item_event(f"{kind}_{key}.delta", item_id=own_id, delta=text),
            self._item_event(f"{kind}_{key}.done", item_id=own_id, name=item["name"], **{key: text}),
            self._finished(item | {key: text, "status": "completed"}),
        ]
