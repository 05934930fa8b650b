"""Time the first token of a GGUF file: the first time, when it is repacked, and later, beside a folder of its weights.

python benchmarks/gguf_start.py FILE.gguf [--threads 2]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def first_token(model: Path, threads: int, cache: str) -> tuple[float, float, float]:
    """Return the seconds, the CPU seconds and the peak megabytes of a process that generates one token."""
    line = [sys.executable, "-m", "taut", "run", model, "Hello", "--max-tokens", "1", "--threads", str(threads)]
    start, quiet = time.perf_counter(), subprocess.DEVNULL
    with subprocess.Popen(
        line, stdin=quiet, stdout=quiet, stderr=quiet, env=os.environ | {"TAUT_CACHE_DIR": cache}
    ) as run:
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        sys.exit(f"`taut run {model}` failed.")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def compare_starts(file: Path, threads: int, repetitions: int) -> None:
    with tempfile.TemporaryDirectory() as cache:
        results = {"the file, first time": first_token(file, threads, cache)}
        (folder,) = Path(cache).glob("gguf/*/model/*")  # The copy is an ordinary taut folder.
        models = {"the file, later": file, "a folder": folder}
        runs = [[first_token(model, threads, cache) for model in models.values()] for _ in range(repetitions)]
        results |= dict(zip(models, map(min, zip(*runs, strict=True)), strict=True))
    for name, (seconds, cpu_seconds, megabytes) in results.items():
        print(f"{name:<22}{seconds:6.2f} s, {cpu_seconds:6.2f} s of CPU, {megabytes:6,.0f} MB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repetitions", type=int, default=5)
    arguments = parser.parse_args()
    compare_starts(arguments.file, arguments.threads, arguments.repetitions)


if __name__ == "__main__":
    main()
