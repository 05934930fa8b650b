import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tiny import TOKENS

import taut
from taut.kernels.cpu import Cpu, supported_tiers
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.source import open_source

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler interfaces")


def run_script(script, *arguments):
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, timeout=120)


@linux_only
def test_eight_threads_on_one_cpu_finish(compressed):
    run_script(
        """if True:
        import os, sys, taut
        from taut.system.machine import usable_cores
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        assert usable_cores() == 1
        replies = {taut.load(sys.argv[1], threads=count).generate("ab", max_tokens=150) for count in (1, 8)}
        assert len(replies) == 1
        """,
        compressed,
    )


@linux_only
def test_idle_workers_sleep(compressed):
    source, tier = open_source(compressed), supported_tiers()[0]
    before = set(Path("/proc/self/task").iterdir())
    engine = Engine(source.plan, source.weights, Cpu(tier, 5))  # A shared pool may have started already.
    engine.forward(Feed(engine.new_sequence(), TOKENS[:100]))
    workers = set(Path("/proc/self/task").iterdir()) - before
    assert len(workers) == 4

    def switches():
        return [(worker / "status").read_text().split("voluntary_ctxt_switches")[1:] for worker in workers]

    for _ in range(100):
        seen = switches()
        time.sleep(0.1)
        if switches() == seen and all("State:\tS" in (worker / "status").read_text() for worker in workers):
            return
    pytest.fail("the workers never went to sleep")


@linux_only
def test_a_child_forked_in_the_middle_of_a_call_can_generate(compressed):
    run_script(
        """if True:
        import os, signal, sys, threading, taut
        model = taut.load(sys.argv[1], threads=2)
        expected = model.generate("ab", max_tokens=20)
        def keep_busy():
            while True:
                model.logits(range(150))
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(model.generate("ab", max_tokens=20) != expected)
            assert os.waitpid(child, 0)[1] == 0
        assert model.generate("ab", max_tokens=20) == expected
        """,
        compressed,
    )


def test_callers_of_one_model_do_not_mix(compressed):
    model = taut.load(compressed, threads=2)

    def work(index):
        return model.generate(f"prompt {index % 3}", max_tokens=40), model.logits(TOKENS[index : index + 30])

    alone = [work(index) for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for (text, logits), (expected_text, expected) in zip(pool.map(work, range(12)), alone, strict=True):
            assert text == expected_text
            assert np.array_equal(logits, expected)
