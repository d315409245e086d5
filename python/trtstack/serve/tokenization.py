"""/tokenize and /detokenize, in vLLM's shapes."""

from typing import Any

from trtstack.llm import LLM
from trtstack.serve.chat_protocol import TokenizeRequest
from trtstack.serve.conversation import ChatFormat
from trtstack.serve.errors import ApiError
from trtstack.serve.logprobs import token_name
from trtstack.serve.preparation import encode, require_tokenizer
from trtstack.serve.protocol import DetokenizeRequest


def tokenize(llm: LLM, chat_format: ChatFormat, request: TokenizeRequest) -> dict[str, Any]:
    if request.messages is not None and request.prompt is None:
        text = chat_format.render(request.messages, request)
        tokens = encode(llm, text, add_special_tokens=bool(request.add_special_tokens))
    elif request.prompt is not None and request.messages is None:
        tokens = encode(
            llm, request.prompt, add_special_tokens=request.add_special_tokens is not False
        )
    else:
        raise ApiError("give either prompt or messages")
    names = [token_name(llm.tokenizer, t) for t in tokens] if request.return_token_strs else None
    return {
        "tokens": tokens,
        "count": len(tokens),
        "max_model_len": llm.limits.max_seq_len,
        "token_strs": names,
    }


def detokenize(llm: LLM, request: DetokenizeRequest) -> dict[str, Any]:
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
