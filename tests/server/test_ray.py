"""The sample config on a Ray cluster of one machine."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import yaml
from serving import Client, wait_until

import taut

SAMPLE = Path(__file__).parents[2] / "examples" / "ray-serve.yaml"
# Prints the replicas' process ids for each line that it is given.
DRIVER = """
import sys, ray, yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

config = ServeDeploySchema.model_validate(yaml.safe_load(open(sys.argv[1])))
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=80_000_000, log_to_driver=False)
serve.start(http_options={"host": config.http_options.host, "port": config.http_options.port})
client = serve.context._get_global_client()
client.deploy_apps(config, _blocking=True)
for _ in sys.stdin:
    replicas = client.get_serve_details()["applications"]["taut"]["deployments"]["taut"]["replicas"]
    print("replicas", *(replica["pid"] for replica in replicas if replica["state"] == "RUNNING"), flush=True)
serve.shutdown()
ray.shutdown()
"""


@pytest.fixture
def cluster(prepared, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = yaml.safe_load(SAMPLE.read_text())
    config["http_options"]["port"], config["applications"][0]["args"]["model"] = port, str(prepared)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with socket.socket() as closed:
        # Ray asks cloud metadata addresses where it runs, even with its usage reports off. A proxy that refuses every
        # connection keeps that on this machine.
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        settings = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        settings |= {
            "http_proxy": proxy,
            "https_proxy": proxy,
            "no_proxy": "127.0.0.1,localhost",
            "TAUT_API_KEY": "key",
        }
        settings |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        line = [sys.executable, "-c", DRIVER, tmp_path / "config.yaml"]
        with subprocess.Popen(line, env=settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:

            def replicas():
                print(file=driver.stdin, flush=True)
                answer = next(line for line in driver.stdout if line.startswith("replicas"))
                return [int(number) for number in re.findall(r"\d+", answer)]

            yield Client(port, "key"), replicas
            driver.communicate(timeout=90)


@pytest.mark.slow
def test_a_replica_is_killed_under_load(cluster, prepared):
    (client, replicas), model = cluster, taut.load(prepared)
    wait_until(lambda: len(replicas()) == 2, 120)
    before, outcomes, enough = replicas(), [], threading.Event()
    assert client.send("/v1/models", Authorization="")[0] == 401 and client.send("/health")[0] == 200
    expected = [model.generate(f"Worker {number}", max_tokens=40) for number in range(4)]

    def work(number):
        while not enough.is_set():
            try:
                reply = client.complete(f"Worker {number}", max_tokens=40, stream=bool(number % 2))
                choices = [chunk.choices[0] for chunk in (reply if number % 2 else [reply])]
            except Exception as problem:  # A cut stream raises the HTTP library's own error.
                assert not isinstance(problem, openai.APIStatusError) or problem.status_code >= 500
                choices = []
            if finished := bool(choices and choices[-1].finish_reason):
                assert "".join(choice.text for choice in choices) == expected[number]
            outcomes.append(finished)

    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work, number) for number in range(4)]
        try:
            wait_until(lambda: len(outcomes) >= 20, 60)
            assert all(outcomes)
            os.kill(before[0], signal.SIGKILL)
            wait_until(lambda: len(now := replicas()) == 2 and before[0] not in now, 120)
            count = len(outcomes)
            wait_until(lambda: len(outcomes) >= count + 20, 60)
        finally:
            enough.set()
        assert [worker.result() for worker in workers] == [None] * 4
    # Only what that replica had in hand may be lost.
    assert outcomes.count(False) <= 4 and all(outcomes[-10:]) and before[1] in replicas()


@pytest.mark.parametrize(
    ("args", "cause"),
    [({}, "lack model"), ({"model": "m", "port": 1}, "have port"), ({"model": "m", "replicas": 0}, "replicas")],
)
def test_bad_args(args, cause):
    from taut.ray_serve import build

    with pytest.raises(taut.InputError, match=cause):
        build(args)
