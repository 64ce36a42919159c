#!/usr/bin/env python3
"""Measure the planner's predictions, the cost of encryption, and a model that needs three workers.

    python benchmarks/cluster.py predictions llama-8b.gguf
    python benchmarks/cluster.py encryption llama-8b.gguf
    python benchmarks/cluster.py large llama-70b.gguf
    python benchmarks/cluster.py planning

benchmarks/synth_gguf.py makes such files. Every worker runs on this machine.
"""

import argparse
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from engines import LAHAR, lahar_bench, output_of

import lahar
from lahar.scheduler.planning.fleet import Fleet
from lahar.scheduler.planning.hypothetical import Hypothetical, with_hypothetical
from lahar.scheduler.planning.memory import Demand
from lahar.scheduler.planning.planner import Wishes, plan

_PROXY = Path(__file__).with_name("proxy.py")
_START_SECONDS = 300
_LOADS = 3
_PHASES = ("prefill", "decode")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Cluster(ExitStack):
    """A scheduler and workers that are separate commands. With a delay, links carry 1 Gbit/s."""

    def __init__(
        self, settings: str, *workers: str, delay_ms: float = 0, program: Sequence[str] = LAHAR
    ) -> None:
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._numbers = itertools.count()
        self._delay_ms, self._program = delay_ms, program
        self.address = f"127.0.0.1:{(port := free_port())}"
        self._start(
            "scheduler", f'listen = "{self.address}"\nmin_workers = {len(workers)}\n{settings}'
        )
        connect = self._behind_proxy(port)
        for name, own in zip("abc", workers, strict=False):
            advertise = self._behind_proxy(inbox := free_port())
            addresses = (
                f'connect = "{connect}"\nlisten = "127.0.0.1:{inbox}"\nadvertise = "{advertise}"'
            )
            self._start("worker", f'name = "{name}"\nmax_cache = 0\n{addresses}\n{own}')
        self._workers = len(workers)

    def __enter__(self) -> "Cluster":
        with ExitStack() as on_failure:
            on_failure.push(self)
            deadline = time.monotonic() + _START_SECONDS
            with lahar.connect(self.address, timeout_s=_START_SECONDS) as client:
                while len(client.status().links) < self._workers**2:
                    if time.monotonic() > deadline:
                        sys.exit("the workers did not join")
                    time.sleep(0.1)
            on_failure.pop_all()
        return self

    def _start(self, role: str, settings: str) -> None:
        (config := self._folder / f"{next(self._numbers)}.toml").write_text(settings)
        self._spawn(*self._program, role, "--config", config)

    def _behind_proxy(self, port: int) -> str:
        if self._delay_ms:
            target, port = port, free_port()
            link = f"--delay-ms={self._delay_ms}", "--gbit-per-s=1"
            self._spawn(sys.executable, _PROXY, port, target, *link)
        return f"127.0.0.1:{port}"

    def _spawn(self, *command: object) -> None:
        self.callback(self.enter_context(subprocess.Popen(list(map(str, command)))).kill)


def predictions(model: Path) -> None:
    gpu, cpu = 'device = "auto"', 'device = "cpu"'
    cases: dict[str, Any] = {
        "One worker": lambda: Cluster("", gpu),
        "Two behind a proxy": lambda: Cluster('placement = "spread"', gpu, gpu, delay_ms=1),
        "Layers 0 and 1 on a CPU worker": lambda: Cluster("pins = { b = [0, 1] }", gpu, cpu),
    }
    for name, start in cases.items():
        with start() as cluster:
            where = "--connect", cluster.address
            planned = json.loads(
                output_of(*LAHAR, "plan", model, *where, "--context=256", "--json")
            )
            measured = lahar_bench(model, *where, "-p", 0)
        expected, rate = (
            planned["predicted"]["decode_tokens_per_s"],
            measured["decode_tokens_per_s"],
        )
        layers = [[stage["layers"] for stage in each["stages"]] for each in (planned, measured)]
        print(
            f"| {name} | {expected:.1f} | {rate:.1f} | {expected / rate - 1:+.0%} | {layers}",
            flush=True,
        )


