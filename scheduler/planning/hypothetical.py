"""Workers that do not exist, for asking what they would buy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Self

from pydantic import ByteSize, Field, model_validator

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import HardwareInfo
from lahar.protocol.measures import LinkSpeed
from lahar.protocol.messages import DeviceReport, Register
from lahar.protocol.values import Frozen, Name
from lahar.scheduler.planning.costs import assumed_speeds, speeds_of
from lahar.scheduler.planning.fleet import Fleet

_NOWHERE = "tcp://0.0.0.0:0"
_MAX_BUFFER_BYTES = 2**31
_CONSUMER_BUS_GBPS = 25

_Figure = Annotated[float, Field(ge=1e-6, le=1e9)]


class Hypothetical(Frozen):
    name: Name
    like: Name | None = None
    """A real worker, whose measurements fill in what is left out."""
    memory: Annotated[ByteSize, Field(gt=0, lt=2**48)] | None = None
    bandwidth_gbps: _Figure | None = None
    tflops: _Figure | None = None
    host_memory: Annotated[ByteSize, Field(ge=0, lt=2**48)] | None = None
    bus_gbps: _Figure | None = None
    link_latency_ms: _Figure = 0.25
    link_gbit_per_s: _Figure = 1.0

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.like or (self.memory and self.bandwidth_gbps)):
            raise ValueError("give memory and bandwidth_gbps, or the worker that it is like")
        return self


def with_hypothetical(fleet: Fleet, wished: Sequence[Hypothetical]) -> Fleet:
    """Each is alone on a machine. A link between two is as slow as the slower one's."""
    real = {worker.name: worker for worker in fleet.workers}
    workers, links = list(fleet.workers), dict(fleet.links)
    by_name = {each.name: each for each in wished}
    for each in wished:
        if any(worker.name == each.name for worker in workers):
            raise LaharError(f"two workers are named {each.name!r}; give each its own name")
        if each.like and each.like not in real:
            known = ", ".join(real) or "none"
            raise LaharError(
                f"{each.name!r} is like {each.like!r}, but the real workers are: {known}"
            )
        links[each.name, None] = _link(each, each)
        for other in workers:
            link = _link(each, by_name.get(other.name, each))
            links[each.name, other.name] = links[other.name, each.name] = link
        workers.append(_offer(each, real.get(each.like or "")))
    return replace(fleet, workers=workers, links=links)


def _link(*ends: Hypothetical) -> LinkSpeed:
    return LinkSpeed(
        address=_NOWHERE,
        latency_ns=1e6 * max(end.link_latency_ms for end in ends),
        gbps=min(end.link_gbit_per_s for end in ends) / 8,
    )


def _offer(wished: Hypothetical, like: Register | None) -> Register:
    speeds = speeds_of(like) if like else assumed_speeds(wished.bandwidth_gbps or 0)
    scale = (wished.bandwidth_gbps or speeds.plain_gbps) / speeds.plain_gbps
    changes = {
        "plain_gbps": speeds.plain_gbps * scale,
        "quantised_gbps": speeds.quantised_gbps * scale,
        "tflops": wished.tflops or speeds.tflops,
    }
    host_bytes = like.device.free_host_bytes if like and like.device.bus_gbps else 0
    device = DeviceReport(
        name="hypothetical",
        uuid=wished.name,
        is_host=bool(like and like.device.is_host),
        free_bytes=wished.memory or (like.memory_bytes if like else 0),
        max_buffer_bytes=like.device.max_buffer_bytes if like else _MAX_BUFFER_BYTES,
        hardware=HardwareInfo(),
        bus_gbps=wished.bus_gbps or (like and like.device.bus_gbps) or _CONSUMER_BUS_GBPS,
        free_host_bytes=host_bytes if wished.host_memory is None else wished.host_memory,
        machine=wished.name,
    )
    return Register(
        name=wished.name,
        pid=0,
        incarnation=wished.name,
        addresses=(_NOWHERE,),
        device=device,
        speeds=speeds.model_copy(update=changes),
        max_memory=None,
    )
