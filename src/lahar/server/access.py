"""Who may use the server."""

import hmac
import re

from starlette.datastructures import Headers

from lahar.protocol.addresses import is_loopback
from lahar.scheduler.config import SchedulerConfig
from lahar.server.errors import ApiError


def check_access(config: SchedulerConfig, path: str, headers: Headers) -> None:
    if config.api_key is None:
        _refuse_web_pages(headers, any_host=config.allow_unauthenticated)
    # A browser cannot send a key when it opens a page, so `/` holds no data and asks for one.
    elif path not in ("/health", "/") and not has_key(config.api_key, headers):
        raise ApiError(
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
            status=401,
            code="invalid_api_key",
        )


def has_key(key: str, headers: Headers) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), key.encode())


def _refuse_web_pages(headers: Headers, *, any_host: bool) -> None:
    """Any page in the user's browser can post to loopback, or point a name of its own at it."""
    host = headers.get("host", "localhost").lower()
    if not any_host and not is_loopback(re.sub(r":\d*$", "", host).strip("[]")):
        raise ApiError(
            f"without an API key, the Host must be localhost or a loopback address, not "
            f"{host[:100]!r}; start the server with --api-key or --allow-unauthenticated",
            status=403,
        )
    if (origin := headers.get("origin")) and origin.lower().partition("://")[2] != host:
        raise ApiError(
            f"without an API key, requests from the web page {origin[:100]!r} are refused; "
            "start the server with --api-key",
            status=403,
        )
