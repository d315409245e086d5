"""Turns a prompt and its `SamplingParams` into a request for the executor."""

import copy
import functools
import json
import operator
import random
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, TypeAlias

from trtstack.conversation import TextOptions, Turn, bind
from trtstack.executor import ExecutorLimits, KvTransfer, OutputConfig, Request
from trtstack.executor.processors import Processor, run_processor
from trtstack.images import NO_TOWER, ImageFormat, Picture, open_pictures
from trtstack.llm.generation import Update
from trtstack.llm.sampling_params import SamplingParams
from trtstack.support.progress import show_notice
from trtstack.text import Tokenizer

# Text, token ids, or a dict with "prompt" or "prompt_token_ids", and optionally "cache_salt".
# `LLM.chat_prompt` may add "turn", which says how to read the output. "multi_modal_data" is
# {"image": one or a list}: text has a placeholder for each, and token ids have all of their tokens.
Prompt: TypeAlias = str | Iterable[int] | Mapping[str, Any]

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt", "turn", "multi_modal_data"}
# Integers up to this size map to distinct float32 values in the executor's range of [0, 1].
MAX_PRIORITY = 1 << 23


@dataclass(frozen=True)
class PreparedRequest:
    """`request` and `text` are the arguments of `LLM.submit`."""

    request: Request
    text: TextOptions | None  # None: the outputs have no text
    prompt: str | None  # None when it was given as token ids
    token_ids: list[int]
    params: SamplingParams

    @property
    def needs_each_token(self) -> bool:
        """Stops are matched as text, and parsing a long output at once would hold up others."""
        return self.text is not None and bool(self.text.stop or self.text.turn)

    def stop_reason(self, update: Update) -> int | str | None:
        """The stop string or stop token id that ended a sequence; None for EOS."""
        if update.stop_string is not None:
            return update.stop_string
        end_token, stop_token_ids = update.result.end_token, self.params.stop_token_ids
        return end_token if stop_token_ids is not None and end_token in stop_token_ids else None


