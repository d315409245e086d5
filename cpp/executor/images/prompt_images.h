// What follows from a request's images: where they lie, the KV cache's keys, and RoPE's positions.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/runner.h"
#include "support/hasher.h"
#include "trtstack/config.h"
#include "trtstack/request.h"

namespace trtstack {

using ImageFeatures = std::shared_ptr<const std::vector<float>>;  // [tokens, TowerInfo::width]

// Throws std::invalid_argument naming the image and the limit.
void admit_images(const Request& request, const std::optional<TowerInfo>& tower,
                  const ExecutorLimits& limits);

// Undoes PromptImages::keys().
TokenId token_of_key(TokenId key, const std::optional<TowerInfo>& tower);

class PromptImages {
 public:
  struct Place {
    std::int32_t first = 0;  // of its tokens
    std::int32_t end = 0;
    std::int32_t columns = 0;
    std::int32_t rope_first = 0;  // RoPE gives an image only as many positions as its longer side
    std::int32_t rope_end = 0;
    Digest digest{};  // of its size and pixels
    const Image* image = nullptr;
  };

  // The request has been admitted, and outlives this.
  PromptImages(const Request& request, TowerInfo tower);

  const TowerInfo& tower() const { return tower_; }
  std::size_t index_of(const Place& place) const { return &place - places_.data(); }
  // Those that have a token from `start` on, and before `end`.
  std::span<const Place> between(std::int32_t start, std::int32_t end) const;
  // Where a slice that would end at `end` must stop, and where one from `start` must get to.
  std::int32_t last_cut(std::int32_t end) const;
  std::int32_t first_cut(std::int32_t start) const;
  // The prompt, with each image's contents written into its tokens and those just before.
  const Tokens& keys() const { return keys_; }
  // Completes the batch's latest slice. `features` has an entry for each image.
  void add_to_batch(std::span<const ImageFeatures> features, Batch& batch) const;

 private:
  void write_keys(const Place& place);
  RopePosition rope_position(std::int32_t position) const;

  TowerInfo tower_;
  std::vector<Place> places_;
  Tokens keys_;
};

}  // namespace trtstack
