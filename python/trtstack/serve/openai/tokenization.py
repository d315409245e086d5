"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from typing import Any

from trtstack.llm import LLM
from trtstack.serve.errors import ApiError
from trtstack.serve.models import ServedModel
from trtstack.serve.openai.chat_protocol import TokenizeRequest
from trtstack.serve.openai.logprobs import token_name
from trtstack.serve.openai.preparation import require_tokenizer
from trtstack.serve.openai.protocol import DetokenizeRequest

_LEAST_LIMIT = 1 << 17  # tokens


def describe(llm: LLM) -> dict[str, Any]:
    tokenizer = require_tokenizer(llm)
    return {**tokenizer.named_tokens, "chat_template": llm.chat_format.default_template}


def tokenize(model: ServedModel, request: TokenizeRequest) -> dict[str, Any]:
    llm = model.llm
    tokenizer = require_tokenizer(llm)
    limit = max(2 * llm.limits.max_seq_len, _LEAST_LIMIT)  # clients count a text in order to cut it
    if request.messages is not None and request.prompt is None:
        tokens = llm.chat_format.prompt(**request.conversation(), max_tokens=limit).token_ids
        if request.add_special_tokens:
            tokens = tokenizer.with_special_tokens(tokens)
    elif request.prompt is not None and request.messages is None:
        adds = request.add_special_tokens is not False
        tokens = tokenizer.encode(request.prompt, add_special_tokens=adds, max_tokens=limit)
    else:
        raise ApiError("give either prompt or messages")
    names = [token_name(llm.tokenizer, t) for t in tokens] if request.return_token_strs else None
    return {
        "tokens": tokens,
        "count": len(tokens),
        "max_model_len": llm.limits.max_seq_len,
        "token_strs": names,
    }


def detokenize(model: ServedModel, request: DetokenizeRequest) -> dict[str, Any]:
    llm = model.llm
    if len(request.tokens) > llm.limits.max_seq_len:
        raise ApiError(
            f"there are {len(request.tokens)} tokens, but the limit is {llm.limits.max_seq_len}",
            param="tokens",
        )
    if (largest := max(request.tokens, default=0)) >= llm.limits.vocab_size:
        raise ApiError(
            f"the token id {largest} is outside the vocabulary of {llm.limits.vocab_size} tokens",
            param="tokens",
        )
    return {"prompt": require_tokenizer(llm).decode(request.tokens)}
