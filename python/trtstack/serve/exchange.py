"""Takes a request through its life: the key, admission, checking, generation, the reply."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trtstack.frontend.admission import Ticket
from trtstack.frontend.choices import Choices
from trtstack.frontend.failures import Failure
from trtstack.frontend.limits import MAX_SEQUENCES
from trtstack.llm import PreparedRequest
from trtstack.serve import credentials
from trtstack.serve.body import parse_body, read_body
from trtstack.serve.errors import ApiError
from trtstack.serve.models import ServedModel
from trtstack.serve.openai.protocol import GenerationRequest, ModelRequest
from trtstack.serve.reply import Reply
from trtstack.serve.retrieval import PooledReply
from trtstack.serve.settings import MAX_VALUES
from trtstack.serve.state import BYTES_PER_ID, ServerState
from trtstack.serve.transport.encoded import to_json
from trtstack.serve.transport.writer import JSON, Writer
from trtstack.serve.watch.requests import note
from trtstack.text import TooManyTokens

R = TypeVar("R", bound=ModelRequest)
_Prepared = Reply | PooledReply | bytes

_LONGEST_BODY_ON_THE_LOOP = 4096  # bytes, to be parsed there


class Exchange(Response, Generic[R]):
    """One request, as a response that reads the body and writes its own status line.

    `work` runs on a thread. It returns a `Reply` or `PooledReply` to run, or the JSON to send.
    `recalled` gives the bytes of what the server has kept for a request, which count as its own.
    """

    def __init__(
        self,
        state: ServerState,
        request: Request,
        model: type[R],
        work: Callable[[ServedModel, R], object],
        recalled: Callable[[R], int] | None = None,
    ) -> None:
        super().__init__()
        self._state, self._request, self._model, self._work = state, request, model, work
        self._recalled = recalled
        self._arrival = time.monotonic()
        self._credential = state.credentials.identify(request)
        self._error: ApiError | None = None
        self._choices: Choices | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = Writer(send, self._state.writers)
        # In a task of its own, a token does not resume every layer of the framework.
        self._task = asyncio.create_task(self._live(receive, writer))
        try:
            await self._task
            return
        except (ApiError, Failure) as refusal:
            error = ApiError.of(refusal.with_traceback(None))  # whose frames hold the body
        except asyncio.CancelledError:
            if self._error is None:
                raise
            error = self._error
        finally:
            del self._task
        if writer.started:
            note(scope, error=error.status)
            self._state.count_error(error)
        else:
            await self._state.error_response(error, scope)(scope, receive, send)

    def _end(self, error: Exception) -> None:
        """Once it generates, it tells its client why. Anything else stops where it is."""
        if self._choices is None:
            self._stop(ApiError.of(error))
        else:
            self._choices.end(error)

    def _stop(self, error: ApiError) -> None:
        self._error = self._error or error
        self._task.cancel()

    async def _live(self, receive: Receive, writer: Writer) -> None:
        with self._state.admission.ticket(self._end) as ticket:
            try:
                served, result = await self._prepare(ticket, receive)
                if isinstance(result, Reply):
                    await self._generate(ticket, served, result, writer)
                elif isinstance(result, PooledReply):
                    size = ticket.size + BYTES_PER_ID * (result.num_tokens + result.num_values)
                    self._state.admission.hold(ticket, sequences=1, size=size)
                    await result.write(writer, self._state.writers, self._arrival)
                else:
                    self._state.admission.hold(ticket, sequences=1, size=len(result))
                    await writer.write(JSON, iter([result]), 0, last=True)
            finally:
                if self._watcher is not None:
                    self._watcher.cancel()

    async def _prepare(self, ticket: Ticket, receive: Receive) -> tuple[ServedModel, _Prepared]:
        state = self._state
        hold = functools.partial(state.admission.hold, ticket)
        body = await read_body(
            self._request,
            state.max_body_size,
            lambda size: hold(sequences=1, size=size, arriving=True),
        )
        hold(sequences=1, size=(size := len(body)))
        self._watcher = asyncio.create_task(self._stop_on_disconnect(receive))

        max_values = MAX_VALUES + max(llm.limits.max_seq_len for llm in state.models.engines)
        parse = functools.partial(parse_body, body, self._model, max_values)
        on_the_loop = size <= _LONGEST_BODY_ON_THE_LOOP
        parsed = parse() if on_the_loop else await state.preparers.run(size, parse)
        served = state.models.find(parsed.model, parsed.TASK)
        if self._recalled is not None:
            hold(sequences=1, size=(size := size + self._recalled(parsed)))
        note(self._request.scope, model=served.name)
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
        work = functools.partial(self._do_work, served, parsed)
        return served, await state.preparers.run(size * ticket.sequences, work)

    def _do_work(self, served: ServedModel, parsed: R) -> _Prepared:
        try:
            result = self._work(served, parsed)
        except TooManyTokens as error:
            raise ApiError(str(error), code="context_length_exceeded") from None
        except ValueError as error:
            raise ApiError(str(error)) from None
        return result if isinstance(result, Reply | PooledReply) else to_json(result)

    async def _generate(
        self, ticket: Ticket, served: ServedModel, reply: Reply, writer: Writer
    ) -> None:
        state = self._state
        size = max(ticket.size, sum(map(_size, reply.prompts)))
        state.admission.hold(ticket, sequences=ticket.sequences, size=size)
        choices = Choices(reply.prompts, served.metrics, self._arrival)
        note(self._request.scope, choices=choices)
        try:
            await state.preparers.run(size, lambda: choices.start(served.llm))
            self._choices = choices
            await reply.write(choices, writer)
        finally:
            choices.end(ApiError("the reply was abandoned", status=500))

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
    pixels = sum(len(image.pixels) for image in request.images)
    return BYTES_PER_ID * ids + pixels + len(guided.guide or "" if guided else "")
