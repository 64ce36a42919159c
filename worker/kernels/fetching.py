"""Brings a projection's weights from the host's memory, just before its kernels need them.

The kernels then run as on resident weights. The host takes no part, so one recording serves any
routing.
"""

from collections.abc import Generator
from dataclasses import replace

from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, Temp, ceil_div, kernel, long_x
from lahar.worker.kernels.groups import Projection
from lahar.worker.kernels.matrices import ExpertCache

_UNITS_A_THREAD = 4
_PAIR_BYTES = 8

Fetching = Generator[Dispatch, None, Target]
"""Yields the dispatches that fetch, and returns the target on which to lower the projection."""


def fetch_matrices(projection: Projection, target: Target) -> Fetching:
    stand_ins = {}
    for name in (name for name in projection.matrices if name in target.host.names):
        parts = target.slices(name)
        stand_ins[name] = [(Temp(source.size), first, rows) for source, first, rows in parts]
        for (source, *_), (copy, *_) in zip(parts, stand_ins[name], strict=True):
            yield Dispatch(
                None, {"source": source, "result": copy}, label="fetch", bus_bytes=source.size
            )
    return replace(target, stand_ins=stand_ins) if stand_ins else target


def fetch_experts(projection: Projection, routes: str, target: Target) -> Fetching:
    """On the target that it returns, the stacks hold slots, and the routes lead to those."""
    cache = target.host.caches[projection.matrices[0]]
    most = min(target.rows(routes), cache.experts)
    bypasses = most > cache.slots
    if cache not in target.lookups:
        target.lookups[cache] = _lookup(cache, routes, most, target)
        yield target.lookups[cache]
    found = target.lookups[cache].bindings
    slots, buffers = most if bypasses else cache.slots, {}
    stand_ins: dict[str, list[tuple[Operand, int, int]]] = {routes: [(found["rerouted"], 0, 0)]}
    for name in (*projection.matrices, *projection.biases):
        buffer, stand_ins[name] = target.buffers[name], []
        buffers[name] = buffer.model_copy(update={"shape": (slots, *buffer.shape[1:])})
        for (host, first, rows), held in zip(target.slices(name), cache.regions[name], strict=True):
            each = host.size // cache.experts
            result = Temp(slots * each) if bypasses else held
            bindings = {"fetches": found["fetches"], "host": host, "result": result}
            yield _copy(bindings | ({"cache": held} if bypasses else {}), each, most, target)
            stand_ins[name].append((result, first, rows))
    return replace(target, buffers={**target.buffers, **buffers}, stand_ins=stand_ins)


def _lookup(cache: ExpertCache, routes: str, most: int, target: Target) -> Dispatch:
    *leading, count, _ = target.buffers[routes].shape
    per_token, route_count = leading == ["tokens"], target.rows(routes)
    first = next(iter(target.lookups.values()), None)
    bindings: dict[str, Operand] = {
        "routes": target.operand(routes),
        "table": cache.table,
        "rerouted": Temp(_PAIR_BYTES * route_count),
        "fetches": Temp(_PAIR_BYTES * (1 + most)),
        "counts": first.bindings["counts"]
        if first
        else Temp(_PAIR_BYTES * len(set(target.host.caches.values()))),
    }
    return Dispatch(
        kernel(
            "expert_lookup",
            target.threads(256),
            ROUTES=int(count),
            EXPERTS=cache.experts,
            SLOTS=cache.slots,
            BYPASSES=most > cache.slots,
            PER_TOKEN=per_token,
        ),
        bindings | ({"tokens": target.table("tokens")} if per_token else {}),
        push={"route_count": route_count, "number": len(target.lookups)},
        bus_bytes=0,
    )


def _copy(bindings: dict[str, Operand], each: int, most: int, target: Target) -> Dispatch:
    threads, unit = target.threads(256), 2 if each % 16 else 16
    along, _, folds = long_x(ceil_div(each // unit, threads * _UNITS_A_THREAD))
    return Dispatch(
        kernel("expert_fetch", threads, UNIT=unit, BYPASSES="cache" in bindings),
        bindings,
        (along, most, folds),
        {"units": each // unit},
        bus_bytes=most * each,
    )
