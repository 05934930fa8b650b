"""Build the sdist and the wheel, and run the main jobs from each and from git, in clean environments elsewhere."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peer import output_of

CHECKOUT = Path(__file__).resolve().parents[1]
NEEDS_EXTRA = {"taut.nn": "torch", "taut.harness": "lm-eval", "taut.ray_serve": "ray"}


def environment(folder: Path, *requirements: object) -> Path:
    output_of(sys.executable, "-m", "venv", folder)
    output_of(folder / "bin/pip", "install", "--quiet", "--no-cache-dir", *requirements)
    return folder / "bin"


def check(programs: Path, model: str) -> str:
    os.chdir(programs.parent)
    output_of(programs / "taut", "compress", model, "-o", "model")
    reply = output_of(programs / "taut", "run", "model", "What is the capital of France?", "--max-tokens", 12)
    output_of(programs / "taut", "potential", "md", "starter", "Cu", "--steps", 10, "-o", "cu.extxyz")
    home = Path(output_of(programs / "python", "-c", "import taut; print(taut.__path__[0])").strip())
    assert home.is_relative_to(programs.parent) and (home / "py.typed").exists(), home
    tiers = output_of(programs / "python", "-c", "from taut.kernels import cpu; print(*cpu.supported_tiers())").split()
    assert tiers[-1] == "portable", f"the package has only the tiers {tiers}"
    for module, extra in NEEDS_EXTRA.items():
        said = subprocess.run([programs / "python", "-c", f"import {module}"], capture_output=True, text=True).stderr
        assert f"pip install 'taut[{extra}]'" in said, said
    return reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or an absolute path")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        output_of("git", "clone", CHECKOUT, work / "clone")
        output_of(environment(work / "builder", "build") / "python", "-m", "build", "--outdir", work, work / "clone")
        ways = {
            "wheel": next(work.glob("*.whl")),
            "sdist": next(work.glob("*.tar.gz")),
            "git": f"git+{CHECKOUT.as_uri()}",
        }
        for way, requirement in ways.items():
            start = time.perf_counter()
            programs = environment(work / way, requirement)
            size = f"{requirement.name}, {requirement.stat().st_size:,} bytes" if isinstance(requirement, Path) else way
            print(f"{size}: installed in {time.perf_counter() - start:.0f} s; {check(programs, model)!r}", flush=True)
        os.chdir(CHECKOUT)


if __name__ == "__main__":
    main()
