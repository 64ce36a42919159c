"""Who may use the server."""

import hmac
import re

from starlette.datastructures import Headers

from lahar.protocol.addresses import is_loopback
from lahar.scheduler.config import SchedulerConfig
from lahar.server.errors import ApiError

# A browser cannot send a key when it opens a page, so `/` holds no data and asks for one.
_OPEN_PATHS = ("/health", "/v1/health", "/")


def check_access(config: SchedulerConfig, path: str, headers: Headers) -> None:
    if "access-control-request-method" in headers or config.api_key is None:
        _refuse_other_origins(config, headers)
    if config.api_key is None:
        if not config.allow_unauthenticated:
            _refuse_other_hosts(headers)
    elif path not in _OPEN_PATHS and not has_key(config.api_key, headers):
        raise ApiError(
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY`, or as "
            "`x-api-key: KEY`",
            status=401,
            code="invalid_api_key",
        )


def has_key(key: str, headers: Headers) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(each.strip().encode(), key.encode()) for each in given)


def _refuse_other_hosts(headers: Headers) -> None:
    """Any page in the user's browser can point a name of its own at loopback."""
    host = headers.get("host", "localhost").lower()
    if not is_loopback(re.sub(r":\d*$", "", host).strip("[]")):
        raise ApiError(
            f"without an API key, the Host must be localhost or a loopback address, not "
            f"{host[:100]!r}; start the server with --api-key or --allow-unauthenticated",
            status=403,
        )


def _refuse_other_origins(config: SchedulerConfig, headers: Headers) -> None:
    """Any page can post to loopback."""
    origin = headers.get("origin", "").lower()
    is_own = origin.partition("://")[2] == headers.get("host", "localhost").lower()
    if origin and not is_own and not {origin, "*"} & set(config.cors_origins):
        raise ApiError(
            f"requests from the web page {origin[:100]!r} are refused; to allow them, start the "
            "server with --cors-origin and that address",
            status=403,
        )
