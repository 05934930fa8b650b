"""Make the files that a model's folder has for text: its tokenizer, chat templates and sampling defaults."""

from typing import Any

from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.named_templates import NAMED_TEMPLATES
from taut.lm.models.gguf.tokenizer import Vocabulary

_TEMPLATE = "tokenizer.chat_template"
SUPPRESSED_KEY = "tokenizer.ggml.suppress_tokens"
# Gives the key in a GGUF file for each setting of generation_config.json, and its type.
SAMPLING_KEYS: dict[str, tuple[str, type]] = {
    "temperature": ("general.sampling.temp", float),
    "top_k": ("general.sampling.top_k", int),
    "top_p": ("general.sampling.top_p", float),
    "min_p": ("general.sampling.min_p", float),
    "repetition_penalty": ("general.sampling.penalty_repeat", float),
}


def text_files(file: Metadata, vocabulary: Vocabulary) -> dict[str, dict[str, Any]]:
    """Return the contents of each JSON file, by its name."""
    named = {f"{role}_token": vocabulary.text_of(role) for role in ("bos", "eos", "unk", "pad")}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _templates(file, vocabulary), **named}
    sampling = {name: file.get(key) for name, (key, _) in SAMPLING_KEYS.items() if file.has(key)}
    if sampling.get("temperature"):
        sampling["do_sample"] = True
    if suppressed := file.items(SUPPRESSED_KEY, int, default=[]):
        sampling["suppress_tokens"] = suppressed
    return {
        "tokenizer.json": vocabulary.as_tokenizer(),
        "tokenizer_config.json": {key: value for key, value in settings.items() if value},
        "generation_config.json": token_ids(vocabulary) | sampling,
    }


def token_ids(vocabulary: Vocabulary) -> dict[str, Any]:
    return {"bos_token_id": vocabulary.roles.get("bos"), "eos_token_id": vocabulary.ends or None}


def _templates(file: Metadata, vocabulary: Vocabulary) -> str | list[dict[str, str]]:
    keys = [key for key in file.values if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")]
    templates = {key[len(_TEMPLATE) + 1 :] or "default": text for key in keys if (text := file.text(key)).strip()}
    templates = {name: NAMED_TEMPLATES.get(text.strip(), text) for name, text in templates.items()}
    for name in [name for name, text in templates.items() if "messages" not in text]:
        file.notes.append(
            f"has the chat template {templates.pop(name)!r:.60}, which is not used, since it never reads the messages "
            f"and is none of {', '.join(NAMED_TEMPLATES)}."
        )
    if vocabulary.adds("bos"):
        # llama.cpp puts the BOS before a conversation if the template does not, and some files rely on that.
        marks = ("bos_token", vocabulary.text_of("bos") or "")
        templates = {
            name: text if any(mark in text for mark in marks) else "{{ bos_token }}" + text
            for name, text in templates.items()
        }
    if [*templates] == ["default"]:
        return templates["default"]
    return [{"name": name, "template": text} for name, text in templates.items()]
