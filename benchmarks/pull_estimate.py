"""Compare what `taut pull` estimates with a real run of `taut compress`, stage by stage.

python benchmarks/pull_estimate.py HuggingFaceTB/SmolLM2-135M-Instruct --effort quick

The model should be downloaded already. On a busy machine, add --cpu-time, which uses one thread and counts only the
time that this process ran.
"""

import argparse
import resource
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import taut
from taut.kernels.cpu import choose_cpu
from taut.lm.compression.effort import EFFORTS
from taut.recipes.choice import read_choice
from taut.transfer.origins import examine, find_origin
from taut.transfer.planning import choose_workload
from taut.transfer.rates import measure_rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--recipe")
    parser.add_argument("--size")
    parser.add_argument("--effort", choices=EFFORTS, default="normal")
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--estimate-only", action="store_true")
    given = parser.parse_args()
    threads, clock = (1, time.process_time) if given.cpu_time else (None, time.perf_counter)

    origin, choice = find_origin(given.model), read_choice(given.recipe, given.size, None)
    work = choose_workload(origin, examine(origin), choice, EFFORTS[given.effort], fit=False)
    expected = work.seconds(measure_rates(choose_cpu(threads), work.main_method, clock))
    spent, last, size, peak = defaultdict[str, float](float), clock(), 0, 0

    def progress(stage: str, share: float) -> None:
        nonlocal last
        spent[stage], last = spent[stage] + clock() - last, clock()

    if not given.estimate_only:
        with tempfile.TemporaryDirectory() as folder:
            options = {"recipe": given.recipe, "size": given.size, "effort": given.effort, "threads": threads}
            size = taut.compress(given.model, Path(folder) / "model", progress=progress, **options).folder_bytes
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    rows = [(f"{stage}, s", expected.get(stage, 0), spent[stage]) for stage in {**expected, **spent}]
    rows.append(("All, s", sum(expected.values()), sum(spent.values())))
    rows += [
        ("Size, MB", work.folder_bytes() / 1e6, size / 1e6),
        ("Memory, MB", work.memory_bytes()[1] / 1e6, peak / 1e6),
    ]
    print(f"{'':<30}{'estimate':>10}{'measured':>10}{'error':>8}")
    for label, estimate, measured in rows:
        print(
            f"{label:<30}{estimate:>10.1f}" + (f"{measured:>10.1f}{estimate / measured - 1:>+8.0%}" if measured else "")
        )


if __name__ == "__main__":
    main()
