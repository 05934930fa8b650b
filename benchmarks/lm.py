"""Compare taut with llama.cpp on one language model: size, accuracy, speed and memory. See docs/benchmarks.md."""

import argparse
import filecmp
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from peer import FOUR_BIT_TYPES, PEER_FLAGS, TAUT, TESTS, LlamaCpp, output_of, ratios_of, watch
from scipy.stats import entropy

from taut.fit.rotated import Rotated
from taut.graph.weights import Weights
from taut.kernels.cpu import choose_cpu
from taut.lm.compression.compressor import LanguageModelCompressor
from taut.lm.compression.fitting import fit_model
from taut.lm.compression.packaging import write_weights
from taut.lm.generate.engine import Engine
from taut.lm.measure.evaluation import compare, read_chunks
from taut.lm.measure.speed import measure_speed
from taut.lm.models.source import open_source, packed_weights
from taut.recipes.choice import Budget
from taut.recipes.pipeline import check_job
from taut.store.folder import folder_bytes
from taut.store.staging import staged_file, staged_folder
from taut.store.tensor_file import TensorFile

FOLDERS = {"file": "calibrated on the file", "own": "default calibration"}


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.work: Path = options.work.resolve()
        self.work.mkdir(parents=True, exist_ok=True)
        self.calibration, self.test = (options.wikitext / f"wiki.{split}.txt" for split in ("valid", "test"))
        self.threads = ["--threads", options.threads]
        self.peer = LlamaCpp(options.llama_source, options.llama_programs, self.work, options.threads)
        self.original = open_source(options.model).folder

    def peer_files(self) -> list[Path]:
        """Return llama.cpp's quantized files. With --imatrix-chunks 0 they are uncalibrated, which suits timing."""
        text = self.calibration if (chunks := self.options.imatrix_chunks) else None
        return [self.peer.quantize(self.original, kind, text, chunks) for kind in self.options.types]

    def compress(self) -> None:
        for name in self.options.calibrations:
            source = ["--calibration", self.calibration] if name == "file" else []
            command = [TAUT, "compress", self.original, "-o", self.work / name, "--force", *source, *self.threads]
            _, seconds, megabytes = watch(*command, "--recipe", self.options.recipe)
            print(f"taut, {FOLDERS[name]}: compressed in {seconds:.0f} s, peak {megabytes:,.0f} MB")

    def quality(self) -> None:
        for name in self.options.calibrations:
            options = ["--reference", self.original, "--text", self.test, "--chunks", self.options.chunks, "--json"]
            found = json.loads(output_of(TAUT, "eval", self.work / name, *options, *self.threads))
            figures = f"KL {found['kl']:.4f} +/- {found['kl_standard_error']:.4f}, top-1 {found['top1_agreement']:.1%}"
            print(f"taut, {FOLDERS[name]}: {folder_bytes(self.work / name) / 1e6:.1f} MB, {figures}")

    def peer_quality(self) -> None:
        for file in self.peer_files():
            kl, agreement = self.peer.quality(self.original, file, self.test, self.options.chunks)
            print(f"llama.cpp {file.stem}: {file.stat().st_size / 1e6:.1f} MB, KL {kl:.4f}, top-1 {agreement:.1%}")

    def budgets(self) -> None:
        """Compress to the size of each llama.cpp file, and score it. The sensitivities are measured only once."""
        cpu, work = choose_cpu(self.options.threads), self.work / "budgets"
        work.mkdir(exist_ok=True)
        compressor = LanguageModelCompressor(open_source(self.original), self.calibration, cpu, lambda *_: None)
        for file in self.peer_files():
            size, folder = file.stat().st_size, self.work / f"size of {file.stem}"
            start = time.perf_counter()
            with staged_folder(folder, force=True, needed_bytes=size) as staging:
                check_job(compressor, Budget(size)).write(work, staging)
            seconds = time.perf_counter() - start
            sources = open_source(folder), compressor.source
            ours, original = (Engine(source.plan, source.weights, cpu) for source in sources)
            found = compare(ours, original, read_chunks(*sources, self.test, self.options.chunks), lambda _: None)
            figures = f"KL {found.kl:.4f} +/- {found.kl_standard_error:.4f}, top-1 {found.top1_agreement:.1%}"
            print(f"{file.stem}, {size:,} bytes: taut {folder_bytes(folder):,}, {figures}, {seconds:.0f} s", flush=True)

    def lossless(self) -> None:
        """Compare the lossless sizes with the entropy of each matrix's values, and with that of the exponents alone."""
        source, whole, exponents = open_source(self.original), 0.0, 0.0
        for linear in source.plan.linears().values():
            counts = np.bincount(source.weights.dense(linear).view(np.uint16).ravel(), minlength=1 << 16)
            whole += counts.sum() * entropy(counts, base=2) / 8
            exponents += counts.sum() * (1 + entropy(counts.reshape(2, 256, 128).sum(axis=(0, 2)), base=2) / 8)
        original = (self.original / "model.safetensors").stat().st_size
        print(f"entropy {whole / original:.2%}; of the exponents, with the rest as it is, {exponents / original:.2%}")
        for name in ("lossless", "lossless-archive"):
            folder = self.work / name
            _, seconds, _ = watch(
                TAUT, "compress", self.original, "-o", folder, "--recipe", name, "--force", *self.threads
            )
            first, *_ = watch(TAUT, "run", folder, "Hi", "--max-tokens", 2, *self.threads)
            with tempfile.TemporaryDirectory(dir=self.work) as back:
                output_of(TAUT, "export", folder, "--to", "hf", "-o", back)
                same = filecmp.cmp(Path(back, "model.safetensors"), self.original / "model.safetensors", shallow=False)
            size = f"{folder_bytes(folder) / 1e6:.1f} MB, {folder_bytes(folder) / original:.2%}"
            print(f"{name}: {size}, made in {seconds:.0f} s, first token after {first:.1f} s, same file back: {same}")

    def _width(self, bits: int) -> Weights:
        """Quantize every matrix to one bit width. The quickest fit will do, since the codes do not affect speed."""
        source, cpu = open_source(self.original), choose_cpu(self.options.threads)
        methods = dict.fromkeys(source.plan.linears(), Rotated(bits, scale_tries=1))
        if not (path := self.work / f"{bits} bits.safetensors").exists():
            with tempfile.TemporaryDirectory(dir=self.work) as parts, staged_file(path) as staging:
                write_weights(
                    source,
                    fit_model(source, methods, [], Path(parts), cpu, lambda _: None).packed,
                    staging,
                    whole=False,
                )
        return packed_weights(TensorFile(path))

    def recipe_speed(self) -> None:
        """Time the original, the models that earlier parts made, and each of --widths, in alternating rounds."""
        made = [self.work / "lossless", self.work / "file", *sorted(self.work.glob("size of *"), key=folder_bytes)]
        models = {"original": open_source(self.original).weights}
        models |= {folder.name: open_source(folder).weights for folder in made if folder.exists()}
        models |= {f"{bits} bits": self._width(bits) for bits in self.options.widths}
        self._time(models)

    def relative_speed(self) -> None:
        """Time plain codes of each of --widths, and then each of --folders, against the first of those."""
        models = {f"{bits} bits": self._width(bits) for bits in self.options.widths}
        self._time(models | {folder.name: open_source(folder).weights for folder in self.options.folders})

    def _time(self, models: dict[str, Weights]) -> None:
        plan = open_source(self.original).plan
        engines = [Engine(plan, weights, choose_cpu(self.options.threads)) for weights in models.values()]
        lengths = self.options.prompt, self.options.generate
        rounds = [
            [measure_speed(engine, *lengths, repetitions=1) for engine in engines] for _ in range(self.options.rounds)
        ]
        for name, speeds in zip(models, zip(*rounds, strict=True), strict=True):
            for test in itertools.compress(TESTS, lengths):
                rates, dense = (
                    [getattr(s, f"{test}_tokens_per_s") for s in side] for side in (speeds, [r[0] for r in rounds])
                )
                print(f"{name} {test}: {statistics.median(rates):.1f} tokens/s; {ratios_of(rates, dense)}")

    def speed(self) -> None:
        self.peer.race(self.work / "file", self.peer_files(), self.options.rounds, self.options.repetitions)

    def dense_speed(self) -> None:
        for test in TESTS:
            settings = [(self.peer.convert(self.original), PEER_FLAGS[0])]
            self.peer.alternate(test, self.original, settings, self.options.rounds, self.options.repetitions)

    def running(self) -> None:
        folder, prompt = self.work / "file", "Why is the sky blue?"
        firsts = [watch(TAUT, "run", folder, prompt, "--max-tokens", 2, *self.threads)[0] for _ in range(5)]
        *_, megabytes = watch(TAUT, "run", folder, "word " * 930, "--max-tokens", 64, *self.threads)
        source = open_source(folder)
        cache = Engine(source.plan, source.weights, choose_cpu()).bytes_for(1024) / 1e6
        size = folder_bytes(folder) / 1e6
        print(f"first token {statistics.median(firsts):.2f} s after the command")
        print(f"peak with 1,024 tokens: {megabytes:.0f} MB = folder {size:.0f} + cache {cache:.0f} + ", end="")
        print(f"{megabytes - size - cache:.0f}")


