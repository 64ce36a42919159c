#!/usr/bin/env python3
"""Measure how long streams wait and pause under mixed traffic, from an empty cache and a warm one.

    python benchmarks/traffic.py llama-8b.gguf [--rounds 2] [--seed 0]

A round is 40 streamed completions that arrive at random, four a second, with prompts of 8 to
8,192 token ids and 200 tokens of output. It needs a model with 100,000 tokens or more.
"""

import argparse
import json
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from urllib.request import urlopen

from engines import LAHAR
from serving import IDS, NO_HIGH_BYTES, server

STREAMS, ARRIVALS_A_SECOND, OUTPUT = 40, 4, 200


def stream(port: int, rng: random.Random) -> tuple[float, float]:
    """Seconds to the first token, and the longest pause after it."""
    body = {
        "prompt": rng.choices(IDS, k=int(2 ** rng.uniform(3, 13))),
        "temperature": rng.choice([0, 0.8]),
        "max_tokens": OUTPUT,
        "ignore_eos": True,
        "stream": True,
        "logit_bias": NO_HIGH_BYTES,
    }
    data, started = json.dumps(body).encode(), time.perf_counter()
    with urlopen(f"http://127.0.0.1:{port}/v1/completions", data, timeout=120) as reply:
        times = [time.perf_counter() for line in reply if line.startswith(b"data: {")]
    return times[0] - started, max(later - earlier for earlier, later in pairwise(times))


def one_round(port: int, rng: random.Random) -> str:
    streams = []
    with ThreadPoolExecutor(STREAMS) as clients:
        for _ in range(STREAMS):
            streams.append(clients.submit(stream, port, random.Random(rng.random())))
            time.sleep(rng.expovariate(ARRIVALS_A_SECOND))
    waits, pauses = zip(*(future.result() for future in streams), strict=True)
    return f"median first token {median(waits):.2f} s, longest pause {max(pauses):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=2, help="with each cache")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as cache:
        # The drivers of NVIDIA and Mesa keep caches of their own.
        for name in ("LAHAR_CACHE", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR"):
            os.environ[name] = cache
        for state in ("Empty", "Warm"):
            started = time.perf_counter()
            with server(*LAHAR, "serve", args.model) as port:
                print(f"{state} cache: ready after {time.perf_counter() - started:.1f} s")
                for number in range(args.rounds):
                    print(f"  Round {number + 1}: {one_round(port, rng)}", flush=True)


if __name__ == "__main__":
    main()
