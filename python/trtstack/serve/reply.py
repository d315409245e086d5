"""Writes a run to its client, whole or as server-sent events."""

import abc
import asyncio
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar

import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Send

from trtstack.executor import KvTransfer
from trtstack.llm import PreparedRequest
from trtstack.serve.errors import ApiError
from trtstack.serve.protocol import GenerationRequest, StreamOptions
from trtstack.serve.run import Piece, Run

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]
_DONE = "data: [DONE]\n\n"
# The router hands this to the decode worker, which finds the KV by its hash.
_FOR_THE_DECODE_WORKER = {"do_remote_prefill": True, "do_remote_decode": False}


def to_json(value: Any) -> str:
    """ASCII only: some readers of events also end a line at U+2028 or U+0085."""
    try:
        return pydantic_core.to_json(value).decode("ascii")  # several times faster
    except ValueError:  # other characters, or a lone surrogate
        return json.dumps(value, separators=(",", ":"))


def json_response(content: Any, status: int = 200, **headers: str) -> Response:
    return Response(to_json(content), status, headers, "application/json")


class Reply(abc.ABC):
    """A checked request, and how its route words the choices."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, request: GenerationRequest, prompts: Sequence[PreparedRequest], model_name: str
    ) -> None:
        self.prompts = prompts
        self._streamed = bool(request.stream)
        self._scored = prompts[0].params.logprobs is not None
        self._stream_options = request.stream_options or StreamOptions()
        self._return_token_ids = request.return_token_ids
        self._started: set[int] = set()
        self._head: dict[str, Any] = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(16)}",
            "object": self.CHUNK_OBJECT if self._streamed else self.OBJECT,
            "created": int(time.time()),
            "model": model_name,
        }
        if prompts[0].request.kv_transfer is KvTransfer.SEND:
            self._head["kv_transfer_params"] = _FOR_THE_DECODE_WORKER

    @abc.abstractmethod
    def word(self, run: Run, index: int, piece: Piece, first: bool) -> dict[str, Any] | None:
        """The route's own fields of a choice, or None while there is nothing to show.

        A reply that is not streamed has one piece for each choice.
        """

    def usage(self, run: Run) -> dict[str, Any]:
        return run.usage()

    async def write(self, run: Run, receive: Receive, send: Send) -> ApiError | None:
        """Raises an error that comes before the first token. Returns one that ended the stream."""
        watcher = asyncio.create_task(_end_on_disconnect(run, receive))
        try:
            if self._streamed:
                # In a task of its own, a token does not resume every layer of the framework.
                return await asyncio.create_task(self._write_events(run, send))
            choices = await self._choices(run, await run.read(to_the_end=True))
            whole = {**self._head, "choices": choices, "usage": self.usage(run)}
            await json_response(whole)({"type": "http"}, receive, send)
            return None
        finally:
            watcher.cancel()

    async def _write_events(self, run: Run, send: Send) -> ApiError | None:
        pieces = await run.read()  # before the status line, so that a refusal gets its own status
        finished = run.finished
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        opening = f'data: {to_json(self._head)[:-1]},"choices":['
        options = self._stream_options
        closing = '],"usage":null}\n\n' if options.include_usage else "]}\n\n"
        while True:
            if options.continuous_usage_stats:
                closing = self._closing_with_usage(run)
            choices = await self._choices(run, pieces)
            events = "".join([opening + to_json(choice) + closing for choice in choices])
            if finished:
                if options.include_usage:
                    events += opening + self._closing_with_usage(run)
                await send(_body(events + _DONE, more=False))
                return None
            if events:
                await send(_body(events, more=True))
            try:
                pieces = await run.read()
            except ApiError as error:
                await send(_body(f"data: {to_json(error.to_json())}\n\n{_DONE}", more=False))
                return error
            finished = run.finished

    def _closing_with_usage(self, run: Run) -> str:
        return f'],"usage":{to_json(self.usage(run))}}}\n\n'

    async def _choices(self, run: Run, pieces: dict[int, Piece]) -> list[dict[str, Any]]:
        # A first piece may score a whole prompt or a whole answer.
        if self._scored and not self._started >= pieces.keys():
            return await asyncio.to_thread(self._word_all, run, pieces)
        return self._word_all(run, pieces)

    def _word_all(self, run: Run, pieces: dict[int, Piece]) -> list[dict[str, Any]]:
        return [c for index in sorted(pieces) if (c := self._choice(run, index, pieces[index]))]

    def _choice(self, run: Run, index: int, piece: Piece) -> dict[str, Any] | None:
        first = index not in self._started
        self._started.add(index)
        fields = self.word(run, index, piece, first)
        if fields is None:
            return None
        choice = {"index": index, "finish_reason": piece.finish_reason, **fields}
        if piece.finish_reason is not None:
            choice["stop_reason"] = piece.stop_reason
        if self._return_token_ids:
            choice["token_ids"] = piece.token_ids
            if first:
                choice["prompt_token_ids"] = self.prompts[index // run.n].token_ids
        return choice

    def _is_due(self, piece: Piece) -> bool:
        """Whether a piece makes a chunk even though it has no text."""
        return bool(piece.finish_reason or piece.scored_tokens or self._return_token_ids)


def _body(events: str, *, more: bool) -> dict[str, Any]:
    return {"type": "http.response.body", "body": events.encode(), "more_body": more}


async def _end_on_disconnect(run: Run, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    run.end(ApiError("the client has gone", status=499))
