"""Start a server on loopback: in a process of its own, or in this one, where a test can hold up its steps."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request

import openai
from prometheus_client.parser import text_string_to_metric_families

from taut.lm.server.runner import _Server
from taut.lm.server.settings import PoolSettings, ServerSettings
from taut.lm.server.starting import open_pool
from taut.loading import open_in_transformers

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(holds, seconds=30):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Client:
    def __init__(self, port, key="none"):
        self.port, self.url, self.key = port, f"http://127.0.0.1:{port}", key
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=60, http_client=direct
        )

    def complete(self, prompt, **options):
        return self.openai.completions.create(prompt=prompt, **{"model": "tiny", "temperature": 0} | options)

    def chat(self, messages="Hi", **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.openai.chat.completions.create(
            messages=messages, **{"model": "tiny", "temperature": 0, "max_tokens": 12} | options
        )

    def send(self, path, body=None, **headers):
        """Return the response's status and text."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {self.key}"} | headers)
        try:
            with _DIRECT.open(request, timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as refusal:
            return refusal.code, refusal.read().decode()

    def open(self, **body):
        """Ask for a completion, and return the open connection."""
        data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port), 60)
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
        )
        return connection

    def metric(self, name, **labels):
        samples = (
            sample for family in text_string_to_metric_families(self.send("/metrics")[1]) for sample in family.samples
        )
        return sum(s.value for s in samples if s.name == f"taut_{name}" and labels.items() <= s.labels.items())


@contextlib.contextmanager
def served(folder, *options, key="none"):
    """Run the server in a process of its own. It must stop cleanly, having logged nothing but requests, if asked to.

    With None for the folder, it serves the store.
    """
    line = [sys.executable, "-m", "taut", "serve", *filter(None, [folder]), "--port", 0, "--threads", 1, "--no-log"]
    line += options
    with subprocess.Popen([*map(str, line)], stderr=subprocess.PIPE, text=True) as process:
        try:
            first = process.stderr.readline()
            found = re.search(r"http://127\.0\.0\.1:(\d+)/v1", first)
            assert found, first + process.stderr.read()
            client = Client(int(found[1]), key)
            client.process, client.greeting = process, first
            yield client
            process.terminate()
            client.log = process.communicate(timeout=30)[1]
            assert ("" if "--log" in options else client.log, process.returncode) == ("", 0)
        finally:
            process.kill()


class Gate:
    """A gate records each step of the engine. While it is shut, a step needs a permit."""

    def __init__(self, engine):
        self.steps, self.is_shut, self.permits, self.most_bytes = [], False, threading.Semaphore(0), 0
        forward = engine.forward

        def gated(*feeds):
            self.steps.append([len(feed.tokens) for feed in feeds])
            while self.is_shut and not self.permits.acquire(timeout=0.005):
                pass
            logits = forward(*feeds)
            self.most_bytes = max(self.most_bytes, engine.used_bytes)
            return logits

        engine.forward = gated

    def allow(self, count):
        target = len(self.steps) + count
        self.permits.release(count)
        wait_until(lambda: len(self.steps) >= target)


@contextlib.contextmanager
def pooled(*folders, memory=None, keep_alive=None, **options):
    """Serve one model, several, or with none the store."""
    only, several = (str(folders[0]), ()) if len(folders) == 1 else (None, tuple(map(str, folders)))
    settings, ready = ServerSettings(only, threads=1, **options), threading.Event()
    pool = open_pool(settings, PoolSettings(several, memory, keep_alive), open_in_transformers)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client, server = Client(listener.getsockname()[1], options.get("api_key", "none")), _Server(pool, ready.set)
        client.pool, client.server, client.gates, client.log = pool, server, [], []
        pool.log = client.log.append
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            assert ready.wait(30)
            yield client
        finally:
            server.should_exit = True
            for gate in client.gates:
                gate.is_shut = False
            pool.close()
            thread.join()


@contextlib.contextmanager
def running(folder, **options):
    with pooled(folder, **options) as client:
        service = client.service = client.pool.loaded()[0].service
        client.worker, client.scheduler = service.worker, service.worker.scheduler
        client.gate = Gate(client.scheduler.engine)
        client.gates.append(client.gate)
        yield client
    assert service.worker.scheduler.memory.used == 0
