// What a caller asks of the executor. Everything is in token ids.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "trtstack/adapter.h"
#include "trtstack/logits_processor.h"

namespace trtstack {

using TokenId = std::int32_t;
using Tokens = std::vector<TokenId>;
using RequestId = std::uint64_t;

// Decoding is greedy unless top_k, top_p, a min_p above 0 or a temperature other than 1 is set:
// TensorRT-LLM's clients send a temperature of 1 unasked. A temperature of 0 or a top_k of 1 is
// always greedy.
struct SamplingConfig {
  std::optional<std::int32_t> top_k;  // 0 keeps every token
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> temperature;         // unset: 1
  std::optional<std::uint64_t> seed;        // unset: 0; sequence i draws from seed + i
  std::optional<std::int32_t> min_tokens;   // unset: 1; counts the token that ends the sequence
  std::optional<float> repetition_penalty;  // counts the prompt and the generated tokens
  std::optional<float> presence_penalty;    // counts generated tokens
  std::optional<float> frequency_penalty;   // counts generated tokens
  std::optional<std::int32_t> num_return_sequences;  // unset: 1, or every beam
  // No run of this many tokens comes twice, counting the prompt. 0 is off.
  std::optional<std::int32_t> no_repeat_ngram_size;

  // Above 1, beams are searched and nothing is sampled, whatever the first five fields say.
  std::int32_t beam_width = 1;
  std::optional<float> length_penalty;  // a beam's score is over length ^ this; unset: 0
  // Once beam_width beams have ended, the search stops: at once (1, or unset), when no running beam
  // scores better (0), or when none ever could (2).
  std::optional<std::int32_t> early_stopping;

  // Throws std::invalid_argument naming the field and its range.
  void validate() const;
};

// Log-probabilities are the log-softmax of the model's logits, before bias, penalties and
// temperature.
struct OutputConfig {
  bool exclude_input_from_output = false;
  bool return_log_probs = false;
  bool return_context_logits = false;
  bool return_generation_logits = false;
  bool return_perf_metrics = false;
  // When set: score each generated (or prompt) token and give this many top alternatives.
  std::optional<std::int32_t> top_log_probs;
  std::optional<std::int32_t> prompt_log_probs;
};

enum class GuideType : std::uint8_t {
  kJson,  // any JSON object; it takes no guide
  kJsonSchema,
  kRegex,
  kLarkGrammar,  // llguidance's dialect of Lark
};

inline constexpr std::size_t kMaxGuideBytes = std::size_t{256} << 10U;

// Restricts the output to a language. An end id is allowed only where the output is complete.
struct GuidedDecodingParams {
  GuideType guide_type = GuideType::kJson;
  std::string guide;
};

// A request's part in prefill/decode disaggregation. Without a store, neither changes anything.
enum class KvTransfer : std::uint8_t {
  kLocal,
  kSend,     // it ends only once its prompt's KV is in the store, or cannot be put there
  kReceive,  // its prompt's KV is fetched even where computing it looks quicker
};

// An image, or one tile of it, at a size that the engine's vision tower takes. It stands for a
// token of the prompt for each square of the tower's, in reading order.
struct Image {
  std::int32_t first_token = 0;  // index into Request::input_token_ids
  std::int32_t width = 0;
  std::int32_t height = 0;
  std::vector<std::uint8_t> pixels;  // [height, width, red green blue]
};

struct Request {
  Tokens input_token_ids;
  std::int32_t max_tokens = 0;
  bool streaming = false;
  SamplingConfig sampling_config;
  OutputConfig output_config;
  Tokens end_ids;                  // any of them ends a sequence and is left out of the output
  std::vector<Tokens> stop_words;  // a match ends the sequence and stays in the output
  std::vector<Tokens> bad_words;   // never completed
  std::map<TokenId, float> logit_bias;
  std::optional<std::uint64_t> client_id;
  float priority = 0.5F;  // in [0, 1]; higher runs first
  bool return_all_generated_tokens = false;
  std::optional<std::chrono::milliseconds> allotted_time;  // counted from enqueue
  std::string cache_salt;  // requests share cached KV only when their salts are equal
  std::optional<GuidedDecodingParams> guided_decoding_params;
  // One of ExecutorConfig's by its name, or one of its own.
  std::optional<std::string> logits_post_processor_name;
  LogitsPostProcessor logits_post_processor;
  KvTransfer kv_transfer = KvTransfer::kLocal;
  std::optional<LoraConfig> lora_config;
  std::vector<Image> images;  // in the prompt's order
};

}  // namespace trtstack
