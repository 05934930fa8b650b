"""Run the checks of sharing.cpp on the thread pool, under the thread sanitizer."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).with_name("sharing.cpp")
CSRC = Path(__file__).parents[2] / "csrc"

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and GCC")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("sharing") / "sharing"
    included = [f"-include{CSRC / name}" for name in ("runtime/thread_pool.cpp", "os/cores.cpp", "os/posix/os.cpp")]
    subprocess.run(["g++", "-std=c++20", "-fsanitize=thread", f"-I{CSRC}", *included, SOURCE, "-o", path], check=True)
    return path


@pytest.mark.parametrize("check", re.findall(r"^ +CHECK\((\w+)\),", SOURCE.read_text(), re.M))
def test_sharing(program, check):
    # The thread sanitizer of GCC 12 needs addresses that are not randomized.
    subprocess.run(["setarch", "-R", program, check], check=True, timeout=120)
