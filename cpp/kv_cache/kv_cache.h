// The paged KV cache as the scheduler sees it: block tables, reservations and reuse. It deals in
// block ids only; the memory is the runner's. A hybrid model's StateCache is kept in step with it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kv_cache/prefix_cache.h"
#include "kv_cache/state_cache.h"
#include "runtime/batch.h"
#include "trtstack/stats.h"

namespace trtstack {

// Sequences share KV only within one scope. With none, a sequence neither reads nor feeds the tree.
using CacheScope = std::optional<std::string>;

struct BlockCounts {
  std::int64_t allocated = 0;
  std::int64_t shared = 0;  // taken from the cache whole
  std::int64_t reused = 0;  // shared, or copied in part
  std::int64_t missed = 0;  // blocks of context that had to be computed
};

enum class BlockOrigin : std::uint8_t { kComputed, kRestored };

// How the tiers follow what happens in the pools.
class BlockObserver {
 public:
  virtual ~BlockObserver() = default;

  // A node for a whole block, told of after its parent. Each block that it has keeps its bytes
  // until on_allocated names it.
  virtual void on_published(RadixNode& node, BlockOrigin origin) = 0;
  // The node, which has been told of, has a snapshot that is worth keeping. Likewise it keeps its
  // bytes.
  virtual void on_snapshot(RadixNode& node, BlockOrigin origin) = 0;
  // The block is about to get a new owner, or to lose its memory.
  virtual void on_allocated(std::size_t group, BlockId id) = 0;
};

// One sequence's place in the cache. Only KvCache changes it.
class SequenceKv {
 public:
  struct Table {
    std::vector<BlockId> blocks;
    std::int32_t first_held = 0;  // those before it have left the window
    std::int32_t reserved = 0;    // blocks that it may hold at once, whatever others do
    std::int32_t charge = 0;      // its share of KvCache::charged_
    BlockId copy_source = kNoBlock;
    bool is_fork = false;  // so its parent is charged for that block

    std::int32_t size() const { return static_cast<std::int32_t>(blocks.size()); }
    std::int32_t num_held() const { return size() - first_held; }
  };

  std::int32_t length() const { return length_; }        // tokens that have a slot
  std::int32_t committed() const { return committed_; }  // of those, computed and accepted
  const BlockCounts& counts() const { return counts_; }  // over every time it was open
  const std::vector<Table>& tables() const { return tables_; }

 private:
  friend class KvCache;

  std::int32_t length_ = 0;
  std::int32_t committed_ = 0;
  std::int32_t slots_ = 0;       // tokens that the tables have room for
  std::int32_t published_ = 0;   // tokens in the whole blocks from the root to tip_
  bool copying_ = false;         // the last committed tokens are still in the copy sources
  bool follows_drafts_ = false;  // its latest slice does
  StepId last_step_ = 0;         // the latest that names its blocks
  RadixNode* tip_ = nullptr;     // pinned; null without a scope
  std::vector<Table> tables_;    // [KV group]; empty while closed
  SequenceState state_;
  std::int32_t num_forks_ = 0;           // that it has set room aside for
  std::vector<std::int32_t> set_aside_;  // [KV group]
  BlockCounts counts_;
};

// A sequence's life: open, then for each step append, add_to_batch and (once collected) commit,
// then close.
class KvCache {
 public:
  // Throws std::invalid_argument for partial reuse of a model with recurrent state.
  KvCache(const std::vector<KvPoolInfo>& pools, std::int32_t tokens_per_block,
          bool enable_partial_reuse, const StatePoolInfo& state_pool = {});
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;

  // The longest sequence that open() is sure to accept when no other is open.
  std::int32_t max_sequence_length() const;
  std::int32_t tokens_per_block() const { return tokens_per_block_; }
  // How much of a prefix of this length could come from the cache.
  std::int32_t reusable_length(std::int32_t prefix_length) const;
  // The same, for the sequences of one request.
  std::int32_t forkable_length(std::int32_t prefix_length) const;
  // Whether waiting for the open sequence will make its first `length` tokens reusable. It then
  // leaves a snapshot there, if the model needs one.
  bool ask_to_share(SequenceKv& kv, std::int32_t length);
  bool has_states() const { return states_.has_value(); }
  bool has_snapshots() const { return states_ && states_->has_snapshots(); }

  PrefixMatch find(const CacheScope& scope, TokenSpan tokens) const;
  // For all but the last of `tokens`, which a sequence of this request has computed before. Even
  // without partial reuse it finds their last block, if that is whole or the request's own.
  PrefixMatch find_again(const CacheScope& scope, TokenSpan tokens, RequestId request) const;
  // Starts the sequence with `match` committed (less its partial block, if room is short) and
  // reserves room up to `reserved_length` tokens. Returns false, changing nothing, without room.
  bool open(SequenceKv& kv, const CacheScope& scope, PrefixMatch match, std::int32_t context_length,
            std::int32_t reserved_length);
  // Headroom is room that open() and begin_restore() leave alone, though nobody has reserved it.
  // This adds what the open sequence still lacks to reach `length` tokens.
  void add_headroom(const SequenceKv& kv, std::int32_t length);
  void clear_headroom();
  // Changes whenever an open() that failed is worth trying again.
  std::uint64_t room_version() const { return room_version_; }

  // Before open(): adds to the room that it needs that of so many forks at the context's end. The
  // room is kept until it is freed, or the sequence is closed.
  void set_aside(SequenceKv& kv, std::int32_t num_forks, std::int32_t context_length,
                 std::int32_t reserved_length);
  void free_set_aside(SequenceKv& kv);
  // Opens `child` with the tokens and the reservation of `parent`, which has a scope and has
  // committed all its tokens. They share whole blocks, and the child's first step copies the rest.
  // Returns false, changing nothing, without room.
  bool fork(SequenceKv& parent, SequenceKv& child);

