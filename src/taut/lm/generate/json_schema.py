"""Check the `json_schema` option of a reply."""

import json
from collections.abc import Mapping
from typing import Any

from taut.errors import InputError

# The value of each of these keywords is a schema, or a list of schemas.
_NESTING = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
# Each of these maps names to schemas.
_NAMING = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_OTHERS = {
    *("type", "enum", "const", "format", "pattern", "minLength", "maxLength", "contentEncoding", "contentMediaType"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("required", "dependentRequired", "dependencies", "minProperties", "maxProperties"),
    *("$ref", "$schema", "$id", "id", "$anchor", "$comment", "$dynamicRef", "$dynamicAnchor", "$vocabulary"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    "discriminator",  # pydantic adds this to a union that the rest of its schema already enforces.
}


def checked_schema(schema: object) -> dict[str, Any]:
    """Return a copy of a JSON schema that was given in Python. True allows any JSON, as {} does."""
    if schema is True:
        return {}
    if hasattr(schema, "model_json_schema"):
        raise InputError(f"json_schema is {schema!r:.60}, a pydantic model; give its `model_json_schema()`.")
    if not isinstance(schema, Mapping):
        raise InputError(
            f"json_schema is {schema!r:.60}; give a JSON schema as an object (a dict), or {{}} for any JSON."
        )
    try:
        return dict(json.loads(json.dumps(dict(schema), allow_nan=False, ensure_ascii=False).encode()))
    except (TypeError, ValueError, RecursionError) as problem:
        raise InputError(f"json_schema cannot be written as JSON: {problem}. Correct it.") from None


def unknown_keywords(schema: dict[str, Any]) -> set[str]:
    """Return the keys that JSON Schema ignores, as in a misspelling or in an example that is given as a schema."""
    unknown: set[str] = set()
    unread: list[object] = [schema]
    while unread:
        match unread.pop():
            case list(schemas):
                unread += schemas
            case dict(keywords):
                unknown |= keywords.keys() - _NESTING - _NAMING - _OTHERS
                unread += [keywords[key] for key in keywords.keys() & _NESTING]
                maps = [keywords[key] for key in keywords.keys() & _NAMING]
                unread += [[*named.values()] for named in maps if isinstance(named, dict)]
    return {key for key in unknown if not key.startswith("x-")}
