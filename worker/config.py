"""A worker's settings."""

import os
import platform
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ByteSize, Field

from lahar.protocol.addresses import DEFAULT_ADDRESS, Address, Endpoint, endpoint, is_local
from lahar.protocol.paths import UserPath
from lahar.protocol.values import Count, Frozen, Name

DEFAULT_CACHE_BYTES = 50 * 10**9


class WorkerConfig(Frozen):
    name: Name = Field(default_factory=lambda: f"{platform.node()}-{os.getpid()}")
    connect: Address = DEFAULT_ADDRESS
    listen: Address | None = None
    advertise: Address | None = None
    key_file: UserPath | None = None
    device: Annotated[
        str, Field(min_length=1, coerce_numbers_to_str=True), AfterValidator(str.lower)
    ] = "auto"
    max_memory: Annotated[ByteSize, Field(gt=0, lt=2**63)] | None = None
    max_host_memory: Annotated[ByteSize, Field(ge=0, lt=2**63)] | None = None
    max_cache: Annotated[ByteSize, Field(ge=0, lt=2**63)] = ByteSize(DEFAULT_CACHE_BYTES)
    disable: frozenset[Literal["int8_dot", "cooperative_matrix"]] = frozenset()
    sample_every: Count = 64
    allow_custom_kernels: bool = False

    def numbered(self, number: int) -> Self:
        """For one of a machine's GPUs. It adds the number to the name, and to any fixed port."""

        def shifted(address: str | None) -> str | None:
            if address and (where := endpoint(address)):
                return str(where._replace(port=where.port and where.port + number))
            return address and f"{address}-{number}"

        addresses = {"listen": shifted(self.listen), "advertise": shifted(self.advertise)}
        return (
            self.model_copy(update={"name": f"{self.name}-{number}", **addresses})
            if number
            else self
        )

    @property
    def inbox(self) -> str:
        """Where it listens: by default, as far as its scheduler is."""
        scheduler = endpoint(self.connect)
        if self.listen or not scheduler or is_local(self.connect):
            return self.listen or "tcp://127.0.0.1:0"
        return str(Endpoint("::" if scheduler.is_ipv6 else "0.0.0.0", 0))
