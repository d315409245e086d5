"""The fields that the generating routes share. These models are also the OpenAPI schema.

Null means the default everywhere, and unknown fields are dropped, since routers add their own.
"""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from trtstack.executor import MAX_GUIDE_BYTES
from trtstack.frontend import limits
from trtstack.llm.requests import MAX_PRIORITY
from trtstack.serve import settings

NOT_SUPPORTED = "Not supported: only a value that changes nothing is accepted."
INT32_MAX = 2**31 - 1

TokenId: TypeAlias = Annotated[int, Field(ge=0, le=INT32_MAX)]
TokenIds: TypeAlias = Annotated[list[TokenId], Field(fail_fast=True)]
Strings: TypeAlias = Annotated[list[str], Field(fail_fast=True)]
Word: TypeAlias = Annotated[str, Field(min_length=1, max_length=limits.MAX_WORD_LENGTH)]
Grammar: TypeAlias = Annotated[str, Field(max_length=MAX_GUIDE_BYTES)]
JsonObject: TypeAlias = dict[str, Any]
_Schema: TypeAlias = JsonObject | Grammar
_Stops: TypeAlias = Annotated[list[Word], Field(max_length=settings.MAX_STOPS)]
_BiasKey: TypeAlias = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
_Count: TypeAlias = Annotated[int, Field(ge=1, le=INT32_MAX)]
_Bias: TypeAlias = Annotated[float, Field(ge=-100, le=100)]


def not_supported(**settings: Any) -> Any:
    """An option of OpenAI's, or another server's, that we lack. Its type has the neutral values."""
    return Field(default=None, description=NOT_SUPPORTED, **settings)


