"""Errors, in OpenAI's shape or in Anthropic's."""

import json

from starlette.responses import Response

_TYPES = {401: "authentication_error", 403: "permission_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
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

    def to_anthropic_json(self) -> str:
        # Agents compact their history when they see these words.
        lead = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return json.dumps({"type": "error", "error": {"type": kind, "message": f"{lead}{self}"}})

    def response(self, path: str) -> Response:
        """In the shape of the API that has this route."""
        is_anthropic = path.removeprefix("/v1").startswith("/messages")
        text = self.to_anthropic_json() if is_anthropic else self.to_json()
        return Response(text, self.status, _HEADERS.get(self.status), "application/json")


def unavailable(reason: str) -> ApiError:
    return ApiError(reason, status=503, code="model_unavailable")


def unsupported(param: str, advice: str = "leave it out", *, what: str = "") -> ApiError:
    return ApiError(
        f"{what or param} is not supported; {advice}", param=param, code="unsupported_parameter"
    )


def too_long(size: str, context: int, param: str | None) -> ApiError:
    """Agents know it by its last words, which are OpenAI's."""
    return ApiError(
        f"the prompt has {size}, which leaves no room in the limit of {context:,} tokens; shorten "
        f"it, or raise the server's --context (this model's maximum context length is {context} "
        "tokens)",
        param=param,
        code="context_length_exceeded",
    )
