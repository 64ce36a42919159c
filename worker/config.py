"""A worker's settings."""

import os
import platform
from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field

from lahar.protocol.addresses import DEFAULT_ADDRESS, Address
from lahar.protocol.values import Count, Frozen, Name


class WorkerConfig(Frozen):
    name: Name = Field(default_factory=lambda: f"{platform.node()}-{os.getpid()}")
    connect: Address = DEFAULT_ADDRESS
    listen: Address = "tcp://127.0.0.1:0"
    device: Annotated[
        str, Field(min_length=1, coerce_numbers_to_str=True), AfterValidator(str.lower)
    ] = "auto"
    max_memory: Annotated[ByteSize, Field(gt=0, lt=2**63)] | None = None
    disable: frozenset[Literal["int8_dot", "cooperative_matrix"]] = frozenset()
    sample_every: Count = 64
    allow_custom_kernels: bool = False
