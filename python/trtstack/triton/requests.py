"""Turns one row of a Triton request into a request for the executor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtstack.executor import (
    ExecutorLimits,
    GuidedDecodingParams,
    OutputConfig,
    Request,
    SamplingConfig,
)
from trtstack.frontend.limits import MAX_SEQUENCES, MAX_WORD_LENGTH
from trtstack.llm import LLM, TextOptions
from trtstack.triton.limits import MAX_LOGITS
from trtstack.triton.link import Message

_SAMPLING_FIELDS = (
    "min_p",
    "temperature",
    "seed",
    "min_tokens",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "num_return_sequences",
    "beam_width",
)
_OUTPUT_FIELDS = (
    "return_log_probs",
    "return_context_logits",
    "return_generation_logits",
    "return_perf_metrics",
)
_LONG_TEXTS = ("text_input", "guided_decoding_guide")  # the engine has limits for these
_GUIDE_TYPES = {kind.name.lower(): kind for kind in GuidedDecodingParams.GuideType}


@dataclass(frozen=True)
class Row:
    fields: Message
    request: Request
    text: TextOptions | None  # None for the token-level model
    repeats_prompt: bool


def count_sequences(rows: Sequence[Message]) -> int:
    count = sum(max(1, row.get("num_return_sequences", 1)) for row in rows)
    if count > max(len(rows), MAX_SEQUENCES):
        raise ValueError(
            f"num_return_sequences makes {count} sequences in all; the limit is {MAX_SEQUENCES}"
        )
    return count


def check_logits(rows: Sequence[Row], limits: ExecutorLimits) -> None:
    """A response pads its rows to the longest, and a stream sends new tokens' as they come."""
    tokens = 0
    for row in rows:
        wanted, prompt = row.request.output_config, len(row.request.input_token_ids)
        new = min(row.request.max_tokens, limits.max_seq_len - prompt)
        new = 1 if row.fields.get("stream") else new
        each = wanted.return_context_logits * prompt + wanted.return_generation_logits * new
        tokens = max(tokens, each)
    count = tokens * limits.vocab_size * count_sequences([row.fields for row in rows])
    if count > MAX_LOGITS:
        raise ValueError(
            f"return_context_logits and return_generation_logits ask for up to {count} values; "
            f"the limit is {MAX_LOGITS}. Send fewer tokens or sequences, or lower max_tokens"
        )


def read_row(given: Message, llm: LLM, exclude_input: bool) -> Row:
    """Raises ValueError for what cannot be served. `exclude_input` is the repository's default."""
    fields = {name: _decoded(name, value) for name, value in given.items()}
    _refuse_missing_features(fields)
    request = Request(
        [],
        fields.get("max_tokens", llm.limits.max_seq_len),  # the executor cuts it to what is left
        sampling_config=SamplingConfig(
            # Clients send 0 for none. With neither, a temperature of 1 is greedy, as they expect.
            top_k=fields.get("top_k") or None,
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
    )
    text = None
    if "text_input" in fields:
        text = _read_text(fields, llm, request)
    else:
        _read_tokens(fields, llm.limits, request)
    stream = fields.get("stream", False)
    request.streaming = stream or bool(text and text.stop)  # stop words are matched as text
    excluded = fields.get("exclude_input_in_output", exclude_input)
    return Row(fields, request, text, repeats_prompt=not (stream or excluded))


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


def _refuse_missing_features(fields: Message) -> None:
    if "lora_task_id" in fields:
        raise ValueError("lora_task_id is not supported: trtstack has no LoRA")
    if fields.get("length_penalty", 0) not in (0, 1):  # the two defaults that clients send
        raise ValueError("a length penalty is not supported: trtstack has no beam search")


def _guide(fields: Message) -> GuidedDecodingParams | None:
    kind, guide = fields.get("guided_decoding_guide_type"), fields.get("guided_decoding_guide")
    if not kind and not guide:
        return None
    if kind not in _GUIDE_TYPES:
        raise ValueError(f"guided_decoding_guide_type is {kind!r}, not one of {list(_GUIDE_TYPES)}")
    return GuidedDecodingParams(_GUIDE_TYPES[kind], guide or None)


def _read_text(fields: Message, llm: LLM, request: Request) -> TextOptions:
    def words(name: str) -> list[str]:
        return [word for word in fields.get(name, ()) if word]  # clients send "" for none

    if (tokenizer := llm.tokenizer) is None:
        raise ValueError("this engine has no tokenizer: send token ids to the model tensorrt_llm")
    request.input_token_ids = tokenizer.encode(
        fields["text_input"], max_tokens=llm.limits.max_seq_len
    )
    if "end_id" not in fields:
        request.end_ids = llm.engine.eos_token_ids
    request.bad_words = [ids for word in words("bad_words") for ids in tokenizer.spellings(word)]

    biased, weights = (
        fields.get("embedding_bias_words", ()),
        fields.get("embedding_bias_weights", ()),
    )
    if len(biased) != len(weights):
        raise ValueError("embedding_bias_words and embedding_bias_weights differ in length")
    bias: dict[int, float] = {}
    for word, weight in zip(biased, weights, strict=True):
        for token in tokenizer.encode(word, add_special_tokens=False):
            bias[token] = bias.get(token, 0.0) + float(weight)
    request.logit_bias = bias
    return TextOptions(stop=words("stop_words"), min_tokens=max(0, fields.get("min_tokens", 0) - 1))


def _read_tokens(fields: Message, limits: ExecutorLimits, request: Request) -> None:
    if "input_ids" not in fields:
        raise ValueError("input_ids is missing")
    padded, length = fields["input_ids"], fields["input_lengths"]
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


def _word_list(fields: Message, name: str) -> list[Sequence[int]]:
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
