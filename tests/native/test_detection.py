"""Compare the tiers that taut finds on this CPU with the features that Linux reports."""

import re
import sys
from pathlib import Path

import pytest

from taut.kernels import _native

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq"}
NEEDS = {
    "avx2": AVX2,
    "avxvnni": AVX2 | {"avx_vnni"},
    "avx512": AVX512,
    "avx512vnni": AVX512 | {"avx512_vnni"},
    "avx512vbmi2": AVX512 | {"avx512_vnni", "avx512vbmi", "avx512_vbmi2"},
    "neon": {"asimddp"},
    "i8mm": {"asimddp", "i8mm"},
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_a_tier_runs_where_linux_lists_its_features():
    features = set(re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)[1].split())
    assert {tier for tier in NEEDS if _native.cpu_runs(tier)} == {tier for tier in NEEDS if NEEDS[tier] <= features}
