"""Read the names of stored models, NAME or NAME:TAG, and map them to folder names that every system allows.

A stored name has no slash, so it never hides OWNER/REPO on the Hugging Face Hub.
"""

import re

from taut.errors import InputError

DEFAULT_TAG = "latest"  # As in Ollama, NAME:latest is NAME.
_TAG_MARK = "+"  # Windows allows no colon in a file's name.
_NAME_LENGTH, _TAG_LENGTH = 96, 40  # The first is the Hub's limit too.
_WORD = re.compile(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?")
_BEING_REPLACED = re.compile(r".*\.replaced-[0-9a-f]{8}")  # An old folder has such a name for a moment.
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?")  # Windows has these in every folder.


def canonical(name: object) -> str | None:
    """Return the name in lower case and without the default tag, or None if no stored model may have it."""
    if not isinstance(name, str) or not name.isascii() or _BEING_REPLACED.fullmatch(name.lower()):
        return None
    base, colon, tag = name.lower().partition(":")
    if not _WORD.fullmatch(base) or len(base) > _NAME_LENGTH or _DEVICE.fullmatch(base):
        return None
    if colon and not (_WORD.fullmatch(tag) and len(tag) <= _TAG_LENGTH):
        return None
    return base if tag in ("", DEFAULT_TAG) else f"{base}:{tag}"


def check_name(name: object) -> str:
    if not (found := canonical(name)):
        raise InputError(
            f"{name!r:.160} cannot name a stored model. Give NAME or NAME:TAG, like smol:small, of up to "
            f"{_NAME_LENGTH} and {_TAG_LENGTH} ASCII letters and digits, with . _ or - between them. Windows keeps a "
            "few names for itself, such as con and nul."
        )
    return found


def name_from(text: str, tag: str = "") -> str:
    """Return the stored name that is closest to any text, such as the name of a repository or of a file."""

    def word(part: str, length: int) -> str:
        return re.sub(r"[^a-z0-9._]+", "-", part.lower())[:length].strip("._-")

    base, suffix = word(text, _NAME_LENGTH), f":{word(tag, _TAG_LENGTH) or DEFAULT_TAG}"
    return canonical(base + suffix) or check_name(word(f"model-{base}", _NAME_LENGTH) + suffix)


def folder_name(name: str) -> str:
    return check_name(name).replace(":", _TAG_MARK)


def name_of_folder(own_name: str) -> str | None:
    """Return the name of the model in this folder of the store, or None if the folder is something else."""
    name = canonical(own_name.replace(_TAG_MARK, ":"))
    return name if name and folder_name(name) == own_name else None
