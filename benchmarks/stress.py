"""Kill compress, train and md at random moments, and make their writes fail as on a full disk.

A stopped command must leave nothing half-written that loads. When it is run again, it must give the same result as an
uninterrupted run, and leave no temporary files.
"""

import argparse
import contextlib
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peer import output_of

TAUT = [sys.executable, "-m", "taut"]
TESTS = Path(__file__).resolve().parents[1] / "tests"


def result_of(output: Path) -> bytes:
    return (output / "weights.safetensors" if output.is_dir() else output).read_bytes()


def stress(name: str, arguments: list[object], work: Path, rounds: int) -> None:
    def command(output: Path) -> list[str]:
        return [*TAUT, *map(str, arguments), "--threads", "1", "-o", str(output)]

    whole, start = work / f"whole-{name}", time.perf_counter()
    output_of(*command(whole))
    seconds, expected, stops, failed_writes = time.perf_counter() - start, result_of(whole), 0, 0
    for number in range(rounds):
        output = work / f"{number}-{name}"
        for fills in (True, False, False):
            if output.is_dir():
                break
            limit = int(len(expected) * random.uniform(0.02, 0.9)) if fills else resource.RLIM_INFINITY
            with subprocess.Popen(command(output), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
                resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (limit, limit))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    said = run.communicate(timeout=None if fills else random.uniform(0.3, 1) * seconds)[1]
                    assert "Traceback" not in said and run.returncode == fills, said
                stops, failed_writes = stops + (run.poll() is None), failed_writes + fills
                run.kill()
        if not output.is_dir():
            output_of(*command(output))
        assert result_of(output) == expected, f"{output} differs from {whole}"
        assert not (left := [*work.glob(".taut-*"), *work.glob("*.replaced-*")]), f"{left} were left behind"
    print(f"{name}: the same result after {stops} kills and {failed_writes} failed writes", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    random.seed(0)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        output_of(*TAUT, "export", TESTS / "golden/folder-v1", "--to", "hf", "-o", work / "model")
        stress("compress", ["compress", work / "model", "--bits", 12], work, rounds)
        stress("md.extxyz", ["potential", "md", "starter", "Cu", "--steps", 1500, "--interval", 50], work, rounds)
        stress("train", ["potential", "train", work / "whole-md.extxyz", "--steps", 500], work, rounds)


if __name__ == "__main__":
    main()
