"""The addresses under which other machines know this one."""

import ipaddress
import socket

from lahar.protocol.addresses import endpoint


def reachable_at(bound: str, advertise: str | None = None) -> list[str]:
    """`advertise`, whose port 0 means the bound one, or else each interface's address."""
    where = endpoint(bound)
    if advertise:
        told = endpoint(advertise)
        return [
            str(told._replace(port=where.port)) if told and where and not told.port else advertise
        ]
    if not (where and where.is_wildcard):
        return [bound]
    return [str(where._replace(host=host)) for host in _hosts(where.is_ipv6) or ["127.0.0.1"]]


def _hosts(with_ipv6: bool) -> list[str]:
    import psutil  # Slow to import, and a cluster on one machine never needs it.

    families = (socket.AF_INET, socket.AF_INET6) if with_ipv6 else (socket.AF_INET,)
    down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    hosts = (
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name not in down and entry.family in families
    )
    # An IPv6 link-local address means nothing without the caller's own name for the interface.
    return [str(h) for h in hosts if not (h.is_loopback or (h.version == 6 and h.is_link_local))]
