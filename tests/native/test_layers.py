"""Check the layers of csrc by their #include lines, and that each family is built for the instructions it uses."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "csrc"
SOURCES = {path.relative_to(CSRC).as_posix(): path.read_text() for path in CSRC.rglob("*.*")}
GAINS = {
    family: gains.split()
    for family, gains in re.findall(
        r"^taut_family\((\w+)(?: GAINS)?(.*)\)", (ROOT / "cmake/kernels.cmake").read_text(), re.M
    )
}
# Each folder that is not a family may include its own files, and those whose names start like this.
BELOW = {
    "os": (),
    "runtime": ("os/",),
    "simd": (),
    "graph": ("runtime/",),
    "bindings": ("os/", "runtime/", "potential/operator.h"),
}
# These operations compile differently on an extending tier.
EXTENSIONS = {
    "avxvnni": r"\bdot<|kFullRangeZero",
    "avx512vnni": r"\bdot<|kFullRangeZero",
    "avx512vbmi2": r"look_up_wide|expand_bytes",
    "amx": r"TAUT_HAS_AMX",
    "i8mm": r"\bdot<|kFullRangeZero|TAUT_HAS_SQUARES",
}


def kernel_folders(family):
    return (f"{family}/kernels/", *(["linear/kernels/"] if family.startswith("linear_") else []))


def allowed_includes(name):
    folder = name.split("/")[0]
    if folder in BELOW:
        return (f"{folder}/", *BELOW[folder])
    contracts = [f"{family}/contract.h" for family in GAINS]
    if "/kernels/" in name:  # A library of kernels links nothing else, so it takes only what headers define.
        return (*kernel_folders(folder), *contracts, "simd/", "runtime/basics.h", "runtime/record.h")
    own = [other for other in SOURCES if other.startswith(f"{folder}/") and "/kernels/" not in other]
    return (*own, *contracts, "runtime/", "graph/")


def test_every_folder_is_a_layer_or_a_family():
    assert {name.split("/")[0] for name in SOURCES} == {*BELOW, *GAINS}


def test_includes_point_down():
    includes = [(name, target) for name, text in SOURCES.items() for target in re.findall(r'#include "(.+/.+)"', text)]
    assert len(includes) > len(SOURCES)
    assert [(name, target) for name, target in includes if not target.startswith(allowed_includes(name))] == []


def test_only_the_os_layer_includes_system_headers():
    found = {(name, header) for name, text in SOURCES.items() for header in re.findall(r"#include <(.+\.h)>", text)}
    neutral = ("immintrin.h", "arm_neon.h", "stddef.h", "nanobind/")
    assert {name.split("/")[0] for name, header in found if not header.startswith(neutral)} == {"os"}


@pytest.mark.parametrize("family", [family for family in GAINS if any(CSRC.glob(f"{family}/kernels/*.cpp"))])
def test_a_family_borrows_only_where_its_code_would_be_the_same(family):
    code = "".join(text for name, text in SOURCES.items() if name.startswith(kernel_folders(family)))
    assert {tier for tier, operations in EXTENSIONS.items() if re.search(operations, code)} == set(GAINS[family])
