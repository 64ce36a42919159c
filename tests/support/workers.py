"""Workers as the scheduler knows them."""

from lahar import HardwareInfo
from lahar.protocol.measures import LinkSpeed
from lahar.protocol.messages import DeviceReport, Register
from lahar.scheduler.planning.fleet import Fleet


def offer(
    name, free_bytes=2**30, *, uuid=None, max_memory=None, is_host=False, pid=1, speeds=None, **bus
):
    device = DeviceReport(
        name="device",
        uuid=uuid or name,
        is_host=is_host,
        free_bytes=free_bytes,
        max_buffer_bytes=2**27,
        hardware=HardwareInfo(),
        **bus,
    )
    return Register(
        name=name,
        pid=pid,
        incarnation=f"{name} {pid}",
        addresses=[f"ipc:///{name}"],
        device=device,
        max_memory=max_memory,
        speeds=speeds,
    )


def fleet(workers, used_bytes=None, *, latency_ns=2e5, gbps=1.0, missing=()):
    """Every link is alike, but for the `missing` pairs of names."""
    links = {
        (source.name, target.name): f"{target.addresses[0]} (no answer)"
        if (source.name, target.name) in missing
        else LinkSpeed(address=target.addresses[0], latency_ns=latency_ns, gbps=gbps)
        for source in workers
        for target in workers
        if source is not target
    }
    return Fleet(workers, links, used_bytes or {})
