// Turns what happens to the tree's whole blocks into the events that routers read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kv_cache/radix_tree.h"
#include "runtime/runner.h"
#include "trtstack/kv_events.h"

namespace trtstack {

class EventRecorder {
 public:
  // Unset for a scope that no later request can share.
  using OwnerOf = std::function<std::optional<KvCacheOwner>(const std::string& scope)>;
  // The tree's keys need not be token ids.
  using TokenOf = std::function<TokenId(TokenId key)>;

  EventRecorder(const std::vector<KvPoolInfo>& pools, std::int32_t max_seq_len, OwnerOf owner_of,
                TokenOf token_of);

  // A node for a whole block, told of after its parent, and perhaps again.
  void on_published(RadixNode& node);
  void on_uncached(RadixNode& node, std::size_t group);

  // Those since the previous call. A pool's are in order.
  std::vector<KvCacheEvent> take();

 private:
  // Groups of one window keep the same blocks, so the first stands for them all.
  struct Stream {
    std::size_t group;
    std::int32_t window_size;
    std::vector<KvCacheEvent> events;

    template <class Data>
    Data* latest() {
      return events.empty() ? nullptr : std::get_if<Data>(&events.back().data);
    }
    template <class Data>
    Data* add(Data data) {
      events.push_back({.window_size = window_size, .data = std::move(data)});
      return latest<Data>();
    }
  };

  OwnerOf owner_of_;
  TokenOf token_of_;
  std::vector<Stream> streams_;
  std::uint64_t next_id_ = 0;
};

}  // namespace trtstack
