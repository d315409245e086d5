"""How to generate."""

import copy
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, Self

from trtstack.compat.request_options import SAMPLING_OPTIONS, also_takes
from trtstack.executor import SamplingConfig
from trtstack.executor.processors import Processor
from trtstack.llm.structured_outputs import StructuredOutputsParams
from trtstack.text.words import require_words

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow the logits
_SEED_BITS = 64
_LEAST = {"min_tokens": 0, "top_k": -1, "max_tokens": 1, "logprobs": 0, "prompt_logprobs": 0}
_LEAST |= {"truncate_prompt_tokens": 1, "end_id": -1, "best_of": 1}


@also_takes(SAMPLING_OPTIONS)
@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Names and defaults are vLLM's. Values are checked here, and again when they are used.

    TensorRT-LLM's names work too. As there, None turns a setting off, and decoding is greedy if
    neither `top_k`, `top_p` nor a temperature other than 1 is set.
    """

    n: int = 1  # sequences per prompt
    max_tokens: int | None = 16  # None: until the context is full
    min_tokens: int | None = 0  # nothing but the length ends a sequence sooner

    temperature: float | None = 1.0  # 0 is greedy
    top_k: int | None = 0  # 0 or -1 keeps every token
    top_p: float | None = 1.0
    min_p: float | None = 0.0
    seed: int | None = None  # None: each request draws its own

    presence_penalty: float | None = 0.0  # counts generated tokens
    frequency_penalty: float | None = 0.0  # counts generated tokens
    repetition_penalty: float | None = 1.0  # counts the prompt too
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False

    logprobs: int | None = None  # score each token, and give this many alternatives
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # keeps the prompt's last tokens

    # TensorRT-LLM's
    use_beam_search: bool = False  # gives the n best beams, and samples nothing
    best_of: int | None = None  # beams to search; None: n
    length_penalty: float | None = None  # a beam's score is over length ** this; None: 0
    early_stopping: int | Literal["never"] | None = None  # as in transformers; None: True
    no_repeat_ngram_size: int | None = None  # counts the prompt too
    logits_processor: Processor | Sequence[Processor] | None = None  # several run in order
    logits_post_processor_name: str | None = None  # in the LLM's logits_post_processor_map
    apply_batched_logits_processor: bool = False  # the LLM's batched_logits_processor
    end_id: int | None = None  # in place of the model's EOS ids, unless it is one; -1 is none
    pad_id: int | None = None  # nothing is ever padded
    bad_token_ids: Sequence[int] | None = None
    embedding_bias: Any = None  # [vocabulary], added to the logits
    add_special_tokens: bool = True  # to a prompt that is text
    exclude_input_from_output: bool = True
    return_context_logits: bool = False
    return_generation_logits: bool = False
    return_perf_metrics: bool = False

    def __post_init__(self) -> None:
        self.validate()

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    @property
    def processors(self) -> list[Processor]:
        if isinstance(self.logits_processor, Sequence):
            return list(self.logits_processor)
        return [] if self.logits_processor is None else [self.logits_processor]

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def validate(self) -> None:
        """Raises ValueError naming the first field that is out of range."""
        self._require_integer("n", least=1)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is False:
                setattr(self, name, None)
        for name, least in _LEAST.items():
            if getattr(self, name) is not None:
                self._require_integer(name, least)
        if self.best_of not in (None, self.n) and not self.use_beam_search:
            raise ValueError(
                "best_of is not supported: set use_beam_search, or ask for n sequences"
            )
        if (self.best_of or self.n) < self.n:
            raise ValueError(f"n {self.n} exceeds best_of {self.best_of}")
        if not all(map(callable, self.processors)):
            raise ValueError("logits_processor must be a callable, or a list of them")
        named = self.logits_post_processor_name is not None
        if bool(self.processors) + named + bool(self.apply_batched_logits_processor) > 1:
            raise ValueError(
                "give only one of logits_processor, logits_post_processor_name and "
                "apply_batched_logits_processor"
            )
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ValueError(f"min_tokens {self.min_tokens} exceeds max_tokens {self.max_tokens}")
        if not isinstance(self.seed, Integral | None):
            raise ValueError(f"seed must be an integer, not {self.seed!r}")
        require_words("stop", self.stop_strings)
        require_words("bad_words", self.bad_words or ())
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise ValueError("structured_outputs must be a StructuredOutputsParams")
        self.to_sampling_config()

    def to_sampling_config(self) -> SamplingConfig:
        config = SamplingConfig(
            top_k=self.top_k and max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            temperature=self.temperature,
            seed=self._draw_seed(),
            min_tokens=(self.min_tokens or 0) + 1,  # the executor counts the token that ends it
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            num_return_sequences=self.n,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            length_penalty=self.length_penalty,
            early_stopping=2 if self.early_stopping == "never" else self.early_stopping,
        )
        if self.use_beam_search:
            config.beam_width, config.temperature = self.best_of or self.n, 0  # one beam is greedy
        if config.temperature is not None and config.temperature < _GREEDY_BELOW:
            config.temperature = 0
        return config

    def _draw_seed(self) -> int:
        if self.seed is None or self.seed == -1:  # vLLM reads -1 as None
            return secrets.randbits(_SEED_BITS)
        return int(self.seed) % (1 << _SEED_BITS)

    def _require_integer(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
