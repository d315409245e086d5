// One request's beam search, as transformers defines it: which beams go on, which have ended, and
// when to stop. Each running beam is one of the request's sequences. The others lie idle.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "executor/requests/sequence.h"
#include "runtime/batch.h"
#include "trtstack/response.h"

namespace trtstack {

// `child` goes on as `parent` with one more token. A parent's best child is the parent itself.
struct Branch {
  Sequence* parent = nullptr;
  Sequence* child = nullptr;
  TokenId token = 0;
};

// A token's log-probability from its logit. `best` is a greedy draw from the unchanged `logits`,
// so this has the very bits that the runner would give.
inline float log_prob_of(float logit, std::span<const float> logits, const SampledToken& best) {
  return logit - logits[best.token] + best.log_prob;
}

class BeamSearch {
 public:
  // What a step gave for a beam. It is kept until all beams have theirs.
  struct Draw {
    SampledToken best;
    std::vector<Alternative> likeliest;
    std::shared_ptr<const std::vector<float>> logits;  // null unless needs_logits()
  };

  // The request owns this object.
  BeamSearch(RequestState& request, std::int32_t vocab_size);

  // What to ask of the runner for each beam. A plain search needs only the likeliest tokens.
  std::int32_t num_alternatives() const;
  bool needs_logits() const;

  // Returns whether it was the last running beam to draw.
  bool take(Sequence& beam, Draw draw);
  // Best first.
  std::vector<const Sequence*> running() const;
  std::span<const float> logits_of(const Sequence& beam) const {
    return *draws_[beam.index].logits;
  }

  // Once all have drawn. `edited` is [running beams, vocab] as a processor left them, or empty.
  // Returns the beams that go on, which are none if the search is over.
  std::vector<Branch> advance(std::span<const float> edited);
  bool has_ended_beams() const { return !ended_.empty(); }

  // The best so far. Those that are running, or are missing, get `reason`.
  std::vector<Result> results(FinishReason reason) const;

 private:
  struct Node {
    std::int32_t parent = kNone;
    ScoredToken scored;
    std::shared_ptr<const std::vector<float>> logits;  // only if they are to be returned
  };

  struct Beam {
    std::int32_t node = kNone;  // of its last token
    float sum = 0;              // of its tokens' log-probabilities, with bias and penalties
    double score = 0;           // that, with the length penalty
    FinishReason reason = FinishReason::kNotFinished;
    Sequence* sequence = nullptr;  // while it runs
  };

  class Shortlist;

  static void sort_by_score(std::vector<Beam>& beams);
  void offer_tokens(std::int32_t rank, std::span<const float> edited, Shortlist& shortlist);
  FinishReason reason_to_stop(Sequence& beam, TokenId token) const;
  Beam extend(const Beam& parent, TokenId token, float sum);
  double score_of(float sum, std::int32_t length) const;
  bool can_improve() const;
  std::vector<Branch> assign_sequences();
  Result result_of(const Beam& beam) const;

  RequestState& request_;
  std::int32_t vocab_size_;
  std::int32_t width_;
  std::int32_t most_endings_;  // tokens that can end one beam
  bool reads_rows_;            // since a token outside the likeliest could be chosen

  std::int32_t length_ = 0;  // of a running beam's output
  std::vector<Node> nodes_;
  std::vector<Beam> running_;  // best first
  std::vector<Beam> ended_;    // best first; no more than width_
  std::vector<Draw> draws_;    // [sequence index]
  std::int32_t num_drawn_ = 0;
  Batch scratch_;  // for one beam's adjustments
  std::vector<float> log_probs_;
};

}  // namespace trtstack
