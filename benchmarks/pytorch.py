"""Compare taut's quantized PyTorch layers with plain PyTorch and torchao. See docs/benchmarks.md."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peer import ratios_of

import taut
import taut.nn
from taut.kernels.cpu import choose_cpu
from taut.lm.generate.engine import Engine
from taut.lm.measure.speed import measure_speed
from taut.lm.models.source import open_source
from taut.nn import kernel
from taut.nn.comparison import main_output
from taut.nn.pretrained import open_model, quietly, read_config
from taut.nn.samples import read_samples
from taut.store.hub import locate
from taut.store.module_folder import CARRIED_PATTERNS

ENCODERS = {
    "images": "google/vit-base-patch16-224",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "speech": "openai/whisper-tiny",
}
NEW_TOKENS = 32


def rates_in_turns(work: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Return each function's calls per second, measured in alternating rounds.

    A function that is over ten times slower than the best during the warm-up is not timed again.
    """

    def rate(run: Callable[[], object]) -> float:
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < 0.5:
            run()
            calls += 1
        return calls / (time.perf_counter() - start)

    first = {name: rate(run) for name, run in work.items()}
    rates: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, run in work.items():
            rates[name].append(rate(run) if first[name] > max(first.values()) / 10 else first[name])
    return rates


def batch_of(samples: list[dict[str, torch.Tensor]], count: int) -> dict[str, torch.Tensor]:
    """Stack samples into a batch. Texts are truncated to the length of the shortest."""
    chosen = [samples[index % len(samples)] for index in range(count)]
    lengths = {name: min(sample[name].shape[-1] for sample in chosen) for name in chosen[0]}
    return {name: torch.cat([sample[name][..., :length] for sample in chosen]) for name, length in lengths.items()}


def encoders(options: argparse.Namespace) -> None:
    """Compress each encoder without calibration, then score and time it on real inputs."""
    for kind, name in ENCODERS.items():
        if not (data := getattr(options, kind)):
            continue
        report = taut.compress(name, options.work / kind, force=True, threads=options.threads)
        source = locate(name, CARRIED_PATTERNS, read_config)
        original, packed = open_model(source, read_config(source)), taut.nn.load(options.work / kind)
        samples = read_samples(original, source, data, 32)
        found, expected = (torch.cat([main_output(model, s) for s in samples]) for model in (packed, original))
        cosines, same = torch.cosine_similarity(found, expected), found.argmax(1) == expected.argmax(1)
        print(f"{name}: {report.folder_bytes:,} bytes from {report.source_bytes:,}; on {len(samples)} inputs, ", end="")
        print(f"cosine {cosines.mean():.5f} (least {cosines.min():.5f}), same largest output {same.float().mean():.1%}")
        narrow = copy.deepcopy(original).bfloat16()
        for count in (1, 32) if kind != "speech" else (1,):
            batch = batch_of(samples, count)
            halved = {key: value.bfloat16() if value.is_floating_point() else value for key, value in batch.items()}
            work = {
                "taut": partial(packed, **batch),
                "fp32": partial(original, **batch),
                "bf16": partial(narrow, **halved),
            }
            rates = rates_in_turns(work, options.rounds)
            peers = "; ".join(f"to {peer} {ratios_of(rates['taut'], rates[peer])}" for peer in ("fp32", "bf16"))
            shape = tuple(batch[original.main_input_name].shape)
            print(f"  {shape}: {1000 / statistics.median(rates['taut']):,.1f} ms; {peers}", flush=True)


def write(model: Any) -> None:
    model.generate(torch.tensor([[100]]), min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)


def torchao_models(original: Any) -> dict[str, Any]:
    """Quantize the model with each torchao setting that runs on this CPU."""
    from torchao import quantization as ao

    def opaque() -> Any:
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

        return PrototypeInt4WeightOnlyConfig(group_size=128)

    settings = {
        "int8": ao.Int8WeightOnlyConfig,
        "int8, dynamic": ao.Int8DynamicActivationInt8WeightConfig,
        "int4": opaque,
    }
    models = {}
    for name, make in settings.items():
        try:
            ao.quantize_(model := copy.deepcopy(original), make())
            model(torch.tensor([[100]]))
            models[f"torchao {name}"] = model
        except Exception as problem:
            print(f"torchao {name} does not run: {problem!r:.200}")
    return models


def generate(options: argparse.Namespace) -> None:
    """Time greedy decoding from a one-token prompt, without torch.compile."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = {"taut": load(options.folder), "bf16": load(options.original, dtype=torch.bfloat16)}
    models |= torchao_models(models["bf16"])
    rates = rates_in_turns({name: partial(write, model) for name, model in models.items()}, options.rounds)
    for name, own in rates.items():
        print(
            f"{name}: {NEW_TOKENS * statistics.median(own):.1f} tokens/s; taut to it: {ratios_of(rates['taut'], own)}"
        )


def pools(options: argparse.Namespace) -> None:
    """Time the same layers on torch's threads and on taut's own. Also time the engine, which does not use torch."""
    prompt, source = torch.randint(1000, (1, 64)), open_source(options.folder)
    engine, models = Engine(source.plan, source.weights, choose_cpu(options.threads)), {}
    for name, team in {"torch's threads": kernel.torch_team(), "own threads": 0}.items():
        kernel.torch_team = partial(int, team)
        models[name] = taut.nn.load(options.folder)
        models[name](prompt)  # A layer chooses its thread pool on first use.
    for task, run in {"decode": write, "64 tokens": lambda model: model(prompt, logits_to_keep=1)}.items():
        sizes = (0, NEW_TOKENS) if run is write else (64, 0)
        rates = rates_in_turns({name: partial(run, model) for name, model in models.items()}, options.rounds)
        speed = measure_speed(engine, *sizes)
        borrowed, own = rates.values()
        share = (
            max(sizes) * statistics.median(borrowed) / (speed.decode_tokens_per_s or speed.prefill_tokens_per_s or 1)
        )
        print(f"{task}: torch's threads to our own {ratios_of(borrowed, own)}; {share:.0%} of the engine's speed")


def main() -> None:
    parts = {part.__name__: part for part in (encoders, generate, pools)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--folder", help="a compressed language model")
    parser.add_argument("--original", help="the model that --folder was compressed from")
    for kind, name in ENCODERS.items():
        parser.add_argument(f"--{kind}", type=Path, help=f"inputs for {name}")
    parser.add_argument("--work", type=Path, help="the folder to write the compressed encoders to")
    for name, default in {"threads": 2, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with quietly(), torch.no_grad():
        for part in options.parts:
            parts[part](options)


if __name__ == "__main__":
    main()
