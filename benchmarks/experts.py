"""Check a real mixture of experts against transformers, and measure its speed. See docs/benchmarks.md."""

import argparse
import statistics
from pathlib import Path

import numpy as np

from taut.kernels.cpu import choose_cpu
from taut.lm.generate.engine import Engine, Feed
from taut.lm.measure.evaluation import kl_divergences, log_softmax, read_chunks
from taut.lm.measure.speed import measure_limits, measure_speed
from taut.lm.models.source import open_source


def parity(options: argparse.Namespace) -> None:
    import torch
    import transformers

    source = open_source(options.original)
    engine, (tokens,) = (
        Engine(source.plan, source.weights, choose_cpu(options.threads)),
        read_chunks(source, source, options.text, 1, 256),
    )
    found = log_softmax(engine.forward(Feed(engine.new_sequence(), tokens, len(tokens))), engine)
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32)
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(1).numpy()
    same = np.mean(found.argmax(1) == expected.argmax(1))
    print(f"against transformers in fp32: KL {kl_divergences(found, expected).mean():.1e}, top-1 {same:.1%}")


def speed(options: argparse.Namespace) -> None:
    """Measure speed against the hardware's limits. A token's bytes include only the experts that it is routed to."""
    source = open_source(options.folder)
    engine = Engine(source.plan, source.weights, choose_cpu(options.threads))
    speeds, limits = [], []
    for _ in range(options.rounds):
        speeds.append(measure_speed(engine, 512, 64, repetitions=1))
        limits.append(measure_limits(engine, speeds[-1]))
    for name, rates, shares in [
        ("decode", [s.decode_tokens_per_s for s in speeds], [each.bandwidth_share for each in limits]),
        ("prefill", [s.prefill_tokens_per_s for s in speeds], [each.arithmetic_share for each in limits]),
    ]:
        share = f"{statistics.median(shares):.0%} ({min(shares):.0%}-{max(shares):.0%})"
        print(f"{name}: {statistics.median(rates):.1f} tokens/s, {share} of the limit")
    print(f"bandwidth {statistics.median(each.bandwidth_bytes_per_s for each in limits) / 1e9:.0f} GB/s")


def main() -> None:
    parts = {part.__name__: part for part in (parity, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--original", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path)
    for name, default in {"threads": 2, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
