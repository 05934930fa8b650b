"""Keep the counts and times of streamed replies up to date."""

import weakref

from taut.lm.generate.admission import Stream
from taut.lm.generate.generation import Client, Generation
from taut.lm.generate.scheduler import Observer
from taut.lm.generate.shared_scheduler import NewGeneration
from taut.lm.text.reply import ReplyStats


class StatsKeeper(Observer):
    def __init__(self) -> None:
        self._stats: weakref.WeakKeyDictionary[Generation, ReplyStats] = weakref.WeakKeyDictionary()

    def watching(self, new_generation: NewGeneration, stats: ReplyStats) -> NewGeneration:
        def new_watched_generation(client: Client) -> Generation:
            generation = new_generation(client)
            self._stats[generation] = stats
            return generation

        return new_watched_generation

    def on_logits(self, stream: Stream, added: int, drafted: int) -> None:
        generation = stream.generation
        if added and (stats := self._stats.get(generation)):
            stats.cached_tokens, stats.reply_tokens = generation.cached_tokens, generation.generated
            stats.prompt_seconds = generation.first_token_at - generation.asked_at
            stats.reply_seconds = generation.last_token_at - generation.first_token_at
            stats.draft_tokens += drafted
            stats.accepted_tokens += added - 1
