"""llama.cpp as the peer: making its model files, and running its programs."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

FOUR_BIT_TYPES = ("Q4_0", "IQ4_NL", "IQ4_XS", "Q4_K_M")


def output_of(*command: object) -> str:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr[-2000:]}")
    return result.stdout


@dataclass(frozen=True)
class LlamaCpp:
    source: Path  # Holds convert_hf_to_gguf.py.
    programs: Path  # Holds llama-bench and the rest.
    work: Path
    threads: int

    def _make(self, name: str, *command: object) -> Path:
        """Runs the command unless its file exists; an argument of ... stands for that file."""
        path = self.work / name
        if not path.exists():
            partial = self.work / f"partial.{name}"
            output_of(*(partial if part is ... else part for part in command))
            partial.rename(path)
        return path

    def convert(self, model: Path) -> Path:
        script = self.source / "convert_hf_to_gguf.py"
        return self._make("bf16.gguf", sys.executable, script, model, "--outtype", "bf16", "--outfile", ...)

    def quantize(self, model: Path, kind: str, text: Path, chunks: int) -> Path:
        original = self.convert(model)
        options = ["-m", original, "-f", text, "-c", 512, "--chunks", chunks, "-t", self.threads, "--no-ppl"]
        matrix = self._make("imatrix.gguf", self.programs / "llama-imatrix", *options, "-o", ...)
        program = self.programs / "llama-quantize"
        return self._make(f"{kind}.gguf", program, "--imatrix", matrix, original, ..., kind, self.threads)

    def quality(self, model: Path, file: Path, text: Path, chunks: int) -> tuple[float, float]:
        """Mean KL divergence and top-1 agreement."""
        common = [self.programs / "llama-perplexity", "-c", 512, "-t", self.threads]
        options = ["-m", self.convert(model), "-f", text, "--chunks", chunks]
        base = self._make(f"base{chunks}.kld", *common, *options, "--kl-divergence-base", ...)
        printed = output_of(*common, "-m", file, "--kl-divergence-base", base, "--kl-divergence")
        kl, agreement = (re.findall(rf"{label}:\s+([\d.]+)", printed)[0] for label in (r"Mean\s+KLD", "Same top p"))
        return float(kl), float(agreement) / 100

    def speed(self, file: Path, flags: tuple[str, ...], prompt: int, generate: int, repetitions: int) -> float:
        """Tokens per second; one of `prompt` and `generate` is zero."""
        options = ["-m", file, "-t", self.threads, "-p", prompt, "-n", generate, "-r", repetitions, *flags]
        (result,) = json.loads(output_of(self.programs / "llama-bench", *options, "-o", "json"))
        return float(result["avg_ts"])
