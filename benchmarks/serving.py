"""Measure `taut serve`: concurrent requests, speculative decoding, pauses and a soak test. See docs/benchmarks.md."""

import argparse
import contextlib
import http.client
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from peer import LlamaCpp, add_peer_options, ratios_of

import taut
from taut.lm.models.source import open_source

PROMPT, REPLY = 32, 96
CODE = """\
def summarise_orders(orders, rates):
    totals = {}
    skipped = []
    for order in orders:
        if order.currency not in rates:
            skipped.append(order.number)
            continue
        amount = order.quantity * order.unit_price * rates[order.currency]
        if order.discount is not None:
            amount -= amount * order.discount / 100
        totals[order.customer] = totals.get(order.customer, 0) + amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for position, (customer, amount) in enumerate(ranked, start=1):
        print(f"{position}. {customer}: {amount:.2f}")
    if skipped:
        print("No rate for the orders", ", ".join(map(str, skipped)))
    return ranked
"""
PROSE = (
    "The ferry leaves the north pier at seven each morning and reachs the island about fifty minutes later. Passengers "
    "with bicycles should arrive early, becuase there is room for only twelve of them on the lower deck. In winter the "
    "timetable depends on the weather, and crossings is sometimes cancelled at short notice. Tickets can be bought at "
    "the kiosk or on board, but the crew does not except cards when the ship is out of range of the harbour."
)
TASKS = {
    "edit code": f"Rename the variable `skipped` to `missing` in this function, and give the whole function.\n\n{CODE}",
    "edit prose": f"Correct the spelling and grammar of this text, and give the whole text.\n\n{PROSE}",
    "write freely": "Write a short story about a lighthouse keeper.",
}


class Server:
    def __init__(self, port: int) -> None:
        self._port = port

    @contextlib.contextmanager
    def _ask(self, path: str, body: dict[str, Any] | None = None) -> Iterator[http.client.HTTPConnection]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            yield connection

    def reply(self, **body: Any) -> tuple[str, int]:
        """Send a request, and return the reply's text and its number of tokens."""
        body = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}} | body
        with self._ask("/v1/chat/completions" if "messages" in body else "/v1/completions", body) as connection:
            text = connection.getresponse().read().decode()
        parts = [json.loads(line) for line in re.findall(r"(?m)^(?:data: )?(\{.*)$", text)]
        choices = [choice.get("delta", choice.get("message", choice)) for part in parts for choice in part["choices"]]
        return "".join(c.get("text", c.get("content", "")) for c in choices), parts[-1]["usage"]["completion_tokens"]

    def arrivals(self, times: list[float], stop: threading.Event, **body: Any) -> None:
        """Note when each piece of a streamed completion arrives, until told to stop."""
        with self._ask("/v1/completions", {"temperature": 0, "stream": True} | body) as connection:
            for line in connection.getresponse():
                if stop.is_set():
                    return
                if line.startswith(b"data:"):
                    times.append(time.perf_counter())
        sys.exit("The stream ended before the prompt had been read.")

    def cut_off(self, seconds: float, **body: Any) -> None:
        with self._ask("/v1/completions", body):
            time.sleep(seconds)

    def metric(self, name: str) -> float:
        with self._ask("/metrics") as connection:
            return sum(
                map(float, re.findall(rf"(?m)^{re.escape(name)} (\S+)$", connection.getresponse().read().decode()))
            )


@contextlib.contextmanager
def served(options: argparse.Namespace, *more: object) -> Iterator[Server]:
    line = [sys.executable, "-m", "taut", "serve", options.folder, "--port", 0, "--threads", options.threads]
    line += ["--no-log", *more]
    with subprocess.Popen([*map(str, line)], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            if not (found := re.search(r":(\d+)/v1", first := process.stderr.readline())):
                sys.exit(first)
            yield Server(int(found[1]))
        finally:
            process.terminate()
            print(process.stderr.read(), end="")


def streams(options: argparse.Namespace) -> None:
    """Measure the throughput of concurrent requests, including prefill, with no prefix reuse and no draft tokens."""
    peer, random = (
        LlamaCpp(options.llama_source, options.llama_programs, options.work, options.threads),
        np.random.default_rng(0),
    )
    settings = [
        (peer.quantize(open_source(options.original).folder, kind), flags)
        for kind, flags in [("Q4_0", ()), ("Q4_K", ("--no-repack",))]
    ]
    rates: dict[object, list[float]] = {key: [] for key in (1, 16, *settings)}
    with served(options, "--no-lookup") as server, ThreadPoolExecutor(16) as pool:

        def rate(count: int) -> float:
            prompts, start = random.integers(100, 20_000, (count, PROMPT)).tolist(), time.perf_counter()
            replies = pool.map(lambda prompt: server.reply(prompt=prompt, max_tokens=REPLY, ignore_eos=True), prompts)
            return sum(tokens for _, tokens in replies) / (time.perf_counter() - start)

        rate(1)
        for _ in range(options.rounds):
            for key, own in rates.items():
                own.append(rate(key) if isinstance(key, int) else peer.batch_speed(*key, PROMPT, REPLY, 16))
    for key, own in rates.items():
        name = f"taut, {key} streams" if isinstance(key, int) else f"llama.cpp {key[0].stem}, batch of 16"
        print(f"{name}: {statistics.median(own):.1f} tokens/s; taut's 16 to it: {ratios_of(rates[16], own)}")


def speculation(options: argparse.Namespace) -> None:
    """Time whole requests with and without speculative decoding. The prompt is prefilled every time."""
    ways = {"plain": ["--no-lookup"], "lookup": []} | (
        {"draft": ["--draft", options.draft, "--no-lookup"]} if options.draft else {}
    )
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(served(options, "--idle-seconds", 0, *flags)) for name, flags in ways.items()
        }
        for task, content in TASKS.items():
            rates, texts = {name: list[float]() for name in servers}, set()
            for _ in range(options.rounds):
                for name, server in servers.items():
                    start = time.perf_counter()
                    text, tokens = server.reply(
                        messages=[{"role": "user", "content": content}], max_tokens=64 if "write" in task else 200
                    )
                    rates[name].append(tokens / (time.perf_counter() - start))
                    texts.add(text)
            print(f"{task}: {tokens} at {statistics.median(rates['plain']):.1f} tokens/s; one text: {len(texts) == 1}")
            for name in [*servers][1:]:
                print(f"  {name}: {ratios_of(rates[name], rates['plain'])}")


