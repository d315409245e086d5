#include "reference.h"

#include <algorithm>
#include <iterator>
#include <limits>

#include "fake_grammar.h"
#include "fake_model.h"

namespace trtstack::testing {
namespace {

bool has_suffix(const Tokens& tokens, const Tokens& word) {
  return tokens.size() >= word.size() && std::equal(word.rbegin(), word.rend(), tokens.rbegin());
}

ScoredToken score(const std::vector<float>& logits, TokenId token, std::int32_t num_top) {
  const SampledToken given = sample(logits, {.given_token = token, .want_log_prob = true}, {});
  ScoredToken scored{{token, given.log_prob}};
  for (const auto& [id, log_prob] : likeliest(logits, num_top))
    scored.top.push_back({id, log_prob});
  return scored;
}

bool is_end(const Request& request, TokenId token) {
  if (request.guided_decoding_params && request.end_ids.empty()) return token == kDefaultEndId;
  return std::ranges::count(request.end_ids, token) > 0;
}

// By the grammar and min_tokens.
bool is_allowed(const Request& request, const Tokens& generated, TokenId token) {
  const bool may_end = std::ssize(generated) + 1 >= request.sampling_config.min_tokens.value_or(1);
  if (!request.guided_decoding_params) return may_end || !is_end(request, token);
  FakeGrammar grammar(request.guided_decoding_params->guide);
  for (const TokenId earlier : generated) grammar.consume(earlier);
  if (!is_end(request, token)) return grammar.allows(token);
  return grammar.is_complete() && (may_end || grammar.is_exhausted());
}

SampledToken draw_next(const Request& request, std::int32_t sequence_index, const Tokens& generated,
                       const std::vector<float>& logits) {
  const SamplingConfig& config = request.sampling_config;
  Tokens text = request.input_token_ids;
  text.insert(text.end(), generated.begin(), generated.end());

  std::vector<TokenAdjustment> adjustments;
  for (TokenId token = 0; token < kVocabSize; ++token) {
    text.push_back(token);
    const bool banned = !is_allowed(request, generated, token) ||
                        std::ranges::any_of(request.bad_words, [&](const Tokens& word) {
                          return has_suffix(text, word);
                        });
    text.pop_back();
    const float bias = request.logit_bias.contains(token) ? request.logit_bias.at(token) : 0;
    adjustments.push_back({token, banned ? -std::numeric_limits<float>::infinity() : bias,
                           static_cast<std::int32_t>(std::ranges::count(generated, token)),
                           std::ranges::count(request.input_token_ids, token) > 0});
  }
  const float temperature = config.temperature.value_or(1);
  const SampleSpec spec{
      .temperature = config.top_k || config.top_p || temperature != 1 ? temperature : 0,
      .top_k = config.top_k.value_or(0),
      .seed = config.seed.value_or(0) + sequence_index,
      .position = static_cast<std::int32_t>(text.size()),
      .repetition_penalty = config.repetition_penalty.value_or(1),
      .presence_penalty = config.presence_penalty.value_or(0),
      .frequency_penalty = config.frequency_penalty.value_or(0)};
  return sample(logits, spec, adjustments);
}

bool stops(const Request& request, const Tokens& generated) {
  return std::ssize(generated) >= request.sampling_config.min_tokens.value_or(1) &&
         std::ranges::any_of(request.stop_words,
                             [&](const Tokens& word) { return has_suffix(generated, word); });
}

}  // namespace

SoloRun run_solo(const Request& request, std::int32_t sequence_index,
                 const std::vector<KvPoolInfo>& pools, std::int32_t max_seq_len,
                 std::int32_t max_short_length) {
  const OutputConfig& output = request.output_config;
  std::vector<std::uint64_t> states;
  bool is_long = std::ssize(request.input_token_ids) > max_short_length;
  const auto feed = [&](TokenId token) {
    states.push_back(next_state(
        token, static_cast<std::int32_t>(states.size()), pools,
        [&](std::size_t g, auto at) { return slot_value(states[at], g); }, is_long));
    return logits_of(states.back());
  };

  SoloRun run;
  std::vector<float> logits;
  for (const TokenId token : request.input_token_ids) {
    if (!logits.empty() && output.prompt_log_probs) {
      run.scored_prompt.push_back(score(logits, token, *output.prompt_log_probs));
    }
    logits = feed(token);
    std::ranges::copy(logits, std::back_inserter(run.context_logits));
  }
  while (std::ssize(run.generated) < request.max_tokens && std::ssize(states) < max_seq_len) {
    const SampledToken drawn = draw_next(request, sequence_index, run.generated, logits);
    if (drawn.status != SampleStatus::kOk) return {.fails = true};
    run.scored_tokens.push_back(score(logits, drawn.token, output.top_log_probs.value_or(0)));
    if (is_end(request, drawn.token)) {
      run.finish_reason = FinishReason::kEndId;
      break;
    }
    run.generated.push_back(drawn.token);
    std::ranges::copy(logits, std::back_inserter(run.generation_logits));
    if (stops(request, run.generated)) {
      run.finish_reason = FinishReason::kStopWords;
      break;
    }
    if (!is_long && std::ssize(states) == max_short_length) {
      is_long = true;
      states.clear();
      std::ranges::for_each(request.input_token_ids, feed);
      std::for_each(run.generated.begin(), run.generated.end() - 1, feed);
    }
    logits = feed(drawn.token);
  }
  return run;
}

}  // namespace trtstack::testing
