"""`lahar serve`."""

from typing import Annotated, Literal

from typer import Argument, Option

from lahar.cli import options, services
from lahar.local import start_cluster
from lahar.models.model import Model, stored_bytes
from lahar.protocol.errors import LaharError
from lahar.protocol.logs import stderr_logger
from lahar.scheduler.config import DEFAULT_HOST, DEFAULT_PORT, SchedulerConfig
from lahar.server.served_models import Opened

_AMPLE_STATE_BYTES = 2**31


def serve(
    source: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL...",
            help="Each is a GGUF file, a checkpoint folder, or a Hugging Face id.",
            show_default="the config's",
        ),
    ] = None,
    host: Annotated[
        str | None, Option(help="The address to serve on.", show_default=DEFAULT_HOST)
    ] = None,
    port: Annotated[
        int | None, Option(metavar="N", help="0 takes a free one.", show_default=str(DEFAULT_PORT))
    ] = None,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", help="What clients must send.", show_default="$LAHAR_API_KEY"),
    ] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Serve beyond loopback without a key.")
    ] = False,
    cors_origins: Annotated[
        list[str] | None,
        Option("--cors-origin", metavar="URL", help="Let web pages of this origin call the API."),
    ] = None,
    sampling_defaults: Annotated[
        Literal["model", "openai"] | None,
        Option(help="Whose settings apply where a request has none.", show_default="model"),
    ] = None,
    thinking: options.Thinking = None,
    speculation: options.Speculation = None,
    context: services.Context = None,
    kv_cache: options.KvCache = None,
    workers: services.Workers = None,
    device: options.Device = None,
    listen: Annotated[
        str | None,
        Option(
            metavar="ADDR",
            help="Where other machines' workers and Python clients connect.",
            show_default="private",
        ),
    ] = None,
    key_file: options.KeyFile = None,
    placement: options.Placement = None,
    config: options.Config = None,
) -> None:
    """Serve models through the APIs of OpenAI and Anthropic."""
    members, settings = services.read_cluster(
        config,
        workers,
        device,
        model=source or None,
        host=host,
        port=port,
        api_key=api_key,
        allow_unauthenticated=allow_unauthenticated or None,
        cors_origins=cors_origins or None,
        sampling_defaults=sampling_defaults,
        thinking=thinking,
        speculation=speculation,
        context=context,
        kv_cache=kv_cache,
        listen=listen,
        key_file=key_file,
        placement=placement,
    )
    if not settings.models:
        raise LaharError("name the model to serve, as in `lahar serve MODEL`")
    is_private = "listen" not in settings.model_fields_set
    if is_private and not members:
        raise LaharError("with --workers 0, give --listen, so that workers can join")
    opened = services.open_served(settings)
    ample_bytes = _ample_bytes(opened, settings) if is_private and len(members) == 1 else None
    cluster = start_cluster(
        members, settings, stderr_logger(), is_private=is_private, ample_bytes=ample_bytes
    )
    services.run_service(cluster, settings, has_workers=bool(members), opened=opened)


def _ample_bytes(opened: Opened, settings: SchedulerConfig) -> int | None:
    """The free memory from which an only worker need not be measured, if that is known.

    Measuring takes nearly half of a first start, and decides only what it keeps on the host.
    """
    if settings.context or settings.kv_tokens:
        return None
    sizes = (stored_bytes(each) for each in opened.models.values() if isinstance(each, Model))
    return max(sizes, default=0) * 5 // 4 + _AMPLE_STATE_BYTES
