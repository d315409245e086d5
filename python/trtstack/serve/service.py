"""Takes a request through its life: the key, the queue, checking, generation, the reply."""

import asyncio
import hmac
import time
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trtstack.llm import LLM
from trtstack.serve.body import parse_body, read_body
from trtstack.serve.errors import ApiError
from trtstack.serve.metrics import Metrics
from trtstack.serve.protocol import ModelRequest
from trtstack.serve.reply import Reply, json_response
from trtstack.serve.run import Run
from trtstack.serve.settings import Settings

R = TypeVar("R", bound=ModelRequest)
T = TypeVar("T")

_LONGEST_BODY_ON_THE_LOOP = 4096  # bytes; tokenizing more would hold up running streams
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Service:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm = llm
        self.settings = settings
        self.metrics = Metrics(llm)
        self._capacity = llm.limits.max_batch_size + settings.max_queue_size
        self._runs: set[Run] = set()

    def authorize(self, request: Request) -> None:
        if self.settings.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.strip().encode("latin-1"), self.settings.api_key.encode())
        if not matches or scheme.lower() != "bearer":
            raise ApiError(
                "the API key is missing or wrong: send 'Authorization: Bearer KEY'",
                status=401,
                code="invalid_api_key",
            )

    def check_model(self, name: str | None) -> None:
        if name and name != self.settings.model_name:
            raise ApiError(
                f"the model {name[:256]!r} does not exist: this server has "
                f"{self.settings.model_name!r}",
                status=404,
                param="model",
                code="model_not_found",
            )

    async def accept(self, request: Request, model: type[R], work: Callable[[R], T]) -> T:
        """Reads and checks the body, and gives it to `work`, on another thread if it is long."""
        self.authorize(request)
        if self.metrics.held_sequences >= self._capacity:
            raise ApiError(
                f"the server is busy with its limit of {self._capacity} sequences: try again",
                status=429,
                code="queue_full",
            )

        def check_and_work(body: bytes) -> T:
            parsed = parse_body(body, model)
            self.check_model(parsed.model)
            try:
                return work(parsed)
            except ValueError as error:
                raise ApiError(str(error)) from None

        self.metrics.held_sequences += 1
        try:
            body = await read_body(request, self.settings.max_body_size)
            if len(body) <= _LONGEST_BODY_ON_THE_LOOP:
                return check_and_work(body)
            return await asyncio.to_thread(check_and_work, body)
        finally:
            self.metrics.held_sequences -= 1

    async def generate(
        self, request: Request, model: type[R], make_reply: Callable[[R], Reply]
    ) -> Response:
        arrival = time.monotonic()
        reply = await self.accept(request, model, make_reply)
        return _Deferred(lambda receive, send: self._answer(reply, arrival, receive, send))

    def error_response(self, error: ApiError) -> Response:
        self.metrics.error_statuses[str(error.status)] += 1
        return json_response(error.to_json(), error.status, **_ERROR_HEADERS.get(error.status, {}))

    def abort_all(self) -> None:
        for run in self._runs:
            run.end(ApiError("the server is shutting down", status=503))

    async def _answer(self, reply: Reply, arrival: float, receive: Receive, send: Send) -> None:
        run = Run(reply.prompts, self.metrics, arrival)
        sequences = len(run.prompts) * run.n
        self._runs.add(run)
        self.metrics.held_sequences += sequences
        try:
            run.start(self.llm)
            if late_error := await reply.write(run, receive, send):
                self.metrics.error_statuses[str(late_error.status)] += 1
        finally:
            run.end(ApiError("the reply was abandoned", status=500))
            self.metrics.held_sequences -= sequences
            self._runs.remove(run)


class _Deferred(Response):
    """A response that writes itself, status line included."""

    def __init__(self, write: Callable[[Receive, Send], Any]) -> None:
        super().__init__()
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._write(receive, send)
