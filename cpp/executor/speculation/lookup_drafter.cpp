#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "executor/speculation/drafter.h"
#include "executor/speculation/hit_rate.h"

namespace trtstack {
namespace {

constexpr std::int32_t kShortestMatch = 2;
constexpr std::int32_t kLongestMatch = 16;  // longer ones count as this
constexpr std::int32_t kMaxCandidates = 16;
constexpr float kMemory = 128;
// Drafting ahead saves the host's part of a step, and a miss costs the next step's drafts.
constexpr float kLeastChanceAhead = 0.9F;

// A sequence's positions, chained by the two tokens before them, and its best match so far.
class ContextIndex final : public DraftState {
 public:
  explicit ContextIndex(TokenSpan tokens) : latest_(std::bit_ceil(tokens.size() + 512)) {
    while (length() < std::ssize(tokens)) add_position(tokens);
    search(tokens);
  }

  std::int32_t length() const { return static_cast<std::int32_t>(earlier_.size()) - 1; }
  // The last `matched` tokens also come just before position `source`. 0: there is no match.
  std::int32_t matched() const { return matched_; }
  std::int32_t source() const { return source_; }

  // How far back the match lay from which its latest drafts came.
  std::int32_t drafted_distance = 0;

  // Takes in one more of `tokens`.
  void extend(TokenSpan tokens) {
    const bool goes_on = matched_ > 0 && tokens[source_++] == tokens[length()];
    matched_ = goes_on ? std::min(matched_ + 1, kLongestMatch) : 0;
    add_position(tokens);
    search(tokens);
  }

 private:
  void add_position(TokenSpan tokens) {
    const std::int32_t position = length() + 1;
    earlier_.push_back(0);
    if (position < kShortestMatch) return;
    const std::uint64_t pair = static_cast<std::uint64_t>(tokens[position - 2]) << 32U |
                               static_cast<std::uint64_t>(tokens[position - 1]);
    earlier_.back() = std::exchange(latest_[mix_bits(pair) & (latest_.size() - 1)], position);
  }

  // The longest match wins. Of equals, the one being followed does, and then the latest.
  void search(TokenSpan tokens) {
    const std::int32_t end = length();
    std::int32_t candidate = earlier_.back();
    for (std::int32_t i = 0; i < kMaxCandidates && candidate > 0 && matched_ < kLongestMatch; ++i) {
      std::int32_t count = 0;
      while (count < std::min(candidate, kLongestMatch) &&
             tokens[candidate - 1 - count] == tokens[end - 1 - count]) {
        ++count;
      }
      if (count >= kShortestMatch && count > matched_) {
        matched_ = count;
        source_ = candidate;
      }
      candidate = earlier_[candidate];
    }
  }

  std::vector<std::int32_t> latest_;         // [hash of two tokens]; 0: none
  std::vector<std::int32_t> earlier_ = {0};  // [position]: the one before it with the same hash
  std::int32_t matched_ = 0;
  std::int32_t source_ = 0;
};

class LookupDrafter final : public Drafter {
 public:
  // Each new token shows whether the match would have foretold it. So the chances are learned
  // without a single draft being verified.
  void forecast(Sequence& sequence, std::span<float> chances) override {
    const Tokens& tokens = sequence.tokens;
    if (sequence.draft_state == nullptr) {
      sequence.draft_state = std::make_unique<ContextIndex>(tokens);
    }
    auto& index = static_cast<ContextIndex&>(*sequence.draft_state);
    for (; index.length() < sequence.length(); index.extend(tokens)) {
      if (index.matched() == 0) continue;
      rates_[index.matched()].record(tokens[index.source()] == tokens[index.length()], kMemory);
    }
    if (index.matched() == 0) return;

    float so_far = 1;
    std::int32_t matched = index.matched();
    for (float& chance : chances) chance = so_far *= next_chance(matched);
  }

  // Where the match is all but sure to foretell every token in flight.
  bool can_draft_ahead(const Sequence& sequence) const override {
    const auto* index = static_cast<const ContextIndex*>(sequence.draft_state.get());
    if (index == nullptr || index->matched() == 0 || index->length() < sequence.length() ||
        (sequence.drafts_in_flight > 0 &&
         index->drafted_distance != index->length() - index->source())) {
      return false;
    }
    float chance = 1;
    std::int32_t matched = index->matched();
    for (std::int32_t i = 0; i < num_in_flight(sequence); ++i) chance *= next_chance(matched);
    return chance >= kLeastChanceAhead;
  }

  // A match that runs into the end of the sequence goes on into its own draft.
  void draft(std::span<Draft> drafts) override {
    for (Draft& one : drafts) {
      const Sequence& sequence = *one.sequence;
      auto& index = static_cast<ContextIndex&>(*sequence.draft_state);
      index.drafted_distance = sequence.length() - index.source();
      for (std::int32_t i = 0; i < one.wanted; ++i) {
        const std::int32_t offset = (num_in_flight(sequence) + i) % index.drafted_distance;
        one.tokens.push_back(sequence.tokens[index.source() + offset]);
      }
    }
  }

 private:
  static std::int32_t num_in_flight(const Sequence& sequence) {
    return sequence.draws_in_flight + sequence.drafts_in_flight;
  }

  // That a match of this length goes on by one token, which it is then taken to do.
  float next_chance(std::int32_t& matched) const {
    const auto length = static_cast<float>(matched);
    const float chance = rates_[matched].estimate(length / (length + 3));
    matched = std::min(matched + 1, kLongestMatch);
    return chance;
  }

  std::array<HitRate, kLongestMatch + 1> rates_;  // [length of the match]
};

}  // namespace

std::unique_ptr<Drafter> make_lookup_drafter() { return std::make_unique<LookupDrafter>(); }

}  // namespace trtstack
