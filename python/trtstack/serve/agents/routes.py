"""The routes of both protocols."""

from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from trtstack.frontend.failures import Failure
from trtstack.serve import openapi
from trtstack.serve.agents.messages import translation as messages
from trtstack.serve.agents.messages.protocol import CountTokensRequest, MessagesRequest
from trtstack.serve.agents.messages.reply import MessagesReply
from trtstack.serve.agents.reply import count_tokens
from trtstack.serve.agents.responses import translation as responses
from trtstack.serve.agents.responses.protocol import ResponsesRequest
from trtstack.serve.agents.responses.reply import ResponsesReply
from trtstack.serve.agents.responses.store import ResponseStore
from trtstack.serve.errors import ANTHROPIC_PATH, ApiError
from trtstack.serve.exchange import Exchange
from trtstack.serve.models import ServedModel
from trtstack.serve.state import ServerState
from trtstack.serve.transport.writer import JSON, Writer, json_response

_SLICE = 64 << 10  # bytes


def add_agent_routes(app: FastAPI, state: ServerState) -> None:
    _add_messages(app, state)
    _add_responses(app, state)


def _add_messages(app: FastAPI, state: ServerState) -> None:
    takes = partial(openapi.takes, error="AnthropicError")

    @app.post(ANTHROPIC_PATH, **takes(MessagesRequest, streams=True))
    async def create_message(request: Request) -> Response:
        work = partial(MessagesReply, state.credentials.identify(request))
        return Exchange(state, request, MessagesRequest, work)

    @app.post(f"{ANTHROPIC_PATH}/count_tokens", **takes(CountTokensRequest))
    async def count_message_tokens(request: Request) -> Response:
        def count(model: ServedModel, parsed: CountTokensRequest) -> object:
            return count_tokens(model, messages.to_chat(parsed))

        return Exchange(state, request, CountTokensRequest, count)


def _add_responses(app: FastAPI, state: ServerState) -> None:
    store, limit = ResponseStore(state.settings.response_store_size), state.max_body_size

    def history_size(credential: bytes | None, parsed: ResponsesRequest) -> int:
        if parsed.previous_response_id is None:
            return 0
        if (size := len(store.get(credential, parsed.previous_response_id).history)) > limit:
            message = f"the stored conversation is larger than the limit of {limit} bytes"
            raise ApiError(message, status=413, param="previous_response_id")
        return size

    @app.post("/v1/responses", **openapi.takes(ResponsesRequest, streams=True))
    async def create_response(request: Request) -> Response:
        credential = state.credentials.identify(request)
        work = partial(ResponsesReply, store, credential)
        return Exchange(state, request, ResponsesRequest, work, partial(history_size, credential))

    @app.post("/v1/responses/input_tokens", **openapi.takes(ResponsesRequest))
    async def count_response_tokens(request: Request) -> Response:
        credential = state.credentials.identify(request)

        def count(model: ServedModel, parsed: ResponsesRequest) -> object:
            chat = responses.to_chat(parsed, responses.all_items(store, credential, parsed))
            return {"object": "response.input_tokens", **count_tokens(model, chat)}

        return Exchange(state, request, ResponsesRequest, count, partial(history_size, credential))

    @app.get("/v1/responses/resp_{name}", responses=openapi.errors(400, 401, 403, 404, 429))
    async def retrieve_response(request: Request, name: str) -> Response:
        credential = state.credentials.identify(request)
        if request.query_params.get("stream", "false") != "false":
            raise ApiError("a stored response cannot be streamed", param="stream")
        return _HeldResponse(state, store.get(credential, f"resp_{name}").response)

    @app.delete("/v1/responses/resp_{name}", responses=openapi.errors(401, 403, 404))
    async def delete_response(request: Request, name: str) -> Response:
        store.delete(state.credentials.identify(request), f"resp_{name}")
        return json_response({"id": f"resp_{name}", "object": "response", "deleted": True})


class _HeldResponse(Response):
    """JSON that may be long, and so counts against the server's limits until it has been read."""

    def __init__(self, state: ServerState, content: bytes) -> None:
        super().__init__()
        self._state, self._content = state, content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, content = self._state, self._content
        slices = (content[at : at + _SLICE] for at in range(0, len(content), _SLICE))
        try:
            with state.admission.ticket(lambda _: None) as ticket:  # a shutdown drops its reader
                state.admission.hold(ticket, sequences=1, size=len(content))
                await Writer(send, state.writers).write(JSON, slices, 0, last=True)
        except Failure as refusal:
            await state.error_response(ApiError.of(refusal), scope)(scope, receive, send)
