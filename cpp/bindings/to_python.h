// Responses and statistics leave as tuples and dicts, which trtstack.executor puts in classes.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "trtstack/config.h"
#include "trtstack/response.h"
#include "trtstack/stats.h"

namespace trtstack::bindings {

namespace py = pybind11;
using py::literals::operator""_a;

template <typename T>
py::bytes to_bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// The arguments of a ScoredTokens: a width, then ids and log-probabilities, [tokens, width] each.
inline py::tuple to_python(std::span<const ScoredToken> scored) {
  Tokens ids;
  std::vector<float> log_probs;
  const auto add = [&](const TokenLogProb& entry) {
    ids.push_back(entry.token);
    log_probs.push_back(entry.log_prob);
  };
  for (const ScoredToken& token : scored) {
    add(token.chosen);
    std::ranges::for_each(token.top, add);
  }
  const std::size_t width = scored.empty() ? 1 : 1 + scored.front().top.size();
  return py::make_tuple(width, to_bytes(ids), to_bytes(log_probs));
}

template <typename T>
  requires std::is_arithmetic_v<T>
py::list to_python(std::span<const T> numbers) {
  py::list list(numbers.size());
  for (std::size_t i = 0; i < numbers.size(); ++i) list[i] = numbers[i];
  return list;
}

// An array that responses share. It becomes Python's objects only when it is called.
struct SharedValues {
  std::function<py::object()> convert;
};

template <typename T>
py::object to_python(const SharedArray<T>& values) {
  if (!values.is_shared()) return to_python(std::span<const T>(values));
  return py::cast(SharedValues{[values] { return to_python(std::span<const T>(values)); }});
}

// A [rows, vocab_size] array that holds on to the values. It is read-only if they are shared.
inline py::array to_python(Logits logits) {
  using Values = SharedArray<float>;
  auto values = std::make_unique<Values>(std::move(logits.values));
  const py::capsule owner(values.get(), [](void* held) { delete static_cast<Values*>(held); });
  const Values& held = *values.release();
  const py::ssize_t columns = logits.vocab_size;
  const py::ssize_t rows = columns > 0 ? std::ssize(held) / columns : 0;
  py::array array = py::array_t<float>({rows, columns}, held.data(), owner);
  if (held.is_shared()) array.attr("setflags")("write"_a = false);
  return array;
}

// Seconds on the clock of Python's time.monotonic().
inline std::optional<double> to_seconds(std::optional<RequestPerfMetrics::TimePoint> time) {
  if (!time) return std::nullopt;
  return std::chrono::duration<double>(time->time_since_epoch()).count();
}

inline py::dict to_python(const RequestPerfMetrics& metrics) {
  const py::dict timing("arrival_time"_a = to_seconds(metrics.arrival_time),
                        "first_scheduled_time"_a = to_seconds(metrics.first_scheduled_time),
                        "first_token_time"_a = to_seconds(metrics.first_token_time),
                        "last_token_time"_a = to_seconds(metrics.last_token_time));
  const py::dict kv_cache("num_total_allocated_blocks"_a = metrics.num_total_allocated_blocks,
                          "num_new_allocated_blocks"_a = metrics.num_new_allocated_blocks,
                          "num_reused_blocks"_a = metrics.num_reused_blocks,
                          "num_missed_blocks"_a = metrics.num_missed_blocks);
  const py::dict drafts("total_draft_tokens"_a = metrics.total_draft_tokens,
                        "total_accepted_draft_tokens"_a = metrics.total_accepted_draft_tokens);
  return py::dict("timing_metrics"_a = timing, "kv_cache_metrics"_a = kv_cache,
                  "speculative_decoding"_a = drafts);
}

inline py::list to_python(std::vector<Response> responses);

// What OutputConfig asked for; usually empty. Takes the logits out of `result`.
inline py::dict take_optional_outputs(Result& result) {
  py::dict outputs;
  if (result.queue_seconds) outputs["queue_seconds"] = *result.queue_seconds;
  if (result.log_probs) outputs["log_probs"] = to_python(*result.log_probs);
  if (result.cum_log_prob) outputs["cum_log_prob"] = *result.cum_log_prob;
  if (!result.scored_tokens.empty()) outputs["scored_tokens"] = to_python(result.scored_tokens);
  if (result.scored_prompt) outputs["scored_prompt"] = to_python(*result.scored_prompt);
  if (result.perf_metrics) outputs["perf_metrics"] = to_python(*result.perf_metrics);
  if (result.context_logits) {
    outputs["context_logits"] = to_python(std::move(*result.context_logits));
  }
  if (result.generation_logits) {
    outputs["generation_logits"] = to_python(std::move(*result.generation_logits));
  }
  if (result.beam_score) outputs["beam_score"] = *result.beam_score;
  if (result.beams.empty()) return outputs;
  std::vector<Response> beams;
  beams.reserve(result.beams.size());
  for (Result& beam : result.beams) beams.push_back({.result = std::move(beam)});
  outputs["beams"] = to_python(std::move(beams));
  return outputs;
}

// Flat tuples, because a stream makes one of them for every token.
inline py::list to_python(std::vector<Response> responses) {
  py::list list;
  for (Response& response : responses) {
    Result& result = response.result;
    const py::object error = response.error
                                 ? py::object(py::make_tuple(*response.error, response.error_kind))
                                 : py::none();
    list.append(py::make_tuple(response.request_id, response.client_id, error, result.is_final,
                               to_python(result.output_token_ids),
                               static_cast<int>(result.finish_reason), result.sequence_index,
                               result.is_sequence_final, result.decoding_iter, result.end_token,
                               result.num_cached_tokens, take_optional_outputs(result)));
  }
  return list;
}

inline py::dict to_python(const KvCacheStats& stats) {
  return py::dict(
      "max_num_blocks"_a = stats.max_num_blocks, "free_num_blocks"_a = stats.free_num_blocks,
      "used_num_blocks"_a = stats.used_num_blocks, "tokens_per_block"_a = stats.tokens_per_block,
      "alloc_total_blocks"_a = stats.alloc_total_blocks,
      "alloc_new_blocks"_a = stats.alloc_new_blocks, "reused_blocks"_a = stats.reused_blocks,
      "missed_blocks"_a = stats.missed_blocks, "cache_hit_rate"_a = stats.cache_hit_rate,
      "max_num_state_slots"_a = stats.max_num_state_slots,
      "used_num_state_slots"_a = stats.used_num_state_slots,
      "num_state_snapshots"_a = stats.num_state_snapshots);
}

inline py::dict to_python(const InflightBatchingStats& stats) {
  return py::dict("num_scheduled_requests"_a = stats.num_scheduled_requests,
                  "num_context_requests"_a = stats.num_context_requests,
                  "num_gen_requests"_a = stats.num_gen_requests,
                  "num_paused_requests"_a = stats.num_paused_requests,
                  "num_ctx_tokens"_a = stats.num_ctx_tokens,
                  "avg_num_decoded_tokens_per_iter"_a = stats.avg_num_decoded_tokens_per_iter);
}

inline py::list to_python(const std::vector<KvTierStats>& tiers) {
  py::list list;
  for (const KvTierStats& tier : tiers) {
    list.append(py::dict("name"_a = tier.name, "used_bytes"_a = tier.used_bytes,
                         "max_bytes"_a = tier.max_bytes, "hit_blocks"_a = tier.hit_blocks,
                         "missed_blocks"_a = tier.missed_blocks,
                         "written_blocks"_a = tier.written_blocks,
                         "damaged_blocks"_a = tier.damaged_blocks, "errors"_a = tier.errors));
  }
  return list;
}

inline py::dict to_python(const SpecDecodingStats& stats) {
  return py::dict("num_draft_tokens"_a = stats.num_draft_tokens,
                  "num_accepted_tokens"_a = stats.num_accepted_tokens);
}

inline py::dict to_python(const PeftCacheStats& stats) {
  return py::dict("host_bytes"_a = stats.host_bytes, "max_host_bytes"_a = stats.max_host_bytes,
                  "device_bytes"_a = stats.device_bytes,
                  "max_device_bytes"_a = stats.max_device_bytes, "num_loads"_a = stats.num_loads,
                  "num_uploads"_a = stats.num_uploads);
}

inline py::dict to_python(const IterationStats& stats) {
  return py::dict("timestamp"_a = stats.timestamp, "iter"_a = stats.iter,
                  "iter_latency_ms"_a = stats.iter_latency_ms,
                  "num_active_requests"_a = stats.num_active_requests,
                  "num_queued_requests"_a = stats.num_queued_requests,
                  "num_completed_requests"_a = stats.num_completed_requests,
                  "max_num_active_requests"_a = stats.max_num_active_requests,
                  "gpu_mem_usage"_a = stats.gpu_mem_usage, "cpu_mem_usage"_a = stats.cpu_mem_usage,
                  "pinned_mem_usage"_a = stats.pinned_mem_usage,
                  "kv_cache_stats"_a = to_python(stats.kv_cache_stats),
                  "inflight_batching_stats"_a = to_python(stats.inflight_batching_stats),
                  "kv_tier_stats"_a = to_python(stats.kv_tier_stats),
                  "peft_cache_stats"_a = to_python(stats.peft_cache_stats),
                  "spec_decoding_stats"_a = to_python(stats.spec_decoding_stats));
}

inline py::dict to_python(const RequestStatsPerIteration& iteration) {
  py::list requests;
  for (const RequestStats& stats : iteration.request_stats) {
    requests.append(py::dict("id"_a = stats.id, "stage"_a = stats.stage,
                             "context_prefill_position"_a = stats.context_prefill_position,
                             "num_generated_tokens"_a = stats.num_generated_tokens,
                             "scheduled"_a = stats.scheduled, "paused"_a = stats.paused));
  }
  return py::dict("iter"_a = iteration.iter, "request_stats"_a = requests);
}

inline py::dict to_python(const ExecutorLimits& limits) {
  return py::dict("vocab_size"_a = limits.vocab_size, "max_seq_len"_a = limits.max_seq_len,
                  "max_batch_size"_a = limits.max_batch_size,
                  "max_num_tokens"_a = limits.max_num_tokens,
                  "max_beam_width"_a = limits.max_beam_width);
}

}  // namespace trtstack::bindings