def as_batch(prompts: Prompt | Iterable[Prompt]) -> tuple[list[Any], bool]:
    """Also says whether it was one prompt, and no list of them."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts], True
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return ([items], True) if items and isinstance(items[0], Number) else (items, False)


@dataclass(frozen=True)
class RequestFactory:
    tokenizer: Tokenizer | None
    eos_token_ids: Sequence[int]
    limits: ExecutorLimits
    seeds: random.Random | None = None  # for requests that have no seed
    images: ImageFormat | None = None

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        priority: int,
        cache_salt: str | None,
        kv_transfer: KvTransfer,
    ) -> PreparedRequest:
        if not isinstance(params, SamplingParams):
            raise ValueError(f"expected SamplingParams, not {reprlib.repr(params)}")
        params = copy.copy(params)  # the caller may change its own while this request runs
        params.validate()
        if params.seed is None and self.seeds is not None:
            params.seed = self.seeds.getrandbits(64)
        if params.stop:
            self.require_tokenizer("stop strings")
        self._checked_ids("logit_bias", params.logit_bias or ())
        fields = _prompt_fields(prompt)
        pictures = self._pictures(fields.get("multi_modal_data"))
        token_ids = self._token_ids(fields, pictures, params)
        token_ids = token_ids[-(params.truncate_prompt_tokens or 0) :]
        room = max(1, self.limits.max_seq_len - len(token_ids))
        stops = params.stop_token_ids
        stop_token_ids = [] if stops is None else self._checked_ids("stop_token_ids", stops)
        bad_token_ids = self._checked_ids("bad_token_ids", params.bad_token_ids or ())
        request = Request(
            token_ids,
            min(params.max_tokens or room, room),
            streaming=True,
            sampling_config=params.to_sampling_config(),
            output_config=OutputConfig(
                exclude_input_from_output=True,
                return_context_logits=params.return_context_logits,
                return_generation_logits=params.return_generation_logits,
                return_perf_metrics=params.return_perf_metrics,
                top_log_probs=params.logprobs,
                prompt_log_probs=params.prompt_logprobs,
            ),
            end_ids=[*self._eos_token_ids(params), *stop_token_ids],
            bad_words=self._bad_words(params.bad_words or ()) + [[bad] for bad in bad_token_ids],
            embedding_bias=params.embedding_bias,
            logit_bias=params.logit_bias,
            priority=_executor_priority(priority),
            cache_salt=_joined_salt(cache_salt, fields.get("cache_salt")),
            kv_transfer=kv_transfer,
        )
        _add_processors(request, params)
        if request.sampling_config.beam_width > 1:
            self._adapt_to_beams(request, params)
        wanted = params.structured_outputs
        guide = wanted.to_guided_decoding_params() if wanted else None
        if (turn := fields.get("turn")) is not None:
            if not isinstance(turn, Turn):
                raise ValueError("a prompt's 'turn' must be the one that chat_prompt gave")
            turn, guide = bind(turn, guide, self.require_tokenizer("conversations"))
        request.guided_decoding_params = guide
        fits = len(token_ids) < self.limits.max_seq_len  # or the executor refuses it
        if pictures and self.images and fits:
            request.images = self.images.place(token_ids, pictures)
        text = _text_options(params, turn) if params.detokenize and self.tokenizer else None
        return PreparedRequest(request, text, fields.get("prompt"), token_ids, params)

    def require_tokenizer(self, feature: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{feature} need a tokenizer, and this engine serves token ids only")
        return self.tokenizer

    def _adapt_to_beams(self, request: Request, params: SamplingParams) -> None:
        """The search knows a stop string by its usual tokens. Spelt otherwise, it is cut later."""
        request.streaming = False  # no token is certain until the end
        request.stop_words = [
            spelling
            for word in params.stop_strings
            for spelling in self.require_tokenizer("stop strings").spellings(word)
        ]
        neutral = {"temperature": (0, 1), "top_k": (-1, 0, 1), "top_p": (1,), "min_p": (0,)}
        if unused := [
            name for name in neutral if getattr(params, name) not in (None, *neutral[name])
        ]:
            _notice_once(f"accepted, with no effect on beam search: {', '.join(unused)}")

    def _pictures(self, data: object) -> list[Picture]:
        if data is None:
            return []
        if not isinstance(data, Mapping) or data.keys() - {"image"}:
            raise ValueError("multi_modal_data must be a dict that holds only 'image'")
        given = data.get("image", ())
        given = given if isinstance(given, list | tuple) else [given]
        if given and self.images is None:
            raise ValueError(NO_TOWER)
        return open_pictures((each, False) for each in given)

    def _token_ids(
        self, fields: Mapping[str, Any], pictures: Sequence[Picture], params: SamplingParams
    ) -> list[int]:
        if (given := fields.get("prompt_token_ids")) is not None:
            return self._checked_ids("the prompt", given)
        if not isinstance(fields.get("prompt"), str):
            raise ValueError("a prompt dict needs text in 'prompt', or 'prompt_token_ids'")
        tokenizer = self.require_tokenizer("text prompts")
        most = None if params.truncate_prompt_tokens else self.limits.max_seq_len
        text, adds = fields["prompt"], params.add_special_tokens
        if pictures and self.images:
            text = self.images.expand(text, pictures, tokenizer, self.limits.max_seq_len)
        return tokenizer.encode(text, add_special_tokens=adds, max_tokens=most)

    def _eos_token_ids(self, params: SamplingParams) -> Sequence[int]:
        if params.ignore_eos or params.end_id == -1:
            return ()
        if params.end_id is None or params.end_id in self.eos_token_ids:
            return self.eos_token_ids
        return self._checked_ids("end_id", [params.end_id])

    def _checked_ids(self, name: str, given: Any) -> list[int]:
        try:
            token_ids = list(map(operator.index, given))
        except TypeError:
            raise ValueError(f"{name} must hold token ids, but is {reprlib.repr(given)}") from None
        vocabulary = range(self.limits.vocab_size)
        for token_id in token_ids:
            if token_id not in vocabulary:
                raise ValueError(
                    f"{name} has the token id {token_id}, "
                    f"outside the vocabulary of {len(vocabulary)} tokens"
                )
        return token_ids

    def _bad_words(self, words: Sequence[str]) -> list[list[int]]:
        return [
            spelling
            for word in words
            for spelling in self.require_tokenizer("bad_words").spellings(word)
        ]


_notice_once = functools.cache(show_notice)


def _add_processors(request: Request, params: SamplingParams) -> None:
    request.logits_post_processor_name = params.logits_post_processor_name
    if params.apply_batched_logits_processor:
        request.logits_post_processor_name = Request.BATCHED_POST_PROCESSOR_NAME
    if processors := params.processors:
        request.logits_post_processor = functools.partial(_run_in_order, processors)


def _run_in_order(processors: list[Processor], *arguments: object) -> None:
    for processor in processors:
        run_processor(processor, *arguments)


def _text_options(params: SamplingParams, turn: Turn | None) -> TextOptions:
    return TextOptions(
        stop=params.stop_strings,
        include_stop_str_in_output=params.include_stop_str_in_output,
        skip_special_tokens=params.skip_special_tokens,
        min_tokens=params.min_tokens or 0,
        turn=turn if turn and turn.markers else None,
    )


def _prompt_fields(prompt: Prompt) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
        raise ValueError(f"a prompt is text or token ids, not {reprlib.repr(prompt)}")
    if not isinstance(prompt, Mapping):
        return {"prompt_token_ids": prompt}
    if unknown := sorted(set(prompt) - _PROMPT_KEYS):
        raise ValueError(f"a prompt dict may hold {sorted(_PROMPT_KEYS)}, not {unknown}")
    return prompt


def _joined_salt(callers: str | None, prompts: str | None) -> str | None:
    """A prompt's own salt narrows the caller's, and can never stand for another caller's."""
    if not isinstance(callers, str | None) or not isinstance(prompts, str | None):
        raise ValueError("cache_salt must be text")
    if not (callers and prompts) or callers == prompts:
        return callers or prompts
    return json.dumps([callers, prompts])


def _executor_priority(priority: int) -> float:
    """vLLM runs the lowest integer first; the executor runs the highest fraction first."""
    if not isinstance(priority, Number) or not -MAX_PRIORITY <= priority <= MAX_PRIORITY:
        raise ValueError(f"priority must be an integer within ±{MAX_PRIORITY}, not {priority!r}")
    return 0.5 - priority / (2 * MAX_PRIORITY)
