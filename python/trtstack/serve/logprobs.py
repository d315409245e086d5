"""Log-probabilities in the two shapes that OpenAI gives them."""

from collections.abc import Iterable, Sequence
from typing import Any

from trtstack.executor import ScoredToken
from trtstack.text import Tokenizer

_FLOOR = -9999.0  # JSON has no -inf


def chat_logprobs(tokenizer: Tokenizer, scored_tokens: Iterable[ScoredToken]) -> dict[str, Any]:
    def entry(token_id: int, log_prob: float) -> dict[str, Any]:
        data = tokenizer.token_bytes(token_id)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": _finite(log_prob), "bytes": list(data)}

    content = [
        entry(token_id, log_prob) | {"top_logprobs": [entry(*pair) for pair in top]}
        for token_id, log_prob, top in scored_tokens
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(
    tokenizer: Tokenizer | None, tokens: Sequence[ScoredToken | int], offsets: list[int]
) -> dict[str, Any]:
    """A bare id is a prompt's first token, which nothing predicts."""

    def alternatives(scored: ScoredToken) -> dict[str, float]:
        pairs = [*scored.top, (scored.token_id, scored.log_prob)]
        return {token_name(tokenizer, token): _finite(value) for token, value in pairs}

    return {
        "tokens": [token_name(tokenizer, t if isinstance(t, int) else t.token_id) for t in tokens],
        "token_logprobs": [None if isinstance(t, int) else _finite(t.log_prob) for t in tokens],
        "top_logprobs": [None if isinstance(t, int) else alternatives(t) for t in tokens],
        "text_offset": offsets,
    }


def token_name(tokenizer: Tokenizer | None, token_id: int) -> str:
    """Its text, or else a spelling that tells it from the other tokens with none."""
    data = tokenizer.token_bytes(token_id) if tokenizer else b""
    try:
        return data.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(log_prob: float) -> float:
    return log_prob if log_prob > _FLOOR else _FLOOR  # NaN too
