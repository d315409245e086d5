"""Errors in OpenAI's shape."""

from typing import Any

from trtstack.llm import RequestError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: RequestError) -> "ApiError":
        return cls(str(error), status=400 if error.refused else 500)

    def to_json(self) -> dict[str, Any]:
        usual_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": str(self),
                "type": _TYPES.get(self.status, usual_type),
                "param": self.param,
                "code": self.code,
            }
        }
