"""Errors in OpenAI's shape."""

import json

from starlette.responses import Response

_TYPES = {401: "authentication_error", 403: "permission_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class ApiError(Exception):
    """`param` is the field of the request that is at fault."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def to_json(self) -> str:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error})

    def response(self) -> Response:
        return Response(self.to_json(), self.status, _HEADERS.get(self.status), "application/json")


def unavailable(reason: str) -> ApiError:
    return ApiError(reason, status=503, code="model_unavailable")


def unsupported(param: str, advice: str = "leave it out") -> ApiError:
    return ApiError(
        f"{param} is not supported; {advice}", param=param, code="unsupported_parameter"
    )
