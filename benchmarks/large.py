"""Compress a random model with the layers of Qwen3-30B-A3B in limited memory. See docs/benchmarks.md.

The compressing process is told the limit with `ulimit -m`, and cannot allocate more than it. Linux does not enforce
that limit on mapped files, so its peak resident memory, which counts them, is measured too. The exit status is 1 if
that exceeds the limit.
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
from random_weights import random_tensor

import taut
from taut.store.tensor_file import write_tensors

ALL_LAYERS = 48
CONFIG = {
    **{"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "max_position_embeddings": 40960},
    **{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "rope_theta": 1e6},
    **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "tie_word_embeddings": False},
}
_SAMPLING = ("Drafting a quick copy", "Writing calibration text")


def layer_shapes(config: dict, layer: int) -> dict[str, tuple[int, ...]]:
    width, inner, head = (config[key] for key in ("hidden_size", "moe_intermediate_size", "head_dim"))
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,), "self_attn.o_proj": (width, queries)}
    shapes |= {f"self_attn.{name}_proj": (rows, width) for name, rows in zip("qkv", (queries, keys, keys), strict=True)}
    shapes["mlp.gate"] = (config["num_experts"], width)
    for number in range(config["num_experts"]):
        own = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
        shapes |= {f"mlp.experts.{number}.{name}": shape for name, shape in own.items()}
    return {f"model.layers.{layer}.{name}.weight": shape for name, shape in shapes.items()}


def write_model(folder: Path, config: dict) -> None:
    """Write a shard for each layer. The embedding is large enough that the routers spread the tokens evenly."""
    table = (config["vocab_size"], config["hidden_size"])
    shards = [{"model.embed_tokens.weight": table, "model.norm.weight": table[1:], "lm_head.weight": table}]
    shards += [layer_shapes(config, layer) for layer in range(config["num_hidden_layers"])]
    places = {}
    for number, shapes in enumerate(shards):
        tensors = {name: random_tensor(name, shape, 4 if "embed" in name else 0.02) for name, shape in shapes.items()}
        write_tensors(folder / f"model-{number}.safetensors", tensors, {"format": "pt"}, aligned=False)
        places |= dict.fromkeys(shapes, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)


def write_tokenizer(folder: Path) -> None:
    """Train a tokenizer on the project's docs, which gives a text about as many tokens as a real one would."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = [
        *Path(__file__).parent.parent.glob("docs/*.md"),
        *Path(taut.__file__).parent.glob("lm/calibration/*/*.txt"),
    ]
    tokenizer.train([*map(str, texts)], vocab_size=4096, min_frequency=2, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


@dataclass(frozen=True)
class Event:
    stage: str
    share: float
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def peak_bytes() -> int:
    """Return the peak since this process began. `ru_maxrss` would start from its parent's."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def compress(folder: Path, options: argparse.Namespace, layer_share: float) -> None:
    limit, events = int(options.memory * 1e9), list[Event]()
    for kind in (resource.RLIMIT_RSS, resource.RLIMIT_DATA):
        resource.setrlimit(kind, (limit, limit))
    warnings.showwarning = lambda message, *_: print(f"warning: {message}", flush=True)

    def note(stage: str, share: float) -> None:
        events.append(Event(stage, share, time.monotonic(), time.process_time(), peak_bytes()))
        if stage == "Compressing":
            print(f"\r{stage} {share:.0%}, peak {events[-1].peak_bytes / 1e9:.2f} GB", end="", file=sys.stderr)

    note("Opening", 0)
    settings = {"bits": options.bits, "threads": options.threads, "calibration": options.calibration}
    settings["recipe"] = None if options.bits else options.recipe
    report = taut.compress(folder / "model", folder / "compressed", progress=note, **settings)
    note("Done", 1)
    print(f"\n{report}\n")
    summarize(events, options.layers, layer_share)
    read, peak = 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock, peak_bytes()
    print(f"read from the disk: {read / 1e9:.1f} GB, {read / report.source_bytes:.1f} x the original")
    print(f"peak resident memory, with mapped files: {peak / 1e9:.2f} GB of {options.memory:g} GB")
    sys.exit(peak > limit)


def summarize(events: list[Event], layers: int, layer_share: float) -> None:
    """Print each stage. Only a layer's share of its time grows with the layers: the rest is the two tables'."""
    stages = [[*group] for _, group in itertools.groupby(events, lambda event: event.stage)]
    print(f"{'stage':<28}{'seconds':>9}{'CPU':>9}{'a layer':>9}{f'{ALL_LAYERS} layers':>11}{'peak, GB':>10}")
    whole = 0.0
    for own, following in itertools.pairwise(stages):
        first, last = own[0], following[0]
        seconds = last.seconds - first.seconds
        a_layer = seconds * layer_share
        if first.stage in ("Compressing", "Probing"):  # Its steps are the embedding, three a layer, and the head.
            a_layer = (own[-2].seconds - own[1].seconds) / layers + (last.seconds - own[-1].seconds) * layer_share
        estimate = 0 if first.stage in _SAMPLING else seconds + a_layer * (ALL_LAYERS - layers)
        whole += estimate
        times = f"{seconds:9.1f}{last.cpu_seconds - first.cpu_seconds:9.1f}{a_layer:9.1f}{estimate:11.0f}"
        print(f"{first.stage:<28}{times}{last.peak_bytes / 1e9:10.2f}")
    total = events[-1].seconds - events[0].seconds
    print(f"{layers} layers took {total / 60:.1f} minutes; all {ALL_LAYERS} would take about {whole / 60:.0f} minutes")
    if any(own[0].stage in _SAMPLING for own in stages):
        print("So few layers had room to sample their own text. The estimate leaves that out: the whole would not.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20, help="default: 20; each takes 1.9 GB of disk")
    parser.add_argument("--memory", type=float, default=12, help="in GB; default: 12")
    parser.add_argument("--threads", type=int, default=2, help="default: 2")
    parser.add_argument("--bits", type=float, help="a budget, in place of q4")
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--recipe", default="q4", help="the recipe, unless --bits is given; default: q4")
    parser.add_argument("--folder", type=Path, help="where the temporary model goes")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=N", help="sizes to change, like num_experts=16")
    options = parser.parse_args()
    changes = {key: int(value) for key, _, value in (each.partition("=") for each in options.set)}
    config = CONFIG | changes | {"num_hidden_layers": options.layers}
    layer = sum(int(np.prod(shape)) for shape in layer_shapes(config, 0).values())
    weights = options.layers * layer + 2 * config["vocab_size"] * config["hidden_size"]
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        (folder := Path(name) / "model").mkdir()
        start = time.monotonic()
        write_model(folder, config)
        print(f"wrote {weights / 1e9:.2f} billion weights in {time.monotonic() - start:.0f} s", flush=True)
        child = multiprocessing.get_context("spawn").Process(
            target=compress, args=(Path(name), options, layer / weights)
        )
        child.start()
        child.join()
    sys.exit(child.exitcode != 0)


if __name__ == "__main__":
    main()
