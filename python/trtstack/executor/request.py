"""What a caller asks of the executor. Fields come in TensorRT-LLM's positional order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from trtstack._executor import KvTransfer, validate_sampling_config
from trtstack.compat.request_options import SAMPLING_OPTIONS, also_takes
from trtstack.executor.adapters import LoraConfig
from trtstack.executor.guided_decoding import GuidedDecodingParams
from trtstack.executor.options import Options, foreign, optional_part, python_only
from trtstack.executor.processors import Processor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

_NO_END_ID = -1  # how TensorRT-LLM's own runners spell None


@also_takes(SAMPLING_OPTIONS, "random_seed", "min_length")
@dataclass
class SamplingConfig(Options):
    """Greedy unless `top_k`, `top_p`, a `min_p` above 0 or a temperature other than 1 is set."""

    beam_width: int = 1  # above 1, beams are searched and nothing is sampled
    _: KW_ONLY
    top_k: int | None = None  # 0 keeps every token
    top_p: float | None = None
    min_p: float | None = None
    temperature: float | None = None
    seed: int | None = None  # None: 0; sequence i draws from seed + i
    min_tokens: int | None = None  # counts the token that ends the sequence
    repetition_penalty: float | None = None  # counts the prompt and the generated tokens
    presence_penalty: float | None = None  # counts generated tokens
    frequency_penalty: float | None = None  # counts generated tokens
    num_return_sequences: int | None = None  # None: 1, or every beam
    length_penalty: float | None = None  # a beam's score is over length ** this; None: 0
    no_repeat_ngram_size: int | None = None  # counts the prompt too
    beam_search_diversity_rate: float | None = foreign(None)
    beam_width_array: Sequence[int] | None = foreign(None)
    early_stopping: int | None = None  # 1 or None, 0, 2: transformers' True, False, "never"
    top_p_decay: float | None = foreign(None)
    top_p_min: float | None = foreign(None)  # of the decay
    top_p_reset_ids: int | None = foreign(None)
    prompt_ignore_length: int | None = foreign(None)

    def _check(self, name: str, value: object) -> None:
        if not self.__dataclass_fields__[name].metadata:
            validate_sampling_config({name: value})


@dataclass
class OutputConfig(Options):
    """Log-probabilities are the model's log-softmax, before bias, penalties and temperature."""

    return_log_probs: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    exclude_input_from_output: bool = False
    return_encoder_output: bool = foreign(False)
    return_perf_metrics: bool = False

    # Not in TensorRT-LLM: score each generated (or prompt) token, with this many alternatives.
    _: KW_ONLY
    top_log_probs: int | None = None
    prompt_log_probs: int | None = None


@dataclass
class Image(Options):
    """An image or a tile of one, at a size that the vision tower takes. `LLM` makes these."""

    first_token: int  # of the prompt's tokens that it stands for
    width: int
    height: int
    pixels: bytes = field(repr=False)  # [height, width, red green blue]


@also_takes(SAMPLING_OPTIONS, "max_new_tokens")
@dataclass
class Request(Options):
    BATCHED_POST_PROCESSOR_NAME = "batched"

    input_token_ids: Sequence[int] | NDArray[np.integer[Any]]
    max_tokens: int
    _: KW_ONLY
    streaming: bool = False
    sampling_config: SamplingConfig = field(default_factory=SamplingConfig)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    end_id: int | None = python_only(None)  # ends a sequence, and is left out of the output
    pad_id: int | None = python_only(None)  # nothing is ever padded
    stop_words: Sequence[Sequence[int]] | None = None  # a match stays in the output
    bad_words: Sequence[Sequence[int]] | None = None
    embedding_bias: ArrayLike | None = python_only(None)  # [vocab_size], added to the logits
    client_id: int | None = None
    priority: float = 0.5  # in [0, 1]; higher runs first
    return_all_generated_tokens: bool = False
    allotted_time_ms: int | None = None
    cache_salt_id: int | None = python_only(None)
    lora_config: LoraConfig | None = optional_part(LoraConfig)
    guided_decoding_params: GuidedDecodingParams | None = optional_part(GuidedDecodingParams)
    external_draft_tokens_config: object = foreign(None)
    kv_cache_retention_config: object = foreign(None)
    prompt_tuning_config: object = foreign(None)
    lookahead_config: object = foreign(None)
    logits_post_processor_name: str | None = None
    encoder_input_token_ids: Sequence[int] | None = foreign(None)
    encoder_input_features: object = foreign(None)
    encoder_output_length: int | None = foreign(None)
    cross_attention_mask: object = foreign(None)
    position_ids: Sequence[int] | None = foreign(None)
    mrope_config: object = foreign(None)
    eagle_config: object = foreign(None)
    context_phase_params: object = foreign(None)
    logits_post_processor: Processor | None = None  # in place of a name

    # Not in TensorRT-LLM.
    end_ids: Sequence[int] | None = None  # more ids that act like end_id
    logit_bias: Mapping[int, float] | None = None  # a sparse embedding_bias; the two add up
    cache_salt: str | None = None  # requests share cached KV only when their salts are equal
    kv_transfer: KvTransfer = KvTransfer.LOCAL
    images: Sequence[Image] = ()  # in the prompt's order

    def _to_native(self) -> dict[str, Any]:
        fields = super()._to_native()
        if not all(isinstance(image, Image) for image in self.images):
            raise ValueError("images must hold trtstack.executor.Image")
        fields["images"] = [image._to_native() for image in self.images]
        if self.end_id is not None and self.end_id != _NO_END_ID:
            fields["end_ids"] = [self.end_id, *(() if self.end_ids is None else self.end_ids)]
        if self.embedding_bias is not None:
            fields["logit_bias"] = _add_biases(self.embedding_bias, self.logit_bias or {})
        if self.cache_salt_id is not None or self.cache_salt:
            fields["cache_salt"] = f"{self.cache_salt_id}:{self.cache_salt or ''}"
        return fields


def _add_biases(dense: ArrayLike, sparse: Mapping[int, float]) -> dict[int, float]:
    import numpy as np  # here, so that programs which pass no arrays start sooner

    values = np.asarray(dense, dtype=np.float32)
    if values.ndim != 1:
        raise ValueError(f"embedding_bias must have the shape [vocab_size], not {values.shape}")
    tokens = np.flatnonzero(values)
    total: dict[int, float] = dict(zip(tokens.tolist(), values[tokens].tolist(), strict=True))
    for token, bias in sparse.items():
        total[token] = total.get(token, 0.0) + bias
    return total
