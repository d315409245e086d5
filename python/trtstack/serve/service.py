"""Takes a request through its life: the key, admission, checking, generation, the reply."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trtstack.llm import LLM, PreparedRequest
from trtstack.serve import credentials
from trtstack.serve.admission import Admission, Ticket
from trtstack.serve.body import parse_body, read_body
from trtstack.serve.connections import connection_limit
from trtstack.serve.encoded import to_json
from trtstack.serve.errors import ApiError
from trtstack.serve.metrics import Metrics
from trtstack.serve.overload_log import OverloadLog
from trtstack.serve.protocol import GenerationRequest, ModelRequest
from trtstack.serve.reply import Reply
from trtstack.serve.run import Run
from trtstack.serve.settings import MAX_HELD_BYTES, MAX_SEQUENCES, MAX_VALUES, Settings
from trtstack.serve.workers import Workers
from trtstack.serve.writer import JSON, Writer, json_response
from trtstack.text import TooManyTokens

R = TypeVar("R", bound=ModelRequest)

_LONGEST_BODY_ON_THE_LOOP = 4096  # bytes, to be parsed there
_BYTES_PER_ID = 8
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Service:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm = llm
        self.settings = settings
        self.credentials = credentials.Credentials(settings.api_keys)
        capacity = llm.limits.max_batch_size + settings.max_queue_size
        self.max_connections = connection_limit(capacity)
        self.admission = Admission(
            max_requests=self.max_connections * 7 // 8,  # the others can ask for /health
            max_sequences=capacity,
            max_size=max(MAX_HELD_BYTES, 2 * _BYTES_PER_ID * settings.max_body_size),
        )
        self.metrics = Metrics(llm, self.admission)
        self.overload_log = OverloadLog()
        self.preparers, self.writers = Workers(), Workers()

    def check_model(self, name: str | None) -> None:
        if name and name != self.settings.model_name:
            raise ApiError(
                f"the model {name[:256]!r} does not exist: this server has "
                f"{self.settings.model_name!r}",
                status=404,
                param="model",
                code="model_not_found",
            )

    def answer(self, request: Request, model: type[R], work: Callable[[R], object]) -> Response:
        """`work` runs on a thread. It returns a `Reply` to generate, or else the JSON to send."""
        return _Exchange(self, request, model, work)

    def error_response(self, error: ApiError) -> Response:
        self.count_error(error)
        return json_response(error.to_json(), error.status, **_ERROR_HEADERS.get(error.status, {}))

    def count_error(self, error: ApiError) -> None:
        self.metrics.error_statuses[str(error.status)] += 1
        if error.status in (408, 429):
            self.overload_log.add(f"refused a request with {error.status}: {error}")

    def abort_all(self) -> None:
        self.admission.end_all(ApiError("the server is shutting down", status=503))


class _Exchange(Response, Generic[R]):
    """One request, as a response that reads the body and writes its own status line."""

    def __init__(
        self, service: Service, request: Request, model: type[R], work: Callable[[R], object]
    ) -> None:
        super().__init__()
        self._service, self._request, self._model, self._work = service, request, model, work
        self._arrival = time.monotonic()
        self._credential = service.credentials.identify(request)
        self._error: ApiError | None = None
        self._run: Run | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = Writer(send, self._service.writers)
        # In a task of its own, a token does not resume every layer of the framework.
        self._task = asyncio.create_task(self._live(receive, writer))
        try:
            await self._task
            return
        except ApiError as refusal:
            error = refusal.with_traceback(None)  # whose frames hold the body
        except asyncio.CancelledError:
            if self._error is None:
                raise
            error = self._error
        finally:
            del self._task
        if writer.started:
            self._service.count_error(error)
        else:
            await self._service.error_response(error)(scope, receive, send)

    def _end(self, error: ApiError) -> None:
        """A run that is under way tells its client why. Anything else stops where it is."""
        if self._run is None:
            self._stop(error)
        else:
            self._run.end(error)

    def _stop(self, error: ApiError) -> None:
        self._error = self._error or error
        self._task.cancel()

    async def _live(self, receive: Receive, writer: Writer) -> None:
        with self._service.admission.ticket(self._end) as ticket:
            try:
                result = await self._prepare(ticket, receive)
                if isinstance(result, Reply):
                    await self._generate(ticket, result, writer)
                else:
                    self._service.admission.hold(ticket, sequences=1, size=len(result))
                    await writer.write(JSON, iter([result]), 0, last=True)
            finally:
                if self._watcher is not None:
                    self._watcher.cancel()

    async def _prepare(self, ticket: Ticket, receive: Receive) -> Reply | bytes:
        service = self._service
        hold = functools.partial(service.admission.hold, ticket)
        body = await read_body(
            self._request,
            service.settings.max_body_size,
            lambda size: hold(sequences=1, size=size, arriving=True),
        )
        hold(sequences=1, size=(size := len(body)))
        self._watcher = asyncio.create_task(self._stop_on_disconnect(receive))

        max_values = MAX_VALUES + service.llm.limits.max_seq_len
        parse = functools.partial(parse_body, body, self._model, max_values)
        on_the_loop = size <= _LONGEST_BODY_ON_THE_LOOP
        parsed = parse() if on_the_loop else await service.preparers.run(size, parse)
        service.check_model(parsed.model)
        if isinstance(parsed, GenerationRequest):
            if parsed.sequences > MAX_SEQUENCES:
                raise ApiError(
                    f"n times the number of prompts is {parsed.sequences}, "
                    f"but the limit is {MAX_SEQUENCES}",
                    param="n",
                )
            hold(sequences=parsed.sequences, size=size)
            parsed.cache_salt = credentials.cache_salt(self._credential, parsed.cache_salt)
        # Each prompt gets its own copy of the settings.
        return await service.preparers.run(size * ticket.sequences, lambda: self._do_work(parsed))

    def _do_work(self, parsed: R) -> Reply | bytes:
        try:
            result = self._work(parsed)
        except TooManyTokens as error:
            raise ApiError(str(error), code="context_length_exceeded") from None
        except ValueError as error:
            raise ApiError(str(error)) from None
        return result if isinstance(result, Reply) else to_json(result)

    async def _generate(self, ticket: Ticket, reply: Reply, writer: Writer) -> None:
        service = self._service
        size = max(ticket.size, sum(map(_size, reply.prompts)))
        service.admission.hold(ticket, sequences=ticket.sequences, size=size)
        run = Run(reply.prompts, service.metrics, self._arrival)
        try:
            await service.preparers.run(size, lambda: run.start(service.llm))
            self._run = run
            await reply.write(run, writer)
        finally:
            run.end(ApiError("the reply was abandoned", status=500))

    async def _stop_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._stop(ApiError("the client has gone", status=499))


def _size(prompt: PreparedRequest) -> int:
    """What a prompt counts for while it is held."""
    request, params = prompt.request, prompt.params
    lists = [prompt.token_ids, params.logit_bias, params.stop_token_ids]
    ids = sum(len(each or ()) for each in lists) + sum(map(len, request.bad_words or ()))
    if params.prompt_logprobs is not None:
        ids += len(prompt.token_ids) * (1 + params.prompt_logprobs)
    guided = request.guided_decoding_params
    return _BYTES_PER_ID * ids + len(guided.guide or "" if guided else "")
