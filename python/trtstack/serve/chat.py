"""/v1/chat/completions."""

import dataclasses
import secrets
import string
from typing import Any

from trtstack.llm import LLM, PreparedRequest, StructuredOutputsParams
from trtstack.serve import preparation, reasoning
from trtstack.serve.chat_protocol import ChatRequest
from trtstack.serve.conversation import ChatFormat
from trtstack.serve.errors import ApiError
from trtstack.serve.logprobs import chat_logprobs
from trtstack.serve.reply import Reply
from trtstack.serve.run import Piece, Run
from trtstack.serve.tool_calls import CallDelta, ToolCallParser
from trtstack.serve.tool_choice import ToolUse

_CALL_ID_LENGTH = 9  # Mistral's templates accept nothing but nine letters and digits


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self, llm: LLM, model_name: str, chat_format: ChatFormat, request: ChatRequest
    ) -> None:
        if request.max_tokens == 0:
            raise ApiError("max_tokens must be at least 1", param="max_tokens")
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs: true", param="top_logprobs")
        self._tokenizer = preparation.require_tokenizer(llm)
        self._tools = ToolUse.of(request, chat_format)
        constraint = preparation.structured_outputs(request)
        if self._tools is not None:
            constraint = self._tools.constrain(constraint, self._tokenizer)

        text = chat_format.render(request.messages, request, has_grammar=constraint is not None)
        self._opened = chat_format.reasons and reasoning.is_opened_by(text)
        self._reasons = chat_format.reasons and constraint is None
        if self._opened and constraint is not None:  # a grammar binds from the first token on
            text += f"\n{reasoning.CLOSE}\n\n"
        prepared = self._prepare(llm, request, text, constraint)
        super().__init__(request, [prepared], model_name)

        self._reasoning_parsers: dict[int, reasoning.ReasoningParser] = {}
        self._call_parsers: dict[int, ToolCallParser] = {}

    def word(self, run: Run, index: int, piece: Piece, first: bool) -> dict[str, Any] | None:
        if first:
            self._start_parsers(index)
        message: dict[str, Any] = {"role": "assistant", "content": ""} if first else {}
        content, last = "".join(piece.texts), piece.finish_reason is not None
        if self._reasons:
            thought, content = self._reasoning_parsers[index].push(content, last=last)
            if thought:  # clients know it by either name
                message["reasoning_content"] = message["reasoning"] = thought
        if self._tools is not None:
            parser = self._call_parsers[index]
            content, deltas = parser.push(content, last=last)
            if calls := [self._call(d) for d in deltas if self._tools.several or d.index == 0]:
                message["tool_calls"] = calls
                if first:
                    message["content"] = None
            if parser.count and piece.finish_reason == "stop":
                piece.finish_reason = "tool_calls"
        if content:
            message["content"] = content
        if not message and not self._is_due(piece):
            return None
        logprobs = chat_logprobs(self._tokenizer, piece.scored_tokens) if self._scored else None
        return {"delta" if self._streamed else "message": message, "logprobs": logprobs}

    def _prepare(
        self, llm: LLM, request: ChatRequest, text: str, constraint: StructuredOutputsParams | None
    ) -> PreparedRequest:
        add_special_tokens = bool(request.add_special_tokens)
        [prepared] = preparation.prepare(
            llm,
            request,
            [(text, preparation.encode(llm, text, add_special_tokens=add_special_tokens))],
            default_max_tokens=None,
            structured_outputs=constraint,
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
        )
        # The parsers must see their markers, even where these are special tokens.
        markers = [reasoning.OPEN, reasoning.CLOSE] if self._reasons else []
        markers += self._tools.convention.markers if self._tools else []
        if not markers or prepared.text is None:
            return prepared
        options = dataclasses.replace(prepared.text, kept_special_tokens=markers)
        return dataclasses.replace(prepared, text=options)

    def _start_parsers(self, index: int) -> None:
        if self._reasons:
            self._reasoning_parsers[index] = reasoning.ReasoningParser(opened=self._opened)
        if self._tools is not None:
            self._call_parsers[index] = ToolCallParser(
                self._tools.convention, self._tools.functions
            )

    def _call(self, delta: CallDelta) -> dict[str, Any]:
        function = {"arguments": delta.arguments}
        call: dict[str, Any] = {"index": delta.index} if self._streamed else {}
        if delta.name is not None:
            function["name"] = delta.name
            call |= {"id": _new_call_id(), "type": "function"}
        return call | {"function": function}


def _new_call_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(_CALL_ID_LENGTH))
