"""Measure the main commands' time and peak memory on a typical input and on ten times that. See docs/benchmarks.md."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from peer import output_of, watch

TAUT = [sys.executable, "-m", "taut"]


def jobs(work: Path, model: Path, text: str, times: int) -> dict[str, list[object]]:
    (plain := work / "text.txt").write_text(text * times, encoding="utf-8")
    lines = "".join(json.dumps({"text": line}) + "\n" for line in text.splitlines())
    (listed := work / "text.jsonl").write_text(lines * times, encoding="utf-8")
    tiny, frames, md = work / "tiny", work / "steps.extxyz", ["potential", "md", "starter", "Cu"]
    output_of(*TAUT, "export", Path(__file__).resolve().parents[1] / "tests/golden/folder-v1", "--to", "hf", "-o", tiny)
    return {
        "compress, by plain text": ["compress", tiny, "--calibration", plain, "-o", work / "plain"],
        "compress, by JSON Lines": ["compress", tiny, "--calibration", listed, "-o", work / "listed"],
        "run, by prompt": ["run", model, "word " * 700 * times, "--raw", "--max-tokens", 8],
        "md, by steps": [*md, "--steps", 300 * times, "--interval", 1, "-o", frames],
        "md, by atoms": [*md, "--steps", 30, "--repeat", 20, 20, 20 * times, "-o", work / "atoms.extxyz"],
        "test, by frames": ["potential", "test", "starter", frames],
        "train, by frames": ["potential", "train", frames, "--steps", 200, "-o", work / "trained"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a compressed model with a context of 8,192 tokens")
    parser.add_argument("--text", type=Path, required=True)
    options, found = parser.parse_args(), dict[str, list[str]]()
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as work:
            for name, job in jobs(Path(work), options.model, options.text.read_text(encoding="utf-8"), times).items():
                _, seconds, megabytes = watch(*TAUT, *job)
                found.setdefault(name, []).append(f"{seconds:.1f} s, {megabytes:,.0f} MB")
    for name, (usual, tenfold) in found.items():
        print(f"{name}: {usual}; at ten times, {tenfold}")


if __name__ == "__main__":
    main()
