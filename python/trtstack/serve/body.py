"""From the bytes of a request to a checked model."""

import asyncio
import codecs
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import pydantic
import pydantic_core
from starlette.requests import ClientDisconnect, Request

from trtstack.serve.errors import ApiError
from trtstack.serve.openai.protocol import NOT_SUPPORTED, Model
from trtstack.serve.settings import MAX_BODY_SECONDS, MAX_NESTING, MAX_STRUCTURES

M = TypeVar("M", bound=Model)


async def read_body(request: Request, limit: int, admit: Callable[[int], None]) -> bytes:
    """`admit` is told of each size that the body grows to, and may refuse it."""
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk), limit)
                admit(len(body) + len(chunk))
                body += chunk
        return bytes(body)
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {MAX_BODY_SECONDS} s", status=408) from None
    except ClientDisconnect:
        raise ApiError("the client has gone", status=499) from None
    finally:
        body.clear()  # an error's traceback would keep it


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(f"the body is larger than the limit of {limit} bytes", status=413)


def parse_body(body: bytes, model: type[M], max_values: int) -> M:
    data = _parse_json(body.removeprefix(codecs.BOM_UTF8), max_values)
    if not isinstance(data, dict):
        raise ApiError("the body must be a JSON object")
    return validate(data, model)


def validate(data: dict[str, Any], model: type[M]) -> M:
    try:
        return model.model_validate(data)
    except pydantic.ValidationError as error:
        raise _explain(error, model, data) from None


def _parse_json(text: bytes, max_values: int) -> Any:
    """Refuses NaN, lone surrogates and deep nesting, so that no later step meets them."""
    _check_counts(text, max_values)
    too_deep = f"the body is nested more than {MAX_NESTING} levels deep"
    try:
        data = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise ApiError(too_deep) from None
        raise ApiError(f"the body is not valid JSON: {error}") from None
    level: list[Any] = [[data]]
    for _ in range(MAX_NESTING + 1):
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if type(item) in (dict, list)
        ]
        if not level:
            return data
    raise ApiError(too_deep)


def _check_counts(text: bytes, max_values: int) -> None:
    """The parser limits only depth, and holds the interpreter while it makes every value."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = unescaped.split(b'"', 2 * MAX_STRUCTURES + 2)
    outside_strings = b"".join(pieces[::2])
    strings = len(pieces) // 2
    if strings + outside_strings.count(b"[") + outside_strings.count(b"{") > MAX_STRUCTURES:
        raise ApiError(f"the body has more than {MAX_STRUCTURES} strings, keys, arrays and objects")
    if outside_strings.count(b",") >= max_values:
        raise ApiError(f"the body has more than {max_values} values")


def _explain(error: pydantic.ValidationError, model: type[Model], data: Any) -> ApiError:
    """A union gives an error for each alternative. The one that got furthest says the most."""
    problems = error.errors(include_url=False, include_context=False, include_input=False)
    problems = [each for each in problems if each["loc"][0] == problems[0]["loc"][0]]

    def progress(problem: pydantic_core.ErrorDetails) -> tuple[bool, int]:
        return not problem["type"].endswith("_type"), len(_path(problem["loc"], data))

    problem = max(problems, key=progress)
    path = _path(problem["loc"], data)
    if problem["type"] == "missing":
        path.append(problem["loc"][-1])
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:64]}" for key in path)[1:]
    if problem["type"] == "union_tag_invalid":
        kind = problem["msg"].partition("'")[2].rpartition("' found using")[0]
        message = f"{param}: the type {kind[:64]!r} is not supported"
        return ApiError(message, param=param, code="unsupported_parameter")
    field = model.model_fields.get(str(path[0]))
    if problem["type"] == "none_required" or (field and field.description == NOT_SUPPORTED):
        return ApiError(f"{param} is not supported", param=param, code="unsupported_parameter")
    return ApiError(f"{param}: {problem['msg']}", param=param)


def _path(location: Sequence[int | str], data: Any) -> list[int | str]:
    """Leaves out the names of a union's alternatives, which pydantic mixes in."""
    path = []
    for key in location:
        is_index = isinstance(data, list) and isinstance(key, int) and key < len(data)
        if is_index or (isinstance(data, dict) and key in data):
            path.append(key)
            data = data[key]
    return path
