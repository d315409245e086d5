// What enters and leaves the KV cache, for a router. The field names are TensorRT-LLM's.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "trtstack/request.h"

namespace trtstack {

struct KvCacheCreatedData {
  std::int32_t num_blocks = 0;
};

struct KvCacheStoredBlock {
  // Of its tokens, those before them, and all else that keeps requests from sharing it.
  std::uint64_t block_hash = 0;
  Tokens tokens;  // a whole block's
};

// Whose requests may reuse a block.
struct KvCacheOwner {
  std::string cache_salt;
  std::optional<std::uint64_t> lora_id;  // from the hash of an adapter's contents
};

struct KvCacheStoredData {
  std::optional<std::uint64_t> parent_hash;  // unset at the start of a sequence
  std::vector<KvCacheStoredBlock> blocks;    // each follows the one before
  KvCacheOwner owner;
};

struct KvCacheRemovedData {
  std::vector<std::uint64_t> block_hashes;
};

struct KvCacheEvent {
  std::uint64_t event_id = 0;  // counts from 0, so a gap tells of events that the buffer dropped
  // Layers of each window have a pool, and events, of their own. For full attention: max_seq_len.
  std::int32_t window_size = 0;
  std::variant<KvCacheCreatedData, KvCacheStoredData, KvCacheRemovedData> data;
};

}  // namespace trtstack
