// Finds where a sequence's last tokens came before, and learns how often such a match goes on.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "executor/requests/sequence.h"
#include "executor/speculation/hit_rate.h"

namespace trtstack {

// A sequence's positions, chained by the two tokens before them, and its best match so far.
class ContextIndex {
 public:
  static constexpr std::int32_t kLongestMatch = 16;  // longer ones count as this

  explicit ContextIndex(TokenSpan tokens) : latest_(std::bit_ceil(tokens.size() + 512)) {
    while (length() < std::ssize(tokens)) add_position(tokens);
    search(tokens);
  }

  std::int32_t length() const { return static_cast<std::int32_t>(earlier_.size()) - 1; }
  // The last `matched` tokens also come just before position `source`. 0: there is no match.
  std::int32_t matched() const { return matched_; }
  std::int32_t source() const { return source_; }
  // What the match foretells, `offset` tokens past the next. One that runs into the end of the
  // sequence goes on into what it has foretold.
  TokenId foretold(TokenSpan tokens, std::int32_t offset) const {
    return tokens[source_ + offset % (length() - source_)];
  }

  // Takes in one more of `tokens`.
  void extend(TokenSpan tokens) {
    const bool goes_on = matched_ > 0 && tokens[source_++] == tokens[length()];
    matched_ = goes_on ? std::min(matched_ + 1, kLongestMatch) : 0;
    add_position(tokens);
    search(tokens);
  }

 private:
  static constexpr std::int32_t kShortestMatch = 2;
  static constexpr std::int32_t kMaxCandidates = 16;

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

// How often a match goes on by one token, for each length of match.
class MatchRates {
 public:
  void record(std::int32_t matched, bool hit) { rates_[capped(matched)].record(hit, kMemory); }

  float estimate(std::int32_t matched) const {
    const auto length = static_cast<float>(capped(matched));
    return estimate(matched, length / (length + 3));
  }
  float estimate(std::int32_t matched, float prior) const {
    return rates_[capped(matched)].estimate(prior);
  }

  // Brings the index up to date. Each new token shows whether the match would have foretold it, so
  // the chances are learned without a single draft being verified.
  void catch_up(ContextIndex& index, TokenSpan tokens) {
    for (; index.length() < std::ssize(tokens); index.extend(tokens)) {
      if (index.matched() == 0) continue;
      record(index.matched(), tokens[index.source()] == tokens[index.length()]);
    }
  }

 private:
  static constexpr float kMemory = 128;

  static std::int32_t capped(std::int32_t matched) {
    return std::min(matched, ContextIndex::kLongestMatch);
  }

  std::array<HitRate, ContextIndex::kLongestMatch + 1> rates_;
};

}  // namespace trtstack
