"""Why a request got no answer. Each protocol has its own status for a cause."""

import enum


class Cause(enum.Enum):
    REFUSED = enum.auto()  # the request is at fault
    TOO_LARGE = enum.auto()  # even for an idle server
    BUSY = enum.auto()
    FAILED = enum.auto()
    UNAVAILABLE = enum.auto()  # the engine has stopped


class Failure(Exception):
    def __init__(self, message: str, cause: Cause) -> None:
        super().__init__(message)
        self.cause = cause
