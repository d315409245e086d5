"""The models' names and tensors, which are TensorRT-LLM's. Shapes leave out the batch."""

from dataclasses import dataclass

from trtstack.frontend.limits import MAX_TOKEN_SETTINGS, MAX_WORDS

HOST_MODEL = "trtstack_executor"


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # as config.pbtxt spells it, less TYPE_
    dims: tuple[int, ...] = (1,)
    field: str | None = None  # its name between front and host, where that differs
    required: bool = False
    most: int | None = None  # along its last axis

    @property
    def key(self) -> str:
        return self.field or self.name


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def _scalars(dtype: str, *names: str) -> tuple[Tensor, ...]:
    return tuple(Tensor(name, dtype) for name in names)


_SHARED_INPUTS = (
    *_scalars("FP32", "temperature", "min_p"),
    *_scalars("FP32", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *_scalars("INT32", "end_id", "pad_id", "beam_width", "num_return_sequences", "min_tokens"),
    Tensor("min_length", "INT32", field="min_tokens"),
    *_scalars("UINT64", "seed", "lora_task_id"),
    Tensor("random_seed", "UINT64", field="seed"),
    *_scalars("BOOL", "exclude_input_in_output", "return_log_probs", "return_perf_metrics"),
    *_scalars("BOOL", "return_context_logits", "return_generation_logits"),
    *_scalars("BOOL", "return_num_input_tokens", "return_num_output_tokens"),
    Tensor("return_kv_cache_reuse_stats", "BOOL", field="return_perf_metrics"),
    *_scalars("STRING", "guided_decoding_guide_type", "guided_decoding_guide", "cache_salt"),
)

_SHARED_OUTPUTS = (
    Tensor("cum_log_probs", "FP32", (-1,)),
    Tensor("output_log_probs", "FP32", (-1, -1)),
    Tensor("context_logits", "FP32", (-1, -1)),
    Tensor("generation_logits", "FP32", (-1, -1, -1)),
    *_scalars("INT32", "batch_index", "sequence_index", "num_input_tokens", "num_output_tokens"),
    *_scalars("INT32", "kv_cache_reused_blocks", "kv_cache_alloc_new_blocks"),
    Tensor("kv_cache_alloc_total_blocks", "INT32"),
    *_scalars("INT64", "arrival_time_ns", "first_scheduled_time_ns"),
    *_scalars("INT64", "first_token_time_ns", "last_token_time_ns"),
    Tensor("acceptance_rate", "FP32"),
    *_scalars("INT32", "total_accepted_draft_tokens", "total_draft_tokens"),
)

_TEXT = Signature(
    inputs=(
        Tensor("text_input", "STRING", required=True),
        Tensor("max_tokens", "INT32"),
        Tensor("stream", "BOOL"),
        Tensor("stop_words", "STRING", (-1,), most=MAX_WORDS),
        Tensor("bad_words", "STRING", (-1,), most=MAX_WORDS),
        Tensor("embedding_bias_words", "STRING", (-1,), most=MAX_TOKEN_SETTINGS),
        Tensor("embedding_bias_weights", "FP32", (-1,), most=MAX_TOKEN_SETTINGS),
        Tensor("top_k", "INT32"),
        *_scalars("FP32", "top_p", "length_penalty"),
        *_SHARED_INPUTS,
    ),
    outputs=(Tensor("text_output", "STRING", (-1,)), *_SHARED_OUTPUTS),
)

_TOKENS = Signature(
    inputs=(
        Tensor("input_ids", "INT32", (-1,)),
        Tensor("input_lengths", "INT32", required=True),
        Tensor("request_output_len", "INT32", field="max_tokens", required=True),
        Tensor("streaming", "BOOL", field="stream"),
        Tensor("stop", "BOOL"),
        Tensor("stop_words_list", "INT32", (2, -1), most=MAX_TOKEN_SETTINGS),
        Tensor("bad_words_list", "INT32", (2, -1), most=MAX_TOKEN_SETTINGS),
        Tensor("embedding_bias", "FP32", (-1,)),
        Tensor("runtime_top_k", "INT32", field="top_k"),
        Tensor("runtime_top_p", "FP32", field="top_p"),
        Tensor("len_penalty", "FP32", field="length_penalty"),
        *_SHARED_INPUTS,
    ),
    outputs=(
        Tensor("output_ids", "INT32", (-1, -1)),
        Tensor("sequence_length", "INT32", (-1,)),
        *_SHARED_OUTPUTS,
    ),
)

PUBLIC_MODELS = {"ensemble": _TEXT, "tensorrt_llm_bls": _TEXT, "tensorrt_llm": _TOKENS}
