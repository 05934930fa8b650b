"""Time decoding with a draft model against plain decoding, on chat prompts. See docs/benchmarks.md."""

import argparse
import gzip
import json
import time
from pathlib import Path

import numpy as np

import taut
from taut.lm.generate.engine import Engine, Feed
from taut.lm.model import Model


def read_prompts(path: Path, count: int) -> list[str]:
    """Take evenly spaced instructions from Self-Instruct, of those with a short input and a long answer."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        tasks = [(task["instruction"], task["instances"][0]) for task in map(json.loads, file)]
    prompts = [
        f"{text}\n\n{case['input']}".strip() for text, case in tasks if len(case["input"]) < 300 < len(case["output"])
    ]
    return [prompts[at] for at in np.linspace(0, len(prompts) - 1, count).astype(int)]


def decode(model: Model, prompt: str, tokens: int) -> tuple[str, float]:
    """Return the reply, and the seconds after its first piece. Those include the draft's reading of the prompt."""
    reply = model.stream([{"role": "user", "content": prompt}], max_tokens=tokens)
    first, start = next(reply), time.perf_counter()
    return first + "".join(reply), time.perf_counter() - start


def row_costs(engine: Engine) -> str:
    sequence, times = engine.new_sequence(), {rows: list[float]() for rows in (1, 2, 3, 4, 8)}
    engine.forward(Feed(sequence, [100] * 100))
    for _ in range(9):
        for rows, own in times.items():
            start = time.perf_counter()
            engine.forward(Feed(sequence, [100] * rows, rows))
            own.append(time.perf_counter() - start)
            sequence.rewind(100)
    ratios = ", ".join(f"{rows} rows {np.median(np.divide(own, times[1])):.2f}" for rows, own in [*times.items()][1:])
    return f"One row takes {1000 * np.median(times[1]):.1f} ms. Relative to that: {ratios}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("draft")
    parser.add_argument("instructions", type=Path, help="Self-Instruct's user_oriented_instructions.jsonl")
    parser.add_argument("--lookup", action="store_true", help="also use prompt lookup beside the draft")
    for name, default in {"threads": 2, "prompts": 20, "tokens": 100, "rounds": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    plain = taut.load(options.folder, threads=options.threads)
    fast = taut.load(options.folder, threads=options.threads, draft=options.draft, lookup=options.lookup)
    print(row_costs(plain._engine))
    seconds = []
    for prompt in read_prompts(options.instructions, options.prompts):
        replies = [[decode(model, prompt, options.tokens) for model in (plain, fast)] for _ in range(options.rounds)]
        if len({text for pair in replies for text, _ in pair}) > 1:
            raise SystemExit(f"The draft changed the reply to {prompt!r}.")
        seconds.append(np.median([[taken for _, taken in pair] for pair in replies], axis=0))
        print(f"{seconds[-1][0] / seconds[-1][1]:.2f} x of {seconds[-1][0]:.1f} s: {prompt[:70]!r}", flush=True)
    without, with_draft = np.transpose(seconds)
    ratios = without / with_draft
    print(f"{without.sum() / with_draft.sum():.2f} x over all, from {ratios.min():.2f} to {ratios.max():.2f}")


if __name__ == "__main__":
    main()
