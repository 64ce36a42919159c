#!/usr/bin/env python3
"""Measure `lahar serve` against llama-server, with 32 HTTP clients on the 8B Q4_K_M file.

    python benchmarks/serving.py out/speed

Needs llama-server, built for Vulkan, on PATH. Writes serving.md and serving.json.
"""

import argparse
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from compare import CASES, DEFAULT_FILES, MAIN, make_file
from engines import LAHAR
from results import Row, save

CLIENTS, PROMPT, OUTPUT = 32, 512, 128
PREFIX, SUFFIX = 4096, 16
WARM_UPS, RUNS = 3, 5
IDS = range(300, 100_000)
NO_HIGH_BYTES = dict.fromkeys(range(3 + 128, 3 + 256), -100)
"""A bias against the bytes above 127. llama-server fails an answer that is not valid UTF-8."""
_START_SECONDS = 300


@contextmanager
def server(*command: object) -> Iterator[int]:
    """Yields the port, once the server is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(arguments, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = log.read()[-2000:].decode(errors="replace")
                    sys.exit(f"{arguments[0]} did not start:\n{said}")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def is_healthy(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def complete(port: int, prompt: list[int], tokens: int) -> float:
    """Streams one completion. Returns the seconds to its first chunk."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"logit_bias": NO_HIGH_BYTES, "stream": True, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        started = time.perf_counter()
        connection.request(
            "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        first = next((text for text in response if text.startswith(b"data:")), b"")
        seconds = time.perf_counter() - started
        events = [
            text for text in (first + response.read()).splitlines() if text.startswith(b"data: {")
        ]
    if not events or json.loads(events[-1][5:]).get("usage", {}).get("completion_tokens") != tokens:
        sys.exit(f"a request did not give {tokens} tokens: {response.status} {events[-1:]}")
    return seconds


def bursts(port: int) -> tuple[list[float], list[float]]:
    """For each burst of requests: output tokens a second, and the median time to first token."""
    rng, rates, waits = random.Random(0), [], []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for _ in range(WARM_UPS + RUNS):
            prompts = [rng.choices(IDS, k=PROMPT) for _ in range(CLIENTS)]
            started = time.perf_counter()
            waits.append(
                median(clients.map(lambda prompt: complete(port, prompt, OUTPUT), prompts))
            )
            rates.append(CLIENTS * OUTPUT / (time.perf_counter() - started))
            print(f"{rates[-1]:,.0f} tokens/s, first after {waits[-1]:.2f} s", file=sys.stderr)
    return rates[WARM_UPS:], waits[WARM_UPS:]


def prefix_waits(port: int) -> tuple[list[float], list[float]]:
    """Seconds to the first token when a prefix is new, and then when it is cached."""
    rng, new, cached = random.Random(1), [], []
    for _ in range(WARM_UPS + RUNS):
        prefix = rng.choices(IDS, k=PREFIX)
        for waits in (new, cached):
            waits.append(complete(port, prefix + rng.choices(IDS, k=SUFFIX), 1))
    return new[WARM_UPS:], cached[WARM_UPS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the folder for serving.md and serving.json")
    parser.add_argument(
        "--files", type=Path, default=DEFAULT_FILES, help="where model files are kept"
    )
    args = parser.parse_args()
    for folder in (args.out, args.files):
        folder.mkdir(parents=True, exist_ok=True)
    model = make_file(args.files, *CASES[MAIN][:2])
    with server(*LAHAR, "serve", model) as port:
        ours, (new, cached) = bursts(port), prefix_waits(port)
    # Saving each finished prompt to host memory would slow llama-server, and these never recur.
    flags = ("-ngl", 99, "-fa", "on", "-np", CLIENTS, "-c", CLIENTS * 1024, "--cache-ram", 0)
    with server("llama-server", "-m", model, *flags) as port:
        theirs = bursts(port)
    rows = [
        Row("Output tokens a second", ours[0], theirs[0]),
        Row("Median seconds to the first token", ours[1], theirs[1]),
        Row(f"Seconds to the first token after {PREFIX:,} tokens", new, cached),
    ]
    rule = "| --- " * 4 + "|"
    lines = [
        f"| {CLIENTS} clients | Lahar | llama-server | Ratio |",
        rule,
        *map(str, rows[:2]),
        "",
    ]
    lines += ["| Lahar, one client | New prefix | Cached | Ratio |", rule, str(rows[2])]
    print(text := "\n".join(lines))
    (args.out / "serving.md").write_text(text + "\n", encoding="utf-8")
    save(args.out / "serving.json", rows)


if __name__ == "__main__":
    main()
