// The scheduler's part in beam search. To the rest of it a beam is a sequence like any other, which
// may be preempted and computed again alone.
#include <algorithm>
#include <utility>
#include <vector>

#include "executor/decoding/beam_search.h"
#include "executor/steps/scheduler.h"

namespace trtstack {
namespace {

// Until its first token, a search is one sequence, which keeps room for the others.
std::int32_t beams_to_come(const Sequence& sequence) {
  const RequestState& request = *sequence.request;
  return request.metrics.first_token_time ? 0 : request.spec.sampling_config.beam_width - 1;
}

}  // namespace

bool Scheduler::has_place_for(const Sequence& sequence) const {
  std::int64_t places = std::ssize(running_) + std::ssize(followers_) + 1 + beams_to_come(sequence);
  if (places > limits_.max_batch_size) return false;
  for (const Sequence* other : contexts_) places += beams_to_come(*other);
  for (const Follower& follower : followers_) places += beams_to_come(*follower.sequence);
  return places <= limits_.max_batch_size;
}

// A search that even an empty cache cannot hold starts all the same, and its beams take turns.
bool Scheduler::open_cache(Sequence& sequence, const CacheScope& scope, PrefixMatch match,
                           std::int32_t reserved_length) {
  if (const std::int32_t forks = beams_to_come(sequence); forks > 0) {
    cache_.set_aside(sequence.kv, forks, sequence.length(), reserved_length);
    if (cache_.open(sequence.kv, scope, match, sequence.length(), reserved_length)) return true;
    cache_.free_set_aside(sequence.kv);
    if (!running_.empty()) return false;
  }
  return cache_.open(sequence.kv, scope, std::move(match), sequence.length(), reserved_length);
}

// Beams that are dropped go first, so that each fork has the room of the beam that it replaces.
void Scheduler::branch(RequestState& request, std::span<const Branch> branches) {
  forget_ended();
  std::vector<bool> goes_on(request.sequences.size());
  for (const Branch& branch : branches) goes_on[branch.parent->index] = true;
  for (Sequence& beam : request.sequences) {
    cache_.free_set_aside(beam.kv);
    if (!goes_on[beam.index] && beam.holds_blocks()) park(beam);
  }
  for (const auto& [parent, child, token] : branches) {
    if (child != parent) fork(*parent, *child);
  }
  for (const auto& [parent, child, token] : branches) {
    child->tokens.push_back(token);
    child->sampling.count_generated(token);
    child->is_waiting = false;
    if (!child->holds_blocks()) add(*child);
  }
}

void Scheduler::fork(Sequence& parent, Sequence& child) {
  child.tokens = parent.tokens;
  child.image_features.resize(parent.image_features.size());
  child.max_length = parent.max_length;
  child.context_length = parent.context_length;
  child.is_long = parent.is_long;
  child.sampling = parent.sampling;
  const bool has_place = std::ssize(running_) + std::ssize(followers_) < limits_.max_batch_size;
  if (!parent.holds_blocks() || !has_place || !cache_.fork(parent.kv, child.kv)) return;
  child.phase = Phase::kDecoding;
  running_.insert(std::ranges::upper_bound(running_, &child, RunsBefore{}), &child);
}

void Scheduler::park(Sequence& beam) {
  std::erase(running_, &beam);
  release(beam);
  beam.phase = Phase::kParked;
}

// Beams that have drawn would hold for ever the room that a queued one needs. They lose no draw.
void Scheduler::unblock_beams(PlannedStep& step) {
  while (!queue_.empty() && followers_.empty() && !running_.empty() &&
         std::ranges::all_of(running_, &Sequence::is_waiting)) {
    park(*running_.back());
    ++step.stats.num_paused_requests;
    has_headroom_ = false;
    start_queued();
  }
}

}  // namespace trtstack
