"""List the models that a server offers. A request's `model` is only ever looked up here, and never opened."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from taut.errors import InputError, ModelError
from taut.lm.models.adapters.locating import Located
from taut.lm.models.adapters.settings import ADAPTER_CONFIG
from taut.lm.models.config import Config
from taut.lm.models.gguf.locating import LocatedGguf
from taut.lm.models.source import Source, engine_refusal, locate_source
from taut.lm.models.wrappers import text_config
from taut.lm.server.errors import ApiError
from taut.store import model_store
from taut.store.folder import is_taut_folder
from taut.store.gguf_names import whole_name
from taut.store.hf_config import CONFIG
from taut.store.hub import LATEST_TAG
from taut.store.model_store import StoredModel
from taut.store.module_folder import CARRIED_PATTERNS
from taut.store.text import read_object

# The tokenizer, its copies and a batch's buffers take about this much for each token of the vocabulary. That is the
# most that was measured, with SmolLM2 and SmolLM3.
_BYTES_A_TOKEN = 3000
_MOST_SUGGESTED = 12


@dataclass(frozen=True)
class Listing:
    """One version of a model that is on offer. When a stored model is replaced, its new listing is not equal to it."""

    summary: StoredModel
    place: Path  # This folder or GGUF file opens without the Hub.
    loaded_bytes: int = field(compare=False)  # The model takes about this much memory, without its KV cache.
    located: Located | None = field(default=None, compare=False)  # It keeps an adapter's overlay from being removed.

    @property
    def name(self) -> str:
        return self.summary.name

    @property
    def source(self) -> str | None:
        """Return what the model was made from. Clients are not told where on this machine that lies."""
        source = self.summary.source
        return Path(source).name if source and Path(source).is_absolute() else source


def read_text_config(folder: Path) -> dict[str, Any]:
    return dict(text_config(Config(read_object(folder / CONFIG), folder / CONFIG)).values)


def _loaded_bytes(folder: Path) -> int:
    sizes: Counter[str] = Counter()  # A checkpoint may hold its weights in several formats, of which one is read.
    try:
        for path in filter(Path.is_file, folder.iterdir()):
            sizes[path.suffix] += path.stat().st_size
        vocabulary = read_text_config(folder).get("vocab_size")
    except (OSError, ModelError):
        return 0  # Loading will say what is wrong.
    return (sizes[".safetensors"] or sizes[".bin"]) + (
        _BYTES_A_TOKEN * vocabulary if isinstance(vocabulary, int) else 0
    )


def located_of(source: Source) -> Located:
    return source.located or Located(source.folder, None)


def model_id(given: str, located: Located) -> str:
    """Return a model's stored name, the name of its folder or its file, or its Hub name."""
    folder = Path(os.path.abspath(located.folder))  # noqa: PTH100 (Path's version follows links)
    if stored := model_store.name_in_store(located.folder):
        return stored
    if not located.is_local(given):
        return given
    local = whole_name(located.parts[0].name) if isinstance(located, LocatedGguf) else folder.name
    return local.encode(errors="replace").decode()


def named_listing(name: str, located: Located) -> Listing:
    summary, place = model_store.summarize(name, located.folder), located.folder
    if isinstance(located, LocatedGguf):
        record, place = located.record, located.parts[0]
        summary = replace(summary, nbytes=record.file_bytes, recipe=record.file_type, source=None)
    return Listing(summary, place.absolute(), _loaded_bytes(located.folder), located)


def locate(given: str) -> Located:
    """Find a model that the user named, and download it if need be, for the engine or for transformers."""

    def vet(folder: Path) -> None:
        if (refusal := engine_refusal(folder)) and not refusal.may_fall_back:
            raise refusal

    return locate_source(given, vet, CARRIED_PATTERNS)


class Catalog:
    """Any thread may call these methods. They may read the disk."""

    may_change = False

    def listings(self) -> list[Listing]:
        raise NotImplementedError

    def look_up(self, name: str) -> Listing | None:
        raise NotImplementedError

    def check(self, listing: Listing) -> None:
        """Raise if the model must not be loaded for a request."""

    def find(self, name: str | None) -> Listing:
        """Return the model that serves a request for this name."""
        return self.named(name)

    def named(self, name: str | None) -> Listing:
        """Return the model of this name, which may be left out if there is only one."""
        if name and (found := self.look_up(name) or self.look_up(name.removesuffix(f":{LATEST_TAG}"))):
            return found
        listings = self.listings()
        if not name and len(listings) == 1:
            return listings[0]
        names = [repr(listing.name) for listing in listings]
        listed = ", ".join(names[:_MOST_SUGGESTED]) + ", and others" * (len(names) > _MOST_SUGGESTED)
        advice = f"Ask for {'one of ' * (len(names) > 1)}{listed}." if names else "Add one with `taut pull`."
        if not name:
            raise ApiError(f"model is missing, and the server has {len(names)} models. {advice}", "model")
        raise ApiError(f"There is no model {name!r:.80} here. {advice}", "model", status=404, code="model_not_found")


class NamedModels(Catalog):
    """These are the models that were named on the command line."""

    def __init__(self, listings: Sequence[Listing], *, takes_any_name: bool = False) -> None:
        self._by_name, self._takes_any_name = {listing.name: listing for listing in listings}, takes_any_name

    @classmethod
    def of(cls, models: Sequence[str]) -> "NamedModels":
        """Locate the models. Those whose ids would be the same go by the names that the user gave."""
        found = [locate(given) for given in models]
        ids = [*map(model_id, models, found)]
        names = [own if ids.count(own) == 1 else given for own, given in zip(ids, models, strict=True)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{repeated[0]} is named twice. Name each model once.")
        return cls([*map(named_listing, names, found)])

    def listings(self) -> list[Listing]:
        return [*self._by_name.values()]

    def look_up(self, name: str) -> Listing | None:
        return self._by_name.get(name)

    def find(self, name: str | None) -> Listing:
        return self.named(None if self._takes_any_name else name)


class StoredModels(Catalog):
    """These are the models that are in the user's store at the time of asking."""

    may_change = True

    def listings(self) -> list[Listing]:
        return [*map(_stored_listing, model_store.stored_models())]

    def look_up(self, name: str) -> Listing | None:
        return _stored_listing(stored) if (stored := model_store.find_stored(name)) else None

    def check(self, listing: Listing) -> None:
        if self.named(listing.name) != listing:  # The memory was counted for the earlier model.
            message = f"{listing.name} was replaced while this request waited for it. Try again."
            raise ApiError(message, status=503, code="model_replaced")
        if (listing.place / ADAPTER_CONFIG).exists() and not is_taut_folder(listing.place):
            raise ModelError("It is an adapter, whose base might have to be downloaded. Add it with `taut pull`.")


def _stored_listing(stored: StoredModel) -> Listing:
    return Listing(stored, stored.folder.absolute(), _loaded_bytes(stored.folder))
