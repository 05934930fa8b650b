"""Drive a scheduler by hand, on models that cannot go back to every length, and record the logits that it delivers."""

import numpy as np
import pytest
import tiny
import tiny_families
import tiny_hybrids

import taut
from taut.kernels.cpu import choose_cpu
from taut.kernels.device import PAGE_SLOTS
from taut.lm.generate.cache_settings import open_engine, open_offloading, read_settings
from taut.lm.generate.drafts import Speculation
from taut.lm.generate.engine import Feed
from taut.lm.generate.generation import Client, Generation
from taut.lm.generate.head_engine import HeadEngine
from taut.lm.generate.memory import CappedMemory, Memory
from taut.lm.generate.prefix_cache import PrefixCache
from taut.lm.generate.reply_parser import ReplyParser
from taut.lm.generate.sampling import Sampler, Sampling
from taut.lm.generate.scheduler import Observer, Scheduler
from taut.lm.generate.snapshots import LEAST_GAIN, MOST_SNAPSHOTS, PROMPT_MARGIN
from taut.lm.models.draft_head import open_draft_head
from taut.lm.models.source import open_source
from taut.lm.text.prompts import Prompts
from taut.lm.text.reply import ReplyText, StopStrings

CONTEXT = 4096
WINDOW = 70
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_FORGETFUL = {
    "window": (tiny.build, "gemma3_text", _WINDOWS | {"head_dim": 16}),
    "recurrent": (tiny_hybrids.build, "qwen3_5_text", {}),
    "recurrent and window": (tiny_hybrids.build, "lfm3", {"sliding_window": WINDOW}),
    "only recurrent": (tiny_hybrids.build, "mamba2", {}),
    "only windows": (tiny.build, "mistral", {"sliding_window": WINDOW}),
    "shared windows": (tiny_families.build, "gemma4", {"sliding_window": WINDOW}),
    "chunks": (tiny_families.build, "llama4", {"attention_chunk_size": 100}),
}
FORGETFUL = [pytest.param(name, marks=[pytest.mark.slow] * (at >= 2)) for at, name in enumerate(_FORGETFUL)]


def save_forgetful(name, folder):
    build, model_type, settings = _FORGETFUL[name]
    return tiny.save(build(model_type, max_position_embeddings=CONTEXT, **settings), folder)


def compress_forgetful(name, folder, kv):
    source = save_forgetful(name, folder / "source")
    (source / "text").write_text(tiny.PROSE * 4)
    taut.compress(source, folder / "compressed", kv=kv, calibration=source / "text")
    return folder / "compressed"


def random_tokens(seed, count):
    return np.random.default_rng(seed).integers(3, 259, size=count).tolist()


def engine_of(folder, kv="f16", budget=None, policy=None):
    return open_engine(open_source(folder), choose_cpu(1), read_settings(kv, budget, policy, None))


def keeping_every_page(engine):
    engine.kv.save_before_freeing(lambda sequence: None, CONTEXT)
    return engine


class Recording(Generation):
    def __post_init__(self):
        super().__post_init__()
        self.logits = []

    def take(self, logits, position):
        if position + 1 == len(self.tokens):
            self.logits.append(logits.copy())
        super().take(logits, position)


