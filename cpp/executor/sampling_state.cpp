#include "executor/sampling_state.h"

#include <algorithm>
#include <cstddef>
#include <limits>

namespace trtstack {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();

// Finds or inserts the token's entry among those from `first` on, which are in ascending order.
TokenAdjustment& entry_for(TokenId token, std::vector<TokenAdjustment>& adjustments,
                           std::ptrdiff_t first = 0) {
  const auto place = std::ranges::lower_bound(adjustments.begin() + first, adjustments.end(), token,
                                              {}, &TokenAdjustment::token);
  if (place != adjustments.end() && place->token == token) return *place;
  return *adjustments.insert(place, {.token = token});
}

bool ends_with(std::span<const TokenId> tokens, std::span<const TokenId> suffix) {
  return tokens.size() >= suffix.size() && std::ranges::equal(tokens.last(suffix.size()), suffix);
}

bool ends_with(const DrawContext& context, std::span<const TokenId> suffix) {
  const std::size_t drafted = std::min(suffix.size(), context.drafts.size());
  return ends_with(context.drafts, suffix.last(drafted)) &&
         ends_with(context.tokens, suffix.first(suffix.size() - drafted));
}

SampleSpec common_spec(const Request& request, std::int32_t sequence_index) {
  const SamplingConfig& config = request.sampling_config;
  const OutputConfig& output = request.output_config;
  const bool asks_for_sampling = config.top_k || config.top_p || config.min_p.value_or(0) > 0 ||
                                 config.temperature.value_or(1) != 1;
  const bool greedy = !asks_for_sampling || config.top_k == 1;
  return {.temperature = greedy ? 0 : config.temperature.value_or(1),
          .top_k = config.top_k.value_or(0),
          .top_p = config.top_p.value_or(1),
          .min_p = config.min_p.value_or(0),
          .seed = config.seed.value_or(0) + static_cast<std::uint64_t>(sequence_index),
          .repetition_penalty = config.repetition_penalty.value_or(1),
          .presence_penalty = config.presence_penalty.value_or(0),
          .frequency_penalty = config.frequency_penalty.value_or(0),
          .want_log_prob = output.return_log_probs || output.top_log_probs.has_value(),
          .num_alternatives = output.top_log_probs.value_or(0)};
}

std::vector<TokenAdjustment> initial_adjustments(const Request& request, bool count_prompt) {
  std::vector<TokenAdjustment> entries;
  entries.reserve(request.logit_bias.size());
  for (const auto& [token, bias] : request.logit_bias) entries.push_back({token, bias});
  for (const Tokens& word : request.bad_words) {
    if (word.size() == 1) entries.push_back({word.front(), kBanned});
  }
  if (count_prompt) {
    for (const TokenId token : request.input_token_ids) {
      entries.push_back({.token = token, .in_prompt = true});
    }
  }
  std::ranges::sort(entries, {}, &TokenAdjustment::token);

  std::vector<TokenAdjustment> merged;
  for (const TokenAdjustment& entry : entries) {
    if (merged.empty() || merged.back().token != entry.token) merged.push_back({entry.token});
    merged.back().bias += entry.bias;
    merged.back().in_prompt |= entry.in_prompt;
  }
  return merged;
}

}  // namespace

SamplingState::SamplingState(const Request& request, std::int32_t sequence_index)
    : request_(&request),
      spec_(common_spec(request, sequence_index)),
      adjustments_(initial_adjustments(request, spec_.repetition_penalty != 1)),
      first_end_position_(
          static_cast<std::int32_t>(request.input_token_ids.size()) - 1 +
          std::min(request.sampling_config.min_tokens.value_or(1), request.max_tokens + 1)),
      has_penalties_(spec_.repetition_penalty != 1 || spec_.presence_penalty != 0 ||
                     spec_.frequency_penalty != 0),
      has_bad_phrases_(std::ranges::any_of(request.bad_words,
                                           [](const Tokens& word) { return word.size() > 1; })),
      has_stop_words_(!request.stop_words.empty()),
      is_guided_(request.guided_decoding_params.has_value()) {}

void SamplingState::count_generated(TokenId token) {
  if (has_penalties_) ++entry_for(token, adjustments_).times_generated;
}

void SamplingState::add_draw(const DrawContext& context, std::int32_t output, Batch& batch) const {
  SampleSpec& spec = batch.samples.emplace_back(spec_);
  spec.output = output;
  spec.position = static_cast<std::int32_t>(context.tokens.size() + context.drafts.size()) +
                  (context.forwarded ? 1 : 0);
  spec.count_input_token = context.forwarded && has_penalties_;
  spec.first_adjustment = static_cast<std::int32_t>(batch.adjustments.size());
  batch.adjustments.insert(batch.adjustments.end(), adjustments_.begin(), adjustments_.end());
  if (has_penalties_) {
    for (const TokenId token : context.drafts) {
      ++entry_for(token, batch.adjustments, spec.first_adjustment).times_generated;
    }
  }
  ban_for_this_draw(context, spec, batch);
  spec.num_adjustments =
      static_cast<std::int32_t>(batch.adjustments.size()) - spec.first_adjustment;
  if (context.mask != nullptr) {
    spec.first_mask_word = static_cast<std::int32_t>(batch.masks.size());
    batch.masks.insert(batch.masks.end(), context.mask->words.begin(), context.mask->words.end());
  }
}

void SamplingState::ban_for_this_draw(const DrawContext& context, const SampleSpec& spec,
                                      Batch& batch) const {
  const auto ban = [&](TokenId token) {
    entry_for(token, batch.adjustments, spec.first_adjustment).bias = kBanned;
  };
  // A grammar that has nothing more to say overrules min_tokens.
  const bool must_end = context.mask != nullptr && context.mask->must_end;
  if (spec.position < first_end_position_ && !must_end)
    std::ranges::for_each(request_->end_ids, ban);
  if (!has_bad_phrases_) return;
  for (const Tokens& word : request_->bad_words) {
    if (ends_with(context, std::span(word).first(word.size() - 1))) ban(word.back());
  }
}

bool SamplingState::reached_stop_word(std::span<const TokenId> tokens) const {
  if (!has_stop_words_ || std::ssize(tokens) <= first_end_position_) return false;
  const auto generated = tokens.subspan(request_->input_token_ids.size());
  return std::ranges::any_of(request_->stop_words,
                             [&](const Tokens& word) { return ends_with(generated, word); });
}

}  // namespace trtstack
