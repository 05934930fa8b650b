"""Run the same GGUF files in taut and in llama.cpp: their speed, their KL divergence, and taut's first token.

    python benchmarks/gguf_speed.py Q4_0.gguf Q4_K_M.gguf --llama-programs peer/bin [--parts speed quality start] \\
        --original MODEL --llama-source llama.cpp --work work/MODEL --text wiki.test.txt

Only "quality" needs the options of the second line. It converts the original to WORK/bf16.gguf, unless that exists.
"""

import argparse
import functools
import statistics
from pathlib import Path

import numpy as np
from gguf_start import compare_starts
from peer import PEER_FLAGS, TESTS, LlamaCpp, add_peer_options, ratios_of

from taut.kernels.cpu import choose_cpu
from taut.lm.generate.engine import Engine
from taut.lm.measure.evaluation import log_probabilities, read_chunks, score
from taut.lm.measure.speed import measure_speed
from taut.lm.models.source import Source, open_source


def engine_of(source: Source, threads: int) -> Engine:
    return Engine(source.plan, source.weights, choose_cpu(threads))


def speed(peer: LlamaCpp, options: argparse.Namespace) -> None:
    """Choose llama.cpp's flags on a quarter of the tokens, and then time both programs in alternating rounds."""
    for file in options.files:
        engine = engine_of(open_source(file), options.threads)
        for test, sizes in TESTS.items():
            trials = {flags: peer.speed(file, flags, sizes[0] // 4, sizes[1] // 4, 1) for flags in PEER_FLAGS}
            flags, ours, theirs = max(trials, key=trials.__getitem__), [], []
            for _ in range(options.rounds):
                ours.append(getattr(measure_speed(engine, *sizes, repetitions=1), f"{test}_tokens_per_s"))
                theirs.append(peer.speed(file, flags, *sizes, 1))
            rates = f"taut {statistics.median(ours):.1f} tokens/s, llama.cpp {statistics.median(theirs):.1f}"
            print(f"{file.stem} {test}: {rates} ({' '.join(flags)}); {ratios_of(ours, theirs)}", flush=True)


def quality(peer: LlamaCpp, options: argparse.Namespace) -> None:
    """Score each program against its own run of the original, on the same tokens."""
    original = open_source(options.original)
    reference = engine_of(original, options.threads)

    @functools.cache
    def expected(chunk: tuple[int, ...]) -> np.ndarray:
        return log_probabilities(reference, list(chunk))

    for file in options.files:
        source = open_source(file)
        chunks = read_chunks(source, original, options.text, options.chunks)
        ours = score(engine_of(source, options.threads), lambda chunk: expected(tuple(chunk)), chunks, lambda _: None)
        kl, agreement = peer.quality(original.folder, file, options.text, options.chunks)
        figures = f"taut {ours.kl:.4f} +/- {ours.kl_standard_error:.4f}, llama.cpp {kl:.4f}"
        print(f"{file.stem} KL: {figures}; top-1 {ours.top1_agreement:.1%} and {agreement:.1%}", flush=True)


def start(_: LlamaCpp, options: argparse.Namespace) -> None:
    for file in options.files:
        print(f"{file.stem}, to the first token:")
        compare_starts(file, options.threads, options.rounds)


def main() -> None:
    parts = {part.__name__: part for part in (speed, quality, start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    add_peer_options(parser)
    parser.add_argument("--text", type=Path, help="the text to score")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name, default in {"chunks": 2, "threads": 2, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    needs = {"speed": ["llama_programs"], "quality": ["llama_programs", "llama_source", "original", "work", "text"]}
    for part in options.parts:
        if missing := [name for name in needs.get(part, []) if getattr(options, name) is None]:
            parser.error(f"{part} needs --{missing[0].replace('_', '-')}")
    if options.work:
        options.work.mkdir(parents=True, exist_ok=True)
    peer = LlamaCpp(options.llama_source, options.llama_programs, options.work, options.threads)
    for part in options.parts:
        parts[part](peer, options)


if __name__ == "__main__":
    main()
