"""Read a request's JSON, validate it, and name the field that is wrong or that has no effect."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Self, TypeVar

import pydantic
from pydantic import Field

from taut.lm.server.errors import ApiError
from taut.lm.text.media import MediaError, kind_of_part, refuse_attachments, refuse_media

Json = dict[str, Any]
MOST_NAMED = 32  # A response names at most this many ignored fields.
_OBJECT = pydantic.TypeAdapter(Json)
_Item = TypeVar("_Item")
# Validation stops at the first bad item, since an error takes far more memory than the item did.
List = Annotated[list[_Item], Field(fail_fast=True)]


def read_json(body: bytes) -> Json:
    try:  # This parser refuses deep nesting and broken Unicode.
        return _OBJECT.validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except pydantic.ValidationError as problem:
        raise ApiError(f"The body is not a JSON object: {problem.errors()[0]['msg']}. Correct it.") from None


def without_nulls(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not None}


class Part(pydantic.BaseModel):
    """A part of a request's body. No value is converted to another type."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Json) -> Self:
        """Validate a whole body, in which a null is the same as no value."""
        _refuse_media(values)
        try:
            return cls.model_validate(without_nulls(values))
        except pydantic.ValidationError as problem:
            raise _explain(problem, without_nulls(values)) from None


class OpenPart(Part):
    """This part keeps the fields that it does not declare, so that they can be named as ignored."""

    model_config = pydantic.ConfigDict(extra="allow")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: object) -> object:
        return without_nulls(values) if isinstance(values, dict) else values

    def undeclared(self) -> list[str]:
        """Name those fields, at any depth."""
        return [name.removeprefix(".") for name in islice(_undeclared(self, ""), MOST_NAMED)]


def _undeclared(value: object, path: str) -> Iterator[str]:
    if isinstance(value, OpenPart):
        yield from (f"{path}.{name}" for name in value.model_extra or ())
        for name in type(value).model_fields:
            yield from _undeclared(getattr(value, name), f"{path}.{name}")
    elif isinstance(value, list):
        for number, item in enumerate(value):
            if isinstance(item, OpenPart):
                yield from _undeclared(item, f"{path}[{number}]")


def _refuse_media(values: Json) -> None:
    try:
        refuse_media(values.get("messages"))
        refuse_attachments(values)
        if isinstance(nested := values.get("multi_modal_data"), dict):
            refuse_attachments(nested, "multi_modal_data.")
    except MediaError as problem:
        raise ApiError(str(problem), problem.place) from None


def _explain(problem: pydantic.ValidationError, values: object) -> ApiError:
    """Explain the first bad field. Of a union's errors, choose the one that got furthest into the value."""

    def path_of(error: Any) -> list[str | int]:
        path, value = [], values
        for step in error["loc"]:
            if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
                path.append(step)
                value = value[step]
        return [*path, error["loc"][-1]] if error["type"] == "missing" else path

    errors = problem.errors()
    own = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
    error = max(own, key=lambda error: (len(path_of(error)), not error["type"].endswith("_type")))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path_of(error)).lstrip(".")[:200]
    if error["type"] == "missing":
        return ApiError(f"{param} is missing, and is needed. Add it.", param)
    if error["type"] == "union_tag_invalid":
        if kind := kind_of_part(error["input"]):
            return ApiError(str(MediaError(param, kind)), param)
        found, expected = error["ctx"]["tag"], error["ctx"]["expected_tags"]
        return ApiError(f"{param} has the type {found!r:.60}; give one of {expected}.", param)
    shown = "".join(islice(json.JSONEncoder().iterencode(error["input"]), 80))
    return ApiError(f"{param} is {shown:.80}. {error['msg'].removeprefix('Value error, ')}.", param)
