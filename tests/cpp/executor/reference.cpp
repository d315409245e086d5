#include "reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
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

Tokens text_of(const Request& request, const Tokens& generated) {
  Tokens text = request.input_token_ids;
  text.insert(text.end(), generated.begin(), generated.end());
  return text;
}

bool ends_in_repeat(const Tokens& text, std::int32_t size) {
  if (size == 0 || size >= std::ssize(text)) return false;
  return std::search(text.begin(), text.end() - 1, text.end() - size, text.end()) != text.end() - 1;
}

std::vector<float> processed(const Request& request, const Tokens& generated,
                             std::vector<float> logits) {
  if (!request.logits_post_processor) return logits;
  const Tokens text = text_of(request, generated);
  request.logits_post_processor({.tokens = {text}, .logits = logits});
  return logits;
}

std::vector<TokenAdjustment> adjustments_after(const Request& request, const Tokens& generated) {
  Tokens text = text_of(request, generated);
  std::vector<TokenAdjustment> adjustments;
  for (TokenId token = 0; token < kVocabSize; ++token) {
    text.push_back(token);
    const bool banned =
        !is_allowed(request, generated, token) ||
        ends_in_repeat(text, request.sampling_config.no_repeat_ngram_size.value_or(0)) ||
        std::ranges::any_of(request.bad_words,
                            [&](const Tokens& word) { return has_suffix(text, word); });
    text.pop_back();
    const float bias = request.logit_bias.contains(token) ? request.logit_bias.at(token) : 0;
    adjustments.push_back({token, banned ? -std::numeric_limits<float>::infinity() : bias,
                           static_cast<std::int32_t>(std::ranges::count(generated, token)),
                           std::ranges::count(request.input_token_ids, token) > 0});
  }
  return adjustments;
}

SampleSpec spec_after(const Request& request, std::int32_t sequence_index,
                      const Tokens& generated) {
  const SamplingConfig& config = request.sampling_config;
  const float temperature = config.temperature.value_or(1);
  return {.temperature = config.top_k || config.top_p || temperature != 1 ? temperature : 0,
          .top_k = config.top_k.value_or(0),
          .seed = config.seed.value_or(0) + sequence_index,
          .position = static_cast<std::int32_t>(request.input_token_ids.size() + generated.size()),
          .repetition_penalty = config.repetition_penalty.value_or(1),
          .presence_penalty = config.presence_penalty.value_or(0),
          .frequency_penalty = config.frequency_penalty.value_or(0)};
}

bool stops(const Request& request, const Tokens& generated) {
  return std::ssize(generated) >= request.sampling_config.min_tokens.value_or(1) &&
         std::ranges::any_of(request.stop_words,
                             [&](const Tokens& word) { return has_suffix(generated, word); });
}

std::vector<float> logits_after(const Tokens& text, const std::vector<KvPoolInfo>& pools,
                                bool is_long) {
  std::vector<std::uint64_t> states;
  for (const TokenId token : text) {
    states.push_back(next_state(
        token, static_cast<std::int32_t>(states.size()), pools,
        [&](std::size_t g, auto at) { return slot_value(states[at], g); }, is_long));
  }
  return logits_of(states.back());
}

// Adds each continuation that is possible.
void add_children(const Request& request, const SoloBeam& beam, const std::vector<float>& logits,
                  std::int32_t max_tokens, std::vector<SoloBeam>& children) {
  const auto log_probs = log_softmax(logits, processed(request, beam.run.generated, logits));
  const SampleSpec spec = spec_after(request, 0, beam.run.generated);
  for (const TokenAdjustment& adjustment : adjustments_after(request, beam.run.generated)) {
    const TokenId token = adjustment.token;
    const float gain = adjust_logit(log_probs[token], adjustment, spec);
    if (std::isinf(gain)) continue;
    SoloBeam& child = children.emplace_back(beam);
    SoloRun& run = child.run;
    child.sum += gain;
    run.scored_tokens.push_back(
        score(logits, token, request.output_config.top_log_probs.value_or(0)));
    child.score = child.sum / std::pow(run.scored_tokens.size(),
                                       double{request.sampling_config.length_penalty.value_or(0)});
    if (is_end(request, token)) {
      run.finish_reason = FinishReason::kEndId;
      continue;
    }
    run.generated.push_back(token);
    if (request.output_config.return_generation_logits) {
      std::ranges::copy(logits, std::back_inserter(run.generation_logits));
    }
    if (std::ssize(run.generated) == max_tokens) run.finish_reason = FinishReason::kLength;
    if (stops(request, run.generated)) run.finish_reason = FinishReason::kStopWords;
  }
}

bool is_settled(const SamplingConfig& config, const SoloBeam& best_running,
                const SoloBeam& worst_ended, std::int32_t max_tokens) {
  const double penalty = config.length_penalty.value_or(0);
  if (config.early_stopping == 2 && penalty > 0) {
    return best_running.sum / std::pow(max_tokens, penalty) <= worst_ended.score;
  }
  return config.early_stopping.value_or(1) == 1 || best_running.score <= worst_ended.score;
}

}  // namespace

SoloSearch search_solo(const Request& request, const std::vector<KvPoolInfo>& pools,
                       std::int32_t max_seq_len, std::int32_t max_short_length) {
  const SamplingConfig& config = request.sampling_config;
  const auto width = static_cast<std::size_t>(config.beam_width);
  const std::int32_t max_tokens = std::min(
      request.max_tokens, max_seq_len - static_cast<std::int32_t>(request.input_token_ids.size()));
  SoloSearch search;
  std::vector<SoloBeam> ended;
  std::vector<SoloBeam> running = {{.run = {.finish_reason = FinishReason::kNotFinished}}};
  search.steps.push_back(running);
  while (!running.empty()) {
    std::vector<SoloBeam> children;
    for (const SoloBeam& beam : std::exchange(running, {})) {
      const Tokens text = text_of(request, beam.run.generated);
      const auto logits = logits_after(text, pools, std::ssize(text) > max_short_length);
      if (std::isnan(logits.front())) return {search.steps, true};
      add_children(request, beam, logits, max_tokens, children);
    }
    std::ranges::stable_sort(children, std::greater{}, &SoloBeam::sum);
    for (std::size_t i = 0; i < children.size(); ++i) {
      const bool runs = children[i].run.finish_reason == FinishReason::kNotFinished;
      if (runs ? running.size() < width : i < width)
        (runs ? running : ended).push_back(children[i]);
    }
    std::ranges::stable_sort(ended, std::greater{}, &SoloBeam::score);
    ended.resize(std::min(ended.size(), width));
    if (ended.size() == width && !running.empty() &&
        is_settled(config, running.front(), ended.back(), max_tokens)) {
      running.clear();
    }
    std::vector<SoloBeam>& all = search.steps.emplace_back(ended);
    all.insert(all.end(), running.begin(), running.end());
    std::ranges::stable_sort(all, std::greater{}, &SoloBeam::score);
  }
  search.fails = ended.empty();
  return search;
}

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
    const SampledToken drawn = sample(processed(request, run.generated, logits),
                                      spec_after(request, sequence_index, run.generated),
                                      adjustments_after(request, run.generated));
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
