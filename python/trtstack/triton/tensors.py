"""The models' names and tensors, which are TensorRT-LLM's. Shapes leave out the batch."""

import dataclasses
import functools
from dataclasses import dataclass

from trtstack.frontend.limits import MAX_TOKEN_SETTINGS, MAX_WORDS

HOST_MODEL = "trtstack_executor"
TOKEN_MODEL = "tensorrt_llm"


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # as config.pbtxt spells it, less TYPE_
    dims: tuple[int, ...] = (1,)
    field: str | None = None  # its name in the worker, where that differs
    required: bool = False
    most: int | None = None  # along its last axis
    batched: bool = True  # False: it has no axis for the batch, as in the LLM API's backend
    lacks: str | None = None  # a feature that we lack, which it must not ask for:
    neutral: tuple[object, ...] = ()  # it is empty, or holds only these

    @property
    def key(self) -> str:
        return self.field or self.name


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @functools.cached_property
    def input_named(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.inputs}


def _each(dtype: str, *names: str, dims: tuple[int, ...] = (1,)) -> tuple[Tensor, ...]:
    return tuple(Tensor(name, dtype, dims) for name in names)


def _unbatched(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(dataclasses.replace(tensor, batched=False) for tensor in tensors)


def _sampling_params(dtype: str, *fields: str) -> tuple[Tensor, ...]:
    return tuple(Tensor(f"sampling_param_{field}", dtype, field=field) for field in fields)


_TABLES = "prompt tables"
_DRAFTS, _ENCODERS = "drafts from clients", "encoder-decoder models"

_SHARED_INPUTS = (
    *_each("FP32", "temperature", "min_p", "top_p", "length_penalty"),
    *_each("FP32", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *_each("INT32", "max_tokens", "top_k", "end_id", "pad_id", "beam_width"),
    *_each("INT32", "num_return_sequences", "min_tokens"),
    Tensor("min_length", "INT32", field="min_tokens"),
    Tensor("seed", "UINT64"),
    Tensor("random_seed", "UINT64", field="seed"),
    *_each("BOOL", "stream", "exclude_input_in_output", "return_log_probs", "return_perf_metrics"),
    *_each("BOOL", "return_context_logits", "return_generation_logits"),
    *_each("BOOL", "return_num_input_tokens", "return_num_output_tokens"),
    Tensor("return_kv_cache_reuse_stats", "BOOL", field="return_perf_metrics"),
    *_each("STRING", "guided_decoding_guide_type", "guided_decoding_guide", "cache_salt"),
    Tensor("stop_words", "STRING", (-1,), most=MAX_WORDS),
    Tensor("bad_words", "STRING", (-1,), most=MAX_WORDS),
    Tensor("embedding_bias_words", "STRING", (-1,), most=MAX_TOKEN_SETTINGS),
    Tensor("embedding_bias_weights", "FP32", (-1,), most=MAX_TOKEN_SETTINGS),
    Tensor("early_stopping", "BOOL"),
    Tensor("beam_search_diversity_rate", "FP32", lacks="diverse beam search", neutral=(0,)),
    Tensor("no_repeat_ngram_size", "INT32"),
    Tensor("prompt_ignore_length", "INT32", lacks="penalties on part of a prompt", neutral=(0,)),
    Tensor("lora_task_id", "UINT64"),
    Tensor("lora_weights", "FP16", (-1, -1)),
    Tensor("lora_config", "INT32", (-1, 3)),
    Tensor("prompt_embedding_table", "FP16", (-1, -1), lacks=_TABLES),
    Tensor("prompt_vocab_size", "INT32", lacks=_TABLES, neutral=(0,)),
)

_SHARED_OUTPUTS = (
    Tensor("cum_log_probs", "FP32", (-1,)),
    *_each("FP32", "output_log_probs", "context_logits", dims=(-1, -1)),
    Tensor("generation_logits", "FP32", (-1, -1, -1)),
    *_each("INT32", "batch_index", "sequence_index", "num_input_tokens", "num_output_tokens"),
    *_each("INT32", "kv_cache_reused_blocks", "kv_cache_alloc_new_blocks"),
    Tensor("kv_cache_alloc_total_blocks", "INT32"),
    *_each("INT64", "arrival_time_ns", "first_scheduled_time_ns"),
    *_each("INT64", "first_token_time_ns", "last_token_time_ns"),
    Tensor("acceptance_rate", "FP32"),
    *_each("INT32", "total_accepted_draft_tokens", "total_draft_tokens"),
)

_TEXT = Signature(
    inputs=(
        Tensor("text_input", "STRING", required=True),
        *_SHARED_INPUTS,
        Tensor("decoder_text_input", "STRING", lacks=_ENCODERS, neutral=(b"",)),
        Tensor("prompt_table_extra_id", "UINT64", lacks=_TABLES, neutral=(0,)),
        Tensor("num_draft_tokens", "INT32", lacks="a draft length for each request", neutral=(0,)),
        Tensor("use_draft_logits", "BOOL"),  # it changes nothing without drafts
    ),
    outputs=(Tensor("text_output", "STRING", (-1,)), *_SHARED_OUTPUTS),
)

_LLM_API_INPUTS = _unbatched(
    Tensor("text_input", "STRING", (-1,)),
    *_sampling_params("INT32", "max_tokens", "top_k", "beam_width"),
    *_sampling_params("FP32", "temperature", "top_p", "frequency_penalty", "presence_penalty"),
    *_sampling_params("UINT64", "seed"),
    *_sampling_params("BOOL", "return_perf_metrics"),
    Tensor("sampling_param_exclude_input_from_output", "BOOL", field="exclude_input_in_output"),
    Tensor("sampling_param_stop", "STRING", (-1,), field="stop_words", most=MAX_WORDS),
    Tensor("sampling_param_best_of", "INT32", lacks="a choice among samples", neutral=(1,)),
    *_each("BOOL", "return_finish_reason", "return_stop_reason", "return_cumulative_logprob"),
)

_LLM_API_OUTPUTS = _unbatched(
    *_each("STRING", "text_output", "finish_reason", "stop_reason", dims=(-1,)),
    *_each("FP32", "cumulative_logprob", "kv_cache_hit_rate", dims=(-1,)),
    *_each("INT32", "kv_cache_reused_block", "kv_cache_missed_block", dims=(-1,)),
)

# Hints on speed, and settings of features that are off. None can change an answer.
_IDLE_INPUTS = (
    *_each("INT32", "lookahead_window_size", "lookahead_ngram_size"),
    *_each("INT32", "lookahead_verification_set_size"),
    *_each("INT32", "retention_decode_priority", "retention_decode_duration_ms"),
    *_each("INT32", "retention_token_range_starts", "retention_token_range_ends", dims=(-1,)),
    Tensor("retention_token_range_priorities", "INT32", (-1,)),
    Tensor("retention_token_range_durations_ms", "INT32", (-1,)),
    *_each("INT32", "runtime_top_p_reset_ids", "decoder_input_lengths"),
    *_each("FP32", "runtime_top_p_min", "draft_acceptance_threshold"),
    Tensor("skip_cross_attn_blocks", "BOOL"),
)

_TOKENS = Signature(
    inputs=(
        Tensor("input_ids", "INT32", (-1,)),
        Tensor("input_lengths", "INT32"),
        Tensor("request_output_len", "INT32", field="max_tokens"),
        Tensor("streaming", "BOOL", field="stream"),
        Tensor("stop", "BOOL"),
        Tensor("stop_words_list", "INT32", (2, -1), most=MAX_TOKEN_SETTINGS),
        Tensor("bad_words_list", "INT32", (2, -1), most=MAX_TOKEN_SETTINGS),
        Tensor("embedding_bias", "FP32", (-1,)),
        Tensor("runtime_top_k", "INT32", field="top_k"),
        Tensor("runtime_top_p", "FP32", field="top_p"),
        Tensor("len_penalty", "FP32", field="length_penalty"),
        Tensor("decoder_input_ids", "INT32", (-1,), most=1),  # `preprocessing` gives a placeholder
        Tensor("runtime_top_p_decay", "FP32", lacks="a decay of top_p", neutral=(1,)),
        Tensor("prompt_table_extra_ids", "UINT64", (-1,), lacks=_TABLES, neutral=(0,)),
        Tensor("draft_input_ids", "INT32", (-1,), lacks=_DRAFTS),
        Tensor("draft_logits", "FP32", (-1, -1), lacks=_DRAFTS),
        *_SHARED_INPUTS,
        *_LLM_API_INPUTS,
        *_IDLE_INPUTS,
    ),
    outputs=(
        Tensor("output_ids", "INT32", (-1, -1)),
        Tensor("sequence_length", "INT32", (-1,)),
        *_SHARED_OUTPUTS,
        *_LLM_API_OUTPUTS,
    ),
)

_PREPROCESSING = Signature(
    inputs=(
        Tensor("QUERY", "STRING", field="text_input", required=True),
        Tensor("REQUEST_OUTPUT_LEN", "INT32", field="max_tokens", required=True),
        Tensor("BAD_WORDS_DICT", "STRING", (-1,), field="bad_words", most=MAX_WORDS),
        Tensor("STOP_WORDS_DICT", "STRING", (-1,), field="stop_words", most=MAX_WORDS),
        *(
            Tensor(name.upper(), dtype, (-1,), field=name, most=MAX_TOKEN_SETTINGS)
            for name, dtype in (
                ("embedding_bias_words", "STRING"),
                ("embedding_bias_weights", "FP32"),
            )
        ),
        Tensor("END_ID", "INT32", field="end_id"),
        Tensor("PAD_ID", "INT32", field="pad_id"),
        Tensor("DECODER_QUERY", "STRING", lacks=_ENCODERS, neutral=(b"",)),
        Tensor("PROMPT_TABLE_EXTRA_ID", "UINT64", lacks=_TABLES, neutral=(0,)),
    ),
    outputs=(
        *_each("INT32", "INPUT_ID", "DECODER_INPUT_ID", "REQUEST_OUTPUT_LEN", dims=(-1,)),
        *_each("INT32", "REQUEST_INPUT_LEN", "REQUEST_DECODER_INPUT_LEN"),
        *_each("INT32", "BAD_WORDS_IDS", "STOP_WORDS_IDS", dims=(2, -1)),
        Tensor("EMBEDDING_BIAS", "FP32", (-1,)),
        *_each("INT32", "OUT_END_ID", "OUT_PAD_ID"),
        Tensor("OUT_PROMPT_TABLE_EXTRA_IDS", "UINT64", (-1,)),
    ),
)

_POSTPROCESSING = Signature(
    inputs=(
        Tensor("TOKENS_BATCH", "INT32", (-1, -1), required=True),
        Tensor("SEQUENCE_LENGTH", "INT32", (-1,), required=True),
    ),
    outputs=(Tensor("OUTPUT", "STRING", (-1,)),),
)

PUBLIC_MODELS = {
    "ensemble": _TEXT,
    "tensorrt_llm_bls": _TEXT,
    TOKEN_MODEL: _TOKENS,
    "preprocessing": _PREPROCESSING,
    "postprocessing": _POSTPROCESSING,
}

_POOLED_INPUTS = (
    Tensor("text_input", "STRING", required=True),
    Tensor("truncate", "BOOL"),
    Tensor("prompt_name", "STRING"),
)
_COUNT = Tensor("num_input_tokens", "INT32")
# An engine that embeds or scores has only the model of that name.
POOLING_MODELS = {
    "embed": Signature(
        (*_POOLED_INPUTS, Tensor("dimensions", "INT32")),
        (Tensor("embedding", "FP32", (-1,)), _COUNT),
    ),
    "score": Signature(
        (Tensor("query", "STRING", required=True), *_POOLED_INPUTS),
        (Tensor("score", "FP32"), _COUNT),
    ),
}
