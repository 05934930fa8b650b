"""Race `q4` against llama.cpp's fastest 4-bit type on the smallest model of each family. See docs/benchmarks.md.

The weights are random. A model with fewer layers than its release has its vocabulary cut in proportion, so that the
output head keeps its share of the work.
"""

import argparse
import functools
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from gguf_families import converter
from peer import FOUR_BIT_TYPES, LlamaCpp, add_peer_options
from random_weights import random_tensor

import taut
from taut.store.staging import staged_folder
from taut.store.tensor_file import Deferred, write_tensors

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import tiny


def shape_of(width: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, int]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    return dict(zip((*names, "vocab_size"), (width, inner, layers, heads, kv_heads, vocabulary), strict=True))


MODELS = {
    "Qwen3.5-0.8B": shape_of(1024, 3584, 24, 8, 2, 248320)
    | {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_value_heads": 16, "tie_word_embeddings": True}
    | {"rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}},
    # It has 10 of 35 layers. Half of them share a KV cache, and in the release 20 do.
    "Gemma-4-E2B": shape_of(1536, 6144, 10, 8, 1, 74752)
    | {"model_type": "gemma4_text", "layer_types": [*["sliding_attention"] * 4, "full_attention"] * 2}
    | {"num_kv_shared_layers": 5, "use_double_wide_mlp": True, "vocab_size_per_layer_input": 74752}
    | {"final_logit_softcapping": 30.0, "global_head_dim": 512},
    # It has 2 of 24 layers, and its experts are in MXFP4, as published.
    "gpt-oss-20b": shape_of(2880, 2880, 2, 64, 8, 16768) | {"model_type": "gpt_oss", "num_local_experts": 32},
    "Granite-4.0-H-350M": shape_of(768, 2048, 32, 12, 4, 100352)
    | {"model_type": "granitemoehybrid", "shared_intermediate_size": 2048, "tie_word_embeddings": True}
    | {"layer_types": ["attention" if layer in (10, 13, 17, 27) else "mamba" for layer in range(32)]}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "nope"}
    | {"mamba_n_heads": 48, "mamba_d_head": 32, "mamba_d_state": 128, "attention_multiplier": 1 / 64},
    "LFM2-350M": shape_of(1024, 6656, 16, 16, 8, 65536)
    | {"model_type": "lfm2", "block_ff_dim": 6656, "norm_eps": 1e-5}
    | {"layer_types": ["full_attention" if layer in (2, 5, 8, 10, 12, 14) else "conv" for layer in range(16)]},
}


def mxfp4_experts(name: str, count: int, inputs: int, outputs: int) -> dict[str, np.ndarray | Deferred]:
    shape, random = (count, outputs, inputs // 32, 16), np.random.default_rng(0)
    codes = Deferred(np.dtype(np.uint8), shape, functools.partial(random.integers, 256, size=shape, dtype=np.uint8))
    return {f"{name}_blocks": codes, f"{name}_scales": random.integers(118, 121, shape[:3], np.uint8)}


def write_model(settings: dict, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(**settings, bos_token_id=tiny.BOS, eos_token_id=tiny.EOS)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    values = json.loads(config.to_json_string()) | settings | {"architectures": [type(model).__name__]}
    tensors: dict[str, np.ndarray | Deferred] = {}
    for name, tensor in model.state_dict().items():
        if settings["model_type"] == "gpt_oss" and name.endswith(("gate_up_proj", "down_proj")):
            tensors |= mxfp4_experts(name, *tensor.shape)
            values["quantization_config"] = {"quant_method": "mxfp4"}
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            tensors[name] = random_tensor(name, tuple(tensor.shape))
    write_tensors(folder / "model.safetensors", tensors, {"format": "pt"}, aligned=False)
    (folder / "config.json").write_text(json.dumps(values))
    tiny.save_tokenizer(folder)
    if settings["model_type"] == "gemma4_text":  # llama.cpp's converter cuts its embedding to the tokenizer's size.
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        known = tokenizer["model"]["vocab"]
        known |= {f"unused{number}": number for number in range(len(known), settings["vocab_size"])}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def prepare(name: str, peer: LlamaCpp, types: list[str]) -> list[Path]:
    """Make whichever of the model's files are missing, and return llama.cpp's."""
    peer.work.mkdir(parents=True, exist_ok=True)
    original, text = peer.work / "original", peer.work / "text"
    if not original.exists():
        with staged_folder(original, force=False, needed_bytes=0) as staging:
            write_model(MODELS[name], staging)
    if not (peer.work / "bf16.gguf").exists():
        options = ["--no-mtp"] * name.startswith("Qwen")  # The release has a layer for draft tokens, and this has none.
        converter(peer.source.resolve(), "bf16", *options)(original, peer.work / "partial.gguf")
        (peer.work / "partial.gguf").rename(peer.work / "bf16.gguf")
    if not (peer.work / "q4").exists():
        text.write_text(tiny.PROSE)  # Calibration changes the codes, and not their layout or their speed.
        with warnings.catch_warnings(action="ignore", category=taut.TautWarning):
            taut.compress(original, peer.work / "q4", recipe="q4", calibration=text, threads=peer.threads)
    kept = [peer.quantize_around_experts(original, "Q4_0")] if MODELS[name]["model_type"] == "gpt_oss" else []
    return [*(peer.quantize(original, kind) for kind in types), *kept]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--types", nargs="*", default=FOUR_BIT_TYPES)
    add_peer_options(parser)
    for name, default in {"threads": 2, "rounds": 5, "repetitions": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    for name in options.models:
        peer = LlamaCpp(options.llama_source, options.llama_programs, options.work / name, options.threads)
        files = prepare(name, peer, options.types)
        print(name, flush=True)
        if options.rounds:
            peer.race(peer.work / "q4", files, options.rounds, options.repetitions)


if __name__ == "__main__":
    main()
