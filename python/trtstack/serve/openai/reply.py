"""Writes the choices to its client, whole or as server-sent events."""

import abc
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from trtstack.executor import KvTransfer
from trtstack.frontend.choices import Choices, Piece
from trtstack.frontend.failures import Failure
from trtstack.llm import PreparedRequest
from trtstack.serve.errors import ApiError
from trtstack.serve.openai.protocol import GenerationRequest, StreamOptions
from trtstack.serve.reply import Reply
from trtstack.serve.transport.encoded import Encoded, array_in_parts, in_parts, to_json
from trtstack.serve.transport.writer import EVENTS, JSON, Writer

_DONE = b"data: [DONE]\n\n"
# The router hands this to the decode worker, which finds the KV by its hash.
_FOR_THE_DECODE_WORKER = {"do_remote_prefill": True, "do_remote_decode": False}
# About what a token, and each of its log-probabilities, adds to a reply.
_TOKEN_BYTES, _SCORE_BYTES = 8, 64


class ChoicesReply(Reply):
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
        self._shows_prompt = request.echo or request.return_token_ids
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
    def word(
        self, choices: Choices, index: int, piece: Piece, first: bool
    ) -> dict[str, Any] | None:
        """The route's own fields of a choice, or None while there is nothing to show.

        A reply that is not streamed has one piece for each choice. A field may be `Encoded`.
        """

    def usage(self, choices: Choices) -> dict[str, Any]:
        prompt, cached, generated = choices.usage()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    async def write(self, choices: Choices, writer: Writer) -> None:
        # Before the status line, so that a refusal gets its own status.
        pieces = await choices.read(to_the_end=not self._streamed)
        if not self._streamed:
            worded = Encoded(array_in_parts(map(in_parts, self._choices(choices, pieces))))
            whole = in_parts({**self._head, "choices": worded, "usage": self.usage(choices)})
            await writer.write(JSON, whole, self._size(choices, pieces), last=True)
            return
        opening = b'data: %b,"choices":[' % to_json(self._head)[:-1]
        while True:
            last = choices.finished
            events = self._events(choices, pieces, opening, self._closing(choices), last)
            await writer.write(EVENTS, events, self._size(choices, pieces), last=last)
            if last:
                return
            try:
                pieces = await choices.read()
            except (ApiError, Failure) as error:
                event = b"data: %b\n\n" % to_json(ApiError.of(error).to_json())
                await writer.write(EVENTS, iter([event, _DONE]), 0, last=True)
                raise

    def _events(
        self, choices: Choices, pieces: dict[int, Piece], opening: bytes, closing: bytes, last: bool
    ) -> Iterator[bytes]:
        for choice in self._choices(choices, pieces):
            yield opening
            yield from in_parts(choice)
            yield closing
        if last:
            if self._stream_options.include_usage:
                yield opening + self._closing_with_usage(choices)
            yield _DONE

    def _closing(self, choices: Choices) -> bytes:
        if self._stream_options.continuous_usage_stats:
            return self._closing_with_usage(choices)
        return b'],"usage":null}\n\n' if self._stream_options.include_usage else b"]}\n\n"

    def _closing_with_usage(self, choices: Choices) -> bytes:
        return b'],"usage":%b}\n\n' % to_json(self.usage(choices))

    def _size(self, choices: Choices, pieces: dict[int, Piece]) -> int:
        tokens = sum(len(piece.token_ids) for piece in pieces.values())
        if self._shows_prompt:
            firsts = pieces.keys() - self._started
            tokens += sum(len(self.prompts[index // choices.n].token_ids) for index in firsts)
        alternatives = self.prompts[0].params.logprobs
        scores = 0 if alternatives is None else 1 + alternatives
        return tokens * (_TOKEN_BYTES + scores * _SCORE_BYTES)

    def _choices(self, choices: Choices, pieces: dict[int, Piece]) -> Iterator[dict[str, Any]]:
        """One at a time, so that each is freed before the next is worded."""
        for index in sorted(pieces):
            if choice := self._choice(choices, index, pieces.pop(index)):
                yield choice

    def _choice(self, choices: Choices, index: int, piece: Piece) -> dict[str, Any] | None:
        first = index not in self._started
        self._started.add(index)
        fields = self.word(choices, index, piece, first)
        if fields is None:
            return None
        choice = {"index": index, "finish_reason": piece.finish_reason, **fields}
        if piece.finish_reason is not None:
            choice["stop_reason"] = piece.stop_reason
        if self._return_token_ids:
            choice["token_ids"] = piece.token_ids
            if first:
                choice["prompt_token_ids"] = self.prompts[index // choices.n].token_ids
        return choice

    def _is_due(self, piece: Piece) -> bool:
        """Whether a piece makes a chunk even though it has no text."""
        return bool(piece.finish_reason or piece.scored_tokens or self._return_token_ids)
