"""The fields that the generating routes share. These models are also the OpenAPI schema.

Null means the default everywhere, and unknown fields are dropped, since routers add their own.
"""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from trtstack.serve import settings

NOT_SUPPORTED = "Not supported: only a value that changes nothing is accepted."
INT32_MAX = 2**31 - 1

TokenId: TypeAlias = Annotated[int, Field(ge=0, le=INT32_MAX)]
TokenIds: TypeAlias = Annotated[list[TokenId], Field(fail_fast=True)]
Strings: TypeAlias = Annotated[list[str], Field(fail_fast=True)]
Word: TypeAlias = Annotated[str, Field(min_length=1, max_length=settings.MAX_WORD_LENGTH)]
Grammar: TypeAlias = Annotated[str, Field(max_length=settings.MAX_GRAMMAR_LENGTH)]
JsonObject: TypeAlias = dict[str, Any]
_Stops: TypeAlias = Annotated[list[Word], Field(max_length=settings.MAX_STOPS)]
_BiasKey: TypeAlias = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
_Bias: TypeAlias = Annotated[float, Field(ge=-100, le=100)]


def not_supported(**settings: Any) -> Any:
    """An option of OpenAI's, vLLM's or SGLang's that we lack. Its type lists the neutral values."""
    return Field(default=None, description=NOT_SUPPORTED, **settings)


class Model(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class ModelRequest(Model):
    model: str | None = None


class StreamOptions(Model):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(Model):
    name: str | None = None
    json_schema: JsonObject = Field(alias="schema")


class ResponseFormat(Model):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Model):
    json_schema: JsonObject | Grammar | None = Field(default=None, alias="json")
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
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(default=None, ge=1, le=settings.MAX_SEQUENCES)
    max_tokens: int | None = Field(default=None, ge=0, le=INT32_MAX)
    max_completion_tokens: int | None = Field(default=None, ge=1, le=INT32_MAX)
    min_tokens: int | None = Field(default=None, ge=0, lt=INT32_MAX)

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1, le=INT32_MAX)
    top_p: float | None = Field(default=None, gt=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    logit_bias: dict[_BiasKey, _Bias] | None = Field(
        default=None,
        max_length=settings.MAX_TOKEN_SETTINGS,
        json_schema_extra={"propertyNames": {"pattern": r"^[0-9]{1,10}$"}},
    )
    bad_words: list[Word] | None = Field(default=None, max_length=settings.MAX_BAD_WORDS)

    stop: _Stops | Word | None = None
    stop_token_ids: TokenIds | None = Field(default=None, max_length=settings.MAX_TOKEN_SETTINGS)
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | Grammar | None = None
    guided_regex: Grammar | None = None
    guided_choice: Strings | None = None
    guided_grammar: Grammar | None = None

    priority: int | None = Field(default=None, ge=-(2**23), le=2**23)
    cache_salt: Word | None = None
    kv_transfer_params: KvTransferParams | None = None

    best_of: Literal[1] | None = not_supported()
    use_beam_search: Literal[False] | None = not_supported()
    length_penalty: float | None = not_supported(ge=1, le=1)
    prompt_logprobs: None = not_supported()
    truncate_prompt_tokens: None = not_supported()
    allowed_token_ids: None = not_supported()
    logits_processors: None = not_supported()
    return_tokens_as_token_ids: Literal[False] | None = not_supported()
    return_hidden_states: Literal[False] | None = not_supported()
    no_stop_trim: Literal[False] | None = not_supported()
    guided_whitespace_pattern: None = not_supported()
    structural_tag: None = not_supported()
    regex: None = not_supported()
    ebnf: None = not_supported()
    lora_path: None = not_supported()


_Prompts: TypeAlias = Annotated[Strings, Field(min_length=1, max_length=settings.MAX_SEQUENCES)]
_TokenPrompts: TypeAlias = Annotated[
    list[TokenIds], Field(min_length=1, max_length=settings.MAX_SEQUENCES)
]


class CompletionRequest(GenerationRequest):
    prompt: _Prompts | TokenIds | _TokenPrompts | str
    echo: bool | None = None
    logprobs: int | None = Field(default=None, ge=0, le=settings.MAX_TOP_LOGPROBS)

    suffix: Literal[""] | None = not_supported()
    prompt_embeds: None = not_supported()


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds
