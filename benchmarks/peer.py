"""Make llama.cpp's model files and run its programs, as the baseline for the benchmarks."""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

FOUR_BIT_TYPES = ("Q4_0", "IQ4_NL", "IQ4_XS", "Q4_K_M")
TAUT = Path(sys.executable).with_name("taut")
PEER_FLAGS = [("-fa", attention, "--repack", repack) for attention in "10" for repack in "10"]
TESTS = {"prefill": (512, 0), "decode": (0, 64)}
Setting = tuple[Path, tuple[str, ...]]  # This is a file of llama.cpp's, and its flags.


def output_of(*command: object) -> str:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def watch(*command: object) -> tuple[float, float, float]:
    """Run a command, and return the seconds to its first output, its total seconds, and its peak resident MB."""
    start = time.perf_counter()
    with subprocess.Popen([str(part) for part in command], stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        first = time.perf_counter() - start
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed")
    return first, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def ratios_of(ours: list[float], theirs: list[float]) -> str:
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    return f"ratio {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"


def add_peer_options(parser: argparse.ArgumentParser) -> None:
    """Add the options for llama.cpp. They are optional, because only some parts of a benchmark need it."""
    parser.add_argument("--original", help="the model that llama.cpp converts")
    parser.add_argument("--work", type=Path, help="the folder that keeps llama.cpp's files between runs")
    parser.add_argument("--llama-source", type=Path, help="llama.cpp's source folder")
    parser.add_argument("--llama-programs", type=Path, help="the folder of llama.cpp's built programs")


@dataclass(frozen=True)
class LlamaCpp:
    source: Path  # Holds convert_hf_to_gguf.py.
    programs: Path  # Holds llama-bench and the other programs.
    work: Path
    threads: int

    def _make(self, name: str, *command: object) -> Path:
        """Run the command unless its output file exists. An argument of `...` stands for that file."""
        path = self.work / name
        if not path.exists():
            partial = self.work / f"partial.{name}"
            output_of(*(partial if part is ... else part for part in command))
            partial.rename(path)
        return path

    def convert(self, model: Path) -> Path:
        script = self.source / "convert_hf_to_gguf.py"
        return self._make("bf16.gguf", sys.executable, script, model, "--outtype", "bf16", "--outfile", ...)

    def quantize(self, model: Path, kind: str, text: Path | None = None, chunks: int = 0) -> Path:
        """Run llama-quantize. Without `text` it gets no importance matrix, which affects accuracy but not speed."""
        original, program = self.convert(model), self.programs / "llama-quantize"
        if text is None:
            return self._make(f"{kind}.plain.gguf", program, "--allow-requantize", original, ..., kind, self.threads)
        options = ["-m", original, "-f", text, "-c", 512, "--chunks", chunks, "-t", self.threads, "--no-ppl"]
        matrix = self._make("imatrix.gguf", self.programs / "llama-imatrix", *options, "-o", ...)
        return self._make(f"{kind}.gguf", program, "--imatrix", matrix, original, ..., kind, self.threads)

    def quantize_around_experts(self, model: Path, kind: str) -> Path:
        """Quantize all but the experts, which stay in MXFP4."""
        command = [self.programs / "llama-quantize", "--tensor-type", "exps=mxfp4", self.convert(model)]
        return self._make(f"{kind}+MXFP4.gguf", *command, ..., kind, self.threads)

    def quality(self, model: Path, file: Path, text: Path, chunks: int) -> tuple[float, float]:
        """Return the mean KL divergence and the top-1 agreement."""
        common = [self.programs / "llama-perplexity", "-c", 512, "-t", self.threads]
        options = ["-m", self.convert(model), "-f", text, "--chunks", chunks]
        base = self._make(f"base{chunks}.kld", *common, *options, "--kl-divergence-base", ...)
        printed = output_of(*common, "-m", file, "--kl-divergence-base", base, "--kl-divergence")
        kl, agreement = (re.findall(rf"{label}:\s+([\d.]+)", printed)[0] for label in (r"Mean\s+KLD", "Same top p"))
        return float(kl), float(agreement) / 100

    def cache_loss(self, file: Path, text: Path, context: int, kind: str) -> float:
        """Return the mean KL divergence that a KV cache of this type adds, on one chunk."""
        common = [self.programs / "llama-perplexity", "-m", file, "-c", context, "-t", self.threads, "-fa", "on"]
        base = self._make(f"{file.stem}.{context}.kld", *common, "-f", text, "--chunks", 1, "--kl-divergence-base", ...)
        printed = output_of(*common, "-ctk", kind, "-ctv", kind, "--kl-divergence-base", base, "--kl-divergence")
        return float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", printed)[0])

    def batch_speed(self, file: Path, flags: tuple[str, ...], prompt: int, generate: int, streams: int) -> float:
        """Return the generated tokens per second, counting the time of both prefill and decode."""
        options = [
            "-m",
            file,
            "-t",
            self.threads,
            "-c",
            256 * streams,
            "-npp",
            prompt,
            "-ntg",
            generate,
            "-npl",
            streams,
        ]
        printed = output_of(self.programs / "llama-batched-bench", *options, *flags, "--output-format", "jsonl")
        return streams * generate / float(json.loads(re.findall(r"\{.*\}", printed)[-1])["t"])

    def speed(self, file: Path, flags: tuple[str, ...], prompt: int, generate: int, repetitions: int) -> float:
        """Return the tokens per second. One of `prompt` and `generate` must be zero."""
        options = ["-m", file, "-t", self.threads, "-p", prompt, "-n", generate, "-r", repetitions, *flags]
        (result,) = json.loads(output_of(self.programs / "llama-bench", *options, "-o", "json"))
        return float(result["avg_ts"])

    def race(self, model: Path, files: list[Path], rounds: int, repetitions: int) -> None:
        """Time each of llama.cpp's files and flags once, then time the two fastest and taut in alternating rounds."""
        for test, sizes in TESTS.items():
            settings = itertools.product(files, PEER_FLAGS)
            # A quarter of the tokens is enough to rank llama.cpp's settings.
            trials = {setting: self.speed(*setting, *(size // 4 for size in sizes), 2) for setting in settings}
            self.alternate(test, model, sorted(trials, key=trials.__getitem__)[-2:], rounds, repetitions)

    def alternate(self, test: str, model: Path, settings: list[Setting], rounds: int, repetitions: int) -> None:
        prompt, generate = TESTS[test]
        options = ["--prompt", prompt, "--generate", generate, "--repetitions", repetitions, "--threads", self.threads]
        ours, shares, theirs = [], [], {setting: list[float]() for setting in settings}
        for _ in range(rounds):
            result = json.loads(output_of(TAUT, "bench", model, *options, "--json"))
            ours.append(result[f"{test}_tokens_per_s"])
            shares.append(result["arithmetic_share" if prompt else "bandwidth_share"])
            for setting, rates in theirs.items():
                rates.append(self.speed(*setting, prompt, generate, repetitions))
        (file, flags), best = max(theirs.items(), key=lambda item: statistics.median(item[1]))
        print(
            f"{test}: taut {statistics.median(ours):.1f} tokens/s ({statistics.median(shares):.0%} of the limit), "
            f"llama.cpp {statistics.median(best):.1f} ({file.stem} {' '.join(flags)}); "
            f"{ratios_of(ours, best)}",
            flush=True,
        )
