"""Check that native code refuses, by name, every kind, name and library that it does not have."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from packed import random_grouped

from taut.errors import InputError, TautError
from taut.kernels import _native
from taut.kernels.cpu import Cpu, choose_cpu, supported_tiers
from taut.kernels.program import Record, matrix_record

BUFFER = Record("buffer", {"width": 8, "external": True, "per_worker": False})
ACTIVATE = Record("activate", {"limit": 1}, views=[(0, 0, 8)] * 2, names={"function": "relu"})
MATRIX = matrix_record(random_grouped(np.random.default_rng(0), 20, 40, 4))


@pytest.mark.parametrize("kind", ["future", "rounding", ""])
def test_an_unknown_step_is_refused(kind):
    for program in ([Record(kind)], [BUFFER, Record(kind)]):
        with pytest.raises(ValueError, match=f"{kind}: this kind is unknown"):
            choose_cpu().compile(program)


@pytest.mark.parametrize("kind", ["future", "add"])
def test_an_unknown_job_is_refused(kind):
    with pytest.raises(ValueError, match=f"{kind}: this kind is unknown"):
        choose_cpu().run_job(Record(kind))


@pytest.mark.parametrize(("record", "field"), [(MATRIX, "storage"), (MATRIX, "scaling"), (ACTIVATE, "function")])
def test_an_unknown_name_is_refused(record, field):
    choose_cpu().compile([BUFFER, record])
    with pytest.raises(ValueError, match=f"{field} future is unknown"):
        choose_cpu().compile([BUFFER, replace(record, names=record.names | {field: "future"})])


def test_a_tier_that_was_not_built_is_refused(monkeypatch):
    monkeypatch.setattr(_native, "supported_tiers", lambda: ["avx2"])
    monkeypatch.setenv("TAUT_KERNELS", "portable")
    with pytest.raises(InputError, match="portable kernels were left out of this build"):
        choose_cpu()


def test_a_library_is_loaded_on_first_use_and_a_missing_one_is_named(tmp_path, monkeypatch):
    libraries = list(Path(_native.__file__).parent.glob("libtaut_*"))
    monkeypatch.setattr(_native, "__file__", str(tmp_path / "_native"))
    tier = supported_tiers()[0]
    with pytest.raises(TautError, match=f"Cannot load the {tier} kernels: .*libtaut_.*Install taut again"):
        Cpu(tier, 1)

    for library in libraries:
        if library.name.startswith(("libtaut_linear", "libtaut_rowwise")):
            (tmp_path / library.name).symlink_to(library)
    cpu = Cpu(tier, 1)
    cpu.compile([BUFFER, MATRIX, ACTIVATE])
    with pytest.raises(TautError, match=r"libtaut_potential_.*Install taut again"):
        cpu.compile([Record("potential")])
    with pytest.raises(TautError, match=r"libtaut_probes_.*Install taut again"):
        cpu.arithmetic_peak(integer=True)
