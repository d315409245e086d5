"""How to generate."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from trtstack.executor import SamplingConfig
from trtstack.llm.structured_outputs import StructuredOutputsParams
from trtstack.text.words import require_words

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow the logits
_SEED_BITS = 64


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Names and defaults are vLLM's. Values are checked here, and again when they are used."""

    n: int = 1  # sequences per prompt
    max_tokens: int | None = 16  # None: until the context is full
    min_tokens: int = 0  # nothing but the length ends a sequence sooner

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 or -1 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None: each request draws its own

    presence_penalty: float = 0.0  # counts generated tokens
    frequency_penalty: float = 0.0  # counts generated tokens
    repetition_penalty: float = 1.0  # counts the prompt too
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

    def __post_init__(self) -> None:
        self.validate()

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    def validate(self) -> None:
        """Raises ValueError naming the first field that is out of range."""
        self._require_integer("n", least=1)
        self._require_integer("min_tokens", least=0)
        self._require_integer("top_k", least=-1)
        for name, least in (("max_tokens", 1), ("logprobs", 0), ("prompt_logprobs", 0)):
            if getattr(self, name) is not None:
                self._require_integer(name, least)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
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
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            temperature=self.temperature,
            seed=self._draw_seed(),
            min_tokens=self.min_tokens + 1,  # the executor counts the token that ends a sequence
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            num_return_sequences=self.n,
        )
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
