"""Foreign names for what one request asks. Our own are the fields of `SamplingParams`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from trtstack.compat.engine_options import (
    ADAPTERS,
    BEAMS,
    DRAFTS,
    ENGINE_OPTIONS,
    OTHER_INPUTS,
    RETENTION,
    TRANSFER,
)
from trtstack.compat.rules import (
    Rule,
    Settings,
    Table,
    Translation,
    is_neutral,
    no_effect,
    refused,
    same_as,
    switch_for,
)

T = TypeVar("T")

_ALSO_OF_ENGINES = """eagle_choices eagle_posterior_threshold eagle_use_dynamic_tree
    fail_fast_on_attention_window_too_large lookahead_config medusa_choices mm_embedding_offloading
    sink_token_length"""


def _beams(width: object) -> Settings:
    return {} if is_neutral(width, [1]) else {"use_beam_search": True, "best_of": width, "n": width}


SAMPLING_OPTIONS: Table = {
    **{name: ENGINE_OPTIONS[name] for name in _ALSO_OF_ENGINES.split()},
    "max_new_tokens": same_as("max_tokens"),
    "min_length": same_as("min_tokens"),
    "random_seed": same_as("seed"),
    "num_return_sequences": same_as("n"),
    "guided_decoding": same_as("structured_outputs"),
    "bad": same_as("bad_words", lambda words: [words] if isinstance(words, str) else words),
    "return_log_probs": switch_for(logprobs=0),
    **dict.fromkeys(["beam_width", "num_beams"], Rule(_beams)),
    **no_effect("top_p_min top_p_reset_ids skip_clone trace_headers"),
    **no_effect("spaces_between_special_tokens chat_template_content_format"),
    **refused("beam_search_diversity_rate beam_width_array", BEAMS),
    **refused("top_p_decay", "top_p is the same for every token", 1),
    **refused("prompt_ignore_length", "presence_penalty leaves out the whole prompt"),
    **refused(
        "logits_processors allowed_token_ids extra_args",
        "use logit_bias, or a logits_processor with TensorRT-LLM's arguments",
    ),
    **refused("eagle_config external_draft_tokens_config draft_tokens_list", DRAFTS),
    **refused("stopping_criteria", "use stop words, or stream and stop reading"),
    **refused("prompt_adapter_request prompt_tuning_config", ADAPTERS),
    **refused(
        "return_encoder_output additional_model_outputs encoder_input_ids encoder_input_features "
        "encoder_output_lengths cross_attention_masks mrope_params position_ids prompt_table "
        "prompt_tasks input_token_extra_ids language_adapter_uids prompt_table_path "
        "encoder_input_token_ids encoder_output_length cross_attention_mask mrope_config queries "
        "mm_processor_kwargs",
        OTHER_INPUTS,
    ),
    **refused("kv_cache_retention_config", RETENTION),
    **refused("disaggregated_params context_phase_params", TRANSFER),
    **refused("guided_options_request tokenization_kwargs", "put it in SamplingParams"),
    **refused("scheduling_params", "use priority"),
}

GUIDE_OPTIONS: Table = {
    **no_effect("backend disable_fallback"),
    **refused("structural_tag", "give `chat` tools, and a tool_choice"),
    **refused(
        "whitespace_pattern disable_any_whitespace disable_additional_properties",
        "put it in the schema",
    ),
}


def also_takes(table: Table, *only: str) -> Callable[[type[T]], type[T]]:
    """Lets a dataclass take the table's names, or `only` these, as keywords and attributes."""
    table = {name: table[name] for name in only or table}

    def decorate(cls: Any) -> Any:
        init = cls.__init__

        @functools.wraps(init)
        def translating_init(self: object, *args: Any, **given: Any) -> None:
            for name in [name for name in given if name in table]:
                for ours, value in Translation(table).read({name: given.pop(name)}).items():
                    if given.get(ours) is None:
                        given[ours] = value
                    elif table[name].ours:
                        raise TypeError(f"{name} is another name for {ours}: give only one")
            init(self, *args, **given)

        cls.__init__ = translating_init
        for name, rule in table.items():
            setattr(cls, name, _attribute(name, rule))
        return cls

    return decorate


def _attribute(name: str, rule: Rule) -> property:
    def write(self: object, value: object) -> None:
        settings = Translation({name: rule}).read({name: value})
        if rule.ours and not settings:
            settings = {rule.ours: None}
        for ours, setting in settings.items():
            setattr(self, ours, setting)

    return property(lambda self: rule.ours and getattr(self, rule.ours), write)


def check_neutral(method: str, given: dict[str, Any]) -> None:
    """For the keywords that a method takes only in order to refuse them by name."""
    for name in given:
        if name not in SAMPLING_OPTIONS or SAMPLING_OPTIONS[name].ours:
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")
    if settings := Translation(SAMPLING_OPTIONS).read(given):
        raise TypeError(f"{method}() takes {', '.join(settings)} in its SamplingParams")
