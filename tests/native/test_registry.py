"""Check that native code refuses, by name, every kind and name that it does not know."""

from dataclasses import replace

import numpy as np
import pytest
from packed import random_grouped

from taut.errors import InputError
from taut.kernels import _native
from taut.kernels.cpu import choose_cpu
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
