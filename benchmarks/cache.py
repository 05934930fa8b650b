"""Measure each KV cache option's size, accuracy and speed, and compare with llama.cpp. See docs/benchmarks.md."""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from peer import LlamaCpp, add_peer_options, ratios_of

from taut.kernels.cpu import choose_cpu
from taut.kernels.device import PAGE_SLOTS
from taut.lm.generate.cache_settings import CacheSettings, open_engine, open_offloading
from taut.lm.generate.engine import Engine, Feed
from taut.lm.measure.evaluation import Subject, kl_divergences, log_softmax, read_chunks
from taut.lm.measure.needles import hide_needles, needles_found
from taut.lm.measure.speed import time_offloading
from taut.lm.models.source import open_source
from taut.lm.state.eviction import Eviction
from taut.lm.state.sequence import Sequence
from taut.lm.text.prompts import Prompts

DECODED = 64
SCORED = 255


def settings_of(name: str) -> CacheSettings:
    """Parse ENCODING[:POLICY[:BUDGET]], such as q4, f16:rocketkv:1024 or f16:fastgen."""
    encoding, policy, budget = [*name.split(":"), None, None][:3]
    return CacheSettings(encoding or "", int(budget) if budget else None, policy)


def decode_rate(engine: Engine, base: Sequence, tokens: list[int]) -> float:
    sequence = base.fork()
    sequence.reserve(1)
    start = time.perf_counter()
    for token in tokens:
        engine.forward(Feed(sequence, [token]))
    return len(tokens) / (time.perf_counter() - start)


def mean_kl(found: np.ndarray, expected: np.ndarray) -> str:
    kl = kl_divergences(found, expected)
    return f"added KL {kl.mean():.4f} +/- {kl.std() / np.sqrt(len(kl)):.4f}"


