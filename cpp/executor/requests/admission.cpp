#include "executor/requests/admission.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "runtime/sampling_spec.h"
#include "support/message.h"

namespace trtstack {
namespace {

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(message(parts...));
}

void check_at_least(std::string_view field, std::optional<std::int64_t> value, std::int64_t low) {
  if (value && *value < low) refuse(field, " must be at least ", low, ", but is ", *value);
}

void check_between(std::string_view field, std::optional<std::int32_t> value, std::int32_t low,
                   std::int32_t high) {
  if (value && (*value < low || *value > high)) {
    refuse(field, " must be between ", low, " and ", high, ", but is ", *value);
  }
}

// Every test below is false for NaN.
struct FloatRange {
  std::string_view description;
  bool (*holds)(float);
};
constexpr FloatRange kFinite{"finite", [](float x) { return std::isfinite(x); }};
constexpr FloatRange kPositive{"finite and above 0",
                               [](float x) { return std::isfinite(x) && x > 0; }};
constexpr FloatRange kNotNegative{"finite and at least 0",
                                  [](float x) { return std::isfinite(x) && x >= 0; }};
constexpr FloatRange kUnitInterval{"in [0, 1]", [](float x) { return x >= 0 && x <= 1; }};
constexpr FloatRange kPart{"in (0, 1)", [](float x) { return x > 0 && x < 1; }};
constexpr FloatRange kShare{"in (0, 1]", [](float x) { return x > 0 && x <= 1; }};

void check_float(std::string_view field, std::optional<float> value, const FloatRange& range) {
  if (value && !range.holds(*value)) {
    refuse(field, " must be ", range.description, ", but is ", *value);
  }
}

void check_token(std::string_view field, TokenId token, std::int32_t vocab_size) {
  if (token < 0 || token >= vocab_size) {
    refuse(field, " has token id ", token, ", but the vocabulary has ", vocab_size,
           " tokens (ids 0 to ", vocab_size - 1, ")");
  }
}

void check_words(std::string_view field, const std::vector<Tokens>& words,
                 std::int32_t vocab_size) {
  for (const Tokens& word : words) {
    if (word.empty()) refuse(field, " has an empty word");
    for (const TokenId token : word) check_token(field, token, vocab_size);
  }
}

void check_tokens(const Request& request, std::int32_t vocab_size) {
  for (const TokenId token : request.input_token_ids) {
    check_token("input_token_ids (the prompt)", token, vocab_size);
  }
  for (const TokenId token : request.end_ids) check_token("end_ids", token, vocab_size);
  check_words("stop_words", request.stop_words, vocab_size);
  check_words("bad_words", request.bad_words, vocab_size);
  for (const auto& [token, bias] : request.logit_bias) {
    check_token("logit_bias", token, vocab_size);
    if (std::isnan(bias) || bias == std::numeric_limits<float>::infinity()) {
      refuse("logit_bias for token id ", token, " must be finite or -inf, but is ", bias);
    }
  }
}

void check_lengths(const Request& request, const ExecutorLimits& limits, bool chunked_context) {
  const auto prompt_length = std::ssize(request.input_token_ids);
  if (prompt_length == 0) refuse("input_token_ids is empty: a prompt needs at least one token");
  if (prompt_length >= limits.max_seq_len) {
    refuse("the prompt has ", prompt_length, " tokens, but max_seq_len is ", limits.max_seq_len,
           ", which must hold the prompt and at least one generated token");
  }
  if (!chunked_context && prompt_length > limits.max_num_tokens) {
    refuse("the prompt has ", prompt_length, " tokens, but max_num_tokens is ",
           limits.max_num_tokens, " and enable_chunked_context is off");
  }
  check_at_least("max_tokens", request.max_tokens, 1);
}

void admit_guide(Request& request, const GuidedDecodingConfig& config) {
  if (config.library.empty()) {
    refuse(
        "guided_decoding_params needs llguidance: install trtstack's [serve] extra, or name the "
        "library in guided_decoding_config");
  }
  if (config.tokenizer_file.empty() && config.tokenizer_str.empty()) {
    refuse(
        "guided_decoding_params needs a tokenizer, and the engine has none: build it from a "
        "checkpoint with a tokenizer.json, or set guided_decoding_config.tokenizer_str");
  }
  const auto& [type, guide] = *request.guided_decoding_params;
  if (type == GuideType::kJson && !guide.empty()) refuse("the guide type JSON takes no guide");
  if (guide.size() > kMaxGuideBytes) {
    refuse("the guide of guided_decoding_params has ", guide.size(), " bytes, but the limit is ",
           kMaxGuideBytes);
  }
  if (guide.find('\0') != std::string::npos) {
    refuse("the guide of guided_decoding_params has a NUL character; write it as an escape");
  }
  if (request.end_ids.empty()) request.end_ids = config.stop_token_ids;
  if (request.end_ids.empty()) {
    refuse(
        "guided_decoding_params needs a token to end on: give the request an end id, or set "
        "guided_decoding_config.stop_token_ids");
  }
}

}  // namespace

