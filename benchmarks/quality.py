"""Score several compressions of one model on several texts and files of questions. See docs/benchmarks.md.

A model may be a taut folder or a GGUF file, and all run on taut's engine. The original runs once, and its results are
kept in --work.
"""

import argparse
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from taut.kernels.cpu import choose_cpu
from taut.lm.generate.engine import Engine
from taut.lm.measure.answers import answer_questions, encode_questions, summarize
from taut.lm.measure.evaluation import log_probabilities, quality_of, read_chunks
from taut.lm.measure.questions import read_questions
from taut.lm.models.source import Source, open_source
from taut.store.folder import folder_bytes
from taut.store.staging import staged_file
from taut.store.workspace import key_of


def kept(path: Path, work_out: Callable[[], Any]) -> Any:
    if not path.exists():
        with staged_file(path) as staging:
            staging.write_bytes(pickle.dumps(work_out()))
    return pickle.loads(path.read_bytes())


def predictions(engine: Engine, chunks: list[list[int]]) -> list[np.ndarray]:
    return [log_probabilities(engine, chunk) for chunk in chunks]


def score(model: Source, original: Source, options: argparse.Namespace) -> None:
    ours, theirs = (Engine(each.plan, each.weights, choose_cpu(options.threads)) for each in (model, original))
    print(f"{model.name}: {model.gguf.file_bytes if model.gguf else folder_bytes(model.folder):,} bytes")
    divergences = []
    for path in options.texts:
        chunks = read_chunks(original, original, path, options.chunks)
        expected = kept(options.work / key_of(options.original, chunks), partial(predictions, theirs, chunks))
        found = quality_of(zip(predictions(ours, chunks), expected, strict=True), chunks)
        divergences.append(found.kl)
        print(f"  {path.name}: KL {found.kl:.4f} +/- {found.kl_standard_error:.4f}, top-1 {found.top1_agreement:.1%}")
    if len(divergences) > 1:
        print(f"  mean KL {np.mean(divergences):.4f}")
    for path in options.questions:
        asked = encode_questions(read_questions(path, options.limit), original)
        answer = partial(answer_questions, questions=asked, advance=lambda _: None)
        expected = kept(options.work / key_of(options.original, asked), partial(answer, theirs))
        print(f"  {path.name}: {summarize(answer(ours), expected)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--original", required=True)
    parser.add_argument("--work", type=Path, required=True, help="the folder that keeps the original's results")
    for name in ("texts", "questions"):
        parser.add_argument(f"--{name}", type=Path, nargs="+", default=[])
    for name, default in {"chunks": 4, "limit": None, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default or 'all'}")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for model in options.models:
        score(open_source(model), open_source(options.original), options)


if __name__ == "__main__":
    main()
