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
// A length to this power stays within a double's range.
constexpr FloatRange kExponent{"in [-16, 16]", [](float x) { return x >= -16 && x <= 16; }};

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

void check_beams(const Request& request, const ExecutorLimits& limits) {
  const SamplingConfig& config = request.sampling_config;
  const std::int32_t width = config.beam_width;
  if (width == 1) {
    const float penalty = config.length_penalty.value_or(0);
    // Clients send one of these two unasked.
    if (penalty != 0 && penalty != 1) refuse("length_penalty needs a beam_width above 1");
    return;
  }
  if (width > limits.max_beam_width) {
    refuse("beam_width is ", width, ", but ",
           width > limits.max_batch_size ? message("max_batch_size is ", limits.max_batch_size)
                                         : message("max_beam_width is ", limits.max_beam_width));
  }
  if (config.num_return_sequences > width) {
    refuse("num_return_sequences is ", *config.num_return_sequences, ", but beam_width is ", width);
  }
  if (request.guided_decoding_params) {
    refuse("guided_decoding_params (structured output) is not supported with beam search");
  }
  if (request.streaming && !request.return_all_generated_tokens) {
    refuse(
        "streaming with a beam_width above 1 needs return_all_generated_tokens, since a beam's "
        "earlier tokens may change");
  }
}

void admit_processor(Request& request, const LogitsPostProcessorConfig& config) {
  if (!request.logits_post_processor_name) return;
  const std::string& name = *request.logits_post_processor_name;
  if (request.logits_post_processor) {
    refuse("give a logits_post_processor or a logits_post_processor_name, not both");
  }
  if (name == kBatchedPostProcessorName) {
    if (config.processor_batched) return;
    refuse("the request asks for the batched logits processor, but the executor was given none");
  }
  const auto found = config.processor_map.find(name);
  if (found == config.processor_map.end()) {
    refuse("logits_post_processor_name is '", name, "', which is not in the processor_map");
  }
  request.logits_post_processor = found->second;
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
  check_at_least("no_repeat_ngram_size", no_repeat_ngram_size, 0);
  check_between("beam_width", beam_width, 1, kMaxReturnSequences);
  check_float("length_penalty", length_penalty, kExponent);
  check_between("early_stopping", early_stopping, 0, 2);
}

void validate_config(const ExecutorConfig& config) {
  for (const auto& [name, processor] : config.logits_post_processor_config.processor_map) {
    if (!processor) refuse("the processor_map has no processor for '", name, "'");
    if (name == kBatchedPostProcessorName) {
      refuse("the processor_map may not use the name '", name, "', which is processor_batched's");
    }
  }
  check_at_least("max_beam_width", config.max_beam_width, 1);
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
  check_float("peft_cache_config.device_cache_percent",
              config.peft_cache_config.device_cache_percent, kPart);
  if (config.speculative_config) {
    check_between("speculative_config.max_draft_len", config.speculative_config->max_draft_len, 0,
                  kMaxDraftLength);
  }
}

ExecutorLimits resolve_limits(const ExecutorConfig& config, const RunnerInfo& runner,
                              std::int32_t kv_capacity) {
  const auto lower = [](std::optional<std::int32_t> wanted, std::int32_t possible) {
    return std::min(wanted.value_or(possible), possible);
  };
  const std::int32_t max_num_tokens = lower(config.max_num_tokens, runner.max_tokens);
  // Every running sequence must be able to decode in every step.
  const std::int32_t max_batch_size =
      lower(config.max_batch_size, std::min(runner.max_slices, max_num_tokens));
  return {.vocab_size = runner.vocab_size,
          .max_seq_len = lower(config.max_seq_len, std::min(runner.max_seq_len, kv_capacity)),
          .max_batch_size = max_batch_size,
          .max_num_tokens = max_num_tokens,
          .max_beam_width =
              lower(config.max_beam_width, std::min(max_batch_size, kMaxReturnSequences))};
}

void admit(Request& request, const ExecutorLimits& limits, const ExecutorConfig& config) {
  request.sampling_config.validate();
  check_lengths(request, limits, config.enable_chunked_context);
  check_beams(request, limits);
  admit_processor(request, config.logits_post_processor_config);
  if (request.guided_decoding_params) {
    static const GuidedDecodingConfig kUnset;
    admit_guide(request, config.guided_decoding_config ? *config.guided_decoding_config : kUnset);
  }
  check_tokens(request, limits.vocab_size);
  const std::int32_t max_alternatives = std::min(kMaxAlternatives, limits.vocab_size);
  check_between("top_log_probs", request.output_config.top_log_probs, 0, max_alternatives);
  check_between("prompt_log_probs", request.output_config.prompt_log_probs, 0, max_alternatives);
  if (request.lora_config && request.lora_config->task.empty()) refuse("lora_config has no task");
  check_float("priority", request.priority, kUnitInterval);
  if (request.allotted_time) check_at_least("allotted_time_ms", request.allotted_time->count(), 0);

  const auto prompt_length = static_cast<std::int32_t>(request.input_token_ids.size());
  request.max_tokens = std::min(request.max_tokens, limits.max_seq_len - prompt_length);
  std::optional<std::int32_t>& ngram = request.sampling_config.no_repeat_ngram_size;
  if (ngram == 0 || ngram >= prompt_length + request.max_tokens) ngram.reset();
}

}  // namespace trtstack
