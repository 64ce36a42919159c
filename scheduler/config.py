"""A scheduler's settings."""

from itertools import pairwise
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, ByteSize, Field

from lahar.protocol.addresses import DEFAULT_ADDRESS, Address, is_loopback
from lahar.protocol.errors import LaharError
from lahar.protocol.paths import UserPath
from lahar.protocol.values import Count, Frozen, Name, Positive
from lahar.scheduler.planning.planner import Objective, Wishes

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
MAX_MODELS = 32

_Source = Annotated[str, Field(min_length=1)]


def _in_order(pins: dict[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
    if any(first > last for first, last in pins.values()):
        raise ValueError("write each as [first layer, last layer]")
    for one, other in pairwise(sorted(pins, key=pins.__getitem__)):
        if pins[one][1] >= pins[other][0]:
            raise ValueError(f"layer {pins[other][0]} is pinned to both {one!r} and {other!r}")
    return pins


def _fit_for_a_header(key: str) -> str:
    if not key or not all("!" <= char <= "~" for char in key):
        raise ValueError("write it in visible ASCII characters, without spaces")
    return key


def _as_an_origin(text: str) -> str:
    """As a browser sends it."""
    if text == "*":
        return text
    url = urlsplit(text.strip().lower())
    if not (url.scheme and url.netloc) or url.path.strip("/") or "*" in url.netloc:
        raise ValueError('write a scheme and a host, as in "http://localhost:3000", or "*"')
    usual_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(usual_port)}"


class SchedulerConfig(Frozen):
    listen: Address = DEFAULT_ADDRESS
    key_file: UserPath | None = None
    min_workers: Positive = 1
    join_timeout_s: Annotated[float, Field(ge=0)] = 30.0
    worker_timeout_s: Annotated[float, Field(ge=1)] = 10.0
    recovery_timeout_s: Annotated[float, Field(ge=0)] = 60.0
    step_timeout_s: Annotated[float, Field(ge=1)] | None = None
    placement: Objective = "latency"
    pins: Annotated[dict[Name, tuple[Count, Count]], AfterValidator(_in_order)] = Field({})
    timing_log: UserPath | None = None
    timing_log_max_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(256 * 2**20)
    timing_log_backups: Annotated[int, Field(ge=0, le=100)] = 3
    speculation: bool = True

    model: _Source | Annotated[tuple[_Source, ...], Field(max_length=MAX_MODELS)] | None = None
    """Served over HTTP. The settings below matter only with one."""
    context: Positive | None = None
    sequences: Annotated[int, Field(gt=0, le=1024)] = 64
    kv_tokens: Positive | None = None
    kv_cache: Literal["f16", "tq4", "tq3"] = "f16"
    max_queue: Annotated[int, Field(gt=0, le=4096)] = 1024
    host: Name = DEFAULT_HOST
    port: Annotated[int, Field(ge=0, le=65535)] = DEFAULT_PORT
    api_key: Annotated[str, AfterValidator(_fit_for_a_header)] | None = Field(None, repr=False)
    allow_unauthenticated: bool = False
    cors_origins: tuple[Annotated[str, AfterValidator(_as_an_origin)], ...] = ()
    sampling_defaults: Literal["model", "openai"] = "model"
    thinking: bool | None = None
    """For requests that do not say. By default, each chat template decides."""

    @property
    def models(self) -> tuple[str, ...]:
        listed = (self.model,) if isinstance(self.model, str) else self.model or ()
        return tuple(dict.fromkeys(listed))

    @property
    def wishes(self) -> Wishes:
        return Wishes(self.placement, self.pins)

    def planning_settings(self) -> str:
        keys = {"placement", "pins", "context", "sequences", "kv_tokens", "kv_cache", "speculation"}
        return self.model_dump_json(include=keys)

    def check_exposure(self) -> None:
        """Not a validator, as the key may come from elsewhere than the host."""
        if not (is_loopback(self.host) or self.api_key or self.allow_unauthenticated):
            raise LaharError(
                f"{self.host!r} is not on loopback, so other machines could use the model; set an "
                "API key (--api-key, api_key or LAHAR_API_KEY), or --allow-unauthenticated"
            )
