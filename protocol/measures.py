"""What is measured of workers and links, for the planner."""

from typing import Annotated

from pydantic import Field

from lahar.protocol.addresses import Address
from lahar.protocol.values import Frozen

Rate = Annotated[float, Field(gt=0)]
Nanoseconds = Annotated[float, Field(ge=0)]


class Speeds(Frozen):
    """A stage's time is the sum of what its nodes, bytes and further tokens take."""

    node_ns: Nanoseconds
    quantised_gbps: Rate
    """In gigabytes of stored weights a second."""
    plain_gbps: Rate
    tflops: Rate
    """For each token of a step after the first."""
    handover_ns: Nanoseconds
    """To start a step and fetch its result. Only a stage that waits for another pays it."""


class LinkSpeed(Frozen):
    """One direction of a link."""

    address: Address
    """The best of the target's addresses."""
    latency_ns: Nanoseconds
    """Half of a small message's round trip."""
    gbps: Rate
    """In gigabytes a second."""
