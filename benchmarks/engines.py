"""Runs Lahar and llama.cpp as their users do, and returns what each run measured."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import psutil

LAHAR = (sys.executable, "-m", "lahar")
RUNS = 5
STREAM_PROMPT, STREAM_TOKENS = 128, 64
CONTEXT = 4096

_POLL_SECONDS = 0.05
_LLAMA_PATHS = {"cooperative_matrix": ("COOPMAT", "COOPMAT2"), "int8_dot": ("INTEGER_DOT_PRODUCT",)}
_PEAK_FLOPS = """
import torch
a, b = torch.randn(2, 8192, 8192, dtype=torch.float16, device="cuda")
start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
for _ in range(2):
    start.record()
    for _ in range(200):
        a @ b
    end.record()
end.synchronize()
print(200 * 2 * 8192**3 / (start.elapsed_time(end) / 1000))
"""


def output_of(*command: object, env: Mapping[str, str] | None = None) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", env=env
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))[:200]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def lahar_bench(model: Path, *flags: object) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(
        output_of(*LAHAR, "bench", model, "--repeat", RUNS, "--json", *flags)
    )
    return result


def lahar_device(model: Path) -> tuple[str, float]:
    """The name of the GPU that Lahar takes, and its measured bandwidth in bytes a second."""
    with tempfile.TemporaryDirectory() as folder:
        output_of(*LAHAR, "run", model, "a", "--raw", "-n", 1, "--out", folder)
        stage = json.loads(Path(folder, "report.json").read_text())["measured"]["stages"][0]
    return stage["device"], stage["hardware"]["bandwidth_gbps"] * 1e9


def peak_flops() -> float | None:
    """What cuBLAS reaches on large f16 matrices, if PyTorch with CUDA is installed."""
    done = subprocess.run([sys.executable, "-c", _PEAK_FLOPS], capture_output=True, text=True)
    return None if done.returncode else float(done.stdout)


def llama_bench(
    model: Path, *flags: object, disable: Sequence[str] = ()
) -> dict[tuple[int, int], list[float]]:
    """Rates by prompt and decoded tokens. A first run, which compiles pipelines, is dropped."""
    command = ("llama-bench", "-m", model, "-ngl", 99, "-fa", 1, "-r", RUNS + 1, "-o", "json")
    off = {f"GGML_VK_DISABLE_{name}": "1" for path in disable for name in _LLAMA_PATHS[path]}
    cases = json.loads(output_of(*command, *flags, env=os.environ | off))
    return {(case["n_prompt"], case["n_gen"]): case["samples_ts"][1:] for case in cases}


def llama_streams(model: Path, counts: Sequence[int]) -> dict[int, list[float]]:
    """Decode rates by the number of streams. A first run of each is dropped."""
    if not counts:
        return {}
    text = output_of(
        *("llama-batched-bench", "-m", model, "-ngl", 99, "-fa", "on", "-c", 16384),
        *("-npp", STREAM_PROMPT, "-ntg", STREAM_TOKENS, "--output-format", "jsonl"),
        *("-npl", ",".join(map(str, [*counts] * (RUNS + 1)))),
    )
    cases = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    return {n: [case["speed_tg"] for case in cases if case["pl"] == n][1:] for n in counts}


def lahar_run(model: Path, prompt: str, tokens: int) -> list[object]:
    return [
        *LAHAR,
        "run",
        model,
        prompt,
        "--raw",
        "-n",
        tokens,
        "--temperature",
        0,
        "--context",
        CONTEXT,
    ]


def llama_run(model: Path, prompt: str, tokens: int) -> list[object]:
    return [
        *("llama-completion", "-m", model, "-ngl", 99, "-fa", "on", "-c", CONTEXT, "-no-cnv"),
        *("-p", prompt, "-n", tokens, "--temp", 0, "--no-display-prompt", "--no-warmup"),
    ]


def seconds_to_first_token(command: Sequence[object]) -> list[float]:
    """From launch to the first byte on stdout. A first run, which warms the caches, is dropped."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        with _start(command, subprocess.PIPE) as process:
            assert process.stdout
            said = os.read(process.stdout.fileno(), 1)
            times.append(time.perf_counter() - started)
            process.communicate()
        if process.returncode or not said:
            sys.exit(f"{command[0]} gave no token")
    return times[1:]


class GpuPeak(AbstractContextManager["GpuPeak"]):
    """The most GPU memory that was added during the block, by nvidia-smi. 0 without that."""

    def __enter__(self) -> "GpuPeak":
        self.bytes, self._idle_bytes, self._ended = 0, gpu_bytes() or 0, threading.Event()
        threading.Thread(target=self._watch).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def _watch(self) -> None:
        while not self._ended.wait(_POLL_SECONDS):
            self.bytes = max(self.bytes, (gpu_bytes() or 0) - self._idle_bytes)


def peak_memory(command: Sequence[object]) -> tuple[int, int]:
    """The most GPU memory, and the most private host memory."""
    host_bytes = 0
    with GpuPeak() as peak, _start(command, subprocess.DEVNULL) as process:
        parent = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                host_bytes = max(host_bytes, sum(map(_private_bytes, [parent, *parent.children()])))
            time.sleep(_POLL_SECONDS)
    if process.returncode:
        sys.exit(f"{command[0]} failed")
    return peak.bytes, host_bytes


def _start(command: Sequence[object], stdout: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        list(map(str, command)), stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.DEVNULL
    )


def gpu_bytes() -> int | None:
    if not shutil.which("nvidia-smi"):
        return None
    used = output_of("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits")
    return sum(map(int, used.split())) * 2**20


def _private_bytes(process: psutil.Process) -> int:
    """Resident memory but for mapped files, which the system can drop."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(
        int(line.split()[1]) * 1024 for line in lines if line.startswith(("RssAnon", "RssShmem"))
    )
