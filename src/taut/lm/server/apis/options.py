"""Translate llama.cpp's sampling options, which Ollama shares."""

from taut.lm.server.bodies import Json
from taut.lm.server.requests import CompletionRequest

_SAME = ("temperature", "top_k", "top_p", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty")
# Each key is the translated request's name for an option.
SAMPLING = {name: name for name in _SAME} | {"repetition_penalty": "repeat_penalty"}


def translated_options(given: Json, names: dict[str, str]) -> Json:
    options = {own: given.get(name) for own, name in names.items()}
    for name in ("max_tokens", "seed", "top_k"):  # Some clients write every number as a float.
        if isinstance(value := options[name], float) and value.is_integer():
            options[name] = int(value)
    # These values stand for no limit, and for a random seed.
    options["max_tokens"] = None if options["max_tokens"] in (-1, -2) else options["max_tokens"]
    return options | {"seed": None if options["seed"] == -1 else options["seed"]}


def text_request(values: Json) -> CompletionRequest:
    """Validate a completion. Unlike OpenAI's, it has no limit on its length by default."""
    return CompletionRequest.checked(values).model_copy(update={"max_tokens": values["max_tokens"]})
