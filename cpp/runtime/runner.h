// All that the executor knows of a target.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/batch.h"
#include "trtstack/config.h"

namespace trtstack {

// The pool of one group of layers. A block id means the same place on every rank.
struct KvPoolInfo {
  std::int32_t num_blocks = 0;  // ids are 0 to num_blocks - 1
  // A token attends to this many positions, its own included. Unset: to all before it.
  std::optional<std::int32_t> window;
  // Where a block takes memory only once it is written: more than these are for running sequences.
  std::int32_t num_kept_blocks = std::numeric_limits<std::int32_t>::max();
  std::int32_t lookahead = 0;  // so many tokens may have to be computed in one step
};

// The slots of a model's recurrent state, each of which holds that of all layers after some token.
// A slot's id means the same place on every rank.
struct StatePoolInfo {
  std::int32_t num_running = 0;    // the first ids: one for each sequence that runs
  std::int32_t num_snapshots = 0;  // the rest: for prefix caching, and for drafts

  std::int32_t size() const { return num_running + num_snapshots; }
};

// Of an engine that gives one row for a whole text, in place of logits. An encoder has no KV pools,
// and takes each text as one slice.
struct PoolingInfo {
  std::int32_t width = 0;
  TokenId second_text_bit = 0;  // for the tokens of a pair's second text, if the model asks
};

// What a vision tower takes and gives.
struct TowerInfo {
  std::int32_t token_size = 0;  // pixels along a token's side
  std::int32_t max_tokens = 0;  // of an image
  std::int32_t max_side = 0;    // in tokens
  std::int32_t width = 0;       // of a token's features
  TokenId token = 0;            // in Batch::tokens, for each of an image's
  bool is_two_way = false;      // an image's tokens see each other, so no slice may end among them
  bool has_axes = false;        // a batch needs its rope_positions
  std::string identity;         // of the processor: see BlockAccess
};

// A guesser needs KV slots past its slice's end: a block's, or else one fewer than its guesses.
struct DraftHeadInfo {
  std::int32_t max_guessers = 0;
  std::int32_t max_depth = 0;
  std::int32_t block_size = 0;  // 0 where each guess takes a pass of its own
};

struct RunnerInfo {
  std::int32_t vocab_size = 0;
  std::int32_t tokens_per_block = 0;
  std::vector<KvPoolInfo> kv_pools;  // one for each KV group
  std::int32_t max_seq_len = 0;      // a sequence of this length fits in every pool
  // What one Batch may hold.
  std::int32_t max_slices = 0;
  std::int32_t max_tokens = 0;
  std::int32_t max_outputs = 0;       // bounds output_rows, and samples too; at least max_slices
  std::int32_t max_block_copies = 0;  // max_slices for each group
  // 1 where submit() itself computes the step; 2 where the device works while the host plans.
  std::int32_t max_steps_in_flight = 1;
  // A longer sequence is long: the model computes all of its tokens differently, the first ones
  // too, so it can use no KV of a short one.
  std::int32_t max_short_length = std::numeric_limits<std::int32_t>::max();
  StatePoolInfo state_pool;  // empty unless the model has recurrent layers
  // The most tokens of a step with a SliceLink::previous, which must hold no prompt.
  std::int32_t max_rows_ahead = 0;
  std::optional<DraftHeadInfo> draft_head;
  std::optional<PoolingInfo> pooling;
  std::optional<TowerInfo> tower;
};

struct MemoryUsage {
  std::size_t gpu = 0;
  std::size_t cpu = 0;
  std::size_t pinned = 0;
};

// One rank's part of a KV block or, in the group after the last, of a state slot.
struct BlockShard {
  std::int32_t rank = 0;
  std::int32_t group = 0;
  BlockId block = 0;
};

// Copies blocks, as opaque bytes, between the pools and host memory. Any threads may call it while
// steps run: to read a block that no step in flight writes, or to write one that none names.
class BlockAccess {
 public:
  virtual ~BlockAccess() = default;

  // Equal only where the same tokens give the same bytes: it covers every rank's weights and plan,
  // the block size, the back end's layout and the kind of processor.
  virtual std::string identity() const = 0;
  virtual std::int32_t num_ranks() const = 0;
  virtual std::size_t shard_bytes(std::int32_t rank, std::int32_t group) const = 0;

  // These return once the copy is complete.
  virtual void read(const BlockShard& shard, std::span<std::byte> destination) = 0;
  virtual void write(const BlockShard& shard, std::span<const std::byte> source) = 0;
};

// For each rank, a multiple of kAdapterAlignment bytes.
using PackedAdapter = std::vector<std::vector<std::byte>>;

// Puts adapters into the pool that each rank has. A place means the same on every rank.
class AdapterAccess {
 public:
  virtual ~AdapterAccess() = default;

  // For the runner's thread. Returns the bytes of a rank's pool, which it allocates if need be.
  virtual std::size_t open_pool() = 0;
  // One other thread may call these two while steps run, once the pool is open.
  // It throws std::invalid_argument for an adapter that does not fit the engine.
  virtual PackedAdapter pack(const Adapter& adapter) const = 0;
  // No step in flight names those bytes. It returns once the copy is complete.
  virtual void upload(const PackedAdapter& adapter, AdapterPlace place) = 0;
};

// Used by one thread at a time. Steps run, and are collected, in the order of submission. A step
// writes the K and V of its tokens into the blocks of its tables, so a block may be given to
// another owner only once every step that names it has been collected. After an exception from
// submit() or collect(), no step is in flight.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual const RunnerInfo& info() const = 0;
  virtual MemoryUsage memory_usage() const = 0;
  // It lives as long as the runner. Null where blocks cannot leave the pools.
  virtual BlockAccess* block_access() { return nullptr; }
  // Likewise. Null where it takes no adapters.
  virtual AdapterAccess* adapter_access() { return nullptr; }
  // Frees the memory of a block that no step in flight names, until it is next written.
  virtual void give_back(std::int32_t /*group*/, BlockId /*block*/) {}

  // The batch has at least one token, and need not outlive the call.
  virtual void submit(const Batch& batch) = 0;
  // Waits for the oldest step in flight.
  virtual StepResult collect() = 0;

  // With RunnerInfo::tower, whatever steps are in flight. This gives up any unfinished image.
  virtual void begin_image(const Image& /*image*/) {}
  // Goes on with it until `turn` is used up, of which a full step's work is 1. Returns its features
  // once it is done: [tokens, TowerInfo::width].
  virtual std::optional<std::vector<float>> encode_image(double& /*turn*/) { return std::nullopt; }
};

// Opens an engine directory on the back end that it was built for.
std::unique_ptr<Runner> open_runner(const std::filesystem::path& engine_dir,
                                    const ExecutorConfig& config);

}  // namespace trtstack
