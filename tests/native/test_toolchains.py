"""Configure the build with an assembler that lacks a tier's instructions, as RHEL 9's does."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"),
    reason="needs x86-64 Linux and GCC",
)


def test_a_tier_that_the_assembler_lacks_is_left_out(tmp_path):
    assembler = tmp_path / "as"
    assembler.write_text('#!/bin/sh\nfor source; do :; done\n! grep -qs "{vex}" -- "$source" && exec as "$@"\n')
    assembler.chmod(0o755)
    result = subprocess.run(
        ["cmake", "-G", "Ninja", "-S", Path(__file__).parents[2], "-B", tmp_path / "build"],
        env=os.environ | {"PATH": PATH, "CXX": "g++", "CXXFLAGS": f"-B{tmp_path}"},
        capture_output=True,
        text=True,
        check=True,
    )
    tiers = re.search(r"Building the kernels for (.*)", result.stdout)[1].split(";")
    assert "avxvnni" not in tiers
    assert {"avx512vnni", "avx2", "portable"} <= set(tiers)
    assert "The avxvnni tier is left out" in result.stderr
