"""Ctrl-C gets through long work, in Python and on the command line."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import scipy.linalg
from fitting import normal, site_of
from steps import product
from threadpoolctl import threadpool_limits

import taut
from taut.fit import lapack
from taut.fit.factoring import LowRank
from taut.fit.gptq import no_feedback
from taut.fit.rotated import Rotated
from taut.fit.rounding import round_columns, scale_factors
from taut.interrupts import interruptible
from taut.kernels.cpu import choose_cpu
from taut.store.folder import WEIGHTS


class AlarmError(Exception):
    pass


def ring(*_):
    raise AlarmError


@contextlib.contextmanager
def alarms(handler, every=0.0):
    """Times are the process's CPU time throughout, so a busy machine changes nothing."""
    earlier = signal.signal(signal.SIGPROF, handler)
    signal.setitimer(signal.ITIMER_PROF, 0.02, every)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)


def rounding(rows, threads):
    """One native call, whose time grows with the rows."""
    weights, grid = np.tile(normal(64, 128), (rows // 64, 1)), Rotated(4).grid
    return lambda: round_columns(weights, grid, no_feedback(128), scale_factors(grid, 256), choose_cpu(threads))


def rounding_for(seconds, threads):
    sample, start = rounding(1024, 1), time.process_time()
    sample()
    return rounding(1024 * math.ceil(seconds / (time.process_time() - start)), threads)


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "taut interruptible work"]


def test_results_errors_warnings_and_numpy_settings_pass_between_the_threads():
    assert interruptible(int)("ff", base=16) == 255
    with pytest.raises(ZeroDivisionError):
        interruptible(divmod)(1, 0)
    with pytest.warns(UserWarning, match="careful"):
        interruptible(warnings.warn)("careful")
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        interruptible(np.log)(np.zeros(1))
    assert not workers()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("wrap", [lambda work: work, interruptible], ids=["directly", "in a worker"])
def test_a_signal_stops_a_native_job_and_leaves_the_pool_usable(threads, wrap):
    short = rounding(1024, threads)
    expected, long, start = short()[0], wrap(rounding_for(10, threads)), time.process_time()
    with pytest.raises(AlarmError), alarms(ring):
        long()
    assert np.array_equal(short()[0], expected)  # It would wait here for a job that had gone on.
    assert time.process_time() - start < 4


def test_a_handler_that_returns_changes_no_result_and_may_not_run_kernels():
    work, refusals = rounding_for(1.5, 2), []
    other = product(choose_cpu(2), normal(8, 32))

    def handler(*_):
        try:
            other.native(normal(1, 32))
        except RuntimeError as problem:
            refusals.append(str(problem))

    with alarms(handler):
        codes = work()[0]
    assert (codes.reshape(-1, 64, 128) == rounding(64, 2)()[0]).all()
    assert ["signal handler" in each for each in refusals] == [True]


def test_handlers_run_while_a_method_factors_a_matrix():
    weights, times = normal(1500, 1500), []
    site = site_of(weights, normal(300, 1500, seed=1))
    site.moment  # noqa: B018 (made now, so that what follows is mostly LAPACK)
    with threadpool_limits(1), alarms(lambda *_: times.append(time.process_time()), every=0.01):
        times.append(time.process_time())
        LowRank(share=0.1).fit(weights, site)
    assert np.diff(times).max() < (times[-1] - times[0]) / 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lapack_without_the_gil_agrees_with_scipys_wrappers(dtype):
    rows, targets = normal(300, 150).astype(dtype), normal(150, 7).astype(dtype)
    gram = rows.T @ rows
    factor = np.array(gram, order="F")
    assert lapack.factor_in_place(factor)
    unit = factor.T / factor.diagonal()[:, None]
    pairs = [
        (factor, scipy.linalg.cholesky(gram, lower=True)),
        (lapack.invert_unit_upper(unit), np.linalg.inv(unit)),
        (lapack.solve_upper(factor.T, targets), scipy.linalg.solve_triangular(factor.T, targets)),
        (lapack.solve_positive(gram, targets), np.linalg.solve(gram, targets)),
        *zip(lapack.eigh(gram), scipy.linalg.eigh(gram, driver="evd"), strict=True),
    ]
    for found, expected in pairs:
        assert found.dtype == dtype
        assert np.linalg.norm(found - expected) < 100 * np.finfo(dtype).eps * np.linalg.norm(expected)
    assert not lapack.factor_in_place(np.asfortranarray(-gram))
    with pytest.raises(np.linalg.LinAlgError):
        lapack.solve_positive(-gram, targets)
    with pytest.raises(ValueError, match="right sides"):
        lapack.solve_upper(gram, targets[1:])
    with pytest.raises(ValueError, match="square"):
        lapack.eigh(rows)


def interrupted(script, *arguments, number=signal.SIGINT):
    """Sends the signal once the script has printed a line. Returns its status, further output and errors."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell starts its background jobs with SIGINT ignored.
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    line = [sys.executable, "-u", "-c", restore + script, *map(str, arguments)]
    with subprocess.Popen(line, text=True, **pipes) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            time.sleep(0.3)
            os.kill(process.pid, number)
            printed, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    return process.returncode, printed, errors


COMMAND = """
import concurrent.futures, ctypes, hashlib, time
from taut.cli.app import app, potential
from taut.cli.main import main
from taut.interrupts import interruptible

def endless():
    hashlib.pbkdf2_hmac("sha256", b"a", b"b", 2**31 - 1)

def holding_the_gil():
    lock = ctypes.create_string_buffer(256)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(lock)

def in_a_finalizer():
    type("Slow", (), {"__del__": lambda self: time.sleep(600)})()
    time.sleep(600)

def in_an_import():
    try:
        time.sleep(600)
    except KeyboardInterrupt:
        pass
    raise ImportError("The extension could not be set up.")

def saving_slowly():
    try:
        time.sleep(600)
    finally:
        time.sleep(2)

def waiting_for_a_pool():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(endless).result()

in_a_worker = interruptible(endless)

@app.command()
@potential.app.command()
def stall(how: str):
    try:
        print("started")
        globals()[how]()
    finally:
        print("cleaned up")

main()
"""


@pytest.mark.parametrize(
    ("line", "number", "printed"),
    [
        ("potential stall in_a_worker", signal.SIGINT, "cleaned up\n"),
        ("stall in_a_worker", signal.SIGTERM, "cleaned up\n"),
        ("stall in_a_finalizer", signal.SIGINT, "cleaned up\n"),
        ("stall in_an_import", signal.SIGINT, "cleaned up\n"),
        ("potential stall saving_slowly", signal.SIGINT, "cleaned up\n"),
        ("stall holding_the_gil", signal.SIGINT, ""),
        ("stall waiting_for_a_pool", signal.SIGINT, ""),
    ],
)
def test_a_signal_ends_a_command_quietly_whatever_it_is_doing(line, number, printed):
    assert interrupted(COMMAND, *line.split(), number=number) == (128 + number, printed, "")


def test_ctrl_c_during_start_up_shows_no_traceback():
    script = """if True:
        import sys, time
        from taut.cli.main import main

        def pause(event, arguments):
            if event == "import" and arguments[0] in ("typer", "numpy"):
                print("importing")
                time.sleep(600)

        sys.addaudithook(pause)
        main()
    """
    assert interrupted(script, "recipes") == (130, "", "")


def test_a_compression_that_is_stopped_inside_a_fit_leaves_no_output_and_resumes(original, compressed, tmp_path):
    script = """if True:
        import hashlib
        from taut.cli.main import main
        from taut.fit import lapack

        def factor(matrix, calls=[], factor=lapack.factor_in_place):
            calls.append(None)
            if len(calls) == 3:
                print("factoring")
                hashlib.pbkdf2_hmac("sha256", b"a", b"b", 2**31 - 1)
            return factor(matrix)

        lapack.factor_in_place = factor
        main()
    """
    status, _, errors = interrupted(script, "compress", original, "-o", tmp_path / "out")
    assert (status, "Traceback" in errors) == (130, False)
    assert [path.name.startswith(".taut-resume") for path in tmp_path.iterdir()] == [True]
    shares = []
    taut.compress(original, tmp_path / "out", progress=lambda stage, share: shares.append((stage, share)))
    assert next(share for stage, share in shares if stage == "Compressing") > 0
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (compressed / WEIGHTS).read_bytes()


def test_a_script_that_goes_on_after_ctrl_c_exits_only_when_the_abandoned_call_has_returned():
    script = """if True:
        import time
        from taut.interrupts import interruptible

        def work():
            try:
                print("started")
                time.sleep(2)
                print("went on")
            finally:
                print("stopped")

        try:
            interruptible(work)()
        except KeyboardInterrupt:
            pass
    """
    assert interrupted(script) == (0, "stopped\n", "")


def test_a_script_that_dies_of_ctrl_c_does_not_wait():
    script = "import time, taut.interrupts; print('started'); taut.interrupts.interruptible(time.sleep)(600)"
    assert interrupted(script)[0] == -signal.SIGINT
