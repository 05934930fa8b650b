"""Score taut's GGUF files in llama.cpp, and compare them with llama.cpp's own. See docs/benchmarks.md."""

import argparse
from pathlib import Path

from peer import LlamaCpp, add_peer_options

import taut
from taut.lm.exchange.export import export_model
from taut.lm.models.source import open_source

IMATRIX_CHUNKS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="*", default=["gguf-q4_0"])
    parser.add_argument("--types", nargs="*", default=[], help="llama.cpp's types to compare, made with an imatrix")
    parser.add_argument("--wikitext", type=Path, required=True, help="the folder of wiki.valid.txt and wiki.test.txt")
    add_peer_options(parser)
    for name, default in {"threads": 2, "chunks": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    peer = LlamaCpp(options.llama_source, options.llama_programs, options.work, options.threads)
    original, valid = open_source(options.original).folder, options.wikitext / "wiki.valid.txt"

    def score(name: str, file: Path) -> None:
        kl, agreement = peer.quality(original, file, options.wikitext / "wiki.test.txt", options.chunks)
        print(f"{name}: {file.stat().st_size:,} bytes, KL {kl:.4f}, top-1 {agreement:.1%}", flush=True)

    for recipe in options.recipes:
        folder = options.work / f"taut-{Path(recipe).stem}"
        if not folder.exists():
            taut.compress(options.original, folder, recipe=recipe, calibration=valid, threads=options.threads)
        export_model(folder, file := folder.with_name(f"{folder.name}.gguf"), lambda _: None, "gguf", force=True)
        score(recipe, file)
    for kind in options.types:
        score(f"llama.cpp {kind}", peer.quantize(original, kind, valid, IMATRIX_CHUNKS))


if __name__ == "__main__":
    main()
