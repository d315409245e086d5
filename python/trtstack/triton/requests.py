"""Turns one row of a Triton request into a request for the executor."""

from collections.abc import Sequence
from dataclasses import dataclass

from trtstack.executor import GuidedDecodingParams, OutputConfig, Request, SamplingConfig
from trtstack.llm import LLM, TextOptions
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
_GUIDE_TYPES = {kind.name.lower(): kind for kind in GuidedDecodingParams.GuideType}


@dataclass(frozen=True)
class Row:
    fields: Message
    request: Request
    text: TextOptions | None  # None for the token-level model
    repeats_prompt: bool


def read_row(fields: Message, llm: LLM, exclude_input: bool) -> Row:
    """Raises ValueError for what cannot be served. `exclude_input` is the repository's default."""
    _refuse_missing_features(fields)
    request = Request(
        [],
        fields.get("max_tokens", llm.limits.max_seq_len),  # the executor cuts it to what is left
        sampling_config=SamplingConfig(
            # Clients send 0 for none, and expect greedy decoding where both are.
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
        _read_tokens(fields, request)
    stream = fields.get("stream", False)
    request.streaming = stream or bool(text and text.stop)  # stop words are matched as text
    excluded = fields.get("exclude_input_in_output", exclude_input)
    return Row(fields, request, text, repeats_prompt=not (stream or excluded))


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
    request.input_token_ids = tokenizer.encode(fields["text_input"])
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
            bias[token] = bias.get(token, 0.0) + weight
    request.logit_bias = bias
    return TextOptions(stop=words("stop_words"), min_tokens=max(0, fields.get("min_tokens", 0) - 1))


def _read_tokens(fields: Message, request: Request) -> None:
    if "input_ids" not in fields:
        raise ValueError("input_ids is missing")
    padded, length = fields["input_ids"], fields["input_lengths"]
    if not 0 <= length <= len(padded):
        raise ValueError(f"input_lengths is {length}, but input_ids holds {len(padded)} tokens")
    request.input_token_ids = padded[:length]
    request.stop_words = _word_list("stop_words_list", *fields.get("stop_words_list", ((), ())))
    request.bad_words = _word_list("bad_words_list", *fields.get("bad_words_list", ((), ())))
    request.embedding_bias = fields.get("embedding_bias") or None


def _word_list(name: str, tokens: Sequence[int], ends: Sequence[int]) -> list[Sequence[int]]:
    """`tokens` holds the words end to end, and `ends` their end offsets, padded with -1."""
    words, start = [], 0
    for end in ends:
        if end == -1:
            break
        if not start <= end <= len(tokens):
            raise ValueError(f"{name} has the offset {end}, which is out of order or of range")
        words.append(tokens[start:end])
        start = end
    return [word for word in words if word]
