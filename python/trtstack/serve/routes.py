"""The routes."""

import functools
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

from trtstack import __version__
from trtstack.serve import openapi
from trtstack.serve.errors import ApiError
from trtstack.serve.exchange import Exchange
from trtstack.serve.openai import tokenization
from trtstack.serve.openai.chat import ChatReply
from trtstack.serve.openai.chat_protocol import ChatRequest, TokenizeRequest
from trtstack.serve.openai.completions import CompletionReply
from trtstack.serve.openai.protocol import CompletionRequest, DetokenizeRequest
from trtstack.serve.openai.reply import Reply
from trtstack.serve.state import ServerState
from trtstack.serve.transport.writer import json_response

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def create_app(state: ServerState) -> FastAPI:
    # FastAPI's documentation pages would load scripts from another host.
    app = FastAPI(title="trtstack", version=__version__, openapi_url=None)
    _add_model_routes(app, state)
    _add_status_routes(app, state)
    _add_error_handlers(app, state)
    return app


def _add_model_routes(app: FastAPI, state: ServerState) -> None:
    llm, name = state.llm, state.settings.model_name

    chat_reply = functools.partial(ChatReply, llm, name)
    completion_reply = functools.partial(CompletionReply, llm, name)

    @app.post("/v1/chat/completions", **openapi.takes(ChatRequest, streams=True))
    async def chat_completions(request: Request) -> Response:
        return Exchange(state, request, ChatRequest, chat_reply)

    @app.post("/v1/completions", **openapi.takes(CompletionRequest, streams=True))
    async def completions(request: Request) -> Response:
        return Exchange(state, request, CompletionRequest, completion_reply)

    @app.post("/v1/chat/completions/render", **openapi.takes(ChatRequest))
    async def render_chat(request: Request) -> Response:
        return Exchange(state, request, ChatRequest, lambda chat: _rendered(chat_reply(chat))[0])

    @app.post("/v1/completions/render", **openapi.takes(CompletionRequest))
    async def render_completion(request: Request) -> Response:
        return Exchange(state, request, CompletionRequest, lambda c: _rendered(completion_reply(c)))

    @app.post("/tokenize", **openapi.takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        work = functools.partial(tokenization.tokenize, llm)
        return Exchange(state, request, TokenizeRequest, work)

    @app.post("/detokenize", **openapi.takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        work = functools.partial(tokenization.detokenize, llm)
        return Exchange(state, request, DetokenizeRequest, work)


def _rendered(reply: Reply) -> list[dict[str, Any]]:
    """The prompts that would run, by which vllm-router finds the worker that has them."""
    return [{"token_ids": prompt.token_ids} for prompt in reply.prompts]


def _add_status_routes(app: FastAPI, state: ServerState) -> None:
    card: dict[str, Any] = {
        "id": state.settings.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "trtstack",
        "max_model_len": state.llm.limits.max_seq_len,
    }

    @app.get("/v1/models", responses=openapi.errors(401, 403))
    async def models(request: Request) -> Response:
        state.credentials.identify(request)
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", responses=openapi.errors(401, 403, 404))
    async def model(request: Request, name: str) -> Response:
        state.credentials.identify(request)
        state.check_model(name)
        return json_response(card)

    @app.get("/tokenizer_info", responses=openapi.errors(400, 401, 403))
    async def tokenizer_info(request: Request) -> Response:
        state.credentials.identify(request)
        return json_response(tokenization.describe(state.llm))

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/health", responses=openapi.errors(503))
    async def health() -> Response:
        if (failure := state.llm.failure()) is not None:
            return json_response(ApiError(failure, status=503).to_json(), 503)
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse, responses=openapi.errors(403))
    async def metrics(request: Request) -> Response:
        state.credentials.refuse_web_pages(request)
        return Response(state.metrics.render(), media_type=_PROMETHEUS_TEXT)

    @functools.cache  # it takes a while, and anyone may ask
    def described() -> Response:
        return json_response(openapi.describe(app, needs_key=bool(state.settings.api_keys)))

    @app.get("/openapi.json", include_in_schema=False)
    async def description() -> Response:
        return described()


def _add_error_handlers(app: FastAPI, state: ServerState) -> None:
    @app.exception_handler(ApiError)
    async def refused(_: Request, error: ApiError) -> Response:
        return state.error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:256]}"
        response = state.error_response(ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        return state.error_response(ApiError("the server failed: see its log", status=500))
