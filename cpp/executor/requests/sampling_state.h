// Turns a request's sampling options and a sequence's history into what the runner samples by.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "executor/guided/token_mask.h"
#include "executor/requests/token_rules.h"
#include "runtime/batch.h"
#include "trtstack/request.h"

namespace trtstack {

// What comes before a draw.
struct DrawContext {
  std::span<const TokenId> tokens;
  std::span<const TokenId> drafts;  // follow the tokens, and are taken to be accepted
  bool forwarded = false;           // one token follows that the host does not know yet
  const TokenMask* mask = nullptr;
};

class SamplingState {
 public:
  SamplingState() = default;

  // The rules must outlive this object.
  SamplingState(const Request& request, const TokenRules& rules, std::int32_t sequence_index)
      : rules_(&rules),
        spec_(common_spec(request, sequence_index)),
        prompt_length_(static_cast<std::int32_t>(request.input_token_ids.size())),
        first_end_position_(
            prompt_length_ - 1 +
            std::min(request.sampling_config.min_tokens.value_or(1), request.max_tokens + 1)),
        ngram_size_(request.sampling_config.no_repeat_ngram_size.value_or(0)),
        has_penalties_(spec_.repetition_penalty != 1 || spec_.presence_penalty != 0 ||
                       spec_.frequency_penalty != 0),
        needs_previous_token_(!rules.bad_phrases.empty() || request.guided_decoding_params ||
                              ngram_size_ > 0) {
    if (has_penalties_) adjustments_ = rules.adjustments;
  }

  void count_generated(TokenId token) {
    if (has_penalties_) ++entry_for(token, adjustments_).times_generated;
  }

  // Whether a draw must wait until the token before it has reached the host.
  bool needs_previous_token() const { return needs_previous_token_; }

  // Whether draws past this length are set up alike, whichever tokens come and however many.
  bool ignores_tokens_after(std::int32_t length) const {
    return !needs_previous_token_ && !has_penalties_ && length >= first_end_position_;
  }
  bool is_greedy() const { return spec_.temperature == 0; }

  void add_draw(const DrawContext& context, std::int32_t output, Batch& batch) const {
    SampleSpec& spec = batch.samples.emplace_back(spec_);
    spec.output = output;
    spec.position = static_cast<std::int32_t>(context.tokens.size() + context.drafts.size()) +
                    (context.forwarded ? 1 : 0);
    spec.count_input_token = context.forwarded && has_penalties_;
    spec.first_adjustment = static_cast<std::int32_t>(batch.adjustments.size());
    Adjustments storage;
    merge_adjustments(has_penalties_ ? adjustments_ : rules_->adjustments,
                      bans_at(spec.position, context, storage), batch.adjustments);
    if (has_penalties_) {
      for (const TokenId token : context.drafts) {
        ++entry_for(token, batch.adjustments, spec.first_adjustment).times_generated;
      }
    }
    spec.num_adjustments =
        static_cast<std::int32_t>(batch.adjustments.size()) - spec.first_adjustment;
    if (context.mask != nullptr) {
      spec.first_mask_word = static_cast<std::int32_t>(batch.masks.size());
      batch.masks.insert(batch.masks.end(), context.mask->words.begin(), context.mask->words.end());
    }
  }

  // Whether `tokens` ends in a generated stop word, with min_tokens reached.
  bool reached_stop_word(std::span<const TokenId> tokens) const {
    return std::ssize(tokens) > first_end_position_ &&
           !rules_->stop_words.ends_of(tokens.subspan(prompt_length_)).empty();
  }

 private:
  // Finds or inserts the token's entry among those from `first` on, which are in ascending order.
  static TokenAdjustment& entry_for(TokenId token, std::vector<TokenAdjustment>& adjustments,
                                    std::ptrdiff_t first = 0) {
    const auto place = std::ranges::lower_bound(adjustments.begin() + first, adjustments.end(),
                                                token, {}, &TokenAdjustment::token);
    if (place != adjustments.end() && place->token == token) return *place;
    return *adjustments.insert(place, {.token = token});
  }

  static SampleSpec common_spec(const Request& request, std::int32_t sequence_index) {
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

  // Those that hold for this draw alone. Only if they come from several lists are they in
  // `storage`.
  std::span<const TokenAdjustment> bans_at(std::int32_t position, const DrawContext& context,
                                           Adjustments& storage) const {
    std::span<const TokenAdjustment> bans;
    // A grammar that has nothing more to say overrules min_tokens.
    const bool must_end = context.mask != nullptr && context.mask->must_end;
    if (position < first_end_position_ && !must_end) bans = rules_->end_bans;
    for (const WordIndex::Word* start :
         rules_->bad_phrases.ends_of(context.tokens, context.drafts)) {
      if (bans.empty()) {
        bans = start->bans;
        continue;
      }
      Adjustments merged;
      merge_adjustments(bans, start->bans, merged);
      bans = storage = std::move(merged);
    }
    if (ngram_size_ == 0) return bans;
    Adjustments merged;
    merge_adjustments(bans, ngram_bans(context.tokens, context.drafts, ngram_size_), merged);
    return storage = std::move(merged);
  }

  const TokenRules* rules_ = nullptr;
  SampleSpec spec_;          // what all draws have in common
  Adjustments adjustments_;  // only with penalties: the rules', with its counts
  std::int32_t prompt_length_ = 0;
  std::int32_t first_end_position_ = 0;  // of the earliest token that may end the sequence
  std::int32_t ngram_size_ = 0;
  bool has_penalties_ = false;
  bool needs_previous_token_ = false;
};

}  // namespace trtstack
