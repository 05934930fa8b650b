"""List the models at /v1/models, as OpenAI's API does, or as Anthropic's does for its clients."""

from datetime import UTC, datetime

from taut.lm.server.bodies import Json
from taut.lm.server.catalog import Listing
from taut.lm.server.pool import Pool


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def model_cards(pool: Pool, listings: list[Listing], *, for_anthropic: bool) -> list[Json]:
    contexts = {own.listing: own.service.context for own in pool.loaded() if own.service}
    return [_card(listing, contexts.get(listing), for_anthropic) for listing in listings]


def _card(listing: Listing, context: int | None, for_anthropic: bool) -> Json:
    about = listing.summary
    facts = {"bytes": about.nbytes, "kl": about.kl, "recipe": about.recipe, "source": listing.source}
    card = {"id": about.name, "object": "model", "created": int(about.modified), "owned_by": "taut"}
    card |= {"max_model_len": context, "taut": facts | {"loaded": context is not None}}
    if for_anthropic:
        card |= {"type": "model", "display_name": about.name, "created_at": timestamp(about.modified)}
        card |= {"lifecycle": "active", "max_input_tokens": context}
    return card


def model_list(pool: Pool, *, for_anthropic: bool) -> Json:
    cards = model_cards(pool, pool.catalog.listings(), for_anthropic=for_anthropic)
    ids = [card["id"] for card in cards] or [None]
    paging = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]} if for_anthropic else {}
    return {"object": "list", "data": cards} | paging