class Rig(Observer):
    """With a `limit` this has the server's memory policy, and otherwise that of `Model`."""

    def __init__(self, folder, *cache, limit=None, store=None, lookup=False, draft=None, max_streams=8, head=False):
        source, self.engine = open_source(folder), engine_of(folder, *cache)
        if head:
            parts = source.plan, source.weights, self.engine.device, self.engine.kv
            self.engine = HeadEngine(*parts, head=open_draft_head(source))
        self._reference = keeping_every_page(engine_of(folder, *cache))
        self._tokenizer = Prompts(source).tokenizer
        settings = read_settings(self.engine.kv.layout.encoding, None, None, store)
        self.prefixes = PrefixCache(self.engine, open_offloading(source, self.engine, settings))
        self.draft = draft and engine_of(draft)
        self.memory = (
            CappedMemory(self.prefixes, self.engine, self.draft, limit, 1e9) if limit else Memory(self.prefixes)
        )
        speculation = Speculation(lookup, self.draft)
        self.scheduler = Scheduler(
            self.engine, self.memory, speculation, max_streams=max_streams, observer=self, may_slice=True
        )
        self.rows = self.steps = self.preemptions = self.drafted = self.accepted = self.most_bytes = 0
        forward = self.engine.forward

        def counted(*feeds):
            self.rows, self.steps = self.rows + sum(len(feed.tokens) for feed in feeds), self.steps + 1
            logits = forward(*feeds)
            self.most_bytes = max(self.most_bytes, self.used_bytes)
            return logits

        self.engine.forward = counted

    @property
    def used_bytes(self):
        return self.engine.used_bytes + (self.draft.used_bytes if self.draft else 0)

    def on_logits(self, stream, added, drafted):
        self.drafted, self.accepted = self.drafted + drafted, self.accepted + max(0, added - 1)

    def on_preemption(self):
        self.preemptions += 1

    def submit(self, prompt, max_tokens=4, seed=0, client=None):
        """Add a reply that mostly draws from three tokens, so that lookup finds draft tokens."""
        text = ReplyText(self._tokenizer, [], frozenset(), StopStrings(None), "")
        sampler = Sampler(Sampling(temperature=0.7, seed=seed, logit_bias=dict.fromkeys([70, 71, 72], 12.0)))
        generation = Recording(prompt, max_tokens, sampler, text, ReplyParser(text, None, False), client or Client())
        self.scheduler.streams.add([generation])
        return generation

    def step(self):
        """Run one step, and say whether any reply is left."""
        self.scheduler.step()
        self.scheduler.retire()
        return bool(self.scheduler.streams.running or self.scheduler.streams.waiting)

    def finish(self):
        while self.step():
            pass

    def ask(self, prompt, **options):
        """Generate one reply, and check its logits."""
        generation = self.submit(prompt, **options)
        self.finish()
        self.check(generation)
        return generation

    def fresh_logits(self, generation):
        """Compute a reply's logits in one feed, with no reuse and no page freed."""
        sequence = self._reference.new_sequence()
        sequence.prompt_length = len(generation.prompt)
        return self._reference.forward(Feed(sequence, generation.tokens[:-1], generation.generated))

    def check(self, generation):
        assert generation.outcome == "length" or generation.cancelled
        assert not generation.generated or np.array_equal(generation.logits, self.fresh_logits(generation))


def random_traffic(rig, random):
    """Send prompts that continue, repeat or edit earlier ones, and cancel some.

    Return the replies, each with the tokens that it should reuse if nothing was dropped for lack of memory.
    """
    replies = {}
    while len(replies) < 14:
        recent, prompt, reusable = [*replies][-4:], [], 0
        if recent and random.random() < 0.8:
            earlier = recent[random.integers(len(recent))]
            asked, whole = len(earlier.prompt), len(earlier.tokens)
            cut = min(600, random.choice([whole, asked, max(0, asked - 4), random.integers(whole)]))
            prompt = earlier.tokens[:cut]
            if earlier.outcome and cut >= asked - 4:
                reusable = asked - PROMPT_MARGIN - LEAST_GAIN - PAGE_SLOTS * rig.engine.kv.layout.packs
        prompt += random_tokens(random, random.choice([0, 1, 20, 70, 300]) if prompt else random.integers(1, 500))
        replies[rig.submit(prompt[:700], int(random.choice([1, 10, 40, 200])), len(replies))] = reusable
        for _ in range(random.choice([0, 1, 4, 30])):
            rig.step()
            assert all(len(sequence.snapshots) <= MOST_SNAPSHOTS for sequence in rig.prefixes.begun)
        if recent and random.random() < 0.2:
            recent[random.integers(len(recent))].cancelled = True
    rig.finish()
    return replies