def encryption(model: Path) -> None:
    opened = lahar.Model(model)
    size = sum(map(len, opened.weights.values()))
    for key in ("", output_of(*LAHAR, "keygen")):
        os.environ["LAHAR_KEY"] = key
        with Cluster('placement = "spread"', *2 * ['device = "auto"']) as cluster:
            seconds = []
            with lahar.connect(cluster.address) as client:
                for _ in range(_LOADS):
                    started = time.monotonic()
                    client.load(opened.graph, weights=opened.weights, context=64).close()
                    seconds.append(time.monotonic() - started)
            rates = lahar_bench(model, "--connect", cluster.address)
        figures = size / median(seconds) / 1e6, *(rates[f"{p}_tokens_per_s"] for p in _PHASES)
        row = "| {} a key | {:.0f} MB/s | prefill {:.0f} | decode {:.0f} |"
        print(row.format("With" if key else "Without", *figures), flush=True)


def large(model: Path) -> None:
    port, address = free_port(), f"127.0.0.1:{free_port()}"
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        print(3 * '[[workers]]\nmax_memory = "20GB"\n', file=config, flush=True)
        flags = ["--config", config.name, "--port", str(port), "--listen", address]
        with subprocess.Popen([*LAHAR, "serve", model, *flags]) as server:
            try:
                with lahar.connect(address, timeout_s=_START_SECONDS) as client:
                    while not client.status().serving:
                        time.sleep(0.5)
                time.sleep(1)
                body = {"prompt": [300], "max_tokens": 128, "temperature": 0, "ignore_eos": True}
                for _ in range(3):
                    started = time.monotonic()
                    url = f"http://127.0.0.1:{port}/v1/completions"
                    with urllib.request.urlopen(url, json.dumps(body).encode()) as answer:
                        tokens = json.load(answer)["usage"]["completion_tokens"]
                    print(f"{tokens} tokens, {tokens / (time.monotonic() - started):.1f} a second")
                print(output_of(*LAHAR, "plan", model, "--connect", address))
                print(output_of(*LAHAR, "status", "--connect", address), flush=True)
            finally:
                server.terminate()


def planning(_: Path | None) -> None:
    """126 layers of Llama 3.1 405B's shape in Q4_K, on 64 unequal workers."""
    graph, rng = _llama_405b(), random.Random(0)
    for memories in ((4, 6, 8), (8, 12, 16, 24, 80)):
        workers = [
            Hypothetical(
                name=f"w{n}",
                memory=rng.choice(memories) * 10**9,
                bandwidth_gbps=rng.uniform(200, 2000),
                link_latency_ms=rng.uniform(0.05, 2),
            )
            for n in range(64)
        ]
        fleet = with_hypothetical(Fleet([], {}), workers)
        for objective in ("latency", "throughput"):
            started = time.process_time()
            stages = plan(
                graph, Demand.served(8192, 64, None, False), fleet, Wishes(objective)
            ).stages
            seconds = time.process_time() - started
            print(f"| {memories} GB | {objective} | {len(stages)} stages | {seconds:.2f} s |")


def _llama_405b() -> lahar.Graph:
    graph, width = lahar.Graph("405B"), 16384

    def weight(*shape: int) -> lahar.Buffer:
        kind = "q4_k" if len(shape) == 2 else "f32"
        return graph.stored_weight(f"weight {len(graph.buffers)}", shape, kind, "0" * 64)

    x = graph.apply("embed", graph.input("tokens", ("tokens",), "i32"), weight(128256, width))
    for layer in range(126):

        def op(
            name: str, *operands: lahar.Buffer, layer: int = layer, **params: Any
        ) -> lahar.Buffer:
            return graph.apply(name, *operands, layer=layer, **params)

        normed = op("rms_norm_mul", x, weight(width))
        q, k, v = (op("matmul", normed, weight(rows, width)) for rows in (width, 1024, 1024))
        q, k = (op("rope", part, weight(64)) for part in (q, k))
        k, v = (
            op("kv_cache_write", part, graph.state(f"{part.name} cache", 1024)) for part in (k, v)
        )
        x = op(
            "add", x, op("matmul", op("flash_attn", q, k, v, head_dim=128), weight(width, width))
        )
        normed = op("rms_norm_mul", x, weight(width))
        gated = op("swiglu", *(op("matmul", normed, weight(53248, width)) for _ in range(2)))
        x = op("add", x, op("matmul", gated, weight(width, 53248)))
    logits = graph.apply("matmul", graph.apply("select_rows", x), weight(128256, width))
    graph.output(graph.apply("sample", logits))
    return graph


if __name__ == "__main__":
    parts = {part.__name__: part for part in (predictions, encryption, large, planning)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=Path, nargs="?")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.model)
