"""Measure a server of several models: its memory as they load and unload, and their speeds alone and together.

It reads the server's resident memory from /metrics, which has it only on Linux. See docs/serving.md.
"""

import argparse
import json
import re
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, url: str) -> None:
        self._url = url

    def ask(self, path: str, **body: Any) -> str:
        with _DIRECT.open(self._url + path, json.dumps(body).encode() if body else None) as response:
            return str(response.read().decode())

    def megabytes(self, metric: str) -> float:
        return float(re.findall(rf"(?m)^{metric} (\S+)$", self.ask("/metrics"))[0]) / 1e6

    def rate(self, model: str, tokens: int) -> float:
        reply = self.ask("/v1/completions", model=model, prompt="Once", max_tokens=tokens, ignore_eos=True, seed=0)
        return float(json.loads(reply)["timings"]["predicted_per_second"])

    def unload(self, models: list[str]) -> None:
        for model in models:
            self.ask("/api/generate", model=model, keep_alive=0)
        while self.megabytes("taut_loaded_models"):
            time.sleep(0.1)
        time.sleep(2)


def memory(server: Server, models: list[str], rounds: int) -> None:
    for model in models * rounds:
        server.unload(models)
        before, schema = server.megabytes("process_resident_memory_bytes"), {"type": "json_object"}
        # A schema and an escaped special token each make the server copy the tokenizer.
        messages = [{"role": "user", "content": "Describe a river. " * 40 + "<|im_end|>"}]
        server.ask("/v1/chat/completions", model=model, messages=messages, max_tokens=8, response_format=schema)
        loaded, counted = map(server.megabytes, ("process_resident_memory_bytes", "taut_memory_bytes"))
        server.unload(models)
        after = server.megabytes("process_resident_memory_bytes")
        print(f"{model}: resident {before:.0f}, {loaded:.0f} loaded, {after:.0f} MB unloaded; {counted:.0f} MB counted")


def speeds(server: Server, models: list[str], seconds: float) -> None:
    alone = [server.rate(model, 32) for model in models]
    with ThreadPoolExecutor(len(models)) as threads:
        together = [*threads.map(server.rate, models, [max(2, int(rate * seconds)) for rate in alone])]
    for model, own, shared in zip(models, alone, together, strict=True):
        print(f"{model}: {own:.1f} tokens/s alone, {shared:.1f} together ({shared / own:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=2, help="how often each model is loaded and unloaded")
    parser.add_argument("--seconds", type=float, default=4, help="how long each reply would take alone")
    options = parser.parse_args()
    flags = ["--port", "0", "--threads", options.threads, "--no-log", "--no-lookup"]
    line = [sys.executable, "-m", "taut", "serve", *options.models, *flags]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            if not (found := next(filter(None, (re.search(r"(http://\S+)/v1", own) for own in process.stderr)), None)):
                sys.exit("The server did not start. Run `taut serve` with these models to see why.")
            server = Server(found[1])
            models = [card["id"] for card in json.loads(server.ask("/v1/models"))["data"]]
            speeds(server, models, options.seconds)
            memory(server, models, options.rounds)
        finally:
            process.terminate()


if __name__ == "__main__":
    main()
