"""The reply of /v1/messages."""

import secrets

from trtstack.conversation import Kind
from trtstack.conversation.messages import json_object
from trtstack.frontend.choices import Piece, Usage
from trtstack.serve.agents.messages.protocol import MessagesRequest
from trtstack.serve.agents.messages.translation import signature, to_chat
from trtstack.serve.agents.reply import Block, BlockReply, Events
from trtstack.serve.errors import ApiError
from trtstack.serve.models import ServedModel
from trtstack.serve.openai.protocol import JsonObject


class MessagesReply(BlockReply):
    def __init__(
        self, credential: bytes | None, model: ServedModel, request: MessagesRequest
    ) -> None:
        chat = to_chat(request)
        if request.stop_sequences:
            chat["stop"] = request.stop_sequences
        # Clients that ask for no thinking take the first block for the answer.
        hidden = None if request.thinks else Kind.REASONING
        super().__init__(credential, model, chat, request.max_tokens, hidden)
        if request.thinks and request.thinking and request.thinking.budget_tokens is not None:
            self._check_budget(request.thinking.budget_tokens)
        self._omits_thinking = bool(request.thinking and request.thinking.display == "omitted")
        self._content: list[JsonObject] = []
        self._head: JsonObject = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
        }

    def _check_budget(self, budget: int) -> None:
        """Nothing ends reasoning early. Claude Code's budget, max_tokens - 1, does not need it."""
        [prompt] = self.prompts
        turn = prompt.text.turn if prompt.text else None
        may_reason = turn is not None and turn.reasoning in ("not begun", "open")
        if may_reason and budget < prompt.request.max_tokens - 1:
            raise ApiError(
                "a thinking.budget_tokens below max_tokens - 1 is not supported, since only "
                'max_tokens ends reasoning: raise it, or give thinking {"type": "adaptive"}',
                param="thinking.budget_tokens",
                code="unsupported_parameter",
            )

    def _opening(self, usage: Usage) -> Events:
        unknown: JsonObject = {"content": [], "stop_reason": None, "stop_sequence": None}
        counts = _counts(usage._replace(generated_tokens=0))
        yield {"type": "message_start", "message": {**self._head, **unknown, "usage": counts}}

    def _begun(self, block: Block) -> Events:
        empty: JsonObject = {"type": "text", "text": ""}
        if block.call is not None:
            call = block.call
            empty = {"type": "tool_use", "id": f"toolu_{call.id}", "name": call.name, "input": {}}
        elif block.kind is Kind.REASONING:
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        self._content.append(empty.copy())
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _grown(self, block: Block, text: str) -> Events:
        if block.kind is Kind.TEXT:
            yield _delta(block, type="text_delta", text=text)
        elif block.kind is Kind.REASONING and not self._omits_thinking:
            yield _delta(block, type="thinking_delta", thinking=text)
        elif block.call is not None and (arguments := json_object(text)) is not None:
            self._content[-1]["input"] = arguments  # of a call that was cut, it stays empty
            yield _delta(block, type="input_json_delta", partial_json=text)

    def _ended(self, block: Block, *, cut: bool) -> Events:
        content = self._content[-1]
        if block.kind is Kind.TEXT:
            content["text"] = block.text
        elif block.kind is Kind.REASONING:
            shown, omitted = ("", block.text) if self._omits_thinking else (block.text, "")
            content |= {"thinking": shown, "signature": signature(omitted)}
            yield _delta(block, type="signature_delta", signature=content["signature"])
        yield {"type": "content_block_stop", "index": block.index}

    def _sign_of_life(self) -> JsonObject:
        return {"type": "ping"}

    def _failed(self, error: ApiError) -> JsonObject:
        return error.to_anthropic()

    def _whole(self, last: Piece, usage: Usage) -> JsonObject:
        stop = last.stop_reason if isinstance(last.stop_reason, str) else None
        if last.finish_reason == "length":
            reason = "model_context_window_exceeded" if self._fills_context else "max_tokens"
        elif any(block.call for block in self._blocks):
            reason, stop = "tool_use", None
        else:
            reason = "end_turn" if stop is None else "stop_sequence"
        details = {"thinking_tokens": self._reasoning_tokens(usage)}
        return self._head | {
            "content": self._content,
            "stop_reason": reason,
            "stop_sequence": stop,
            "usage": _counts(usage) | {"output_tokens_details": details},
        }

    def _closing(self, whole: JsonObject) -> Events:
        delta = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": whole["usage"]}
        yield {"type": "message_stop"}


def _delta(block: Block, **delta: str) -> JsonObject:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _counts(usage: Usage) -> JsonObject:
    """Anthropic's three counts of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.generated_tokens,
    }
