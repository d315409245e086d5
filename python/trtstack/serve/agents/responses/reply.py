"""The reply of /v1/responses."""

import itertools
import secrets
import time
from collections.abc import Iterator

import pydantic_core

from trtstack.conversation import Kind, ToolCall
from trtstack.conversation.messages import json_object
from trtstack.frontend.choices import Piece, Usage
from trtstack.serve.agents.reply import Block, BlockReply, Events
from trtstack.serve.agents.responses import translation
from trtstack.serve.agents.responses.protocol import CustomTool, ResponsesRequest
from trtstack.serve.agents.responses.store import ResponseStore, Stored
from trtstack.serve.errors import ApiError
from trtstack.serve.models import ServedModel
from trtstack.serve.openai.protocol import JsonObject
from trtstack.serve.transport.encoded import Encoded, in_parts, to_json

# What a response repeats of its request, and what it says where the request is silent.
_ECHOED: JsonObject = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
# For each type of item: its id's prefix, its events' name, and the field that its text fills.
_ITEMS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesReply(BlockReply):
    def __init__(
        self,
        store: ResponseStore,
        credential: bytes | None,
        model: ServedModel,
        request: ResponsesRequest,
    ) -> None:
        items = translation.all_items(store, credential, request)
        chat = translation.to_chat(request, items)
        super().__init__(credential, model, chat, request.max_output_tokens)
        self._store, self._credential = store, credential
        # Kept as JSON, which takes no more memory than the request is counted for.
        is_stored = request.store is not False and store.max_size > 0
        self._input = pydantic_core.to_json(items, exclude_none=True) if is_stored else None
        given = request.model_dump(include=set(_ECHOED), by_alias=True, exclude_none=True)
        echoed = {name: to_json(value) for name, value in (_ECHOED | given).items()}
        self._echoed_bytes = sum(map(len, echoed.values())) + len(self._input or b"")
        self._calls = {each.name: _call_item(each) for each in translation.offered_tools(request)}
        self._output: list[JsonObject] = []
        self._numbers = itertools.count()
        self._name: JsonObject = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
        }
        self._settings: JsonObject = {
            **{name: Encoded([text]) for name, text in echoed.items()},
            "temperature": self.prompts[0].params.temperature,
            "top_p": self.prompts[0].params.top_p,
            "store": is_stored,
        }

    def _framed(self, event: JsonObject) -> Iterator[bytes]:
        return super()._framed({**event, "sequence_number": next(self._numbers)})

    def _response(self, status: str, **fields: object) -> JsonObject:
        unknown = dict.fromkeys(("usage", "error", "incomplete_details"))
        return {**self._name, "status": status, "output": [], **unknown, **fields, **self._settings}

    def _opening(self, usage: Usage) -> Events:
        yield _event("created", self._response("in_progress"))
        yield self._sign_of_life()

    def _begun(self, block: Block) -> Events:
        item: JsonObject
        if block.call is not None:
            item = self._calls[block.call.name] | {"call_id": f"call_{block.call.id}"}
        elif block.kind is Kind.REASONING:
            item = {"type": "reasoning", "summary": [], "content": []}
        else:
            item = {"type": "message", "role": "assistant", "content": []}
        item |= {"id": f"{_ITEMS[item['type']][0]}_{secrets.token_hex(16)}"}
        item["status"] = "in_progress"
        self._output.append(item)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.call is None:
            yield self._of_item(block, "content_part.added", part=_content_part(block.kind, ""))

    def _grown(self, block: Block, text: str) -> Events:
        _, name, _ = _ITEMS[self._output[-1]["type"]]
        delta = text if block.call is None else self._input_of(block.call)
        yield self._of_item(block, f"{name}.delta", delta=delta)

    def _ended(self, block: Block, *, cut: bool) -> Events:
        item = self._output[-1] | {"status": "incomplete" if cut else "completed"}
        _, name, field = _ITEMS[item["type"]]
        text = block.text if block.call is None else self._input_of(block.call)
        yield self._of_item(block, f"{name}.done", **{field: text})
        if block.call is None:
            item["content"] = [part := _content_part(block.kind, text)]
            yield self._of_item(block, "content_part.done", part=part)
        else:
            item[field] = text
        self._output[-1] = item
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _sign_of_life(self) -> JsonObject:
        return _event("in_progress", self._response("in_progress"))

    def _failed(self, error: ApiError) -> JsonObject:
        code = "invalid_prompt" if error.status == 400 else "server_error"
        cause = {"code": code, "message": str(error)}
        return _event("failed", self._response("failed", error=cause))

    def _whole(self, last: Piece, usage: Usage) -> JsonObject:
        is_cut = last.finish_reason == "length"
        whole = self._response(
            "incomplete" if is_cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            output=Encoded([output := to_json(self._output)]),
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(usage)},
                "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            },
        )
        if self._input is not None:  # before the client hears of the end, and goes on from it
            items = b",".join(filter(None, [self._input[1:-1], output[1:-1]]))
            entry = Stored(b"".join(in_parts(whole)), b'{"items":[%b]}' % items)
            self._store.put(self._credential, whole["id"], entry)
        return whole

    def _closing(self, whole: JsonObject) -> Events:
        yield _event(whole["status"], whole)

    def _of_item(self, block: Block, name: str, **fields: object) -> JsonObject:
        place: JsonObject = {"item_id": self._output[-1]["id"], "output_index": block.index}
        if block.call is None:
            place["content_index"] = 0
        if name.startswith("output_text"):
            place["logprobs"] = []
        return {"type": f"response.{name}", **place, **fields}

    def _input_of(self, call: ToolCall) -> str:
        """A custom tool gets its one argument, or else all that the model wrote."""
        if self._calls[call.name]["type"] == "custom_tool_call":
            text = (json_object(call.arguments) or {}).get(translation.CUSTOM_INPUT)
            if isinstance(text, str):
                return text
        return call.arguments


def _event(name: str, response: JsonObject) -> JsonObject:
    return {"type": f"response.{name}", "response": Encoded(in_parts(response))}


def _call_item(offered: translation.Offered) -> JsonObject:
    kind = "custom_tool_call" if isinstance(offered.tool, CustomTool) else "function_call"
    item = {"type": kind, "name": offered.tool.name, _ITEMS[kind][2]: ""}
    return item | ({"namespace": offered.namespace.name} if offered.namespace else {})


def _content_part(kind: Kind, text: str) -> JsonObject:
    if kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