class Model(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _whole_numbers(cls, value: Any) -> Any:
        """To JSON, 8.0 is 8. Objects, such as a tool's schema, stay as they were written."""
        if type(value) is list and not {float, list}.isdisjoint(map(type, value)):
            return [cls._whole_numbers(item) for item in value]
        return int(value) if type(value) is float and value.is_integer() else value


class ModelRequest(Model):
    TASK: ClassVar[str | None] = None  # what its model must be able to do

    model: str | None = None


class StreamOptions(Model):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(Model):
    model_config = ConfigDict(extra="allow")  # to notice a schema that is not under "schema"

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    json_schema: JsonObject | None = Field(default=None, alias="schema")


class ResponseFormat(Model):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None
    bare_schema: JsonObject | None = Field(default=None, alias="schema")  # llama.cpp's


class StructuredOutputs(Model):
    json_schema: _Schema | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: Grammar | None = None
    choice: Strings | None = None
    grammar: Grammar | None = None

    structural_tag: None = not_supported()
    whitespace_pattern: None = not_supported()
    disable_any_whitespace: Literal[False] | None = not_supported()
    disable_additional_properties: Literal[False] | None = not_supported()


class KvTransferParams(Model):
    """KV travels through the configured store. Hosts and ports that a router adds are dropped."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None


class GenerationRequest(ModelRequest):
    TASK = "generate"

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(default=None, ge=1, le=limits.MAX_SEQUENCES)
    max_tokens: int | None = Field(default=None, ge=0, le=INT32_MAX)
    max_completion_tokens: _Count | None = None
    n_predict: Literal[-1] | _Count | None = None  # llama.cpp's, where -1 is no limit
    min_tokens: int | None = Field(default=None, ge=0, lt=INT32_MAX)

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1, le=INT32_MAX)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    no_repeat_ngram_size: int | None = Field(default=None, ge=0, lt=2**31)
    logit_bias: dict[_BiasKey, _Bias] | None = Field(
        default=None,
        max_length=limits.MAX_TOKEN_SETTINGS,
        fail_fast=True,
        json_schema_extra={"propertyNames": {"pattern": r"^[0-9]{1,10}$"}},
    )
    bad_words: list[Word] | None = Field(default=None, max_length=limits.MAX_WORDS)

    stop: _Stops | Word | None = None
    stop_token_ids: TokenIds | None = Field(default=None, max_length=limits.MAX_TOKEN_SETTINGS)
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    echo: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: Grammar | None = None
    guided_choice: Strings | None = None
    guided_grammar: Grammar | None = None
    # llama.cpp's and SGLang's names
    json_schema: _Schema | None = None
    regex: Grammar | None = None
    grammar: Grammar | None = None
    ebnf: Grammar | None = None

    priority: int | None = Field(default=None, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    cache_salt: Word | None = None
    kv_transfer_params: KvTransferParams | None = None

    best_of: Literal[1] | None = not_supported()
    use_beam_search: Literal[False] | None = not_supported()
    length_penalty: Literal[0, 1] | None = not_supported()
    prompt_logprobs: None = not_supported()
    truncate_prompt_tokens: None = not_supported()
    allowed_token_ids: None = not_supported()
    logits_processors: list[Any] | None = not_supported(max_length=0)
    return_tokens_as_token_ids: Literal[False] | None = not_supported()
    return_hidden_states: Literal[False] | None = not_supported()
    no_stop_trim: Literal[False] | None = not_supported()
    guided_whitespace_pattern: None = not_supported()
    structural_tag: None = not_supported()
    logprob_token_ids: None = not_supported()
    repetition_detection: None = not_supported()
    thinking_token_budget: Literal[-1] | None = not_supported()
    watermarking: Literal[False] | None = not_supported()
    lora_request: None = not_supported()
    # TensorRT-LLM's
    return_context_logits: Literal[False] | None = not_supported()
    disaggregated_params: None = not_supported()
    # SGLang's
    lora_path: None = not_supported()
    input_ids: None = not_supported()
    stop_regex: None = not_supported()
    custom_logit_processor: None = not_supported()
    session_params: None = not_supported()
    extra_key: None = not_supported()
    watermark: None = not_supported()
    # llama.cpp's. Those that only tune one of these, such as mirostat_tau, change nothing alone.
    repeat_penalty: float | None = not_supported(ge=1, le=1)
    typical_p: float | None = not_supported(ge=1, le=1)
    tfs_z: float | None = not_supported(ge=1, le=1)
    top_n_sigma: float | None = not_supported(le=0)
    xtc_probability: float | None = not_supported(ge=0, le=0)
    dynatemp_range: float | None = not_supported(ge=0, le=0)
    dry_multiplier: float | None = not_supported(ge=0, le=0)
    adaptive_target: float | None = not_supported(lt=0)
    mirostat: int | None = not_supported(ge=0, le=0)
    min_keep: int | None = not_supported(ge=0, le=1)
    n_probs: int | None = not_supported(ge=0, le=0)
    n_indent: int | None = not_supported(ge=0, le=0)
    n_cmpl: int | None = not_supported(ge=1, le=1)
    t_max_predict_ms: int | None = not_supported(le=0)
    grammar_lazy: Literal[False] | None = not_supported()
    post_sampling_probs: Literal[False] | None = not_supported()
    lora: list[Any] | None = not_supported(max_length=0)
    samplers: None = not_supported()

    @model_validator(mode="before")
    @classmethod
    def _best_of_all(cls, fields: Any) -> Any:
        """The best n of n sequences are all of them."""
        is_neutral = isinstance(fields, dict) and fields.get("best_of") == fields.get("n")
        return {**fields, "best_of": None} if is_neutral else fields

    @property
    def sequences(self) -> int:
        return self.n or 1


_Prompts: TypeAlias = Annotated[Strings, Field(min_length=1, max_length=limits.MAX_SEQUENCES)]
_TokenPrompts: TypeAlias = Annotated[
    list[TokenIds], Field(min_length=1, max_length=limits.MAX_SEQUENCES)
]


class CompletionRequest(GenerationRequest):
    prompt: _Prompts | TokenIds | _TokenPrompts | str
    logprobs: int | None = Field(default=None, ge=0, le=settings.MAX_TOP_LOGPROBS)

    suffix: Literal[""] | None = not_supported()
    prompt_embeds: None = not_supported()

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one else list(given)

    @property
    def sequences(self) -> int:
        return len(self.prompts) * (self.n or 1)


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds
