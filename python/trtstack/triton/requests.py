"""Turns one row of a Triton request into a request for the executor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtstack.executor import (
    ExecutorLimits,
    GuidedDecodingParams,
    LoraConfig,
    OutputConfig,
    Request,
    SamplingConfig,
)
from trtstack.frontend.limits import MAX_SEQUENCES, MAX_WORD_LENGTH
from trtstack.llm import LLM, TextOptions
from trtstack.text import Tokenizer
from trtstack.triton.inputs import Fields, Model
from trtstack.triton.limits import MAX_LOGITS
from trtstack.triton.tensors import TOKEN_MODEL

_SAMPLING_FIELDS = (
    "min_p",
    "temperature",
    "seed",
    "min_tokens",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "num_return_sequences",
    "no_repeat_ngram_size",
    "beam_width",
    "length_penalty",
    "early_stopping",
)
_OUTPUT_FIELDS = (
    "return_log_probs",
    "return_context_logits",
    "return_generation_logits",
    "return_perf_metrics",
)
_LLM_API_MAX_TOKENS = 32  # its default
_OF_TEXT = ("stop_words", "bad_words", "embedding_bias_words")
_OF_TOKENS = ("input_ids", "stop_words_list", "bad_words_list", "embedding_bias")
_LONG_TEXTS = ("text_input", "query", "guided_decoding_guide")  # the engine has limits for these
_GUIDE_TYPES = {kind.name.lower(): kind for kind in GuidedDecodingParams.GuideType}


@dataclass(frozen=True)
class Row:
    fields: Fields
    request: Request
    text: TextOptions | None  # None for token ids
    repeats_prompt: bool
    streams: bool  # a response follows each step
    is_llm_api: bool  # text, sent to the token-level model


def count_sequences(rows: Sequence[Fields]) -> int:
    count = sum(
        max(1, row.get("num_return_sequences", 1), row.get("beam_width", 1)) for row in rows
    )
    if count > max(len(rows), MAX_SEQUENCES):
        raise ValueError(
            f"num_return_sequences and beam_width make {count} sequences in all; "
            f"the limit is {MAX_SEQUENCES}"
        )
    return count


def check_logits(rows: Sequence[Row], limits: ExecutorLimits) -> None:
    """A response pads its rows to the longest, and a stream sends new tokens' as they come."""
    tokens = 0
    for row in rows:
        wanted, prompt = row.request.output_config, len(row.request.input_token_ids)
        new = min(row.request.max_tokens, limits.max_seq_len - prompt)
        new = 1 if row.streams else new
        each = wanted.return_context_logits * prompt + wanted.return_generation_logits * new
        tokens = max(tokens, each)
    count = tokens * limits.vocab_size * count_sequences([row.fields for row in rows])
    if count > MAX_LOGITS:
        raise ValueError(
            f"return_context_logits and return_generation_logits ask for up to {count} values; "
            f"the limit is {MAX_LOGITS}. Send fewer tokens or sequences, or lower max_tokens"
        )


def read_row(given: Fields, model: Model, llm: LLM, exclude_input: bool) -> Row:
    """Raises ValueError for what cannot be served. `exclude_input` is the repository's default."""
    fields = decoded(given)
    is_llm_api = "text_input" in fields and model.interface == TOKEN_MODEL
    request = Request(
        [],
        # The executor cuts it to what is left.
        fields.get("max_tokens", _LLM_API_MAX_TOKENS if is_llm_api else llm.limits.max_seq_len),
        sampling_config=SamplingConfig(
            # Clients send 0 for none. With neither, a temperature of 1 is greedy, as they expect.
            top_k=None if fields.get("top_k") in (0, -1) else fields.get("top_k"),
            top_p=fields.get("top_p") or None,
            **{name: fields[name] for name in _SAMPLING_FIELDS if name in fields},
        ),
        output_config=OutputConfig(
            exclude_input_from_output=True,
            **{name: fields[name] for name in _OUTPUT_FIELDS if name in fields},
        ),
        end_id=fields.get("end_id"),
        guided_decoding_params=_guide(fields),
        cache_salt=fields.get("cache_salt"),
        lora_config=_adapter(fields),
    )
    request.output_config.return_log_probs |= fields.get("return_cumulative_logprob", False)
    text = None
    if "text_input" in fields:
        _refuse(fields, _OF_TOKENS, "text_input")
        text = _read_text(fields, llm, request)
    else:
        _refuse(fields, _OF_TEXT, "input_ids")
        _read_tokens(fields, llm, request)
    stream = fields.get("stream", False)
    has_beams = request.sampling_config.beam_width > 1  # of which no token is certain until the end
    streams = stream and model.is_decoupled and not has_beams
    if text and has_beams:
        request.stop_words = spellings_of(text.stop, tokenizer_of(llm))
    else:
        request.streaming = streams or bool(text and text.stop)  # stop words are matched as text
    excluded = fields.get("exclude_input_in_output", exclude_input)
    return Row(fields, request, text, not (stream or excluded), streams, is_llm_api)


