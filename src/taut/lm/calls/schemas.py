"""Look up what a function's JSON schema says of its arguments."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

Schema = Mapping[str, Any]
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_MOST_ALTERNATIVES = 256
_REFERENCE = re.compile(r'"#/(\$defs|definitions)/([^"/]+)')


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def resolved(schema: object, root: Schema) -> dict[str, Any]:
    """Follow references within `root`, and unwrap an allOf of one schema. What cannot be followed stays."""
    found = dict(schema) if isinstance(schema, Mapping) else {}
    for _ in range(16):
        target: object = None
        match found:
            case {"$ref": str(path), **rest} if path.startswith("#/"):
                target = root
                for step in path.split("/")[1:]:
                    target = target.get(step) if isinstance(target, Mapping) else None
            case {"allOf": [only], **rest}:
                target = only
        if not isinstance(target, Mapping):
            break
        found = {**target, **rest}
    return found


def alternatives(schema: object, root: Schema) -> list[dict[str, Any]]:
    """Split a union, so that each schema has one `type`, or none if it allows all."""
    return list(islice(_alternatives(schema, root, 4), _MOST_ALTERNATIVES))


def _alternatives(schema: object, root: Schema, depth: int) -> Iterator[dict[str, Any]]:
    match found := resolved(schema, root):
        case {"anyOf": [_, *_] as options, **rest} | {"oneOf": [_, *_] as options, **rest} if depth:
            for option in options:
                yield from _alternatives(rest | resolved(option, root), root, depth - 1)
        case {"const": value, **rest}:
            yield rest | {"type": type_name(value), "enum": [value]}
        case {"enum": [_, *_] as values}:
            for name in dict.fromkeys(map(type_name, values)):
                yield found | {"type": name, "enum": [value for value in values if type_name(value) == name]}
        case {"type": [_, *_] as names}:
            yield from (found | {"type": name} for name in names)
        case _:
            yield found


def types_of(key: str, parameters: Schema) -> set[str]:
    """Return the types that an argument may have, with integers as numbers. The set is empty if the schema has none."""
    properties = resolved(parameters, parameters).get("properties")
    options = alternatives(properties.get(key) if isinstance(properties, Mapping) else None, parameters)
    return {str(option["type"]).replace("integer", "number") for option in options if "type" in option}


def with_definitions(schema: Schema, root: Schema) -> dict[str, Any]:
    """Return the schema with those of the root's definitions that it refers to, directly or not."""
    reached: dict[str, dict[str, Any]] = {}
    unread: list[object] = [schema]
    while unread:
        for group, name in _REFERENCE.findall(json.dumps(unread.pop(), ensure_ascii=False)):
            if isinstance(listed := root.get(group), Mapping) and name in listed and name not in reached.get(group, ()):
                reached.setdefault(group, {})[name] = listed[name]
                unread.append(listed[name])
    return {**schema, **reached}


def in_schema_order(value: Any, schema: object, root: Schema) -> Any:
    """Sort the keys of objects as their schemas list them, which is the only order that llguidance takes."""
    options = alternatives(schema, root) if isinstance(value, list | dict) else []
    if isinstance(value, list):
        items = next((option["items"] for option in options if "items" in option), None)
        return [in_schema_order(item, items, root) for item in value]
    if not isinstance(value, dict):
        return value
    listed = [option["properties"] for option in options if isinstance(option.get("properties"), Mapping)]
    properties: Schema = max(listed, key=lambda found: len(value.keys() & found), default={})
    return {
        key: in_schema_order(value[key], properties.get(key), root) for key in {**properties, **value} if key in value
    }
