// The state of an accepted request and of its sequences. Only the executor's thread changes it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "executor/clock.h"
#include "executor/images/prompt_images.h"
#include "executor/requests/outputs.h"
#include "executor/requests/sampling_state.h"
#include "kv_cache/kv_cache.h"
#include "kv_cache/tiers/kv_tiers.h"
#include "trtstack/request.h"
#include "trtstack/response.h"

namespace trtstack {

class BeamSearch;
class Guide;
struct Grammar;
struct RequestState;

// What a drafter keeps for a sequence, for as long as the sequence holds blocks.
class DraftState {
 public:
  virtual ~DraftState() = default;
};

// An adapter stays in the runner's pool for as long as a request holds this.
struct PlacedAdapter {
  AdapterPlace place = kNoAdapter;
};

enum class Phase : std::uint8_t {
  kQueued,     // new or preempted; holds nothing
  kFollowing,  // has a place in the batch, and waits for its prefix to be computed or fetched
  kContext,    // holds blocks; some of its context is still to be submitted
  kDecoding,   // holds blocks; takes a token a step
  kParked,     // a beam that is waiting; holds nothing, and is in no queue
  kEnded,
};

struct Sequence {
  RequestState* request = nullptr;
  std::int32_t index = 0;
  Phase phase = Phase::kQueued;
  bool is_waiting = false;  // a beam that has drawn, or is idle, until its search next branches

  Tokens tokens;  // the prompt and what the host knows of the output; empty until first considered
  std::int32_t max_length = 0;      // of tokens
  std::int32_t context_length = 0;  // of tokens, when it last started
  bool is_long = false;             // whether that exceeds RunnerInfo::max_short_length
  std::int32_t draws_in_flight = 0;
  std::int32_t latest_sample = 0;  // of its latest draw, in that step's Batch::samples
  std::int32_t latest_slice = 0;   // likewise, in its Batch::slices
  std::int32_t drafts_in_flight = 0;

  SequenceKv kv;
  SamplingState sampling;
  SequenceOutput output;
  std::shared_ptr<Guide> guide;  // shared with the worker that computes its next mask
  std::unique_ptr<Fetch> fetch;
  std::unique_ptr<DraftState> draft_state;
  std::vector<ImageFeatures> image_features;  // for each image; null unless it is near
  std::uint64_t image_ticket = 0;             // its place in the ImageEncoder's queue
  Tokens image_keys;                          // for keys()

  bool holds_blocks() const { return phase == Phase::kContext || phase == Phase::kDecoding; }
  std::int32_t length() const { return static_cast<std::int32_t>(tokens.size()); }
  std::int32_t num_generated() const;
  bool awaits_mask() const;
  // What the KV cache knows its tokens by. They differ where there are images.
  const Tokens& keys();
  // Of `wanted` more tokens of its context, how many a slice can have, as far as images go.
  std::int32_t computable(std::int32_t wanted) const;

  // Sets up tokens, sampling and guide, once. Queued sequences do without, which keeps them small.
  void prepare();
};

struct RequestState {
  // `admitted` has passed admit().
  RequestState(RequestId request_id, Request admitted, bool enable_block_reuse);
  RequestState(const RequestState&) = delete;
  RequestState& operator=(const RequestState&) = delete;

  std::int32_t prompt_length() const {
    return static_cast<std::int32_t>(spec.input_token_ids.size());
  }
  // Long and short sequences share no KV.
  CacheScope scope_of(bool is_long) const;
  bool has_processor() const {
    return spec.logits_post_processor_name || spec.logits_post_processor;
  }
  bool has_started() const { return metrics.first_scheduled_time.has_value(); }

  const RequestId id;
  const Request spec;
  const TokenRules rules;
  const bool streams_bare_tokens;     // between its first response and its last
  const bool draws_on_host;           // see executor/decoding/host_draws.h
  std::shared_ptr<BeamSearch> beams;  // null unless its sequences are the beams of a search
  CacheScope scope;
  bool owns_scope = false;  // with reuse off, its sequences still share blocks among themselves
  std::optional<Clock::time_point> deadline;
  std::shared_ptr<const Grammar> grammar;        // a guided request is queued only once it has this
  std::shared_ptr<const PlacedAdapter> adapter;  // likewise; its contents are then in the scope
  std::unique_ptr<const PromptImages> images;    // null without any

  std::vector<Sequence> sequences;
  std::int32_t num_unfinished = 0;
  std::int32_t num_silent = 0;  // sequences that have not responded yet
  std::int32_t num_cached_tokens = 0;
  PromptOutput prompt_output;
  RequestPerfMetrics metrics;
};

struct RequestCount {
  std::int64_t requests = 0;
  std::int64_t sequences = 0;

  void add(const RequestState& request) {
    ++requests;
    sequences += std::ssize(request.sequences);
  }
};

// Higher priority first, then earlier arrival.
struct RunsBefore {
  bool operator()(const Sequence* a, const Sequence* b) const;
};

// Reads back what RequestState::scope_of() wrote. Unset for a scope of one request's own.
std::optional<KvCacheOwner> owner_of(std::string_view scope);

}  // namespace trtstack
