"""Gathers one sequence's updates into the values of its output tensors."""

from datetime import timedelta
from typing import Any

import numpy as np

from trtstack.executor import RequestPerfMetrics
from trtstack.llm import Update
from trtstack.triton.inputs import Fields
from trtstack.triton.requests import Row


class SequenceOutput:
    def __init__(self, row: Row, batch_index: int) -> None:
        self._row = row
        self._batch_index = batch_index
        self._updates: list[Update] = []  # since the last take()
        self._length = 0
        self._text = ""  # all of it, for the LLM API's form

    def add(self, update: Update) -> None:
        self._updates.append(update)

    def take(self) -> Fields:
        """What has been added since the previous call, by the outputs' names."""
        row, updates, self._updates = self._row, self._updates, []
        last = updates[-1].result
        # An update's tokens may end in the end id, and a result's may run past a stop word.
        tokens = [t for u in updates for t in u.result.output_token_ids[0][: len(u.token_ids)]]
        self._length += len(tokens)
        values: Fields = {"batch_index": self._batch_index, "sequence_index": last.sequence_index}
        if row.text is None:
            ids: Any = tokens
            if row.repeats_prompt:
                ids = np.concatenate([row.request.input_token_ids, np.array(tokens, np.int32)])
            values |= {"output_ids": ids, "sequence_length": len(ids)}
        else:
            prompt = row.fields["text_input"] if row.repeats_prompt else ""
            text = "".join([update.text for update in updates])
            if row.is_llm_api:
                text = self._text = self._text + text
                values |= _reasons(row, updates[-1])
            else:
                text += updates[-1].stop_string or ""
            values["text_output"] = (prompt + text).encode()

        if row.fields.get("return_num_input_tokens"):
            values["num_input_tokens"] = len(row.request.input_token_ids)
        if row.fields.get("return_num_output_tokens"):
            values["num_output_tokens"] = len(tokens)
        if (scores := last.log_probs) is not None:  # of the whole sequence, in a stream too
            total = sum(scores[0][: self._length])
            if last.beam_score is not None and last.cum_log_probs and not updates[-1].stop_string:
                total = last.cum_log_probs[0]  # with its end token's, which it was ranked by
            if row.fields.get("return_cumulative_logprob"):
                values["cumulative_logprob"] = total
            if row.fields.get("return_log_probs"):
                values["output_log_probs"] = np.array(scores[0][: self._length], np.float32)
                values["cum_log_probs"] = total
        if last.request_perf_metrics is not None:
            values |= _perf_metrics(last.request_perf_metrics, row.is_llm_api)
        return values | _logits(updates, len(tokens))


def _reasons(row: Row, update: Update) -> dict[str, bytes]:
    """The LLM API's backend writes "None" where there is none."""
    finish = "cancelled" if update.finish_reason == "abort" else update.finish_reason
    reasons = {"finish_reason": finish, "stop_reason": update.stop_string}
    return {
        name: str(reasons[name]).encode() for name in reasons if row.fields.get(f"return_{name}")
    }


def _logits(updates: list[Update], num_tokens: int) -> dict[str, Any]:
    values = {}
    if (context := updates[0].result.context_logits) is not None:
        values["context_logits"] = context
    given = (update.result.generation_logits for update in updates)
    if rows := [logits[0] for logits in given if logits is not None]:
        values["generation_logits"] = np.concatenate(rows)[:num_tokens]
    return values


def _perf_metrics(metrics: RequestPerfMetrics, is_llm_api: bool) -> dict[str, float]:
    blocks, times = metrics.kv_cache_metrics, metrics.timing_metrics
    drafts = metrics.speculative_decoding
    of_the_llm_api = {
        "kv_cache_reused_block": blocks.num_reused_blocks,
        "kv_cache_missed_block": blocks.num_missed_blocks,
        "kv_cache_hit_rate": blocks.kv_cache_hit_rate,
    }
    return {
        **(of_the_llm_api if is_llm_api else {}),
        "acceptance_rate": drafts.acceptance_rate,
        "total_accepted_draft_tokens": drafts.total_accepted_draft_tokens,
        "total_draft_tokens": drafts.total_draft_tokens,
        "kv_cache_reused_blocks": blocks.num_reused_blocks,
        "kv_cache_alloc_new_blocks": blocks.num_new_allocated_blocks,
        "kv_cache_alloc_total_blocks": blocks.num_total_allocated_blocks,
        "arrival_time_ns": _nanoseconds(times.arrival_time),
        "first_scheduled_time_ns": _nanoseconds(times.first_scheduled_time),
        "first_token_time_ns": _nanoseconds(times.first_token_time),
        "last_token_time_ns": _nanoseconds(times.last_token_time),
    }


def _nanoseconds(time: timedelta | None) -> int:
    return 0 if time is None else time // timedelta(microseconds=1) * 1000