@dataclass(frozen=True)
class Resumed(Subject):
    base: Sequence | None = None  # Holds the prefilled prefix that all prompts share.

    def read(self, tokens: list[int], prompt_length: int) -> Sequence:
        assert self.base
        sequence = self.base.fork()
        sequence.prompt_length = prompt_length
        if policy := self.engine.new_sequence().find(Eviction):
            sequence.attach(policy)
        self.engine.forward(Feed(sequence, tokens[len(sequence.tokens) :], 0))
        return sequence


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.source, self.cpu = options, open_source(options.folder), choose_cpu(options.threads)
        self.peer = LlamaCpp(options.llama_source, options.llama_programs, options.work, options.threads)
        self.depth: int = options.depth

    def _engine(self, name: str) -> Engine:
        return open_engine(self.source, self.cpu, settings_of(name))

    def _text(self, length: int) -> list[int]:
        return read_chunks(self.source, self.source, self.options.text, 1, length)[0]

    def _scored(self, engine: Engine, base: Sequence, tokens: list[int]) -> np.ndarray:
        return log_softmax(engine.forward(Feed(base.fork(), tokens, len(tokens))), engine)

    def _subjects(self, prompt: list[int]) -> Iterator[tuple[str, Resumed]]:
        """Yield a subject for each cache. Those with one encoding share the prefill, except for its last page.

        Eviction must see the queries of that page.
        """
        firsts: dict[str, Resumed] = {}
        for name in self.options.caches:
            own, encoding = self._engine(name), settings_of(name).encoding
            if encoding not in firsts:
                plain = open_engine(self.source, self.cpu, CacheSettings(encoding))
                start, base = time.perf_counter(), plain.new_sequence()
                plain.forward(Feed(base, prompt[:-PAGE_SLOTS], 0))
                print(f"{encoding}: prefill {len(base.tokens) / (time.perf_counter() - start):.0f} tokens/s")
                firsts[encoding] = Resumed(plain, None, base)
            own.kv.pool = firsts[encoding].engine.kv.pool
            yield name, replace(firsts[encoding], engine=own)

    def caches(self) -> None:
        """Prefill one prompt into each cache, score the text that follows, and time decoding in alternating rounds."""
        text, count = self._text(min(self.depth + SCORED, self.source.plan.context)), self.options.needles
        haystack = hide_needles(Prompts(self.source), text[: self.depth], count) if count else None
        prompt, following = haystack.tokens if haystack else text[: self.depth], text[self.depth :]
        engines, bases, scores = dict[str, Engine](), dict[str, Sequence](), dict[str, np.ndarray]()
        full = self.options.caches[0]
        for name, subject in self._subjects(prompt):
            start, engines[name] = time.perf_counter(), subject.engine
            base = bases[name] = subject.read(prompt, len(prompt))
            seconds, scores[name] = time.perf_counter() - start, self._scored(subject.engine, base, following)
            if base.is_shareable:
                base.reserve(1)
            facts = [
                f"{base.nbytes / 1e6:.1f} MB, {base.nbytes / bases[full].nbytes:.1%}",
                mean_kl(scores[name], scores[full]),
            ]
            facts += [] if base.is_shareable else [f"evicting took {seconds:.1f} s"]
            facts += [f"{needles_found(subject, haystack, lambda _: None)} of {count} needles"] if haystack else []
            print(f"{name} at {len(prompt)}: {', '.join(facts)}", flush=True)
        engines["depth 0"], bases["depth 0"] = engines[full], engines[full].new_sequence()
        rates: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(self.options.rounds):
            for name, engine in engines.items():
                rates[name].append(decode_rate(engine, bases[name], following[: 4 if name == "palu" else DECODED]))
        for name, own in rates.items():
            against = f"to {full} {ratios_of(own, rates[full])}; to depth 0 {ratios_of(own, rates['depth 0'])}"
            print(f"{name}: decode {statistics.median(own):.1f} tokens/s; {against}")

    def peer_speed(self) -> None:
        """Compare decode speed with llama.cpp's f16 cache, which is faster than its quantized ones."""
        file, text = (
            self.peer.quantize(open_source(self.options.original).folder, "Q4_0"),
            self._text(self.depth + DECODED),
        )
        engines = {name: self._engine(name) for name in ("f16", "q4")}
        bases = {name: Subject(engine).read(text[: self.depth], self.depth) for name, engine in engines.items()}
        rates: dict[str, list[float]] = {name: [] for name in (*engines, "0", "1")}
        for _ in range(self.options.peer_rounds):
            for name, engine in engines.items():
                rates[name].append(
                    statistics.fmean(decode_rate(engine, bases[name], text[self.depth :]) for _ in range(3))
                )
            for attention in "01":
                rates[attention].append(self.peer.speed(file, ("-fa", attention, "-d", str(self.depth)), 0, DECODED, 2))
        best = max("01", key=lambda attention: statistics.median(rates[attention]))
        print(f"llama.cpp -fa {best}: {statistics.median(rates[best]):.1f} tokens/s")
        for name in engines:
            print(f"taut {name}: {statistics.median(rates[name]):.1f} tokens/s; {ratios_of(rates[name], rates[best])}")

    def peer_loss(self) -> None:
        """Score each tool's 4-bit cache against its own f16 cache, on the second half of one chunk."""
        text, found = self._text(self.depth)[:-1], []
        for engine in map(self._engine, ("f16", "q4")):
            found.append(log_softmax(engine.forward(Feed(engine.new_sequence(), text, len(text) // 2)), engine))
        print(f"taut q4: {mean_kl(found[1], found[0])}", flush=True)
        file = self.peer.quantize(open_source(self.options.original).folder, "Q4_0")
        print(f"llama.cpp q4_0: added KL {self.peer.cache_loss(file, self.options.text, self.depth, 'q4_0'):.4f}")

    def prompt_cache(self) -> None:
        """Measure KVTC's compression ratio, its added KL divergence, and the time to offload and restore."""
        text, engine = self._text(self.depth + SCORED), self._engine("f16")
        offloading = open_offloading(self.source, engine, CacheSettings(store="memory"))
        assert offloading
        speed, live, restored = time_offloading(engine, offloading.codec, text[: self.depth])
        loss = mean_kl(*(self._scored(engine, sequence, text[self.depth :]) for sequence in (restored, live)))
        print(f"KVTC: {speed.live_bytes / speed.parked_bytes:.2f} x smaller, {loss}")
        print(
            f"prefill {speed.prefill_seconds:.1f} s, offload {speed.park_seconds:.1f} s, "
            f"restore {speed.restore_seconds:.2f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("parts", nargs="+", choices=["caches", "prompt_cache", "peer_speed", "peer_loss"])
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument(
        "--caches",
        nargs="+",
        default=["f16", "q8", "q4", "qjl"],
        help="the caches to measure, as ENCODING[:POLICY[:BUDGET]]; the first is the baseline",
    )
    add_peer_options(parser)
    for name, default in {"depth": 4096, "needles": 0, "threads": 2, "rounds": 5, "peer-rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    benchmark = Benchmark(options)
    for part in options.parts:
        getattr(benchmark, part)()
        sys.stdout.flush()


if __name__ == "__main__":
    main()
