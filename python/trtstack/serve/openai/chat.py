"""/v1/chat/completions."""

import dataclasses
from typing import Any

from trtstack.conversation import Kind, Part
from trtstack.frontend.choices import Choices, Piece
from trtstack.serve.errors import ApiError
from trtstack.serve.models import ServedModel
from trtstack.serve.openai import preparation
from trtstack.serve.openai.chat_protocol import ChatRequest
from trtstack.serve.openai.logprobs import chat_logprobs
from trtstack.serve.openai.reply import ChoicesReply


class ChatReply(ChoicesReply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model: ServedModel, request: ChatRequest) -> None:
        llm = model.llm
        if request.max_tokens == 0:
            raise ApiError("max_tokens must be at least 1", param="max_tokens")
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs: true", param="top_logprobs")
        self._tokenizer = preparation.require_tokenizer(llm)
        prompt = llm.chat_prompt(**request.conversation())
        if request.add_special_tokens:
            token_ids = self._tokenizer.with_special_tokens(prompt["prompt_token_ids"])
            prompt["prompt_token_ids"] = token_ids
        [prepared] = preparation.prepare(
            llm,
            request,
            [prompt],
            default_max_tokens=None,
            lora_request=model.lora_request,
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
        )
        if request.stream and prepared.text is not None:
            text = dataclasses.replace(prepared.text, partial_calls=True)
            prepared = dataclasses.replace(prepared, text=text)
        super().__init__(request, [prepared], model.name)
        self._shows_reasoning = request.include_reasoning is not False
        self._calls_begun = [0] * prepared.params.n  # by choice
        self._has_called: set[int] = set()

    def word(
        self, choices: Choices, index: int, piece: Piece, first: bool
    ) -> dict[str, Any] | None:
        message: dict[str, Any] = {"role": "assistant", "content": ""} if first else {}
        content = _joined(piece.parts, Kind.TEXT) if piece.parts else "".join(piece.texts)
        if self._shows_reasoning and (thought := _joined(piece.parts, Kind.REASONING)):
            message["reasoning_content"] = message["reasoning"] = thought  # clients know either
        if calls := self._calls(index, piece.parts):
            message["tool_calls"] = calls
            if first:
                message["content"] = None
        if index in self._has_called and piece.finish_reason == "stop":
            piece.finish_reason = "tool_calls"
        if content:
            message["content"] = content
        if not message and not self._is_due(piece):
            return None
        logprobs = chat_logprobs(self._tokenizer, piece.scored_tokens) if self._scored else None
        return {"delta" if self._streamed else "message": message, "logprobs": logprobs}

    def _calls(self, index: int, parts: list[Part]) -> list[dict[str, Any]]:
        heads: dict[int, dict[str, Any]] = {}
        arguments: dict[int, list[str]] = {}
        for part in parts:
            if call := part.call:
                self._calls_begun[index] += 1
            number = self._calls_begun[index] - 1
            if call:
                heads[number] = {"id": call.id, "type": "function", "function": {"name": call.name}}
            if call or part.kind is Kind.ARGUMENTS:
                arguments.setdefault(number, []).append((call or part).arguments)
            elif part.kind is Kind.CALL_END:
                self._has_called.add(index)
        calls = []
        for number, texts in arguments.items():
            fields = heads.get(number, {"function": {}})
            fields["function"]["arguments"] = "".join(texts)
            calls.append({"index": number, **fields} if self._streamed else fields)
        return calls


def _joined(parts: list[Part], kind: Kind) -> str:
    return "".join([part.text for part in parts if part.kind is kind])
