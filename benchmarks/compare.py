#!/usr/bin/env python3
"""Measure Lahar against llama.cpp's Vulkan build, on the same files and the same GPU.

    python benchmarks/compare.py out/speed [--only NAME ...] [--runs N]

Needs llama.cpp's programs on PATH, a GPU with 24 GB, and up to 20 GB of disk for each file.
Writes speed.md and speed.json.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import engines
import synth_gguf
from engines import STREAM_PROMPT, STREAM_TOKENS, lahar_bench, llama_bench
from loading import lahar_rates, workload
from results import Row, save

from lahar import Model


class Case(NamedTuple):
    """A file, and what is measured on it besides decode."""

    shape: str
    mix: str
    prefills: tuple[int, ...] = ()
    streams: tuple[int, ...] = ()
    at_depth: bool = False
    disable: tuple[str, ...] = ()
    """Fast paths that neither engine may use."""


NO_MATRICES = ("cooperative_matrix",)
PLAIN = (*NO_MATRICES, "int8_dot")
CASES = {
    "8B Q4_K_M": Case("llama-8b", "Q4_K_M", (512, 4096, 16384), (4, 8, 32), at_depth=True),
    "8B Q4_0": Case("llama-8b", "Q4_0"),
    "8B F16": Case("llama-8b", "F16"),
    "1B Q4_K_M": Case("llama-1b", "Q4_K_M"),
    "30B-A3B Q4_K_M": Case("qwen3-30b-a3b", "Q4_K_M", (512,), (8,)),
    "Qwen3.5 27B Q4_K_M": Case("qwen3.5-27b", "Q4_K_M", (512, 4096), (8,)),
    "Qwen3.5 27B IQ3_S": Case("qwen3.5-27b", "IQ3_S"),
    "Qwen3.5 35B-A3B Q4_K_M": Case("qwen3.5-35b-a3b", "Q4_K_M", (512, 4096), (8,)),
    "gpt-oss-20b MXFP4": Case("gpt-oss-20b", "MXFP4", (512,), at_depth=True),
    "Gemma 4 26B-A4B Q4_K_M": Case("gemma-4-26b-a4b", "Q4_K_M", (512,), at_depth=True),
    "Gemma 4 31B Q4_K_M": Case("gemma-4-31b", "Q4_K_M", (512,), at_depth=True),
    "GLM-4.7-Flash Q4_K_M": Case("glm-4.7-flash", "Q4_K_M", (512,), at_depth=True),
    "8B Q4_K_M, no matrices": Case("llama-8b", "Q4_K_M", (512,), disable=NO_MATRICES),
    "8B Q4_K_M, plain": Case("llama-8b", "Q4_K_M", (512,), disable=PLAIN),
    "30B-A3B Q4_K_M, plain": Case("qwen3-30b-a3b", "Q4_K_M", (512,), disable=PLAIN),
}
DEFAULT_FILES = Path(tempfile.gettempdir(), "lahar-benchmark")
MAIN, FEATURES = "8B Q4_K_M", "features"
GROUPS = {"dense": [*list(CASES)[:4], FEATURES], "experts": ["30B-A3B Q4_K_M"]}
TOKENS, DEPTH = 128, 8192
# Lahar takes such steps by itself. llama.cpp is tried with them, and with its usual 512.
LARGE_BATCH = 2048


@dataclass(frozen=True)
class Card:
    name: str
    bytes_per_s: float
    flops_per_s: float | None

    def decode(
        self,
        work: str,
        path: Path,
        ours: list[float],
        theirs: list[float],
        streams: int,
        depth: int,
    ) -> Row:
        """A step must read once each weight that a token needs, and each stream's state."""
        graph = Model(path).graph
        weights = sum(graph.cost(node.id).weight_bytes for node in graph.nodes)
        step_bytes = weights + streams * state_bytes(path, depth)
        return Row(
            work, ours, theirs, median(ours) / streams * step_bytes / self.bytes_per_s, "bandwidth"
        )

    def prefill(
        self, name: str, path: Path, tokens: int, ours: list[float], theirs: list[float]
    ) -> Row:
        graph = Model(path).graph
        costs = (
            graph.cost(n.id, {"tokens": tokens, "sampled": 1, "slots": tokens // 2})
            for n in graph.nodes
        )
        flops_per_s = sum(cost.flops for cost in costs) / tokens * median(ours)
        share = flops_per_s / self.flops_per_s if self.flops_per_s else None
        return Row(f"{name}, prefill {tokens:,}", ours, theirs, share, "arithmetic")


def state_bytes(path: Path, tokens: int) -> int:
    """Of one sequence."""
    return sum(
        buffer.nbytes({"slots": min(tokens, buffer.window or tokens), "sequences": 1})
        for buffer in Model(path).graph.buffers.values()
        if buffer.kind == "state"
    )


def make_file(folder: Path, shape: str, mix: str) -> Path:
    path = folder / f"{shape}-{mix}.gguf"
    if not path.exists():
        synth_gguf.write(shape, mix, draft := path.with_suffix(".part"))
        draft.rename(path)
    return path


def against_llama_cpp(name: str, path: Path, card: Card) -> Iterator[Row]:
    case = CASES[name]
    depths = (0, DEPTH) if case.at_depth else (0,)
    works = [
        *(workload(tokens=TOKENS, depth=depth) for depth in depths),
        *(workload(prompt=size) for size in case.prefills),
    ]
    # These get a load of their own, or each stream would have room for the longest prompt.
    together = [workload(0, STREAM_TOKENS, STREAM_PROMPT, streams) for streams in case.streams]
    loads = filter(None, (works, together))
    ours = iter([r for each in loads for r in lahar_rates(path, each, disable=case.disable)])
    peer = partial(llama_bench, path, disable=case.disable)
    theirs = peer("-p", ",".join(map(str, case.prefills)) or 0, "-n", TOKENS)
    yield card.decode(
        f"{name}, decode {TOKENS}", path, next(ours), theirs[0, TOKENS], 1, TOKENS // 2
    )
    if case.at_depth:
        deep = peer("-p", 0, "-n", TOKENS, "-d", DEPTH)[0, TOKENS]
        work = f"{name}, decode at depth {DEPTH:,}"
        yield card.decode(work, path, next(ours), deep, 1, DEPTH + TOKENS // 2)
    for size in case.prefills:
        best = theirs[size, 0]
        if size >= LARGE_BATCH:
            best = max(best, peer("-p", size, "-n", 0, "-ub", LARGE_BATCH)[size, 0], key=median)
        yield card.prefill(name, path, size, next(ours), best)
    for streams, rates in engines.llama_streams(path, case.streams).items():
        depth = STREAM_PROMPT + STREAM_TOKENS // 2
        yield card.decode(f"{name}, {streams} streams", path, next(ours), rates, streams, depth)


def against_itself(path: Path) -> Iterator[Row]:
    def rates(*flags: object) -> list[float]:
        return list(lahar_bench(path, "-p", 0, "-n", TOKENS, *flags)["decode_runs"])

    default = rates()
    yield Row("Two workers on the card, against one", rates("--workers", 2), default)
    yield Row("Default timing, against none", default, rates("--no-timing"))
    yield Row(
        "Temperature 0.8 and top-p 0.95, against greedy",
        rates("--temperature", 0.8, "--top-p", 0.95),
        default,
    )


def launch(path: Path) -> Row:
    ours, theirs = (
        engines.seconds_to_first_token(command(path, "hello", 8))
        for command in (engines.lahar_run, engines.llama_run)
    )
    return Row("Seconds from launch to the first token", ours, theirs)


def memory(path: Path) -> dict[str, int]:
    gpu_bytes, host_bytes = engines.peak_memory(engines.lahar_run(path, "a" * 1000, 256))
    needed_bytes = path.stat().st_size + state_bytes(path, engines.CONTEXT)
    return {
        "gpu_bytes": gpu_bytes,
        "file_and_kv_bytes": needed_bytes,
        "private_host_bytes": host_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the folder for speed.md and speed.json")
    parser.add_argument(
        "--files", type=Path, default=DEFAULT_FILES, help="where model files are kept"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*CASES, *GROUPS, FEATURES],
        default=[*CASES, FEATURES],
        help=f"measure only these files; `{FEATURES}` is the other tables",
    )
    parser.add_argument("--runs", type=int, default=engines.RUNS, help="to take the median of")
    args = parser.parse_args()
    wanted = [name for each in args.only for name in GROUPS.get(each, [each])]
    names, engines.RUNS = [name for name in wanted if name != FEATURES], args.runs
    if not shutil.which("llama-bench"):
        sys.exit("put llama.cpp's programs, built for Vulkan, on PATH")
    for folder in (args.out, args.files):
        folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        made = {
            kind: pool.submit(make_file, args.files, *kind)
            for kind in {CASES[name][:2] for name in names}
        }
        files = {name: made[CASES[name][:2]].result() for name in names}

    lines: list[str] = []
    rows: list[Row] = []

    def say(*texts: str) -> None:
        lines.extend(texts)
        print(*texts, sep="\n", flush=True)

    def table(titles: str, measured: Iterator[Row]) -> None:
        say("", f"| {titles} |", "| --- " * (titles.count("|") + 1) + "|")
        for row in measured:
            rows.append(row)
            say(str(row))

    smallest = make_file(args.files, "tiny", "Q4_K_M")
    card = Card(*engines.lahar_device(smallest), engines.peak_flops())
    arithmetic = f", {card.flops_per_s / 1e12:,.0f} TFLOP/s" if card.flops_per_s else ""
    say(f"{card.name}: {card.bytes_per_s / 1e9:,.0f} GB/s{arithmetic}. Medians, with the range.")
    table(
        "Tokens a second | Lahar | llama.cpp | Ratio | Share of the limit",
        (row for name, path in files.items() for row in against_llama_cpp(name, path, card)),
    )
    used = {}
    if FEATURES in wanted:
        path = make_file(args.files, *CASES[MAIN][:2])
        table(f"{MAIN}, decode {TOKENS} | With | Without | Ratio", against_itself(path))
        table(f"{MAIN} | Lahar | llama.cpp | Ratio", map(launch, [path]))
        used = memory(path)
        say("", *(f"- {name.replace('_', ' ')}: {size:,}" for name, size in used.items() if size))

    (args.out / "speed.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    save(args.out / "speed.json", rows, card=asdict(card), memory=used)


if __name__ == "__main__":
    main()
