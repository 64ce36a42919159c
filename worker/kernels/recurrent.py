"""The ops on recurrent state."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd

from lahar.protocol.graph import Node, OpType
from lahar.protocol.graph.recurrent_signatures import DeltaHeads
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dispatch import (
    Dispatch,
    Target,
    ceil_div,
    floor_power_of_two,
    kernel,
    long_y,
)
from lahar.worker.kernels.simple import bind


@dataclass(frozen=True)
class Scan:
    """See shaders/gated_delta.comp."""

    threads: int
    team: int
    columns_each: int
    chunk: int = 1


DECODE = (Scan(256, 16, 2), Scan(128, 16, 1), Scan(256, 32, 4), Scan(512, 8, 1))
PREFILL = (Scan(128, 8, 1, 16), Scan(64, 8, 2, 16), Scan(128, 8, 2, 16), Scan(128, 16, 2, 16))


def _causal_conv(node: Node, target: Target) -> Iterator[Dispatch]:
    width, taps = target.buffers[node.inputs[2]].sized({})
    threads, tokens = target.threads(256), target.shape.tokens
    is_silu = params_of(node)["activation"] == "silu"
    yield Dispatch(
        kernel("causal_conv", threads, WIDTH=width, TAPS=taps, SILU=is_silu),
        bind(node, target, "x", "state", "taps", "result") | {"turns": target.table("turns")},
        long_y(ceil_div(width, threads), tokens),
        {"token_count": tokens},
    )


def _gated_delta(node: Node, target: Target) -> Iterator[Dispatch]:
    params, shape = params_of(node), target.shape
    qkv, *_, biases = (target.buffers[name] for name in node.inputs)
    heads = DeltaHeads.of(params, qkv.width, biases.width)
    is_prefill = bool(shape.tiled) or shape.tokens > max(shape.sampled, 1)
    problem = f"gated_delta {tuple(heads)} tokens={shape.tokens} prefill={is_prefill}"
    fitted = (_fitted(scan, heads, target) for scan in (PREFILL if is_prefill else DECODE))
    scan = target.choose(problem, list(dict.fromkeys(fitted)))
    constants = {name.upper(): size for name, size in (heads._asdict() | vars(scan)).items()}
    roles = ("qkv", "gates", "state", "rates", "biases", "result")
    columns = scan.threads // scan.team * scan.columns_each
    yield Dispatch(
        kernel(
            "gated_delta", constants.pop("THREADS"), TILED=params["pairing"] == "tiled", **constants
        ),
        bind(node, target, *roles) | {name: target.table(name) for name in ("turns", "runs")},
        (heads.value_heads * ceil_div(heads.value_dim, columns), shape.sequences, 1),
        {"eps": float(params["eps"])},
        "chunked" if is_prefill else "recurrent",
        problem,
    )


def _fitted(scan: Scan, heads: DeltaHeads, target: Target) -> Scan:
    team = gcd(scan.team, target.lanes, heads.key_dim // 4)
    threads = target.threads(min(scan.threads, team * heads.value_dim // scan.columns_each))
    token_bytes = 4 * (2 * heads.key_dim + threads // team * scan.columns_each + 4)
    chunk = min(scan.chunk, floor_power_of_two(target.device.max_shared_bytes // token_bytes))
    return Scan(threads, team, scan.columns_each, chunk)


RECURRENT_OPS = {OpType.CAUSAL_CONV: _causal_conv, OpType.GATED_DELTA: _gated_delta}
