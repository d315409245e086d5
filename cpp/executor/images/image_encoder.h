// Gives contexts the features of the images that they are about to reach. An image whose KV is
// reused is never encoded.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "executor/requests/sequence.h"
#include "runtime/runner.h"

namespace trtstack {

class ImageEncoder {
 public:
  // The runner outlives this.
  ImageEncoder(Runner& runner, const ExecutorLimits& limits)
      : runner_(runner), max_num_tokens_(limits.max_num_tokens) {}

  // Works for about as long as a full step does, so that others wait no longer for an image than
  // for a long prompt. Contexts take turns, an image each. Returns whether any needed one.
  bool take_turn(std::span<Sequence* const> contexts);

 private:
  static constexpr std::size_t kMaxCachedBytes = std::size_t{256} << 20U;

  using Key = std::pair<std::string, Digest>;  // tenants share no features, as they share no KV
  using Entries = std::list<std::pair<Key, ImageFeatures>>;

  struct Need {
    Sequence* sequence = nullptr;
    const PromptImages::Place* place = nullptr;

    Key key() const;
  };

  std::optional<Need> choose(std::span<Sequence* const> contexts);
  std::optional<Need> need_of(Sequence& sequence);
  void keep(const Key& key, const ImageFeatures& features);

  Runner& runner_;
  std::int32_t max_num_tokens_;
  std::optional<Key> unfinished_;
  std::uint64_t last_ticket_ = 0;
  bool has_found_ = false;  // in the cache, during this turn
  Entries cached_;          // latest used first
  std::map<Key, Entries::iterator> index_;
  std::size_t cached_bytes_ = 0;
};

}  // namespace trtstack
