"""The OpenAPI description. Routes read their own bodies, so FastAPI cannot work it out."""

from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from trtstack.serve.adapters import LoadAdapterRequest, UnloadAdapterRequest
from trtstack.serve.agents.messages.protocol import CountTokensRequest, MessagesRequest
from trtstack.serve.agents.responses.protocol import ResponsesRequest
from trtstack.serve.openai.chat_protocol import ChatRequest, TokenizeRequest
from trtstack.serve.openai.protocol import CompletionRequest, DetokenizeRequest, Model
from trtstack.serve.retrieval import EmbeddingRequest, RerankRequest, ScoreRequest

_REQUESTS: list[type[Model]] = [ChatRequest, CompletionRequest, TokenizeRequest, DetokenizeRequest]
_REQUESTS += [ResponsesRequest, MessagesRequest, CountTokensRequest]
_REQUESTS += [EmbeddingRequest, RerankRequest, ScoreRequest]
_REQUESTS += [LoadAdapterRequest, UnloadAdapterRequest]
_REFERENCE = "#/components/schemas/{model}"
_TEXT, _OPTIONAL_TEXT = {"type": "string"}, {"type": ["string", "null"]}
_ERROR = {"message": _TEXT, "type": _TEXT, "param": _OPTIONAL_TEXT, "code": _OPTIONAL_TEXT}
_ERRORS = {
    400: "The request is refused",
    401: "The API key is missing or wrong",
    403: "A web page of another origin sent it, or the operator has not allowed it",
    404: "There is no such model, or stored response",
    408: "The body came too slowly",
    413: "The body is too large",
    429: "The queue is full",
    500: "The engine failed on this request",
    503: "The engine cannot serve",
}


def errors(*statuses: int, error: str = "Error") -> dict[int | str, dict[str, Any]]:
    return {status: {"description": _ERRORS[status], **_json(error)} for status in statuses}


def takes(model: type[Model], *, streams: bool = False, error: str = "Error") -> dict[str, Any]:
    """The keywords of a route that reads a `model`."""
    responses = errors(*_ERRORS, error=error)
    if streams:
        responses[200] = {"content": {"text/event-stream": {}}}
    body = {"required": True, **_json(model.__name__)}
    return {"responses": responses, "openapi_extra": {"requestBody": body}}


def describe(app: FastAPI, *, needs_key: bool) -> dict[str, Any]:
    description = app.openapi()
    _, schemas = models_json_schema(
        [(model, "validation") for model in _REQUESTS], ref_template=_REFERENCE
    )
    components = description.setdefault("components", {})
    error = _object({"error": _object(_ERROR)})
    components.setdefault("schemas", {}).update(schemas["$defs"], Error=error)
    anthropic = {"type": _TEXT, "error": _object({"type": _TEXT, "message": _TEXT})}
    components["schemas"]["AnthropicError"] = _object(anthropic)
    if needs_key:
        components["securitySchemes"] = {
            "key": {"type": "http", "scheme": "bearer"},
            "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
        for methods in description["paths"].values():
            for operation in methods.values():
                if "401" in operation["responses"]:
                    operation["security"] = [{"key": []}, {"header": []}]
    return description


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "required": list(properties), "properties": properties}


def _json(name: str) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": {"$ref": _REFERENCE.format(model=name)}}}}
