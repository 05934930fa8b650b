"""Describe the models to Ollama's clients, without loading any."""

import contextlib
import functools
import hashlib
import importlib.metadata
import sys
import time
from pathlib import Path
from typing import Literal

from taut.errors import ModelError
from taut.lm.calls.tool_template import ToolTemplate
from taut.lm.models.config import Config
from taut.lm.models.source import LICENCE_FILES
from taut.lm.server.apis.exchange import Exchange
from taut.lm.server.apis.models import timestamp
from taut.lm.server.bodies import Json, OpenPart, without_nulls
from taut.lm.server.catalog import Listing, read_text_config
from taut.lm.server.errors import ApiError
from taut.lm.server.pool import Pool
from taut.lm.text.chat import read_chat_template
from taut.lm.text.infill import find_infill
from taut.lm.text.templates import read_template_texts
from taut.lm.text.tokenizer import Tokenizer
from taut.store.folder import MANIFEST
from taut.store.hf_config import CONFIG
from taut.store.hub import LATEST_TAG
from taut.store.model_store import StoredModel
from taut.store.text import read_object, read_text

_OLLAMA_VERSION = "0.24.0"  # Clients choose features by it. This is the release whose command line was tried.
_LATEST_EXPIRY = 100 * 365 * 86_400  # Ollama's command line shows a time this far away as "Forever".
# Continue fills in the middle only if the template has the name that a Go template would use.
_SUFFIX_NOTE = "{# taut fills in the middle, given a .Prompt and a .Suffix. #}"
_NO_EMBEDDINGS = "taut runs no embedding models. Use another server for them."
_NO_CREATING = "Make a model with `taut pull` or `taut compress` on the server's machine."
# Each of Ollama's routes that taut lacks has the advice that a caller gets.
_UNSUPPORTED = {
    "pull": "Run `taut pull NAME` on the server's machine.",
    "push": "Run `taut push` on the server's machine.",
    "delete": "Run `taut rm NAME` on the server's machine.",
    **dict.fromkeys(("create", "copy", "blobs"), _NO_CREATING),
    **dict.fromkeys(("embed", "embeddings"), _NO_EMBEDDINGS),
}


def unsupported(path: str) -> ApiError | None:
    route = path.removeprefix("/api/").partition("/")[0]
    advice = _UNSUPPORTED.get(route)
    return ApiError(f"This server is taut, which has no /api/{route}. {advice}", status=501) if advice else None


def version() -> Json:
    return {"version": _OLLAMA_VERSION, "taut": importlib.metadata.version("taut")}


def _read_if_sound(path: Path) -> Json:
    """A damaged model is still listed. Loading it says what is wrong."""
    with contextlib.suppress(ModelError):
        return read_object(path, optional=True)
    return {}


def _weight_count(listing: Listing) -> int | None:
    about = _read_if_sound(listing.summary.folder / MANIFEST).get("about")
    return count if isinstance(about, dict) and isinstance(count := about.get("weights"), int) else None


def _details(listing: Listing) -> Json:
    about, count = listing.summary, _weight_count(listing)
    family = str(_read_if_sound(about.folder / CONFIG).get("model_type", ""))
    size = "" if not count else f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    kind = "gguf" if listing.place.is_file() else "taut" if (about.folder / MANIFEST).exists() else "safetensors"
    details = {"parent_model": listing.source or "", "format": kind, "family": family, "families": [family]}
    return details | {"parameter_size": size, "quantization_level": about.recipe or ""}


def _entry(listing: Listing) -> Json:
    """The digest changes with the model, but is not a hash of its weights."""
    name = listing.name if ":" in listing.name else f"{listing.name}:{LATEST_TAG}"
    digest = hashlib.sha256(ascii(listing.summary).encode()).hexdigest()
    return {"name": name, "model": name, "digest": digest, "details": _details(listing)}


def tags(pool: Pool) -> Json:
    listings = pool.catalog.listings()
    listed = [
        _entry(own) | {"modified_at": timestamp(own.summary.modified), "size": own.summary.nbytes} for own in listings
    ]
    return {"models": listed}


def running(pool: Pool) -> Json:
    listed = []
    for own in pool.loaded():
        assert own.service
        sizes = {
            "size": own.held_bytes,
            "size_vram": own.held_bytes * own.service.worker.scheduler.engine.device.is_gpu,
        }
        expiry = timestamp(time.time() + min(own.seconds_left, _LATEST_EXPIRY))
        listed.append(_entry(own.listing) | sizes | {"expires_at": expiry, "context_length": own.service.context})
    return {"models": listed}


@functools.lru_cache(64)
def _abilities(summary: StoredModel) -> tuple[str, list[str]]:
    """Return the model's chat template and its capabilities. Reading a tokenizer can take a second."""
    tokenizer = Tokenizer(summary.folder, sys.maxsize)
    declared = Config(_read_if_sound(path := summary.folder / "generation_config.json"), path).integers("eos_token_id")
    template, ends = read_chat_template(tokenizer), {*declared, tokenizer.token_id("eos") or 0}
    tools = ToolTemplate(template, tokenizer, ends) if template else None
    found = {
        "completion": True,
        "tools": tools and tools.shows_tools and tools.form,
        "thinking": template and template.reasoning,
        "insert": find_infill(tokenizer),
    }
    text = read_template_texts(tokenizer)["default"][1] if template else ""
    return text + _SUFFIX_NOTE * bool(found["insert"]), [name for name, is_able in found.items() if is_able]


class _ShowBody(OpenPart):
    model: str = ""
    name: str = ""  # This is the earlier spelling.
    # Ollama's command line sends these, though empty.
    system: Literal[""] = ""
    template: Literal[""] = ""
    verbose: bool = False


class Show(Exchange):
    def read(self, values: Json) -> None:
        body = _ShowBody.checked(values)
        self.model, self.unused = body.model or body.name, body.undeclared() + ["verbose"] * body.verbose

    def answer_unloaded(self, pool: Pool, listing: Listing) -> Json:
        folder, details = listing.summary.folder, _details(listing)
        config = read_text_config(folder)
        contexts = [own.service.context for own in pool.loaded() if own.service and own.listing == listing]
        context = next(iter(contexts), config.get("max_position_embeddings"))
        sizes = {"context_length": context}
        sizes |= {"embedding_length": config.get("hidden_size"), "block_count": config.get("num_hidden_layers")}
        facts = {"general.architecture": details["family"], "general.basename": listing.name}
        facts |= {"general.parameter_count": _weight_count(listing)}
        facts |= {f"{details['family']}.{name}": value for name, value in sizes.items()}
        licences = [read_text(folder / name, ModelError) for name in LICENCE_FILES if (folder / name).exists()]
        template, capabilities = _abilities(listing.summary)
        return {
            "modified_at": timestamp(listing.summary.modified),
            "details": details,
            "model_info": without_nulls(facts),
            "capabilities": capabilities,
            "template": template,
            "parameters": f"num_ctx {context}" if context else "",  # Continue shortens its prompts to fit this.
            "license": "\n".join(licences),
        }
