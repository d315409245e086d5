// What steps have computed for a request, until its responses take it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "trtstack/response.h"

namespace trtstack {

// Responses share the values so far, while more are added behind them.
template <typename T>
class GrowingArray {
 public:
  void push_back(T value) { with_room_for(1).push_back(std::move(value)); }
  void append(std::span<const T> more) {
    std::vector<T>& values = with_room_for(more.size());
    values.insert(values.end(), more.begin(), more.end());
  }

  // Values that were never needed again are moved out, which leaves this empty.
  SharedArray<T> hand_out(bool needed_again) {
    if (values_ == nullptr) return {};
    is_shared_ |= needed_again;
    return is_shared_ ? SharedArray<T>(values_) : SharedArray<T>(std::exchange(*values_, {}));
  }

 private:
  // Shared values stay where they are, so a full vector is left to those who read it.
  std::vector<T>& with_room_for(std::size_t count) {
    if (values_ == nullptr) values_ = std::make_shared<std::vector<T>>();
    if (const std::size_t size = values_->size() + count;
        is_shared_ && size > values_->capacity()) {
      auto larger = std::make_shared<std::vector<T>>();
      larger->reserve(2 * size);
      larger->assign(values_->begin(), values_->end());
      values_ = std::move(larger);
    }
    return *values_;
  }

  std::shared_ptr<std::vector<T>> values_;
  bool is_shared_ = false;
};

// What has been generated and not yet reported for the last time.
struct SequenceOutput {
  std::int32_t num_sent = 0;  // generated tokens that earlier responses carried
  bool has_responded = false;
  std::optional<TokenId> end_token;
  float cum_log_prob = 0;
  GrowingArray<TokenId> tokens;
  GrowingArray<float> log_probs;
  GrowingArray<ScoredToken> scored_tokens;
  GrowingArray<float> logits;  // [tokens, vocab]
};

// The model's output at the prompt's positions, gathered once for all of a request's sequences.
struct PromptOutput {
  std::int32_t rows_wanted = 0;
  std::int32_t rows_done = 0;
  GrowingArray<ScoredToken> scores;  // row i scores prompt token i + 1
  GrowingArray<float> logits;        // [rows, vocab]

  bool is_complete() const { return rows_done == rows_wanted; }
};

}  // namespace trtstack
