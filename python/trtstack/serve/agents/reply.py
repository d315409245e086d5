"""An answer as a run of blocks, each of reasoning, text or one call, whole or as named events."""

import abc
import collections
import dataclasses
import itertools
import time
from collections.abc import Iterable, Iterator

from trtstack.conversation import Kind, Part, ToolCall
from trtstack.frontend.choices import Choices, Piece, Usage
from trtstack.frontend.failures import Failure
from trtstack.serve import credentials
from trtstack.serve.body import validate
from trtstack.serve.errors import ApiError
from trtstack.serve.models import ServedModel
from trtstack.serve.openai import tokenization
from trtstack.serve.openai.chat import ChatReply
from trtstack.serve.openai.chat_protocol import ChatRequest, TokenizeRequest
from trtstack.serve.openai.preparation import require_tokenizer
from trtstack.serve.openai.protocol import JsonObject
from trtstack.serve.reply import Reply
from trtstack.serve.transport.encoded import in_parts
from trtstack.serve.transport.writer import EVENTS, JSON, Writer

Events = Iterable[JsonObject]  # each has a "type", and fields that may be `Encoded`

_LONGEST_SILENCE = 10  # seconds, of a stream whose tokens show nothing yet
_TOKEN_BYTES = 32  # what wording a token is like in cost, since reasoning is tokenized again


@dataclasses.dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall | None
    texts: list[str] = dataclasses.field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


def count_tokens(model: ServedModel, chat: JsonObject) -> JsonObject:
    """The reply of both protocols' routes for counting."""
    return {"input_tokens": tokenization.tokenize(model, validate(chat, TokenizeRequest))["count"]}


class BlockReply(Reply):
    """A subclass words the events. They run in order, one thread at a time.

    A call comes only once it is whole: agents run what they get, and no event takes one back.
    """

    def __init__(
        self,
        credential: bytes | None,
        model: ServedModel,
        chat: JsonObject,
        max_tokens: int | None,
        hidden: Kind | None = None,
    ) -> None:
        """`chat` is the body of a chat completion. Blocks of the `hidden` kind are left out."""
        request = validate(chat, ChatRequest)
        request.cache_salt = credentials.cache_salt(credential, request.cache_salt)
        [prompt] = ChatReply(model, request).prompts
        # Agents ask for what their usual model allows. They get what the context has room for.
        self._fills_context = max_tokens is None or max_tokens > prompt.request.max_tokens
        if max_tokens is not None and not self._fills_context:
            prompt.request.max_tokens = max_tokens
        if prompt.text is not None:
            text = dataclasses.replace(prompt.text, partial_calls=False)
            prompt = dataclasses.replace(prompt, text=text)
        self.prompts = [prompt]
        self._blocks: list[Block] = []
        self._echoed_bytes = 0  # of the request, in the first and the last event
        self._tokenizer = require_tokenizer(model.llm)
        self._streamed = bool(request.stream)
        self._hidden = hidden
        self._spoke_at = time.monotonic()

    @abc.abstractmethod
    def _opening(self, usage: Usage) -> Events: ...
    @abc.abstractmethod
    def _begun(self, block: Block) -> Events: ...
    @abc.abstractmethod
    def _grown(self, block: Block, text: str) -> Events: ...
    @abc.abstractmethod
    def _ended(self, block: Block, *, cut: bool) -> Events: ...
    @abc.abstractmethod
    def _sign_of_life(self) -> JsonObject: ...
    @abc.abstractmethod
    def _failed(self, error: ApiError) -> JsonObject: ...
    @abc.abstractmethod
    def _whole(self, last: Piece, usage: Usage) -> JsonObject:
        """The body of a reply that is not streamed. It is made once, for a stream too."""

    @abc.abstractmethod
    def _closing(self, whole: JsonObject) -> Events: ...

    def _framed(self, event: JsonObject) -> Iterator[bytes]:
        yield b"event: %b\ndata: " % event["type"].encode()
        yield from in_parts(event)
        yield b"\n\n"

    def _reasoning_tokens(self, usage: Usage) -> int:
        """Counted from the text, since one token may end the reasoning and begin the answer."""
        text = "".join(block.text for block in self._blocks if block.kind is Kind.REASONING)
        count = len(self._tokenizer.encode(text, add_special_tokens=False)) if text else 0
        return min(count, usage.generated_tokens)

    async def write(self, choices: Choices, writer: Writer) -> None:
        # Before the status line, so that a refusal gets its own status.
        piece = (await choices.read(to_the_end=not self._streamed))[0]
        while True:
            usage, first, last = choices.usage(), not writer.started, choices.finished
            # The end of a block, or of the reply, repeats all of its text.
            may_end = last or any(part.kind is not self._open_kind for part in piece.parts)
            size = _TOKEN_BYTES * (usage.generated_tokens if may_end else len(piece.token_ids))
            size += self._echoed_bytes if first or last else 0
            if not self._streamed:
                return await writer.write(JSON, self._body(piece, usage), size, last=True)
            await writer.write(EVENTS, self._stream(piece, usage, first, last), size, last=last)
            if last:
                return
            try:
                piece = (await choices.read())[0]
            except (ApiError, Failure) as error:
                event = self._framed(self._failed(ApiError.of(error)))
                await writer.write(EVENTS, event, self._echoed_bytes, last=True)
                raise

    @property
    def _open_kind(self) -> Kind | None:
        return self._blocks[-1].kind if self._blocks else None

    def _body(self, piece: Piece, usage: Usage) -> Iterator[bytes]:
        collections.deque(self._read(piece), maxlen=0)
        yield from in_parts(self._whole(piece, usage))

    def _stream(self, piece: Piece, usage: Usage, first: bool, last: bool) -> Iterator[bytes]:
        now = time.monotonic()
        for event in itertools.chain(self._opening(usage) if first else (), self._read(piece)):
            self._spoke_at = now
            yield from self._framed(event)
        if last:
            for event in self._closing(self._whole(piece, usage)):
                yield from self._framed(event)
        elif now - self._spoke_at > _LONGEST_SILENCE:
            self._spoke_at = now
            yield from self._framed(self._sign_of_life())

    def _read(self, piece: Piece) -> Iterator[JsonObject]:
        for kind, call, text in _runs(piece.parts or [Part(Kind.TEXT, "".join(piece.texts))]):
            if kind is self._hidden:
                continue
            if call is not None or kind is not self._open_kind:
                if self._blocks:
                    yield from self._ended(self._blocks[-1], cut=False)
                self._blocks.append(Block(len(self._blocks), kind, call))
                yield from self._begun(self._blocks[-1])
            self._blocks[-1].texts.append(text)
            yield from self._grown(self._blocks[-1], text)
        if piece.finish_reason is not None and self._blocks:
            yield from self._ended(self._blocks[-1], cut=piece.finish_reason == "length")


def _runs(parts: list[Part]) -> Iterator[tuple[Kind, ToolCall | None, str]]:
    """Each call with its arguments, and the reasoning and text around them."""
    shown = (part for part in parts if part.kind in (Kind.REASONING, Kind.TEXT, Kind.CALL))
    for key, run in itertools.groupby(shown, lambda part: part.call or part.kind):
        if isinstance(key, ToolCall):
            yield Kind.CALL, key, key.arguments
        elif text := "".join(part.text for part in run):
            yield key, None, text
