// What the executor gives back.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "trtstack/request.h"
#include "trtstack/shared_array.h"

namespace trtstack {

enum class FinishReason : std::uint8_t {
  kNotFinished,
  kEndId,
  kStopWords,
  kLength,
  kTimedOut,
  kCancelled,
};

struct TokenLogProb {
  TokenId token = 0;
  float log_prob = 0;
};

// One position's token and the likeliest tokens there, best first.
struct ScoredToken {
  TokenLogProb chosen;
  std::vector<TokenLogProb> top;
};

struct Logits {
  std::int32_t vocab_size = 0;
  SharedArray<float> values;  // [rows, vocab_size]
};

struct RequestPerfMetrics {
  using TimePoint = std::chrono::steady_clock::time_point;
  TimePoint arrival_time;
  std::optional<TimePoint> first_scheduled_time;
  std::optional<TimePoint> first_token_time;
  std::optional<TimePoint> last_token_time;
  // Of all the request's sequences, so far.
  std::int32_t total_draft_tokens = 0;
  std::int32_t total_accepted_draft_tokens = 0;
  // Of the sequence that the result belongs to, summed over the KV groups.
  std::int64_t num_total_allocated_blocks = 0;
  std::int64_t num_new_allocated_blocks = 0;
  std::int64_t num_reused_blocks = 0;
  std::int64_t num_missed_blocks = 0;
};

// Progress of one sequence of a request.
struct Result {
  bool is_final = false;  // the request's last response: all its sequences have ended
  bool is_sequence_final = false;
  std::int32_t sequence_index = 0;
  // Streaming: the tokens not yet sent. Otherwise the prompt, unless excluded, and all the rest.
  SharedArray<TokenId> output_token_ids;
  FinishReason finish_reason = FinishReason::kNotFinished;
  std::optional<TokenId> end_token;  // which of Request::end_ids ended the sequence
  std::int32_t decoding_iter = 0;
  std::int32_t num_cached_tokens = 0;  // prompt tokens that this request did not compute
  // From the request's arrival to its first step. In each sequence's first response, if it had one.
  std::optional<double> queue_seconds;

  // return_log_probs: one value for every generated token so far, sent or not.
  std::optional<SharedArray<float>> log_probs;
  std::optional<float> cum_log_prob;
  // top_log_probs: one entry for each generated token in output_token_ids, then the end token's.
  SharedArray<ScoredToken> scored_tokens;
  // prompt_log_probs: prompt tokens from the second on, in each sequence's first response.
  std::optional<SharedArray<ScoredToken>> scored_prompt;
  std::optional<Logits> context_logits;     // a row per prompt token, along with scored_prompt
  std::optional<Logits> generation_logits;  // a row per generated token in output_token_ids
  std::optional<RequestPerfMetrics> perf_metrics;

  // Of a beam search, best first, each with all of its output so far. The result that holds them
  // has the first one's tokens, and what concerns the prompt. A beam always has a cum_log_prob,
  // which counts its end token. Where too few are possible the rest are empty, and score -infinity.
  std::vector<Result> beams;
  std::optional<float> beam_score;  // of one of those
};

enum class ErrorKind : std::uint8_t {
  kRefused,  // the request is at fault
  kFailed,   // the engine is
};

// Either a result or an error. An error is the request's last response.
struct Response {
  RequestId request_id = 0;
  std::optional<std::uint64_t> client_id;
  std::optional<std::string> error;
  ErrorKind error_kind = ErrorKind::kRefused;
  Result result;
};

}  // namespace trtstack