def decoded(fields: Fields) -> Fields:
    return {name: _decoded(name, value) for name, value in fields.items()}


def tokenizer_of(llm: LLM) -> Tokenizer:
    if llm.tokenizer is None:
        raise ValueError("this engine has no tokenizer: send token ids to the model tensorrt_llm")
    return llm.tokenizer


def spellings_of(words: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Clients send an empty string for no words."""
    return [ids for word in words if word for ids in tokenizer.spellings(word)]


def bias_of(fields: Fields, tokenizer: Tokenizer) -> dict[int, float]:
    words, weights = (fields.get(f"embedding_bias_{part}", ()) for part in ("words", "weights"))
    if len(words) != len(weights):
        raise ValueError("embedding_bias_words and embedding_bias_weights differ in length")
    bias: dict[int, float] = {}
    for word, weight in zip(words, weights, strict=True):
        for token in tokenizer.encode(word, add_special_tokens=False):
            bias[token] = bias.get(token, 0.0) + float(weight)
    return bias


def _decoded(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(name, word) for word in value]
    if not isinstance(value, bytes):
        return value
    try:
        text = value.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text (see byte {error.start})") from None
    if name not in _LONG_TEXTS and len(text) > MAX_WORD_LENGTH:
        raise ValueError(f"{name} has {len(text)} characters; the limit is {MAX_WORD_LENGTH}")
    return text


def _refuse(fields: Fields, names: Sequence[str], form: str) -> None:
    for name in names:
        if len(value := fields.get(name, ())) and not (isinstance(value, list) and not any(value)):
            raise ValueError(f"{name} cannot go with {form}")


def _guide(fields: Fields) -> GuidedDecodingParams | None:
    kind, guide = fields.get("guided_decoding_guide_type"), fields.get("guided_decoding_guide")
    if not kind and not guide:
        return None
    if kind not in _GUIDE_TYPES:
        raise ValueError(f"guided_decoding_guide_type is {kind!r}, not one of {list(_GUIDE_TYPES)}")
    return GuidedDecodingParams(_GUIDE_TYPES[kind], guide or None)


def _adapter(fields: Fields) -> LoraConfig | None:
    """Clients send empty tensors for none."""
    weights, config = (fields.get(f"lora_{name}") for name in ("weights", "config"))
    weights, config = (x if x is not None and x.size else None for x in (weights, config))
    if "lora_task_id" in fields:
        return LoraConfig(fields["lora_task_id"], weights, config)
    if weights is not None or config is not None:
        raise ValueError("lora_weights and lora_config need a lora_task_id")
    return None


def _read_text(fields: Fields, llm: LLM, request: Request) -> TextOptions:
    tokenizer = tokenizer_of(llm)
    request.input_token_ids = tokenizer.encode(
        fields["text_input"], max_tokens=llm.limits.max_seq_len
    )
    if "end_id" not in fields:
        request.end_ids = llm.engine.eos_token_ids
    request.bad_words = spellings_of(fields.get("bad_words", ()), tokenizer)
    request.logit_bias = bias_of(fields, tokenizer)
    stop = [word for word in fields.get("stop_words", ()) if word]
    return TextOptions(stop=stop, min_tokens=max(0, fields.get("min_tokens", 0) - 1))


def _read_tokens(fields: Fields, llm: LLM, request: Request) -> None:
    if "input_ids" not in fields or "max_tokens" not in fields:
        raise ValueError("a request needs input_ids and request_output_len, or text_input")
    if "decoder_input_ids" in fields and request.end_id in llm.engine.eos_token_ids:
        request.end_ids = llm.engine.eos_token_ids  # `preprocessing` could name only one of them
    limits, padded = llm.limits, fields["input_ids"]
    length = fields.get("input_lengths", len(padded))
    if not 0 <= length <= len(padded):
        raise ValueError(f"input_lengths is {length}, but input_ids holds {len(padded)} tokens")
    if length > limits.max_seq_len:
        raise ValueError(f"the prompt has {length} tokens, but max_seq_len is {limits.max_seq_len}")
    request.input_token_ids = padded[:length]
    request.stop_words = _word_list(fields, "stop_words_list")
    request.bad_words = _word_list(fields, "bad_words_list")
    if len(bias := fields.get("embedding_bias", ())) not in (0, limits.vocab_size):
        raise ValueError(
            f"embedding_bias has {len(bias)} values, but the vocabulary has {limits.vocab_size}"
        )
    request.embedding_bias = bias if len(bias) else None


def _word_list(fields: Fields, name: str) -> list[Sequence[int]]:
    """Its first row holds the words end to end, and its second their ends, padded with -1."""
    tokens, ends = fields[name].tolist() if name in fields else ((), ())
    words, start = [], 0
    for end in ends:
        if end == -1:
            break
        if not start <= end <= len(tokens):
            raise ValueError(f"{name} has the offset {end}, which is out of order or of range")
        words.append(tokens[start:end])
        start = end
    return [word for word in words if word]
