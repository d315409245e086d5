#include "kv_cache/tiers/kv_tiers.h"

#include <deque>
#include <string>
#include <unordered_map>
#include <utility>

#include "kv_cache/tiers/prefix_fetch.h"
#include "kv_cache/tiers/tier_stack.h"
#include "kv_cache/tiers/tier_writer.h"

namespace trtstack {
namespace {

constexpr std::chrono::seconds kFlushTimeout{10};
constexpr std::chrono::seconds kShutdownTimeout{5};

class ConnectedTiers final : public KvTiers, private BlockObserver {
 public:
  ConnectedTiers(TierStack stack, KvCache& cache, BlockAccess& access, std::function<void()> wake)
      : stack_(std::move(stack)),
        staging_{.max_bytes = stack_.staging_bytes},
        outgoing_(cache.num_groups()),
        context_{cache, access, engine_link(access.identity()), std::move(wake)} {
    context_.lookups.start();
    context_.loads.start();
    // An entry is small, and of use only while its block is in a pool or staged.
    const std::size_t max_queued = 2 * cache.stats().max_num_blocks + 4096;
    for (const auto& tier : stack_.tiers) {
      context_.tiers.push_back(tier.get());
      writers_.emplace_back(*tier, max_queued, context_.wake);
    }
    cache.set_observer(this);
  }

  ConnectedTiers(const ConnectedTiers&) = delete;
  ConnectedTiers& operator=(const ConnectedTiers&) = delete;

  ~ConnectedTiers() override {
    context_.cache.set_observer(nullptr);
    const auto deadline = TierClock::now() + kShutdownTimeout;
    for (TierWriter& writer : writers_) writer.drain(deadline);
  }

  FetchStatus fetch(std::unique_ptr<Fetch>& state, const FetchRequest& request) override {
    if (state == nullptr) {
      state = std::make_unique<PrefixFetch>(context_);
      offer_reused(request);
    }
    return static_cast<PrefixFetch&>(*state).advance(request);
  }

  FlushTicket flush() override {
    return {stack_.last_is_shared ? writers_.back().position() : 0,
            TierClock::now() + kFlushTimeout};
  }

  bool has_flushed(const FlushTicket& ticket) const override {
    return writers_.back().has_passed(ticket.position) || TierClock::now() > ticket.deadline;
  }

  // A shorter step is mostly the fixed cost of reading the weights, which fetching does not save.
  void record_step(std::int32_t num_context_tokens, Seconds time) override {
    if (num_context_tokens < context_.cache.tokens_per_block()) return;
    context_.recompute.add(num_context_tokens, time);
  }

  std::vector<KvTierStats> stats() const override {
    std::vector<KvTierStats> all;
    all.reserve(stack_.tiers.size());
    for (const auto& tier : stack_.tiers) all.push_back(tier->stats());
    return all;
  }

 private:
  void on_published(RadixNode& node, BlockOrigin origin) override {
    const RadixNode& parent = *node.parent;
    const Digest previous = parent.parent == nullptr ? scope_link(context_.engine, *parent.scope)
                                                     : parent.in_tiers.link;
    node.in_tiers.link = block_link(previous, node.edge->first);
    offer(node, mode_for(origin));
  }

  void on_snapshot(RadixNode& node, BlockOrigin origin) override {
    offer(node, context_.cache.state_group(), node.snapshot, mode_for(origin));
  }

  static WriteMode mode_for(BlockOrigin origin) {
    return origin == BlockOrigin::kComputed ? WriteMode::kReplace : WriteMode::kIfMissing;
  }

  void on_allocated(std::size_t group, BlockId id) override {
    const auto entry = outgoing_[group].extract(id);
    if (entry.empty()) return;
    if (const auto block = entry.mapped().lock()) return block->leave_pool();
    staging_.follow_expired_blocks();
  }

  // What a prefill worker finds in its pool must be in the store too.
  void offer_reused(const FetchRequest& request) {
    const auto stale_before = TierClock::now() - stack_.refresh_interval;
    const auto match = context_.cache.find_whole_blocks(std::string(request.scope), request.tokens);
    for (RadixNode* node : match.path) {
      if (request.transfer == KvTransfer::kSend || node->in_tiers.offered_at <= stale_before) {
        offer(*node, WriteMode::kIfMissing);
        if (node == match.path.back() && node->snapshot != kNoState) {
          on_snapshot(*node, BlockOrigin::kRestored);
        }
      }
    }
  }

  void offer(RadixNode& node, WriteMode mode) {
    node.in_tiers.offered_at = TierClock::now();
    for (std::size_t g = 0; g < node.blocks.size(); ++g) {
      if (node.blocks[g] != kNoBlock) offer(node, g, node.blocks[g], mode);
    }
  }

  void offer(const RadixNode& node, std::size_t group, BlockId id, WriteMode mode) {
    std::weak_ptr<OutgoingBlock>& known = outgoing_[group][id];
    std::shared_ptr<OutgoingBlock> block = known.lock();
    if (block == nullptr) {
      known = block = std::make_shared<OutgoingBlock>(context_.access, staging_, node.in_tiers.link,
                                                      static_cast<std::int32_t>(group), id);
    }
    for (TierWriter& writer : writers_) writer.offer(block, mode);
  }

  // The last two have threads, which use those before them.
  TierStack stack_;
  Staging staging_;
  std::vector<std::unordered_map<BlockId, std::weak_ptr<OutgoingBlock>>> outgoing_;  // [KV group]
  FetchContext context_;
  std::deque<TierWriter> writers_;  // [tier]
};

}  // namespace

std::unique_ptr<KvTiers> connect_tiers(TierStack stack, KvCache& cache, BlockAccess& access,
                                       std::function<void()> wake) {
  return std::make_unique<ConnectedTiers>(std::move(stack), cache, access, std::move(wake));
}

}  // namespace trtstack
