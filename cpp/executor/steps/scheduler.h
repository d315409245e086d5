// Decides which sequences hold blocks, and which of their tokens each step computes.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "executor/requests/sequence.h"
#include "executor/steps/planned_step.h"
#include "kv_cache/kv_cache.h"
#include "trtstack/config.h"

namespace trtstack {

struct Branch;

// What becomes of the KV of a sequence that ends.
enum class KvFate : std::uint8_t { kKeep, kDiscard };

class Scheduler {
 public:
  // `tiers` may be null.
  Scheduler(KvCache& cache, KvTiers* tiers, const ExecutorConfig& config,
            const ExecutorLimits& limits, const RunnerInfo& runner);

  // A new sequence, or one that has lost its place.
  void add(Sequence& sequence);
  // Ends the sequence. It must stay alive until the next forget_ended().
  void remove(Sequence& sequence, KvFate fate);
  void forget_ended();

  // Fills the step, and gives its tokens their KV slots. It is left empty only if nothing can run
  // until the step in flight has been collected or a mask or a fetch is ready, or there is nothing
  // to run.
  void plan(PlannedStep& step, bool step_in_flight);
  // The most slices that the next plan may have. Unset if any of them may be a prompt's.
  std::optional<std::int32_t> most_decodes() const;

  // Gives a search, all of whose beams are waiting, its next beams. One that cannot share its
  // parent's blocks is queued.
  void branch(RequestState& request, std::span<const Branch> branches);

  // The sequences whose context is under way, among some that have ended or lost their place.
  std::span<Sequence* const> contexts() const { return contexts_; }

  // Requests that have had a sequence started, in all.
  const RequestCount& started() const { return started_; }

 private:
  struct Follower {
    Sequence* sequence = nullptr;
    const Sequence* leader = nullptr;  // null: it tries again at each plan
    std::int32_t awaited_length = 0;   // of the leader's committed tokens
  };

  bool outgrows_short(const Sequence& sequence) const;
  void restart_outgrown();
  void plan_decoding(PlannedStep& step, bool step_in_flight);
  bool make_room(Sequence& sequence, PlannedStep& step);
  void release(Sequence& sequence);
  void plan_contexts(PlannedStep& step);
  Sequence* plan_whole_image(std::int32_t tokens, std::int32_t& outputs, PlannedStep& step);
  std::span<Sequence*> order_contexts(std::int32_t budget, const Sequence* planned);
  std::int32_t chunk_limit(const Sequence& sequence, std::int32_t wanted) const;
  std::int32_t plan_chunks(std::span<Sequence* const> contexts, std::int32_t budget,
                           std::int32_t outputs, PlannedStep& step);
  std::int32_t append_context(Sequence& sequence, std::int32_t wanted);

  void start_followers();
  void start_queued();
  bool try_start(Sequence& sequence);
  bool may_preempt() const;
  void measure_headroom();
  void add_headroom(const Sequence& sequence);
  void follow(const Follower& follower);
  Follower find_leader(Sequence& sequence, TokenSpan reusable, std::int32_t num_cached);
  void begin_context(Sequence& sequence);

  // In beam_scheduling.cpp.
  bool has_place_for(const Sequence& sequence) const;
  bool open_cache(Sequence& sequence, const CacheScope& scope, PrefixMatch match,
                  std::int32_t reserved_length);
  void fork(Sequence& parent, Sequence& child);
  void park(Sequence& beam);
  void unblock_beams(PlannedStep& step);

  KvCache& cache_;
  KvTiers* tiers_;
  SchedulerConfig config_;
  bool chunked_context_;
  ExecutorLimits limits_;
  std::int32_t max_outputs_;
  std::int32_t max_short_length_;

  std::set<Sequence*, RunsBefore> queue_;
  std::vector<Follower> followers_;
  std::vector<Sequence*> running_;   // those that hold blocks, in RunsBefore order
  std::vector<Sequence*> contexts_;  // of those, the ones whose context is not all committed
  std::vector<Sequence*> served_;    // of those, the ones with tokens to plan, in this step's order
  std::vector<std::int32_t> chunk_sizes_;

  bool has_ended_sequences_ = false;
  bool has_headroom_ = false;      // the cache's is of this plan
  bool must_drain_ = false;        // blocks ran out, and nothing is preempted with a step in flight
  bool image_lacks_room_ = false;  // beside the decoding sequences, so no more may start
  // The head of the queue found no room; it is not looked up again until there may be some.
  const Sequence* blocked_ = nullptr;
  std::uint64_t blocked_at_version_ = 0;
  RequestCount started_;
};

}  // namespace trtstack
