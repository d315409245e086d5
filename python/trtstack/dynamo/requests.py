"""Turns Dynamo's requests into `LLM`'s, and what they generate into its chunks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from trtstack.frontend.choices import Choices, Piece
from trtstack.llm import LLM, PreparedRequest, StructuredOutputsParams

Json = dict[str, Any]

_SAME_NAMES = (
    *("temperature", "top_k", "top_p", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("max_tokens", "min_tokens", "ignore_eos", "logprobs"),
)
_STOP_IDS = ("stop_token_ids", "stop_token_ids_hidden", "stop_token_ids_visible")
# The front end detokenizes, and so it applies these.
_OF_THE_FRONT_END = (
    *("stop", "include_stop_str_in_output", "skip_special_tokens", "formatted_prompt"),
    *("return_tokens_as_token_ids", "backend"),
)
# Dynamo's runtime ends a stream at its first finish reason, and so would cut other sequences off.
_NEUTRAL = {"n": 1, "best_of": 1, "use_beam_search": False, "length_penalty": 1}
_REFUSED_PARTS = ("multi_modal_data", "prompt_embeds", "encoder_result", "prefill_result")
_GUIDES = ("json", "regex", "choice", "grammar")


def prepare(llm: LLM, request: Mapping[str, Any]) -> PreparedRequest:
    """Raises ValueError for an option that is neither honoured nor neutral."""
    parts = ("sampling_options", "stop_conditions", "output_options")
    given = _set({name: v for part in parts for name, v in (request.get(part) or {}).items()})
    given |= _set((request.get("extra_args") or {}).get("sampling_options"))
    guide = _set(given.pop("guided_decoding", None))
    fields = {name: given.pop(name) for name in _SAME_NAMES if name in given}
    fields["stop_token_ids"] = [id_ for name in _STOP_IDS for id_ in given.pop(name, ())]
    if constraint := {name: guide.pop(name) for name in _GUIDES if name in guide}:
        if request.get("require_reasoning"):
            raise ValueError("an output format after reasoning is not supported through Dynamo")
        fields["structured_outputs"] = StructuredOutputsParams(**constraint)
    routing = request.get("routing") or {}
    left = given | guide | {name: request.get(name) for name in _REFUSED_PARTS}
    for name, value in _set(left | {"lora_name": routing.get("lora_name")}).items():
        if name not in _OF_THE_FRONT_END and value != _NEUTRAL.get(name):
            raise ValueError(f"{name} is not supported through Dynamo")

    fields = {"max_tokens": None, "detokenize": False} | fields
    extension = (request.get("extra_args") or {}).get("nvext") or {}
    return llm.prepare(
        {"prompt_token_ids": request["token_ids"]},
        dataclasses.replace(llm.get_default_sampling_params(), **fields),
        priority=-(routing.get("priority") or 0),  # Dynamo runs the highest first
        cache_salt=routing.get("cache_salt") or extension.get("cache_salt"),
    )


def chunk_of(piece: Piece, choices: Choices, llm: LLM) -> Json:
    chunk: Json = {"index": 0, "token_ids": piece.token_ids}
    if choices.prompts[0].params.logprobs is not None:
        assert llm.tokenizer is not None
        decode = llm.tokenizer.decode
        chunk["log_probs"] = [_finite(token.log_prob) for token in piece.scored_tokens]
        chunk["top_logprobs"] = [
            [
                {"rank": rank, "token_id": id_, "token": decode([id_]), "logprob": _finite(score)}
                for rank, (id_, score) in enumerate(token.top, 1)
            ]
            for token in piece.scored_tokens
        ]
    if piece.finish_reason is not None:
        chunk["finish_reason"] = piece.finish_reason
    # In every chunk, since the front end may end the stream itself, at a stop string.
    prompt, cached, generated = choices.usage()
    chunk["completion_usage"] = {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    return chunk


def _set(fields: Mapping[str, Any] | None) -> Json:
    return {name: value for name, value in (fields or {}).items() if value not in (None, [], {})}


def _finite(log_prob: float) -> float:
    return max(log_prob, -9999)
