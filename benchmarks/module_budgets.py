"""Compare a fixed recipe with a budget of the same size, on a model that the engine does not run."""

import argparse
import tempfile
from pathlib import Path

import torch

import taut
import taut.nn
from taut.nn.comparison import mean_cosine, mean_kl
from taut.nn.pretrained import open_model, quietly, read_config
from taut.nn.samples import read_samples
from taut.nn.sensitivity import predicts_distribution
from taut.store.hub import locate
from taut.store.module_folder import CARRIED_PATTERNS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--test", type=Path, required=True, help="inputs to score on, which are not calibrated on")
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    source = locate(options.model, CARRIED_PATTERNS, read_config)
    original = open_model(source, read_config(source))
    samples = read_samples(original, source, options.test, 32)

    def score(recipe: str | None = None, size: int | None = None) -> int:
        with tempfile.TemporaryDirectory() as folder:
            report = taut.compress(
                options.model,
                folder,
                recipe=recipe,
                size=size,
                calibration=options.calibration,
                threads=options.threads,
            )
            packed = taut.nn.load(folder)
            figures = f"cosine {mean_cosine(packed, original, samples, lambda _: None):.5f}"
            figures += f", KL {mean_kl(packed, original, samples):.4f}" if predicts_distribution(original) else ""
        print(f"{report.recipe}: {report.folder_bytes:,} bytes; on {len(samples)} inputs, {figures}", flush=True)
        return report.folder_bytes

    for recipe in options.recipes:
        score(size=score(recipe))


if __name__ == "__main__":
    with quietly(), torch.no_grad():
        main()