def pauses(options: argparse.Namespace) -> None:
    """Time a long prompt alone and beside a stream, and find that stream's longest pause."""
    random = np.random.default_rng(0)
    with served(options, "--no-lookup", "--idle-seconds", 0) as server, ThreadPoolExecutor(1) as pool:

        def read_prompt() -> tuple[float, float]:
            start = time.perf_counter()
            server.reply(prompt=random.integers(100, 20_000, options.prompt_tokens).tolist(), max_tokens=1)
            return start, time.perf_counter()

        for _ in range(options.rounds):
            alone, times, stop = np.ptp(read_prompt()), list[float](), threading.Event()
            story = {"prompt": "Once upon a time", "max_tokens": 3000, "ignore_eos": True, "logit_bias": {2: -100}}
            stream = pool.submit(server.arrivals, times, stop, **story)
            while len(times) < 60 and not stream.done():
                time.sleep(0.1)
            start, end = read_prompt()
            while times[-1] < end + 2 and not stream.done():
                time.sleep(0.1)
            stop.set()
            stream.result()
            ends, gaps = np.array(times[1:]), np.diff(times)
            is_during = (ends > start) & (ends - gaps < end)
            usual = np.median(gaps[~is_during])
            during, outside = gaps[is_during] / usual, gaps[~is_during] / usual
            print(
                f"usual gap {1000 * usual:.0f} ms (longest {outside.max():.1f}); beside the prompt: median "
                f"{np.median(during):.1f} gaps, 99% {np.quantile(during, 0.99):.1f}, longest {during.max():.1f}; "
                f"the prompt takes {(end - start) / alone:.2f} x its {alone:.1f} s alone"
            )


def soak(options: argparse.Namespace) -> None:
    """Send many mixed requests, and compare each reply with the one that the Python API generates on its own."""
    model, random, text = taut.load(options.folder), np.random.default_rng(0), options.text.read_text()[:200_000]
    cases = []
    for number in range(100):
        start = 5000 * int(random.integers(30))  # Some prompts then share a prefix.
        prompt = text[start : start + int(random.choice([20, 80, 300, 1500]))]
        sampling = {"max_tokens": int(random.integers(1, 24)), "stop": [None, ".", " the"][number % 3]}
        sampling |= {"temperature": 0.8, "seed": number} if number % 4 == 0 else {}
        asked = [{"role": "user", "content": prompt}] if number % 2 else prompt
        cases.append(
            ({"messages" if number % 2 else "prompt": asked} | sampling, "".join(model.stream(asked, **sampling)))
        )

    def ask(number: int) -> bool:
        body, expected = cases[picks[number]]
        if number % 5 == 0:
            prompt = text[97 * number :][: 40 * (number % 41) + 1]
            server.cut_off(number % 7 / 20, prompt=prompt, max_tokens=4000, ignore_eos=True, stream=number % 2 == 0)
            return True
        return server.reply(**body, stream=number % 3 > 0)[0] == expected

    picks, wrong, sizes = random.integers(len(cases), size=options.requests), 0, []
    with served(options, "--cache-memory", "100MB", "--idle-seconds", 5) as server, ThreadPoolExecutor(16) as pool:
        for part in np.array_split(np.arange(options.requests), 8):
            wrong += sum(not right for right in pool.map(ask, part.tolist()))
            sizes.append(f"{server.metric('process_resident_memory_bytes') / 1e6:.0f}")
        time.sleep(7)
        cancelled = server.metric('taut_replies_total{outcome="cancelled"}')
        print(f"{options.requests} requests, {cancelled:.0f} cut off, {wrong} wrong; resident MB: {', '.join(sizes)}")
        print(f"{server.metric('taut_cache_bytes'):.0f} bytes of pages left")


def main() -> None:
    parts = {part.__name__: part for part in (streams, speculation, pauses, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--text", type=Path, help="the text that the soak test takes its prompts from")
    parser.add_argument("--draft", help="also time this draft model")
    add_peer_options(parser)
    for name, default in {"threads": 2, "rounds": 3, "requests": 2000, "prompt-tokens": 4000}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
