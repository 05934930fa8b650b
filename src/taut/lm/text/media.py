"""Find the images, audio, video and files in a message, in the spellings of the usual APIs, and refuse them by name."""

import re
from collections.abc import Mapping

from taut.errors import InputError

_KINDS = {"image": "an image", "audio": "audio", "video": "a video", "file": "a file", "document": "a file"}
# It matches a part's type, such as `input_audio`, and a field that holds such data, such as Ollama's `images`.
_NAME = re.compile(rf"(?:input_|output_)?({'|'.join(_KINDS)})s?(?:_(?:url|data|file|path|pil|embed|base64)s?)?")
_ATTACHED = ("image", "audio", "video")  # Beside a text, `file` and `documents` are likelier to name or hold more text.
_SIGNATURES = {
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{0,8}[\x00-\x08]|RIFF.{4}WEBP|II\*\x00|MM\x00\*",
    "audio": rb"RIFF.{4}WAVE|ID3[\x02-\x04]|\xff[\xf2\xf3\xfb]|OggS\x00|fLaC[\x00\x80]|\x00.{3}ftypM4A",
    "a video": rb"\x00.{3}ftyp(?!hei|avif)|\x1a\x45\xdf\xa3|RIFF.{4}AVI ",
}


class MediaError(InputError):
    """Something other than text was given. `place` names it."""

    def __init__(self, place: str, kind: str) -> None:
        super().__init__(f"{place} holds {kind}, and taut takes only text. Leave it out, or describe it in words.")
        self.place = place


def attachments(fields: Mapping[str, object]) -> dict[str, str]:
    """Return the fields that hold images, audio or video, each with what to call its content."""
    named = {key: _NAME.fullmatch(key) for key, value in fields.items() if isinstance(key, str) and _is_given(value)}
    return {key: _KINDS[found[1]] for key, found in named.items() if found and found[1] in _ATTACHED}


def refuse_attachments(fields: Mapping[str, object], prefix: str = "") -> None:
    for key, kind in attachments(fields).items():
        raise MediaError(prefix + key, kind)


def refuse_media(messages: object) -> None:
    """Raise if a message has anything but text. A template would put a placeholder token there, or drop it."""
    for number, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        if not isinstance(message, Mapping):
            continue
        refuse_attachments(message, f"messages[{number}].")
        content = message.get("content")
        is_list = isinstance(content, list | tuple)
        for index, part in enumerate(content if isinstance(content, list | tuple) else [content]):
            if kind := kind_of_part(part):
                raise MediaError(f"messages[{number}].content" + f"[{index}]" * is_list, kind)


def media_in(data: bytes) -> str | None:
    """Return what to call a file's content, if it starts as a usual format of images, audio or video does."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def _is_given(value: object) -> bool:
    return bool(value) if isinstance(value, str | list | tuple | dict | int | None) else True


def kind_of_part(part: object) -> str | None:
    """Return what to call one part of a message's content, if it holds anything but text."""
    if not isinstance(part, Mapping):
        return _KINDS["image"] if type(part).__module__.startswith("PIL.") else None
    names = [part.get("type"), *(() if "text" in part else part)]
    found = (_NAME.fullmatch(name) for name in names if isinstance(name, str))
    return next(iter([*(_KINDS[match[1]] for match in found if match), *attachments(part).values()]), None)