void SamplingConfig::validate() const {
  check_at_least("top_k", top_k, 0);
  check_float("top_p", top_p, kShare);
  check_float("min_p", min_p, kUnitInterval);
  check_float("temperature", temperature, kNotNegative);
  check_at_least("min_tokens", min_tokens, 0);
  check_float("repetition_penalty", repetition_penalty, kPositive);
  check_float("presence_penalty", presence_penalty, kFinite);
  check_float("frequency_penalty", frequency_penalty, kFinite);
  check_between("num_return_sequences", num_return_sequences, 1, kMaxReturnSequences);
}

void validate_config(const ExecutorConfig& config) {
  check_at_least("max_batch_size", config.max_batch_size, 1);
  check_at_least("max_num_tokens", config.max_num_tokens, 1);
  check_at_least("max_seq_len", config.max_seq_len, 2);
  check_at_least("max_queue_size", config.max_queue_size, 0);
  check_at_least("num_threads", config.num_threads, 1);
  check_at_least("iter_stats_max_iterations", config.iter_stats_max_iterations, 0);
  check_at_least("request_stats_max_iterations", config.request_stats_max_iterations, 0);
  check_at_least("kv_cache_config.max_tokens", config.kv_cache_config.max_tokens, 1);
  check_at_least("kv_cache_config.event_buffer_max_size",
                 config.kv_cache_config.event_buffer_max_size, 0);
  check_float("kv_cache_config.free_gpu_memory_fraction",
              config.kv_cache_config.free_gpu_memory_fraction, kPart);
  if (config.speculative_config) {
    check_between("speculative_config.max_draft_len", config.speculative_config->max_draft_len, 1,
                  kMaxDraftLength);
  }
}

ExecutorLimits resolve_limits(const ExecutorConfig& config, const RunnerInfo& runner,
                              std::int32_t kv_capacity) {
  const auto lower = [](std::optional<std::int32_t> wanted, std::int32_t possible) {
    return std::min(wanted.value_or(possible), possible);
  };
  const std::int32_t max_num_tokens = lower(config.max_num_tokens, runner.max_tokens);
  return {
      .vocab_size = runner.vocab_size,
      .max_seq_len = lower(config.max_seq_len, std::min(runner.max_seq_len, kv_capacity)),
      // Every running sequence must be able to decode in every step.
      .max_batch_size = lower(config.max_batch_size, std::min(runner.max_slices, max_num_tokens)),
      .max_num_tokens = max_num_tokens};
}

void admit(Request& request, const ExecutorLimits& limits, const ExecutorConfig& config) {
  request.sampling_config.validate();
  check_lengths(request, limits, config.enable_chunked_context);
  if (request.guided_decoding_params) {
    static const GuidedDecodingConfig kUnset;
    admit_guide(request, config.guided_decoding_config ? *config.guided_decoding_config : kUnset);
  }
  check_tokens(request, limits.vocab_size);
  const std::int32_t max_alternatives = std::min(kMaxAlternatives, limits.vocab_size);
  check_between("top_log_probs", request.output_config.top_log_probs, 0, max_alternatives);
  check_between("prompt_log_probs", request.output_config.prompt_log_probs, 0, max_alternatives);
  check_float("priority", request.priority, kUnitInterval);
  if (request.allotted_time) check_at_least("allotted_time_ms", request.allotted_time->count(), 0);

  const auto prompt_length = static_cast<std::int32_t>(request.input_token_ids.size());
  request.max_tokens = std::min(request.max_tokens, limits.max_seq_len - prompt_length);
}

}  // namespace trtstack