def main() -> None:
    parts = ["compress", "quality", "peer_quality", "running", "speed", "dense_speed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "--work", type=Path, required=True, help="the folder that keeps this model's files between runs"
    )
    parser.add_argument("--wikitext", type=Path, required=True, help="the folder of wiki.valid.txt and wiki.test.txt")
    parser.add_argument("--llama-source", type=Path, required=True, help="llama.cpp's source folder")
    parser.add_argument("--llama-programs", type=Path, required=True, help="the folder of llama.cpp's built programs")
    parser.add_argument(
        "--parts", nargs="+", choices=[*parts, "budgets", "lossless", "recipe_speed", "relative_speed"], default=parts
    )
    parser.add_argument("--calibrations", nargs="+", choices=FOLDERS, default=list(FOLDERS))
    parser.add_argument("--widths", type=int, nargs="*", default=[], help="the widths of plain codes to time")
    parser.add_argument("--folders", type=Path, nargs="+", help="the models that relative_speed times")
    parser.add_argument("--recipe", default="q4", help="the recipe that the part `compress` uses; default: q4")
    for name, default in {"prompt": 512, "generate": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"tokens in a round of taut alone: {default}")
    parser.add_argument("--types", nargs="+", default=FOUR_BIT_TYPES)
    for name, default in {"chunks": 16, "imatrix-chunks": 32, "threads": 2, "rounds": 5, "repetitions": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    if "relative_speed" in options.parts and not options.folders:
        parser.error("relative_speed needs --folders")
    benchmark = Benchmark(options)
    for part in options.parts:
        getattr(benchmark, part)()
        sys.stdout.flush()


if __name__ == "__main__":
    main()
