"""A scheduler's settings."""

import ipaddress
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from lahar.protocol.addresses import DEFAULT_ADDRESS, Address
from lahar.protocol.errors import LaharError
from lahar.protocol.paths import expanded
from lahar.protocol.values import Frozen, Name, Positive

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _fit_for_a_header(key: str) -> str:
    if not key or not all("!" <= char <= "~" for char in key):
        raise ValueError("write it in visible ASCII characters, without spaces")
    return key


class SchedulerConfig(Frozen):
    listen: Address = DEFAULT_ADDRESS
    min_workers: Positive = 1
    join_timeout_s: Annotated[float, Field(ge=0)] = 30.0
    worker_timeout_s: Annotated[float, Field(ge=1)] = 10.0
    timing_log: Annotated[Path, AfterValidator(expanded)] | None = None

    model: Annotated[str, Field(min_length=1)] | None = None
    """Served over HTTP. The settings below matter only with one."""
    context: Positive | None = None
    sequences: Annotated[int, Field(gt=0, le=1024)] = 64
    kv_tokens: Positive | None = None
    max_queue: Annotated[int, Field(gt=0, le=4096)] = 1024
    host: Name = DEFAULT_HOST
    port: Annotated[int, Field(ge=0, le=65535)] = DEFAULT_PORT
    api_key: Annotated[str, AfterValidator(_fit_for_a_header)] | None = Field(None, repr=False)
    allow_unauthenticated: bool = False

    def check_exposure(self) -> None:
        """Not a validator, as the key may come from elsewhere than the host."""
        if not (is_loopback(self.host) or self.api_key or self.allow_unauthenticated):
            raise LaharError(
                f"{self.host!r} is not on loopback, so other machines could use the model; set an "
                "API key (--api-key, api_key or LAHAR_API_KEY), or --allow-unauthenticated"
            )
