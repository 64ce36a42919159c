"""A scheduler's settings."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from lahar.protocol.addresses import DEFAULT_ADDRESS, Address
from lahar.protocol.paths import expanded
from lahar.protocol.values import Frozen, Positive


class SchedulerConfig(Frozen):
    listen: Address = DEFAULT_ADDRESS
    min_workers: Positive = 1
    join_timeout_s: Annotated[float, Field(ge=0)] = 30.0
    worker_timeout_s: Annotated[float, Field(ge=1)] = 10.0
    timing_log: Annotated[Path, AfterValidator(expanded)] | None = None
