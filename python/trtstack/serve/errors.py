"""Errors in OpenAI's shape, and in Anthropic's."""

from typing import Any

from trtstack.frontend.failures import Cause, Failure

ANTHROPIC_PATH = "/v1/messages"  # and those below it

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    **_TYPES,
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_STATUS_AND_CODE = {
    Cause.REFUSED: (400, None),
    Cause.TOO_LARGE: (429, "request_too_large"),
    Cause.BUSY: (429, "queue_full"),
    Cause.FAILED: (500, None),
    Cause.UNAVAILABLE: (503, None),
}


class ApiError(Exception):
    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        status, code = _STATUS_AND_CODE[error.cause if isinstance(error, Failure) else Cause.FAILED]
        return cls(str(error), status=status, code=code)

    def to_json(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": _TYPES.get(self.status, usual)}
        return {"error": {**error, "param": self.param, "code": self.code}}

    def to_anthropic(self) -> dict[str, Any]:
        # On these words, Anthropic's clients shorten the conversation and try again.
        opening = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": f"{opening}{self}"}}
