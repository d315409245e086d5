// The tiers below the pools, as the executor sees them. Whole blocks are copied down as KvCache
// publishes them, and fetched back into its tree, where find() then has them. Only the executor's
// thread calls this, and no call waits for a tier. See docs/internals/scheduler.md.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "kv_cache/kv_cache.h"
#include "runtime/runner.h"
#include "trtstack/config.h"
#include "trtstack/request.h"
#include "trtstack/stats.h"

namespace trtstack {

// A sequence that is about to be opened. The views need last only for the call.
struct FetchRequest {
  std::string_view scope;
  TokenSpan tokens;                  // those that it could reuse
  std::int32_t reserved_length = 0;  // as for KvCache::open
  KvTransfer transfer = KvTransfer::kLocal;
};

enum class FetchStatus : std::uint8_t {
  kDone,     // all that is worth having is in the tree: open the sequence before any other
  kWaiting,  // ask again at each plan
  kNoRoom,   // as when KvCache::open fails
};

// One sequence's fetch. Destroying it, on the executor's thread and before the tiers, abandons it
// and frees its blocks.
class Fetch {
 public:
  virtual ~Fetch() = default;
};

// Stands for the blocks that were on their way to the store at one moment.
struct FlushTicket {
  std::uint64_t position = 0;
  std::chrono::steady_clock::time_point deadline;
};

class KvTiers {
 public:
  // Timeouts are noticed only by fetch() and has_flushed(): while either is awaited, sleep no
  // longer than this.
  static constexpr std::chrono::milliseconds kPollInterval{20};

  // Gives the blocks that are on their way down a few seconds to get there.
  virtual ~KvTiers() = default;

  // Starts a fetch if `state` is null, and moves it on otherwise. Ask before each try to open.
  virtual FetchStatus fetch(std::unique_ptr<Fetch>& state, const FetchRequest& request) = 0;

  // For KvTransfer::kSend. Tickets come due in the order in which they were taken.
  virtual FlushTicket flush() = 0;
  virtual bool has_flushed(const FlushTicket& ticket) const = 0;

  // Tells what recomputing costs: a step with this many context tokens took this long.
  virtual void record_step(std::int32_t num_context_tokens, std::chrono::duration<double> time) = 0;

  virtual std::vector<KvTierStats> stats() const = 0;
};

// Null if the config names no tier. Throws if it cannot be honoured; a store that is down is no
// error. `cache` and `runner` must outlive the result. Other threads call `wake` when fetch(),
// has_flushed() or stats() may have a new answer.
std::unique_ptr<KvTiers> open_kv_tiers(const KvCacheConfig& config, KvCache& cache, Runner& runner,
                                       std::function<void()> wake);

}  // namespace trtstack