  // Gives slots to as many as `wanted` more tokens, from the sequence's reservation and then from
  // what nobody has reserved. Returns how many.
  std::int32_t append(SequenceKv& kv, std::int32_t wanted);
  // The same, for tokens that may be rolled back.
  std::int32_t append_drafts(SequenceKv& kv, std::int32_t wanted);
  // Gives back the slots from `length` on, which is no less than kv.committed().
  void roll_back(SequenceKv& kv, std::int32_t length);
  // Gives back the slots of the drafts from `first` to `end`. Any later tokens move up.
  void drop_drafts(SequenceKv& kv, std::int32_t first, std::int32_t end);
  // Lengthens the tables, until the next roll_back(), to hold so many tokens more. Returns whether
  // there was room.
  bool make_room_ahead(SequenceKv& kv, std::int32_t count);
  // Writes the tables, and any block copy, for a slice from `start` to kv.length(). It may turn out
  // to start sooner, by as many as the `num_unjudged` drafts before it.
  void add_to_batch(SequenceKv& kv, std::int32_t start, StepId step, Batch& batch,
                    std::int32_t num_unjudged = 0) const;

  // Frees what was waiting for this step or an earlier one.
  void step_collected(StepId step);
  // `tokens` is the sequence as far as it is computed and accepted. Publishes the blocks that are
  // now full, and releases those that have left their window.
  void commit(SequenceKv& kv, TokenSpan tokens);
  // Offers the committed part of the last block for copying. `tokens` covers kv.committed().
  // Without partial reuse it is offered to `request` alone, if at all.
  void publish_tail(SequenceKv& kv, TokenSpan tokens, std::optional<RequestId> request = {});

  // Releases the blocks. What is committed stays cached.
  void close(SequenceKv& kv, TokenSpan tokens);
  // Releases the blocks, and uncaches all that the sequence has read or written.
  void discard(SequenceKv& kv);
  void forget_scope(const std::string& scope);

  // Takes a few blocks from pools that have grown past what they keep, and names each to
  // `give_back`. Returns whether there were any.
  bool shrink(const std::function<void(std::int32_t group, BlockId)>& give_back);

  // For the tiers. To them, snapshots are one more group, of which a token sees only the last block
  // before its own.
  void set_observer(BlockObserver* observer) { observer_ = observer; }
  std::size_t num_groups() const { return state_group() + (states_ ? 1 : 0); }
  std::size_t state_group() const { return prefixes_.num_groups(); }
  std::int32_t first_visible_block(std::size_t group, std::int32_t position) const {
    return group == state_group() ? position / tokens_per_block_ - 1
                                  : prefixes_.first_visible_block(group, position);
  }
  PrefixMatch find_whole_blocks(const std::string& scope, TokenSpan tokens) const {
    return prefixes_.find(scope, tokens, /*allow_partial=*/false);
  }
  // Takes the room that open() would, and fills the tables up to `num_blocks` with new blocks,
  // leaving out those that the next token cannot see. Returns false, changing nothing, without
  // room.
  bool begin_restore(SequenceKv& kv, const std::string& scope, const PrefixMatch& match,
                     std::int32_t num_blocks, std::int32_t reserved_length);
  // Where to load one of those, or kReleasedBlock.
  BlockId restored_block(const SequenceKv& kv, std::size_t group, std::int32_t block) const;
  // Publishes the whole blocks of `tokens`, which have been loaded, and releases everything.
  void end_restore(SequenceKv& kv, TokenSpan tokens);

  void set_recorder(EventRecorder* recorder) { prefixes_.set_recorder(recorder); }
  KvCacheStats stats() const;
  std::int64_t num_tree_nodes() const { return prefixes_.num_nodes(); }

 private:
  using Table = SequenceKv::Table;

  struct DeferredRelease {
    StepId step;
    std::size_t group;
    BlockId block;
  };

  Tokens private_edge(TokenSpan tokens, RequestId request) const;
  std::int32_t blocks_for(std::int32_t num_tokens) const;
  std::int32_t blocks_to_reserve(std::size_t group, std::int32_t length) const;
  std::int32_t unreserved_blocks(std::size_t group) const;
  std::int32_t blocks_to_spare(std::size_t group, std::int32_t reserved_length) const;
  void update_charge(std::size_t group, Table& table);
  bool fits(const PrefixMatch& match, std::int32_t reserved_length) const;
  void adopt(SequenceKv& kv, const CacheScope& scope, const PrefixMatch& match,
             std::int32_t reserved_length);
  BlockId allocate(std::size_t group);
  std::int32_t add_slots(SequenceKv& kv, std::int32_t wanted);
  void announce(SequenceKv& kv, std::int32_t length, BlockOrigin origin);
  void grow(SequenceKv& kv, std::int32_t num_blocks);
  void publish_block(SequenceKv& kv, TokenSpan block_tokens);
  void release_unneeded(SequenceKv& kv);
  void release_after_steps(const SequenceKv& kv, std::size_t group, BlockId block);
  void release_all(SequenceKv& kv);
  void count(SequenceKv& kv, std::int64_t BlockCounts::* counter, std::int64_t blocks);

  std::int32_t tokens_per_block_;
  bool enable_partial_reuse_;
  PrefixCache prefixes_;
  std::optional<StateCache> states_;
  BlockObserver* observer_ = nullptr;
  std::vector<std::int32_t> charged_;   // [KV group]; see update_charge
  std::vector<std::int32_t> headroom_;  // [KV group]
  std::vector<DeferredRelease> deferred_;
  StepId collected_ = 0;
  std::uint64_t room_version_ = 0;
  BlockCounts totals_;
};

}  // namespace trtstack
