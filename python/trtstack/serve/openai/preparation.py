"""What both generating routes do to turn a request into `LLM`'s terms."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from trtstack.conversation import schema_as_hint
from trtstack.executor import KvTransfer
from trtstack.frontend.workers import admit_size, stop_if_abandoned
from trtstack.llm import LLM, LoRARequest, PreparedRequest, SamplingParams, StructuredOutputsParams
from trtstack.serve import settings
from trtstack.serve.errors import ApiError
from trtstack.serve.openai.protocol import GenerationRequest, KvTransferParams, ResponseFormat
from trtstack.text import Tokenizer

_LEAST_TOP_P = 1e-9  # the likeliest token alone has more, in any vocabulary
_PIXELS_PER_BYTE = 32  # that are decoded or scaled in the time that a byte of text is tokenized
_SAME_NAMES = (
    *("n", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "bad_words"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "no_repeat_ngram_size"),
    *("stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
)


def require_tokenizer(llm: LLM) -> Tokenizer:
    if llm.tokenizer is None:
        raise ApiError("this engine has no tokenizer, so it serves token ids only")
    return llm.tokenizer


def encode(llm: LLM, text: str, *, add_special_tokens: bool) -> list[int]:
    stop_if_abandoned()
    return require_tokenizer(llm).encode(
        text, add_special_tokens=add_special_tokens, max_tokens=llm.limits.max_seq_len
    )


def asked_max_tokens(request: GenerationRequest) -> int | None:
    given = (request.max_tokens, request.max_completion_tokens, request.n_predict)
    return min((count for count in given if count is not None and count >= 0), default=None)


def _structured_outputs(request: GenerationRequest) -> StructuredOutputsParams | None:
    """The one constraint that the request names, under any of its spellings."""
    given: list[tuple[str, Any]] = [
        (name, getattr(request, f"guided_{name}"))
        for name in ("json", "regex", "choice", "grammar")
    ]
    given += [("json", request.json_schema), ("regex", request.regex)]
    given += [("grammar", text or None) for text in (request.grammar, request.ebnf)]
    if request.structured_outputs is not None:
        given += request.structured_outputs.model_dump(by_alias=True).items()
    if request.response_format is not None and request.response_format.type != "text":
        schema = _schema(request.response_format)
        given.append(("json_object", True) if schema is None else ("json", schema))
    given = [(name, value) for name, value in given if value is not None and value is not False]
    if len(given) > 1:
        raise ApiError(f"only one output format may be given, not {[name for name, _ in given]}")
    return StructuredOutputsParams(**dict(given)) if given else None


def _schema(wanted: ResponseFormat) -> dict[str, Any] | None:
    """None is any object."""
    named = wanted.json_schema if wanted.type == "json_schema" else None
    if named is not None and named.json_schema is not None:
        return schema_as_hint(named.json_schema) if named.strict is False else named.json_schema
    if wanted.type == "json_schema" and wanted.bare_schema is None:
        if named is None:
            raise ApiError("response_format needs a json_schema", param="response_format")
        if named.model_extra:
            message = "the schema belongs in response_format.json_schema.schema"
            raise ApiError(message, param="response_format")
    return wanted.bare_schema


def prepare(
    llm: LLM,
    request: GenerationRequest,
    prompts: Sequence[Mapping[str, Any]],
    *,
    default_max_tokens: int | None,
    lora_request: LoRARequest | None,
    **fields: Any,
) -> list[PreparedRequest]:
    """`prompts` have their ids. `fields` are those of SamplingParams that a route sets."""
    fields["structured_outputs"] = _structured_outputs(request)
    max_tokens = asked_max_tokens(request)
    for prompt in prompts:
        length = len(prompt["prompt_token_ids"])
        _check_length(length, max_tokens or request.min_tokens or 1, llm.limits.max_seq_len)
        if llm.image_format and (data := prompt.get("multi_modal_data")):
            admit_size(llm.image_format.work_of(data["image"]) // _PIXELS_PER_BYTE)
    fields |= {name: value for name in _SAME_NAMES if (value := getattr(request, name)) is not None}
    if request.top_p is not None and request.top_p < _LEAST_TOP_P:
        fields |= {"top_p": 1.0, "top_k": 1}
    if request.logit_bias:
        fields["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
    kv_transfer = _kv_transfer(request.kv_transfer_params or KvTransferParams())
    if kv_transfer is KvTransfer.SEND and max_tokens is not None:  # a router has cut max_tokens
        fields["min_tokens"] = min(request.min_tokens or 0, max_tokens)
    if max_tokens is None and default_max_tokens is not None:
        max_tokens = max(default_max_tokens, request.min_tokens or 0)
    fields["max_tokens"] = None if max_tokens is None else max(1, max_tokens)
    params = dataclasses.replace(llm.get_default_sampling_params(), **fields)

    def prepare_one(prompt: Mapping[str, Any]) -> PreparedRequest:
        stop_if_abandoned()
        return llm.prepare(
            prompt,
            params,
            priority=request.priority or 0,
            cache_salt=request.cache_salt,
            kv_transfer=kv_transfer,
            lora_request=lora_request,
        )

    prepared = [prepare_one(prompt) for prompt in prompts]
    _check_size(prepared, params)
    if not request.stream and not prepared[0].needs_each_token:
        for each in prepared:
            each.request.streaming = False
            each.request.output_config.return_perf_metrics = True
    return prepared


def _kv_transfer(params: KvTransferParams) -> KvTransfer:
    if params.do_remote_decode:
        return KvTransfer.SEND
    return KvTransfer.RECEIVE if params.do_remote_prefill else KvTransfer.LOCAL


def _check_length(length: int, room: int, max_seq_len: int) -> None:
    if length == 0:
        raise ApiError("the prompt is empty: it needs at least one token", param="prompt")
    if length + room > max_seq_len:
        raise ApiError(
            f"this model's maximum context length is {max_seq_len} tokens, but the prompt has "
            f"{length} and the answer needs room for {room}",
            code="context_length_exceeded",
        )


def _check_size(prepared: list[PreparedRequest], params: SamplingParams) -> None:
    if params.logprobs is not None:
        echoed = params.prompt_logprobs is not None
        tokens = sum(each.request.max_tokens + echoed * len(each.token_ids) for each in prepared)
        if (count := tokens * params.n * (1 + params.logprobs)) > settings.MAX_LOGPROBS:
            raise ApiError(
                f"the reply could hold {count} log-probabilities, but the limit is "
                f"{settings.MAX_LOGPROBS}: lower max_tokens, n or the number of alternatives"
            )
