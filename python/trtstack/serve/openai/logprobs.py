"""Log-probabilities in the two shapes that OpenAI gives them.

A reply may hold millions, so they go from packed arrays to JSON, a block of tokens at a time.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from trtstack.executor import ScoredTokens
from trtstack.serve.transport.encoded import Encoded, array_in_parts, to_json
from trtstack.text import Tokenizer
from trtstack.text.token_places import Place

_FLOOR = -9999.0  # JSON has no -inf
_BLOCK_TOKENS = 128
_CACHED_SPELLINGS = 1 << 16


def chat_logprobs(tokenizer: Tokenizer, scored: ScoredTokens) -> Encoded:
    opening = functools.partial(_chat_opening, tokenizer)

    def entry(token_ids: Sequence[int], numbers: list[bytes]) -> bytes:
        own, *top = map(operator.add, map(opening, token_ids), numbers)
        return b'%b,"top_logprobs":[%b]}' % (own, b"},".join(top) + b"}" if top else b"")

    content = array_in_parts([b] for b in _in_blocks(itertools.starmap(entry, _rows(scored))))
    return Encoded(itertools.chain([b'{"content":'], content, [b',"refusal":null}']))


class Columns(NamedTuple):
    """A stretch of a completion's `logprobs`. Each field yields blocks of its array's items."""

    tokens: Iterable[bytes]
    token_logprobs: Iterable[bytes]
    top_logprobs: Iterable[bytes]
    text_offset: Iterable[bytes]


def completion_logprobs(stretches: Sequence[Columns]) -> Encoded:
    def parts() -> Iterator[bytes]:
        for index, name in enumerate(Columns._fields):
            yield b'%b"%b":' % (b"," if index else b"{", name.encode())
            yield from array_in_parts([block] for stretch in stretches for block in stretch[index])
        yield b"}"

    return Encoded(parts())


def scored_columns(
    tokenizer: Tokenizer | None, scored: ScoredTokens, places: Sequence[Place]
) -> Columns:
    """It is worded as it is read, so it can be read only once."""
    name_of = functools.partial(_quoted_name, tokenizer)

    def names() -> Iterator[bytes]:
        for token_id, place in zip(scored.token_ids[:: scored.width], places, strict=True):
            yield name_of(token_id) if place.text is None else to_json(place.text)

    def top(own_name: bytes, row: tuple[Sequence[int], list[bytes]]) -> bytes:
        (own_id, *token_ids), (own_number, *numbers) = row
        by_name = {}
        for token_id, number in zip(token_ids, numbers, strict=True):
            if token_id == own_id:
                name = own_name
            elif (name := name_of(token_id)) == own_name or name in by_name:
                name = _quoted_name(None, token_id)  # another token here reads the same
            by_name[name] = number
        by_name[own_name] = own_number
        return b"{%b}" % b",".join(map(b":".join, by_name.items()))

    return Columns(
        _in_blocks(names()),
        _in_blocks(_numbers([value])[0] for value in scored.log_probs[:: scored.width]),
        _in_blocks(map(top, names(), _rows(scored))),
        _in_blocks(b"%d" % place.offset for place in places),
    )


def unscored_columns(tokenizer: Tokenizer | None, token_id: int, place: Place) -> Columns:
    """For a prompt's first token, which nothing predicts."""
    name = token_name(tokenizer, token_id) if place.text is None else place.text
    return Columns([to_json(name)], [b"null"], [b"null"], [b"%d" % place.offset])


def token_name(tokenizer: Tokenizer | None, token_id: int) -> str:
    """Its text, or else a spelling that tells it from the other tokens with none."""
    data = tokenizer.token_bytes(token_id) if tokenizer else b""
    try:
        return data.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


@functools.lru_cache(_CACHED_SPELLINGS)
def _quoted_name(tokenizer: Tokenizer | None, token_id: int) -> bytes:
    return to_json(token_name(tokenizer, token_id))


@functools.lru_cache(_CACHED_SPELLINGS)
def _chat_opening(tokenizer: Tokenizer, token_id: int) -> bytes:
    data = tokenizer.token_bytes(token_id)
    text = data.decode(errors="replace")
    return b'{"token":%b,"bytes":%b,"logprob":' % (to_json(text), to_json(list(data)))


def _rows(scored: ScoredTokens) -> Iterator[tuple[Sequence[int], list[bytes]]]:
    """For each token, its id and its alternatives', and their log-probabilities as JSON."""
    for start in range(0, len(scored.token_ids), scored.width):
        row = slice(start, start + scored.width)
        yield scored.token_ids[row], _numbers(scored.log_probs[row].tolist())


def _in_blocks(items: Iterator[bytes]) -> Iterator[bytes]:
    while block := b",".join(itertools.islice(items, _BLOCK_TOKENS)):
        yield block


def _numbers(log_probs: list[float]) -> list[bytes]:
    if not sum(log_probs) > _FLOOR:  # NaN too
        log_probs = [value if value > _FLOOR else _FLOOR for value in log_probs]
    return to_json(log_probs)[1:-1].split(b",")
