"""Check each family of models against llama.cpp's own logits, in both directions, on tiny random models.

    python benchmarks/gguf_families.py --llama-source llama.cpp --llama-programs peer/bin [NAME ...]

"read" converts the model with llama.cpp's script, and runs that file in both programs. "quantized" does the same after
llama-quantize. "exported" runs taut's export in llama.cpp. "original" compares the converted file in taut with the
model's folder. Each figure is the median over tokens of the largest error in a log-probability, divided by their
standard deviation. To add a family, add a row to MODELS in tests/gguf_models.py.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import gguf_models
import tiny
from gguf_files import exported

import taut

LIMITS = {"original": 1e-4, "read": 0.02, "quantized": 0.15, "exported": 0.02}  # llama.cpp keeps its KV cache in fp16.


def converter(source: Path, dtype: str = "f32", *options: str) -> Callable[[Path, Path], None]:
    """Return a function that runs llama.cpp's script in a fork, with the tiny tokenizer in place of the family's."""

    def run(folder: Path, file: Path) -> None:
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]
        import convert_hf_to_gguf as script
        from conversion.base import TextModel

        def tiny_vocabulary(model: TextModel) -> None:
            model._set_vocab_gpt2()
            if not model.gguf_writer.kv_data[0].get("tokenizer.ggml.merges"):
                model.gguf_writer.add_token_merges(["a ."])

        def prepared(model: TextModel, *arguments: object, **named: object) -> None:
            type(model).set_vocab = tiny_vocabulary
            # transformers 5 renames some keys that the script needs.
            model.hparams = json.loads((folder / "config.json").read_text()) | model.hparams
            prepare(model, *arguments, **named)

        prepare, TextModel.prepare_metadata = TextModel.prepare_metadata, prepared
        TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
        sys.argv = ["convert", str(folder), "--outtype", dtype, *options, "--outfile", str(file)]
        script.main()

    def convert(folder: Path, file: Path) -> None:
        log = file.with_suffix(".log")
        if not (child := os.fork()):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
            try:
                run(folder, file)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            raise RuntimeError(f"llama.cpp's converter failed: {log.read_text()[-600:]}")

    return convert


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    """Take the median, since a near tie between two experts may go either way."""
    return float(np.median(np.abs(found - expected).max(axis=1)) / expected.std())


def check(name: str, work: Path, convert: Callable[[Path, Path], None], programs: Path) -> dict[str, float | str]:
    folder, text = gguf_models.save(name, work / "original"), work / "prose.txt"
    text.write_text(tiny.PROSE)
    tokens = taut.load(folder, threads=1).encode(tiny.PROSE)[:256]

    def in_taut(model: Path) -> np.ndarray:
        return np.asarray(log_softmax(taut.load(model, threads=1).logits(tokens[:255])[128:], axis=1))

    def in_llama_cpp(file: Path) -> np.ndarray:
        seen, log_probabilities = gguf_models.run_llama_cpp(programs, file, text)
        if seen != tokens:
            raise RuntimeError("llama.cpp splits the text into other tokens")
        return np.asarray(log_probabilities)

    def converted() -> Path:
        if not (file := work / "converted.gguf").exists():
            convert(gguf_models.for_converter(name, folder, work / "for-converter"), file)
        return file

    def quantized() -> float:
        line = [programs / "llama-quantize", converted(), work / "quantized.gguf", "Q4_0", "1"]
        subprocess.run(line, check=True, capture_output=True)
        return distance(in_taut(work / "quantized.gguf"), in_llama_cpp(work / "quantized.gguf"))

    def original() -> float:
        # The converter may drop rows that only pad the embedding.
        found, expected = (taut.load(model, threads=1).logits(tokens[:255])[128:] for model in (converted(), folder))
        return distance(found, expected[:, : found.shape[1]])

    steps = {
        "original": original,
        "read": lambda: distance(in_taut(converted()), in_llama_cpp(converted())),
        "quantized": quantized,
        "exported": lambda: distance(in_llama_cpp(exported(folder, work / "exported.gguf")), in_taut(folder)),
    }
    results: dict[str, float | str] = {}
    for step, measure in steps.items():
        try:
            if step == "exported" or name not in gguf_models.NOT_CONVERTED:
                results[step] = measure()
        except (taut.TautError, RuntimeError, AssertionError, subprocess.CalledProcessError) as problem:
            results[step] = str(problem)[-600:]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="check only the models whose names start so")
    parser.add_argument("--llama-source", type=Path, required=True)
    parser.add_argument("--llama-programs", type=Path, required=True)
    arguments = parser.parse_args()
    convert, failed = converter(arguments.llama_source.resolve()), False
    warnings.simplefilter("always", taut.TautWarning)
    for name in (name for name in gguf_models.MODELS if name.startswith(tuple(arguments.names or [""]))):
        with tempfile.TemporaryDirectory() as work:
            os.environ["TAUT_CACHE_DIR"] = work
            results = check(name, Path(work), convert, arguments.llama_programs)
        passed = {step: not isinstance(found, str) and found < LIMITS[step] for step, found in results.items()}
        shown = {step: found if isinstance(found, str) else f"{found:.1e}" for step, found in results.items()}
        print(
            f"{name:<20}",
            *(f"{step} {shown[step]}{'' if passed[step] else ' FAILED'} " for step in results),
            flush=True,
        )
        failed |= not all(passed.values())
    sys.exit(failed)


if __name__ == "__main__":
    main()
