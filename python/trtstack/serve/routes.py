"""The routes."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

from trtstack import __version__
from trtstack.serve import adapters, openapi, retrieval
from trtstack.serve.agents.routes import add_agent_routes
from trtstack.serve.errors import ApiError
from trtstack.serve.exchange import Exchange, R
from trtstack.serve.models import ServedModel
from trtstack.serve.openai import tokenization
from trtstack.serve.openai.chat import ChatReply
from trtstack.serve.openai.chat_protocol import ChatRequest, TokenizeRequest
from trtstack.serve.openai.completions import CompletionReply
from trtstack.serve.openai.protocol import CompletionRequest, DetokenizeRequest
from trtstack.serve.reply import Reply
from trtstack.serve.state import ServerState
from trtstack.serve.transport.writer import json_response

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def create_app(state: ServerState) -> FastAPI:
    # FastAPI's documentation pages would load scripts from another host.
    app = FastAPI(title="trtstack", version=__version__, openapi_url=None)
    _add_model_routes(app, state)
    add_agent_routes(app, state)
    _add_status_routes(app, state)
    _add_error_handlers(app, state)
    return app


def _add_model_routes(app: FastAPI, state: ServerState) -> None:
    def add(path: str, work: Callable[[ServedModel, R], object], model: type[R], name: str) -> None:
        @app.post(path, name=name, **openapi.takes(model, streams=path.endswith("completions")))
        async def route(request: Request) -> Response:
            return Exchange(state, request, model, work)

    add("/v1/chat/completions", ChatReply, ChatRequest, "chat_completions")
    add("/v1/completions", CompletionReply, CompletionRequest, "completions")
    add(
        "/v1/chat/completions/render",
        lambda model, request: _rendered(ChatReply(model, request))[0],
        ChatRequest,
        "render_chat",
    )
    add(
        "/v1/completions/render",
        lambda model, request: _rendered(CompletionReply(model, request)),
        CompletionRequest,
        "render_completion",
    )
    add("/v1/embeddings", retrieval.EmbeddingReply, retrieval.EmbeddingRequest, "embeddings")
    add("/v1/rerank", retrieval.RerankReply, retrieval.RerankRequest, "rerank")
    add("/v1/score", retrieval.ScoreReply, retrieval.ScoreRequest, "score")
    add("/tokenize", tokenization.tokenize, TokenizeRequest, "tokenize")
    add("/detokenize", tokenization.detokenize, DetokenizeRequest, "detokenize")
    allowed = state.models, state.settings.allowed_lora_dir
    load, unload = partial(adapters.load, *allowed), partial(adapters.unload, *allowed)
    add("/v1/load_lora_adapter", load, adapters.LoadAdapterRequest, "load_lora_adapter")
    add("/v1/unload_lora_adapter", unload, adapters.UnloadAdapterRequest, "unload_lora_adapter")


def _rendered(reply: Reply) -> list[dict[str, Any]]:
    """The prompts that would run, by which vllm-router finds the worker that has them."""
    return [{"token_ids": prompt.token_ids} for prompt in reply.prompts]


def _add_status_routes(app: FastAPI, state: ServerState) -> None:
    @app.get("/v1/models", responses=openapi.errors(401, 403))
    async def models(request: Request) -> Response:
        state.credentials.identify(request)
        cards = [state.models.card(model) for model in state.models]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}", responses=openapi.errors(401, 403, 404))
    async def model(request: Request, name: str) -> Response:
        state.credentials.identify(request)
        return json_response(state.models.card(state.models.find(name)))

    @app.get("/tokenizer_info", responses=openapi.errors(400, 401, 403, 404))
    async def tokenizer_info(request: Request, model: str | None = None) -> Response:
        state.credentials.identify(request)
        return json_response(tokenization.describe(state.models.find(model).llm))

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/health", responses=openapi.errors(503))
    async def health() -> Response:
        if (failure := state.models.failure(state.settings.step_timeout)) is not None:
            return json_response(ApiError(failure, status=503).to_json(), 503)
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse, responses=openapi.errors(403))
    async def metrics(request: Request) -> Response:
        state.credentials.refuse_web_pages(request)
        return Response(state.metrics.render(), media_type=_PROMETHEUS_TEXT)

    @cache  # it takes a while, and anyone may ask
    def described() -> Response:
        return json_response(openapi.describe(app, needs_key=bool(state.settings.api_keys)))

    @app.get("/openapi.json", include_in_schema=False)
    async def description() -> Response:
        return described()


def _add_error_handlers(app: FastAPI, state: ServerState) -> None:
    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        return state.error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:256]}"
        response = state.error_response(ApiError(message, status=error.status_code), request.scope)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        failure = ApiError("the server failed: see its log", status=500)
        return state.error_response(failure, request.scope)
